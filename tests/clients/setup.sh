#!/bin/sh
# Installs the programs of check_programs.py, each by itself, and downloads its models.
set -eu
"$BIN/python" -m pip install --quiet uv
mkdir -p build/programs && cd build/programs
add() { "$BIN/uv" venv --quiet --allow-existing "$1" && "$BIN/uv" pip install --quiet --python "$@"; }
add rag langchain-ollama numpy llama-index-core llama-index-llms-ollama llama-index-embeddings-ollama
add aider aider-chat
add webui open-webui "$(grep ^torch== ../../constraints.txt)"
npm install --silent --prefix npm @anthropic-ai/claude-code @continuedev/cli
"$BIN/hf" download --quiet sentence-transformers/all-MiniLM-L6-v2 --local-dir minilm \
  --include '*.json' --include '*.txt' --include model.safetensors
"$BIN/forerun" pull HuggingFaceTB/SmolLM2-135M-Instruct
"$BIN/forerun" pull HuggingFaceTB/SmolLM3-3B --quantize int4
