#!/usr/bin/env bash
# Builds SGLang for the CPU in its own venv, from its makers' wheel. That wheel asks for CUDA's libraries, so only what a
# text model imports is installed. Most of that is never imported, so pip compiles none of it.
set -euo pipefail
venv=$1
here=$(dirname "$0")
echo "Installing SGLang into $venv (about 2.5 GB, a minute or two)"
"${PYTHON:-python3}" -m venv "$venv"
pip=("$venv/bin/pip" --quiet --disable-pip-version-check install --no-compile --no-warn-conflicts)

"${pip[@]}" --no-deps sglang==1.0.1
"${pip[@]}" "torch==2.13.0+cpu" ||
    "${pip[@]}" "torch==2.13.0+cpu" --extra-index-url "${TORCH_CPU_INDEX:?set it to the index of the CPU builds of PyTorch}"
"${pip[@]}" --requirement "$here/sglang-requirements.txt" "torch==2.13.0+cpu"
"${pip[@]}" --no-deps nixl==1.5.2 nixl-cu13==1.5.2

packages=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
cp "$here/sglang_on_cpu.py" "$packages"
echo "import sglang_on_cpu" > "$packages/sglang_on_cpu.pth"
# This checks the install, and compiles what a start needs.
SGLANG_USE_CPU_ENGINE=1 "$venv/bin/python" -W ignore -c "import sglang.srt.entrypoints.http_server"
