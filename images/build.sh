#!/usr/bin/env bash
# Builds the named images, or all, and pushes them if REGISTRY is set. docs/install.md lists the settings.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() {
    echo "error: $*" >&2
    exit 1
}

find_builder() {
    # A Docker client with no engine behind it is of no use.
    if docker info >/dev/null 2>&1; then
        echo docker
    else
        command -v podman || command -v buildah || fail "found no running Docker, no Podman and no buildah."
    fi
}

read -ra known <<<"$(sed -nE 's/^FROM .* AS (operator|gateway|worker-.*)$/\1/p' images/Containerfile | xargs)"
[ $# -gt 0 ] || set -- "${known[@]}"
for image; do
    [[ " ${known[*]} " == *" $image "* ]] || fail "there is no image '$image'. Choose from: ${known[*]}."
done

builder=${BUILDER:-$(find_builder)}
registry=${REGISTRY:-omnistage}
registry=${registry%/}
tag=${TAG:-$(sed -n 's/^__version__ = "\(.*\)"$/\1/p' runtime/omnistage/version.py)}
read -ra options <<<"--file images/Containerfile ${BUILD_OPTIONS:-}"
for base in PYTHON_BASE VLLM_BASE VLLM_CPU_BASE VLLM_OMNI_BASE; do
    [ -z "${!base:-}" ] || options+=(--build-arg "$base=${!base}")
done
# Podman and buildah would name an image localhost/omnistage/..., which is not what a kubelet looks for.
prefix=${REGISTRY:+$registry}
prefix=${prefix:-docker.io/omnistage}

export BUILDAH_LAYERS=${BUILDAH_LAYERS:-true} DOCKER_BUILDKIT=1
for image; do
    "$builder" build "${options[@]}" --build-arg "IMAGE=$image" --tag "$prefix/$image:$tag" .
    [ -z "${REGISTRY:-}" ] || "$builder" push "$prefix/$image:$tag"
done
echo "Done. The chart finds them with: --set images.registry=$registry --set images.tag=$tag"
