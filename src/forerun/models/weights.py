"""Loads a checkpoint's tensors into a backend, one at a time, so that the weights are in memory once."""

from typing import NamedTuple

import torch
from torch import Tensor

from forerun import machine
from forerun.errors import ModelError
from forerun.models.checkpoint import Checkpoint
from forerun.ops import Backend, Matrix


class Linear(NamedTuple):
    matrix: Matrix
    bias: Tensor | None


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Linear
    attention_out: Linear
    mlp_norm: Tensor
    gate_and_up: Linear
    down: Linear


class Weights(NamedTuple):
    embedding: Matrix
    layers: list[Layer]
    final_norm: Tensor
    head: Matrix
    precision: str


def load_weights(checkpoint: Checkpoint, backend: Backend, int8: bool) -> Weights:
    spec, names = checkpoint.spec, checkpoint.spec.names
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim

    def vector(name: str, size: int) -> Tensor:
        return checkpoint.tensor(name, size).to(torch.float32, copy=True)

    def table(module: str) -> Tensor:
        return checkpoint.tensor(f"{module}.weight", spec.vocabulary, spec.hidden)

    def layer(number: int) -> Layer:
        def linear(modules: dict[str, int], inputs: int, has_bias: bool) -> Linear:
            sizes = [(module.format(number), outputs) for module, outputs in modules.items()]
            matrix = backend.matrix([checkpoint.tensor(f"{name}.weight", n, inputs) for name, n in sizes], int8)
            return Linear(matrix, torch.cat([vector(f"{name}.bias", n) for name, n in sizes]) if has_bias else None)

        return Layer(
            vector(f"{names.attention_norm.format(number)}.weight", spec.hidden),
            linear({names.query: queries, names.key: keys, names.value: keys}, spec.hidden, spec.attention_bias),
            linear({names.attention_out: spec.hidden}, queries, spec.attention_bias),
            vector(f"{names.mlp_norm.format(number)}.weight", spec.hidden),
            linear({names.gate: spec.intermediate, names.up: spec.intermediate}, spec.hidden, spec.mlp_bias),
            linear({names.down: spec.hidden}, spec.intermediate, spec.mlp_bias),
        )

    _check_memory(checkpoint, 1 if int8 else 2)  # the least it could need, before any download
    tables = [names.embedding, names.head]
    if spec.tied_embeddings:
        # Either name may hold the shared table. Two that differ are both kept, as transformers does.
        tables = [module for module in tables if checkpoint.has(f"{module}.weight")] or tables
        if len(tables) == 2 and torch.equal(*map(table, tables)):
            del tables[1]
    if not int8:
        _check_memory(checkpoint, table(tables[0]).dtype.itemsize)
    # The largest tensors go first, while there is most room to map them.
    matrices = [backend.matrix([table(module)], int8) for module in tables]
    layers = [layer(number) for number in range(spec.layers)]
    precision = "int8" if int8 else str(table(tables[0]).dtype)
    return Weights(matrices[0], layers, vector(f"{names.final_norm}.weight", spec.hidden), matrices[-1], precision)


def _check_memory(checkpoint: Checkpoint, bytes_per_weight: int) -> None:
    needed, available = checkpoint.spec.parameters * bytes_per_weight, machine.available_memory()
    if needed > available:
        remedy = "free some memory, or choose a smaller model" + (" or quantize='int8'" if bytes_per_weight > 1 else "")
        raise ModelError(
            f"{checkpoint.name} needs {needed / 1e9:.1f} GB of memory, "
            f"and {available / 1e9:.1f} GB is available; {remedy}"
        )
