"""A stage's pods, and what they mount. Colocated stages share one container, and so its GPUs."""

from collections.abc import Sequence
from math import ceil

from omnistage.spec.configs import (
    COMPILE_CACHE_VARIABLE,
    HTTP_PORT,
    SECRET_VARIABLE,
    STREAM_PORT,
    STREAM_PORT_NAME,
    WORKER_ENVIRONMENT,
    WorkerConfig,
)
from omnistage.spec.fields.pods import Gpu
from omnistage.spec.merge import merge
from omnistage.spec.pipeline import OmniPipeline
from omnistage.spec.stage import Stage
from omnistage_operator.client.kinds import Object
from omnistage_operator.images import Images
from omnistage_operator.installation import Installation
from omnistage_operator.names import (
    GUESTS_ANNOTATION,
    STREAM_SECRET_KEY,
    layout_selector,
    object_name,
    secret_name,
)
from omnistage_operator.observed import Observed
from omnistage_operator.render.groups import add_group, leader_metadata
from omnistage_operator.render.objects import config_map, deployment, identity
from omnistage_operator.render.pods import (
    CONFIG_FOLDER,
    LIVENESS_FAILURES,
    PROBE_SECONDS,
    USER_ID,
    from_field,
    from_secret,
    pod_template,
)
from omnistage_operator.render.resources import requests_of, with_defaults

CODE_FOLDER = "/opt/omnistage/code"
MODELS_FOLDER = "/models"
_PROBE_PORT = 8100
_SHM_GIB_PER_GPU = 4
_ENV = {
    "HOME": "/cache",
    "XDG_CACHE_HOME": "/cache",
    "HF_HOME": "/cache/huggingface",
    "USER": "omnistage",  # torch asks for a user name, and a user's image may have none for our user ID
}


def stage_objects(
    pipeline: OmniPipeline,
    mates: Sequence[Stage],
    layout: str,
    observed: Observed,
    images: Images,
    installation: Installation,
) -> tuple[Object, list[Object]]:
    """The Deployment of `mates[0]`, and the objects that its pods need."""
    host = mates[0]
    files = {f"worker{_suffix(n)}.json": WorkerConfig.of(pipeline, s).to_json() for n, s in enumerate(mates)}
    config = config_map(pipeline, host.name, {"data": files})
    objects = [config]
    container, pod = _container(pipeline, mates, images), _pod(host)
    command = container["command"]
    for file in files:
        command += ["--config", f"{CONFIG_FOLDER}/{file}"]
    for place, stage in enumerate(mates):
        if name := stage.source.code_config_map:
            # Pods mount a copy: an edit then rolls the stage, and a broken edit never reaches the old pods.
            if source := observed.code.get(name):
                content = {key: source[key] for key in ("data", "binaryData") if source.get(key)}
                copy = config_map(pipeline, host.name, content)
                objects += [] if copy in objects else [copy]
                name = copy["metadata"]["name"]
            volume, folder = f"code{_suffix(place)}", CODE_FOLDER + _suffix(place)
            command += ["--code", *([str(place)] if len(mates) > 1 else []), folder]
            container["volumeMounts"].append({"name": volume, "mountPath": folder, "readOnly": True})
            pod["volumes"].append({"name": volume, "configMap": {"name": name}})
    if any(stage.places_work for stage in mates):
        objects += identity(pipeline, host.name)
        pod |= {
            "serviceAccountName": object_name(pipeline.name, host.name),
            "automountServiceAccountToken": True,
        }
        command += ["--selector", layout_selector(pipeline.name, layout)]
    if cache := pipeline.spec.model_cache:
        claim = {"claimName": cache.claim_name, "readOnly": cache.read_only}
        pod["volumes"].append({"name": "models", "persistentVolumeClaim": claim})
        pod["securityContext"] = {"fsGroup": USER_ID, "fsGroupChangePolicy": "OnRootMismatch"}
        mount = {"name": "models", "mountPath": MODELS_FOLDER, "readOnly": cache.read_only}
        container["volumeMounts"].append(mount)
    if host.gpu:
        container["resources"] = {"limits": {host.gpu.resource: str(host.gpu.count)}}
        pod |= _placement(host.gpu)
    if host.nodes > 1:
        add_group(container, pod)
    fields = host.model_copy(update={"drain_seconds": max(stage.drain_seconds for stage in mates)})
    template = pod_template(pipeline, host.name, fields, config, images, installation, container, pod)
    template = with_defaults(template, container["name"], requests_of(mates), observed.limit_ranges)
    if guests := ",".join(stage.name for stage in mates[1:]):
        template = merge(template, {"metadata": {"annotations": {GUESTS_ANNOTATION: guests}}})
    if host.nodes > 1:
        template = merge(template, {"metadata": leader_metadata(host.nodes)})
    return deployment(pipeline, host.name, template), objects


def _suffix(place: int) -> str:
    return f"-{place}" if place else ""


def _container(pipeline: OmniPipeline, mates: Sequence[Stage], images: Images) -> Object:
    host = mates[0]
    if host.is_conductor and not host.image:  # it loads the code that its members do
        host = host.model_copy(update={"image": host.source.members(pipeline.stages)[0].image})
    container: Object = {
        "name": "worker",
        "image": images.worker([host, *mates[1:]]),
        "command": ["omnistage", "worker"],
        "env": merge(
            _env(pipeline, mates), [variable.manifest() for s in mates for variable in s.env], "env"
        ),
        "ports": [
            {"name": name + _suffix(place), "containerPort": port + place}
            for place in range(len(mates))
            for name, port in (("http", HTTP_PORT), (STREAM_PORT_NAME, STREAM_PORT))
        ],
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}, {"name": "cache", "mountPath": "/cache"}],
    }
    # A worker answers when it is stuck. It is silent while its engine holds the GIL, which is no fault.
    patience = ceil(max(stage.stuck_seconds for stage in mates) / LIVENESS_FAILURES)
    container["livenessProbe"] = {"timeoutSeconds": max(PROBE_SECONDS, patience)}
    if len(mates) > 1:
        container["command"] = ["omnistage", "workers", "--probe-port", str(_PROBE_PORT)]
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            container[probe] = container.get(probe, {}) | {"httpGet": {"port": _PROBE_PORT}}
    return container


def _env(pipeline: OmniPipeline, mates: Sequence[Stage]) -> list[Object]:
    values = WORKER_ENVIRONMENT | _ENV | mates[0].source.environment(mates[0])
    if (cache := pipeline.spec.model_cache) and cache.read_only:
        values |= {"HF_HUB_CACHE": f"{MODELS_FOLDER}/huggingface/hub", "HF_HUB_OFFLINE": "1"}
    elif cache:
        values["HF_HOME"] = f"{MODELS_FOLDER}/huggingface"
    if cache:
        values[COMPILE_CACHE_VARIABLE] = f"{MODELS_FOLDER}/omnistage-compiled"
    env: list[Object] = [{"name": name, "value": value} for name, value in values.items()]
    secrets = {"HF_TOKEN": pipeline.spec.hub_token_secret_ref}
    secrets |= {name: secret for stage in mates for name, secret in stage.source.credentials.items()}
    env += [
        from_secret(name, secret.name, secret.key or "token") for name, secret in secrets.items() if secret
    ]
    own = {variable.name for stage in mates for variable in stage.env}
    addresses = {name for stage in mates for name in stage.source.address_variables}
    env += [from_field(name, "status.podIP") for name in sorted(addresses - own)]
    return [*env, from_secret(SECRET_VARIABLE, secret_name(pipeline.name), STREAM_SECRET_KEY)]


def _pod(stage: Stage) -> Object:
    # The runtime's 64 MB are too little for an engine's queues. Only what is written counts as memory.
    shm_gib = _SHM_GIB_PER_GPU * stage.gpu.count if stage.gpu else 1
    return {
        "automountServiceAccountToken": False,
        "volumes": [
            {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": f"{shm_gib}Gi"}},
            {"name": "cache", "emptyDir": {}},
        ],
    }


def _placement(gpu: Gpu) -> Object:
    """The limit alone keeps the pod on GPU nodes. No node label is common to all clouds, so we add none."""
    # A node that offers MIG slices is still tainted with the vendor's plain resource name.
    taints = sorted({gpu.resource, f"{gpu.resource.partition('/')[0]}/gpu"})
    tolerations = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints]
    tolerations.append({"key": "sku", "operator": "Equal", "value": "gpu", "effect": "NoSchedule"})  # AKS
    return {"tolerations": tolerations, "nodeSelector": gpu.node_selector or None}
