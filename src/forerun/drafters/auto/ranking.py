"""The drafters that might serve a target, in order of preference and by what they are likely to be worth."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from forerun.drafters.auto.known import known_for, stored_copy
from forerun.drafters.heads.cut_vocabulary import USUAL_SIZE
from forerun.drafters.method import WeightOptions
from forerun.loader import Checkpoint
from forerun.loader.spec import ModelSpec
from forerun.ops import Backend, WeightFormat

METHODS = ("suffix", "recycle", "model", "mtp", "eagle", "dflash")

# How often each kind's first draft token is usually right.
_ACCEPTANCE = {"mtp": 0.75, "head": 0.7, "sibling": 0.75, "general": 0.6, "copy": 0.9}
_ROW_COST = 0.03  # of a pass, for each draft token that it checks
_NEW_EXPERTS = 0.4  # the share of a draft token's experts that no other row of the pass has chosen
_DEAR_ROW = 0.15  # of a pass
_LEAST_SPEEDUP = {"sibling": 1.1, "general": 1.25}  # a stranger's download should promise more
_CLEAR_LEAD = 1.25  # by which a later candidate overtakes one that is preferred
_LEAST_FOR_A_COPY = 1e9  # parameters; below that, a step of the copy is not much cheaper than a pass
_COPY_BYTES, _COPY_SHARE = 0.65, 0.25  # for each parameter, and the most of the free memory that it may take


class Target(Protocol):
    """A model, which need not be loaded."""

    @property
    def checkpoint(self) -> Checkpoint: ...
    @property
    def spec(self) -> ModelSpec: ...
    @property
    def weight_format(self) -> WeightFormat: ...
    @property
    def backend(self) -> Backend: ...


class Candidate(NamedTuple):
    parts: tuple[str, ...]  # the lookup drafters, and then any that runs a model
    speedup: float = 1.0  # a rough estimate
    is_worthwhile: bool = True
    download_gb: float = 0.0  # that it still needs
    memory_gb: float = 0.0  # of a copy of the target

    @property
    def name(self) -> str:
        return "+".join(self.parts)

    @property
    def repository(self) -> str:
        return self.parts[-1].partition(":")[2]

    @property
    def needs(self) -> str:
        """For the end of a notice."""
        if self.memory_gb:
            return f"; its 4-bit copy takes {self.memory_gb:.1f} GB"
        return f", a download of {self.download_gb:g} GB" if self.download_gb else ""


def lookups(target: Target) -> Candidate:
    """What can always be had. The tokens of `recycle` are seldom likely enough to pay for the experts of a row."""
    has_dear_rows = _cost_of_new_experts(target.spec) > _DEAR_ROW
    return Candidate(("suffix",) if has_dear_rows else ("suffix", "recycle"))


def candidates(target: Target, wanted: WeightOptions | None = None) -> list[Candidate]:
    """Best first. Those that are not worth their cost follow the lookup drafters. `wanted` is for a draft model."""
    found: dict[str, Candidate] = {}
    for one in _with_a_model(target, wanted or WeightOptions()):
        found.setdefault(one.name, one)
    best = max((one.speedup for one in found.values() if one.is_worthwhile), default=0)
    preferred = sorted(found.values(), key=lambda one: one.speedup * _CLEAR_LEAD < best)
    return sorted([*preferred, lookups(target)], key=lambda one: not one.is_worthwhile)


def alternative(target: Target, drafter: str, was_chosen: bool) -> Candidate:
    """To suggest in place of a drafter that does badly. If `auto` chose that, those before it could not be had."""
    worthwhile = [one for one in candidates(target) if one.is_worthwhile]
    names = [one.name for one in worthwhile]
    for one in worthwhile[names.index(drafter) if was_chosen and drafter in names else 0 :]:
        telling = one.parts if one == lookups(target) else one.parts[-1:]  # a model is not worth a second try
        if any(f"+{part}+" not in f"+{drafter}+" for part in telling):
            return one
    return Candidate(("none",))


def _with_a_model(target: Target, wanted: WeightOptions) -> Iterator[Candidate]:
    spec, quantize = target.spec, wanted.quantize
    pass_bytes = spec.active_parameters * target.weight_format.bytes_per_weight

    def candidate(kind: str, part: str, parameters: float, download_gb: float = 0.0) -> Candidate:
        options = wanted if part.startswith("model") else WeightOptions()
        # A small model is loaded in fewer bits than this, but the rest of its step costs about what that saves.
        step_bytes = parameters * (options.weight_format(target.backend) or WeightFormat.FLOAT16).bytes_per_weight
        speedup = _likely_speedup(_ACCEPTANCE[kind], step_bytes / pass_bytes + _cost_of_new_experts(spec))
        return Candidate(("suffix", part), speedup, speedup >= _LEAST_SPEEDUP.get(kind, 1.1), download_gb)

    if _has_mtp(target):
        layer = (spec.active_parameters - spec.vocabulary * spec.hidden) / spec.layers
        yield candidate("mtp", "mtp", layer + min(spec.vocabulary, USUAL_SIZE) * spec.hidden)
    for kind in ("head", "sibling", "general"):
        to_download = []
        for one in known_for(target.checkpoint, kind):
            missing_gb = one.download_gb * (not one.is_downloaded)
            # A copy may be quantised already, so it cannot serve a user who chose the precision.
            if missing_gb and kind == "sibling" and quantize == "auto" and (copy := stored_copy(one)):
                yield candidate(kind, f"model:{copy}", one.parameters * 1e9)
            found = candidate(kind, f"{one.method}:{one.id}", one.parameters * 1e9, missing_gb)
            if kind == "general" and found.speedup < 1:  # it may be larger than the target
                continue
            if kind != "sibling" or not missing_gb:
                yield found
            elif not one.is_stored_only:
                to_download.append(found)
        yield from to_download
    if quantize in ("auto", "int4") and (size := _own_copy_bytes(target)):
        speedup = _likely_speedup(_ACCEPTANCE["copy"], size / pass_bytes)
        yield Candidate((*lookups(target).parts, "model:self"), speedup, memory_gb=size / 1e9)


def _likely_speedup(acceptance: float, step_cost: float) -> float:
    """Of the best chain, as in Leviathan et al. A step costs its share of the bytes that a pass reads."""
    tokens = (sum(acceptance**depth for depth in range(length + 1)) for length in range(1, 9))
    return max(won / (1 + length * (step_cost + _ROW_COST)) for length, won in enumerate(tokens, 1))


def _cost_of_new_experts(spec: ModelSpec) -> float:
    """Of a pass, for each draft token that it checks."""
    return _NEW_EXPERTS * spec.expert_parameters(only_chosen=True) / spec.active_parameters


def _has_mtp(target: Target) -> bool:
    """By its tensors, since many a config promises modules that its files leave out."""
    signs = ["mtp.fc.weight", f"model.layers.{target.spec.layers}.eh_proj.weight"]
    signs += [f"{root}extra_heads.0.input_layernorm.weight" for root in ("model.", "")]
    is_saved = target.checkpoint.files is not None or target.checkpoint.is_gguf
    return is_saved and any(map(target.checkpoint.has, signs))


def _own_copy_bytes(target: Target) -> float | None:
    """The memory that a 4-bit copy would take, if that pays: where reading wide, dense weights sets the pace."""
    if target.backend.is_launch_bound or not target.backend.exact:
        return None
    spec, is_wide = target.spec, not target.weight_format.is_quantized
    is_dense = not spec.mixtures
    size = spec.parameters * _COPY_BYTES
    has_room = size <= _COPY_SHARE * target.backend.free_memory()
    return size if is_wide and is_dense and has_room and spec.parameters >= _LEAST_FOR_A_COPY else None
