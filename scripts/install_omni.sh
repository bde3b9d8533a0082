#!/usr/bin/env bash
# Adds vLLM-Omni to .venv, in a folder of its own: scripts/omni_site.py says why.
set -euo pipefail
cd "$(dirname "$0")/.."

.venv/bin/uv pip install --python .venv/bin/python --no-deps --compile-bytecode --require-hashes \
    --target .venv/omni -r locks/omni.txt
site=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
cp scripts/omni_site.py "$site/"
echo "import omni_site" >"$site/omni_site.pth"
