#!/usr/bin/env bash
# llama.cpp's server from conda-forge, and a tiny chat model for it, at .tools/llama.cpp.
set -euo pipefail
source tools/packages.sh
target=$PWD/.tools/llama.cpp
conda_install "$target" 'llama.cpp=*=cpu*'
[ -f "$target/model.gguf" ] && exit 0

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
.venv/bin/python -m venv "$work"
"$work/bin/pip" install --quiet gguf huggingface_hub safetensors
"$work/bin/python" tools/write_gguf.py HuggingFaceTB/SmolLM2-135M-Instruct "$work/model.gguf"
mv "$work/model.gguf" "$target/model.gguf"
