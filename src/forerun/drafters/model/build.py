"""`model:ID`: a small model drafts for the large one. `model:self` is the target's own 4-bit copy."""

from dataclasses import dataclass

from forerun.draft import BaseDrafter, DrafterContext
from forerun.drafters.method import WeightOptions
from forerun.drafters.model.cross_tokenizer.drafter import CrossTokenizerDrafter
from forerun.drafters.model.cross_tokenizer.mapping import TokenMapping
from forerun.drafters.model.draft_model import ModelDrafter
from forerun.drafters.model.own_copy import OwnCopyDrafter
from forerun.drafters.model.pard import ParallelDrafter
from forerun.errors import DrafterError, OptionError, check_integer
from forerun.loader import Checkpoint, open_checkpoint
from forerun.models import Decoder, load_model
from forerun.ops import Backend, WeightFormat, open_backend
from forerun.utils.files import user_path
from forerun.utils.log import notice

_LEAST_BYTES_FOR_A_COPY = 0.75  # of a weight of the target
_CACHED_PARAMETERS = 30e6  # a model of this size may stay in the processor's cache


@dataclass(frozen=True, kw_only=True)
class ModelOptions(WeightOptions):
    device: str | None = None  # by default, the target's
    window: int | None = None  # the most tokens that it sees

    def check(self, method: str) -> None:
        super().check(method)
        if self.window is not None:
            check_integer("model.window", self.window, 2)
        if self.device is not None:
            open_backend(self.device, threads=1)


def build(argument: str, context: DrafterContext, options: ModelOptions) -> BaseDrafter:
    target, quantize, device, window = context.target, options.quantize, options.device, options.window
    backend = target.backend if device is None else open_backend(device, target.backend.threads)
    precision, mapping = options.weight_format(backend), None
    if argument == "self" and not (user_path(argument) / "config.json").is_file():
        checkpoint, precision = target.checkpoint, WeightFormat.INT4 if quantize == "auto" else precision
        if (own := target.weight_format).bytes_per_weight < _LEAST_BYTES_FOR_A_COPY:
            raise OptionError(f"model:self is no faster than a target that is already in {own}; use the drafter auto")
        if device is None and precision in (None, target.weight_format) and not target.offloaded_layers:
            notice("model:self is no narrower than the target, so it gains nothing; leave model.quantize unset")
        if target.decoder and device is None and window is None:
            copy = Decoder(checkpoint, target.decoder.spec, target.plan._replace(convert_to=precision))
            return OwnCopyDrafter(copy, context)
    else:
        checkpoint = open_checkpoint(argument, context.trusts_code)
        if quantize == "auto" and _waits_for_memory(checkpoint, backend):
            precision = WeightFormat.Q5_0  # its draft tokens are nearly those of int8, from fewer bytes
        if not _have_same_tokens(target.checkpoint, checkpoint):
            mapping = TokenMapping(target.checkpoint, checkpoint)
    if checkpoint.quantization and quantize not in ("auto", checkpoint.quantization):
        raise OptionError(f"{checkpoint.name} is already in {checkpoint.quantization}; leave model.quantize unset")
    precision, plan = checkpoint.quantization or precision, target.plan
    model = load_model(checkpoint, backend, precision, compress=plan.in_int16, in_floats=not plan.in_int16)
    if model.speculation != "trees":
        raise DrafterError(
            f"{checkpoint.name} cannot draft, because it cannot run trees; "
            "choose one that runs natively, such as HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    if mapping and model.spec.state:
        raise DrafterError(
            f"{checkpoint.name} has recurrent layers, which cannot go back to split a word again, so it drafts only "
            "for a target with its own tokenizer"
        )
    mask = checkpoint.config.get("pard_token")
    if mapping:
        if mask is not None:
            notice(f"{checkpoint.name} has another tokenizer, so it drafts token by token and not with its pard_token")
        return CrossTokenizerDrafter(model, mapping, context, window)
    if mask is not None and checkpoint is not target.checkpoint:
        if type(mask) is not int or not 0 <= mask < model.spec.vocabulary:
            raise DrafterError(f"{checkpoint.name} has pard_token={mask!r}, which is none of its tokens")
        return ParallelDrafter(model, mask, context, window)
    return ModelDrafter(model, context, window)


def _waits_for_memory(draft: Checkpoint, backend: Backend) -> bool:
    return backend.multiplies_gguf and draft.spec.usual_parameters > _CACHED_PARAMETERS


def _have_same_tokens(target: Checkpoint, draft: Checkpoint) -> bool:
    """Either may have more tokens, but an id that both have must mean the same."""
    if draft.shares_tokenizer_files(target):
        return True
    both = range(min(len(target.tokenizer), len(draft.tokenizer)))
    pairs = zip(*(map(model.tokenizer.convert_ids_to_tokens, both) for model in (target, draft)), strict=True)
    # GGUF's converter writes SentencePiece's added tokens with plain spaces.
    return all(one == other or (one or "").replace(" ", "▁") == (other or "").replace(" ", "▁") for one, other in pairs)
