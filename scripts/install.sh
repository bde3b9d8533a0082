#!/usr/bin/env bash
# Builds .venv from the lock, with the CPU builds of torch and vLLM.
set -euo pipefail
cd "$(dirname "$0")/.."

torch="torch==2.13.0+cpu"
python=${PYTHON:-python3}

if ! "$python" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))'; then
    echo "omnistage's lock is for Python 3.11 to 3.13. Name one: make PYTHON=python3.12 ..." >&2
    exit 1
fi
[ -x .venv/bin/pip ] || "$python" -m venv .venv
[ -x .venv/bin/uv ] || .venv/bin/pip install --quiet uv==0.13.15
install=(.venv/bin/uv pip install --python .venv/bin/python --no-deps --compile-bytecode)

"${install[@]}" --require-hashes -r locks/dev.txt
# A mirror or wheel folder in pip's configuration goes first; otherwise PyTorch's own CPU index has it.
.venv/bin/pip install --quiet --no-deps "$torch" 2>/dev/null || "${install[@]}" --torch-backend cpu "$torch"
"${install[@]}" --editable .
scripts/install_omni.sh
