#!/bin/sh
# Builds llama.cpp for this very processor, and converts the models for it, under build/peers.
# Packaged builds are generic, and can be several times slower.
set -eu
cd "$(dirname "$0")/.."
make build/peers/llama.cpp
PATH="$PWD/.venv/bin:$PATH"
cd build/peers

cmake -S llama.cpp -B llama.cpp/build -G Ninja -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
  -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_OPENSSL=OFF
cmake --build llama.cpp/build --target llama-server llama-bench llama-quantize llama-perplexity

convert() {
  [ -f "$3" ] && return
  folder=$(python -c "import sys, huggingface_hub as hub
print(hub.snapshot_download(sys.argv[1], allow_patterns=['*.json', '*.safetensors', '*.jinja', 'merges.txt']))" "$1")
  PYTHONPATH=converter python llama.cpp/convert_hf_to_gguf.py "$folder" --outtype "$2" --outfile "partial-$3"
  mv "partial-$3" "$3"
}
convert HuggingFaceTB/SmolLM2-1.7B-Instruct f16 target-f16.gguf
convert HuggingFaceTB/SmolLM2-1.7B-Instruct bf16 target-bf16.gguf
convert HuggingFaceTB/SmolLM2-135M-Instruct q8_0 draft-q8_0.gguf
convert HuggingFaceTB/SmolLM2-135M-Instruct f16 draft-f16.gguf
convert ibm-granite/granite-3.1-1b-a400m-instruct q8_0 granite-q8_0.gguf
convert HuggingFaceTB/SmolLM3-3B f16 smollm3-f16.gguf
for file in target-q8_0 target-q4_0 target-q4_k_m smollm3-q4_k_m draft-q5_0; do
  [ -f "$file.gguf" ] && continue
  llama.cpp/build/bin/llama-quantize "${file%-*}-f16.gguf" "partial-$file.gguf" "${file#*-}"
  mv "partial-$file.gguf" "$file.gguf"
done
