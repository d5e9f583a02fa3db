#!/bin/sh
# Builds Arctic Inference under build/peers, for suffix_index.py. Its compiler must have C++20.
set -eu
cd "$(dirname "$0")/.."
make setup
PATH="$PWD/.venv/bin:$PATH"
pip install --quiet --upgrade --target build/peers/arctic-tools nanobind==2.9.2 grpcio-tools setuptools wheel
PYTHONPATH="$PWD/build/peers/arctic-tools" pip install --quiet --upgrade --target build/peers/arctic \
  --no-deps --no-build-isolation --no-binary arctic-inference arctic-inference==0.3.0
