"""How Forerun would run each model on this machine. No weights are loaded."""

from typing import NamedTuple

from forerun.drafters import auto
from forerun.errors import ForerunError, ModelError, one_line
from forerun.loader import Checkpoint
from forerun.loader.local_models import LocalModel, local_models
from forerun.loader.spec import DecoderSpec, ModelSpec, Unsupported
from forerun.models.loading import native_spec
from forerun.models.weights import tensor_root
from forerun.ops import Backend, WeightFormat, open_backend


class Entry(NamedTuple):
    name: str
    store: str
    bytes: int
    format: str | None = None  # of most of its weights
    runs: str = "no"  # or natively, or transformers
    reason: str | None = None  # why it does not run natively
    drafter: str | None = None


class _Unloaded(NamedTuple):
    checkpoint: Checkpoint
    spec: ModelSpec
    weight_format: WeightFormat
    backend: Backend


def inventory() -> list[Entry]:
    backend = open_backend("cpu", threads=1)
    return [_entry(model, backend) for model in local_models()]


def _entry(model: LocalModel, backend: Backend) -> Entry:
    entry = Entry(model.name, model.store, model.bytes)
    try:
        checkpoint = model.open()
        kind = checkpoint.quantization or checkpoint.stored_format or WeightFormat.FLOAT32
        entry = entry._replace(format=kind)
        spec, reason = way_to_run(checkpoint)
        entry = entry._replace(runs="transformers" if reason else "natively", reason=reason)
        return entry._replace(drafter=auto.candidates(_Unloaded(checkpoint, spec, kind, backend))[0].name)
    except ForerunError as error:
        return entry._replace(runs="no", reason=str(error))
    except Exception as error:  # the files may be anything, and one model must not hide the others
        return entry._replace(runs="no", reason=f"it cannot be read: {one_line(error)}")


def way_to_run(checkpoint: Checkpoint) -> tuple[ModelSpec, str | None]:
    """Its spec, and why it needs the transformers backend, if it does. It raises if nothing can run it."""
    try:
        spec = native_spec(checkpoint, checkpoint.spec.max_positions)
        _check_has_tensors(checkpoint, spec)
    except Unsupported as reason:
        if checkpoint.quantization:
            raise ModelError(str(reason)) from None
        return checkpoint.spec, str(reason)
    return spec, None


def _check_has_tensors(checkpoint: Checkpoint, spec: DecoderSpec) -> None:
    """The embeddings and the last layer show whether the config describes these files."""
    names, root = spec.names, tensor_root(checkpoint, spec)
    checkpoint.table(root + names.embedding, spec.vocabulary, spec.hidden)
    if not checkpoint.has(f"{root}{names.layer.format(spec.layers - 1)}{names.attention_norm}.weight"):
        raise ModelError(f"its config has {spec.layers} layers, and its files have fewer")
