#!/bin/sh
# Makes build/speculators: an environment with the speculators package, which pins a transformers of its own.
set -eu
cd "$(dirname "$0")/../.."
"${PYTHON:-python3}" -m venv build/speculators/env
pip() { build/speculators/env/bin/python -m pip --quiet "$@"; }
# Without torchvision and torchaudio, which text does not need, and whose usual builds need CUDA's torch.
pip install torch==2.13.0 transformers==5.19.0 aiohttp datasets loguru openai protobuf psutil pydantic-settings
pip install --no-deps speculators==0.9.0 hs-connectors==0.9.0
