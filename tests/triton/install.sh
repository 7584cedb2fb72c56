#!/usr/bin/env bash
# Installs the real Triton server in a venv of its own. NVIDIA's wheel nvidia-pytriton holds it, with its Python backend.
set -euo pipefail
venv=$1
"${PYTHON:-python3}" -m venv "$venv"
echo '*' > "$venv/.gitignore"
# The backend was built against NumPy 1. PyTriton itself is not used, so neither are its dependencies.
"$venv/bin/pip" --quiet --disable-pip-version-check install --no-deps nvidia-pytriton==0.7.0 numpy==1.26.4

server=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/pytriton/tritonserver
python=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_python_version())')
cp "$server/python_backend_stubs/$python/triton_python_backend_stub" "$server/backends/python/"
