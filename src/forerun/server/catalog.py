"""What clients are told about models. One model's server and the router both answer from a `Catalog`."""

import hashlib
import time
from typing import Any, NamedTuple, Protocol

from forerun.frontend.chat import ChatPreparer
from forerun.frontend.defaults import ModelDefaults
from forerun.loader import Checkpoint
from forerun.loader.spec import ModelSpec
from forerun.ops import WeightFormat
from forerun.replies.dialect import reasoning_form_of
from forerun.sampling import SamplingParams
from forerun.sampling.params import PRESET_FIELDS
from forerun.server.blobs import BlobCache
from forerun.text.infill import Infill
from forerun.text.templates import template_source


class ModelCard(NamedTuple):
    """For a list of models. It needs no weights, and no tokenizer."""

    modified: float  # as its files were when they were opened
    size: int
    digest: str
    file_format: str
    weight_format: str
    family: str
    original_name: str
    parameters: int
    hidden: int
    max_length: int


class ModelDetails(NamedTuple):
    template: str
    capabilities: list[str]  # in Ollama's words
    system: str | None
    sampling: dict[str, Any]  # the defaults that it has


class LoadedModel(NamedTuple):
    name: str
    card: ModelCard
    memory: int
    is_on_gpu: bool
    seconds_left: float


class Catalog(Protocol):
    """Its methods may block."""

    responses: BlobCache

    def cards(self) -> dict[str, ModelCard]:
        """By every name that is listed."""

    def has(self, name: str | None) -> bool:
        """By a name of its own, and not as the default."""

    def card(self, name: str | None) -> tuple[str, ModelCard]:
        """With its listed name. It raises a 404 if no model answers to that one."""

    def details(self, name: str | None) -> ModelDetails: ...

    def loaded(self) -> list[LoadedModel]: ...


def card_of(model: Checkpoint, spec: ModelSpec, weight_format: WeightFormat, max_length: int) -> ModelCard:
    """A model that transformers has not yet built has no count of parameters, so its files' size gives one."""
    size = sum(file.size for file in model.stored_files) or int(spec.parameters * weight_format.bytes_per_weight)
    return ModelCard(
        max((file.modified for file in model.stored_files), default=time.time()),
        size,
        hashlib.sha256(ascii(model.stamp() or model.name).encode()).hexdigest(),
        "gguf" if model.is_gguf else "safetensors",
        str(weight_format),
        str(model.config.get("model_type", "unknown")),
        model.original_name,
        spec.parameters or int(size / (model.stored_format or weight_format).bytes_per_weight),
        spec.hidden,
        max_length,
    )


def details_of(model: Checkpoint, defaults: ModelDefaults, chats: ChatPreparer) -> ModelDetails:
    has = {"tools": chats.call_support(), "thinking": reasoning_form_of(model), "insert": Infill(model).is_supported}
    has["vision"] = not chats.no_images
    filled = vars(defaults.fill(SamplingParams()))
    sampling = {name: filled[name] for name in PRESET_FIELDS if filled[name] is not None}
    return ModelDetails(template_source(model), ["completion", *filter(has.get, has)], defaults.system, sampling)
