"""Chooses between the decoder and the transformers backend."""

from forerun.errors import ModelError, OptionError, UnfitForGpuError, one_line
from forerun.loader.checkpoint import Checkpoint
from forerun.loader.families import decoder_spec
from forerun.loader.spec import DecoderSpec, Unsupported
from forerun.models.base import Model
from forerun.models.decoder import Decoder
from forerun.models.placement import Offload
from forerun.models.weight_plan import WeightPlan
from forerun.ops import Backend
from forerun.ops.formats import WeightFormat
from forerun.utils.imports import require
from forerun.utils.log import notice


def load_model(
    checkpoint: Checkpoint,
    backend: Backend,
    quantize: WeightFormat | None = None,
    implementation: str = "auto",
    max_model_len: int | None = None,
    offload: Offload | None = None,
    compress: bool = False,
    in_floats: bool = False,
) -> Model:
    name, length = checkpoint.name, max_model_len or checkpoint.spec.max_positions
    if (short := checkpoint.spec.short_positions) and short < length:
        notice(
            f"the RoPE frequencies of {name} are fixed for {length} tokens; "
            f"max_model_len={short} gives those that transformers uses for shorter texts"
        )
    plan = WeightPlan.of(checkpoint, backend, quantize)
    reason = "model_impl is transformers"
    if checkpoint.is_gguf and implementation == "transformers":
        raise OptionError(f"{name} is GGUF, so it runs only natively; leave model_impl as auto")
    if implementation != "transformers":
        try:
            spec = native_spec(checkpoint, length)
            if not backend.has_every_operator and (lacking := _without_gpu_kernels(spec)):
                raise UnfitForGpuError(f"{name} has {lacking}, for which Forerun has no GPU kernels; use device=cpu")
            return Decoder(checkpoint, spec, plan if in_floats else plan.with_int16(spec, compress), offload)
        except Unsupported as unsupported:
            reason = str(unsupported)
    if implementation == "native":
        raise ModelError(f"{name} cannot run natively, because {reason}; leave model_impl as auto")
    if checkpoint.quantization or checkpoint.expert_format:
        raise ModelError(
            f"{name} is already quantised, so it runs only natively, and it cannot because {reason}; "
            "check its config.json, or use its 16-bit checkpoint"
        )
    if backend.has_own_memory:
        raise UnfitForGpuError(f"{name} needs transformers' code, which Forerun runs only on a CPU, because {reason}")
    if offload:
        raise OptionError(f"offload needs a model that runs natively, and {name} cannot, because {reason}")
    require(f"{name} cannot run natively, because {reason}, and so it")
    from forerun.models.transformers_backend import TransformersModel

    notice(f"{name} runs on transformers' code, which is exact only up to rounding, because {reason}")
    return TransformersModel(checkpoint, plan, length)


def native_spec(checkpoint: Checkpoint, length: int) -> DecoderSpec:
    if reason := checkpoint.own_code():
        raise Unsupported(reason)
    try:
        spec = decoder_spec(checkpoint.config, length)
        if any(layer.kv_source == number for number, layer in enumerate(spec.each_layer)):
            raise ValueError("a layer shares its keys and values, and no earlier layer of its type has any")
        return spec
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"the config.json of {checkpoint.name} cannot be run: {one_line(error)}") from error


def _without_gpu_kernels(spec: DecoderSpec) -> str:
    parts = {
        "recurrent layers": spec.state,
        "latent attention": spec.latent,
        "gated attention": spec.gate_width,
        "attention sinks": spec.names.sinks,
        "queries that are scaled by position": spec.query_scaling,
        "per-layer embeddings": spec.per_layer_width,
        "shared keys and values": any(one.kv_source is not None or one.keys_are_values for one in spec.each_layer),
        "scaled layers or logits": spec.names.layer_scalar or (spec.residual_scale, spec.logit_scale) != (1, 1),
        "experts that are chosen by sigmoids": any(one.routing.is_sigmoid for one in spec.mixtures),
    }
    return " and ".join(name for name, is_there in parts.items() if is_there)
