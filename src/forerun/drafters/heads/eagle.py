"""EAGLE-1 and 2, which share weights, and EAGLE-3 in its three layouts. docs/heads.md lists them."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from forerun.draft import DrafterContext
from forerun.drafters.heads.base import Head, NativeStage, Recording, project_by, target_projection
from forerun.drafters.heads.drafter import HeadDrafter
from forerun.drafters.heads.eagle_search import BeamDrafter
from forerun.drafters.heads.files import HeadFiles
from forerun.drafters.heads.identity import Identity
from forerun.drafters.method import WeightOptions
from forerun.errors import DrafterError, check_integer
from forerun.loader.families import decoder_spec, text_config
from forerun.loader.families.rope import read_rope
from forerun.loader.spec import DecoderSpec
from forerun.models import Tap
from forerun.models.layers import Layer
from forerun.models.recorder import Recorder
from forerun.models.weight_loader import WeightLoader
from forerun.models.weight_plan import WeightPlan
from forerun.ops import Program
from forerun.ops.arrays import Array

_NEEDED = ("hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
_NOT_OF_THE_LAYER = {"layer_types", "sliding_window", "use_sliding_window", "is_causal", "per_layer_config"}


class _Eagle3(NamedTuple):
    """What the layouts disagree on."""

    first_layer: str
    feature_layers: list[int]  # the target's states that enter these


@dataclass(frozen=True, kw_only=True)
class EagleOptions(WeightOptions):
    """Either of `top_k` and `depth` asks for EAGLE-2's own search, in place of the best-first one."""

    top_k: int | None = None
    depth: int | None = None

    def check(self, method: str) -> None:
        super().check(method)
        if self.top_k is not None:
            check_integer("eagle.top_k", self.top_k, 1, 64)
        if self.depth is not None:
            check_integer("eagle.depth", self.depth, 0, 64)


def build(argument: str, context: DrafterContext, options: EagleOptions) -> HeadDrafter:
    head = load_eagle(argument, context, options.plan(context.target))
    if options.top_k is None and options.depth is None:
        return HeadDrafter(head, context)
    return BeamDrafter(head, context, options.top_k or 10, 7 if options.depth is None else options.depth)


def load_eagle(name: str, context: DrafterContext, plan: WeightPlan) -> Head:
    files = HeadFiles(name, "eagle")
    with files.config_errors():
        kind = files.config.get("speculators_model_type")
        if kind not in (None, "eagle3"):
            raise DrafterError(f"{name} is a speculators head of the type {kind!r}, and only eagle3 is read")
        if files.has("model.fc.weight"):
            files.drop_prefix("model.")
        if not any(tensor.startswith(("fc.", "midlayer.", "layers.")) for tensor in files.names):
            raise DrafterError(f"{name} is no EAGLE head: it has no tensor fc.weight")
        fields = files.config["transformer_layer_config"] if kind else files.config
        spec = _layer_spec(files, fields)
        made_for = files.config["speculators_config"]["verifier"].get("name_or_path") if kind else None
        hidden = files.setting("target_hidden_size", spec.hidden)
        files.check_target(context.target, Identity(made_for, hidden, spec.vocabulary))
        is_third = kind or "draft_vocab_size" in fields or files.has("midlayer.hidden_norm.weight")
        head = (_load_third if is_third else _load_first)(files, spec, context, plan)
        files.check_all_read(harmless=("verifier_norm.weight", "verifier_lm_head.weight"))
        return head


def _layer_spec(files: HeadFiles, fields: dict[str, Any]) -> DecoderSpec:
    """The layer is Llama's whatever family the config names, except that speculators also has Qwen3's."""
    is_qwen3 = fields.get("model_type", "qwen3") == "qwen3" and "speculators_model_type" in files.config
    given = {name: value for name, value in fields.items() if name not in _NOT_OF_THE_LAYER}
    given = {"num_hidden_layers": 1} | given | {name: fields[name] for name in _NEEDED}
    given["model_type"] = "qwen3" if is_qwen3 else "llama"
    turned = given.pop("partial_rotary_factor", None)
    spec, config = decoder_spec(given), text_config(given)
    turned = config.rope_parameters.get("partial_rotary_factor") or turned or 1
    rope = read_rope(config, spec.head_dim, int(spec.head_dim * turned), spec.max_positions)
    types = fields.get("layer_types") or []
    each_layer = (
        one._replace(
            rope=rope, window=files.setting("sliding_window", 0, fields) * (types[n : n + 1] == ["sliding_attention"])
        )
        for n, one in enumerate(spec.each_layer)
    )
    return replace(spec, each_layer=tuple(each_layer), qkv_bias=spec.qkv_bias or files.setting("qkv_bias", False))


def _load_first(files: HeadFiles, spec: DecoderSpec, context: DrafterContext, plan: WeightPlan) -> Head:
    backend = plan.backend
    modules = WeightLoader(files, spec, plan)
    fc = modules.linear(["fc"], [spec.hidden], 2 * spec.hidden, files.setting("bias", True))
    layers = [Layer(modules.under(f"layers.{n}."), n, has_norm=n > 0) for n in range(spec.layers)]

    def project_input(recorder: Recorder, x: Array) -> None:
        recorder.program.linear(x, fc.matrix, recorder.states, fc.bias)

    if files.has("lm_head.weight"):
        projection = project_by(plan, files.tensor("lm_head.weight", spec.vocabulary, spec.hidden))
    else:
        projection = target_projection(context, plan)
    stage = NativeStage(context, spec, layers, project_input, files.embedding_for(context.target, spec.hidden))
    return Head(True, (Tap(context.target.spec.layers, normed=True),), [projection.readout(backend)], [stage])


def _third_layout(files: HeadFiles, layers: int) -> _Eagle3:
    usual, key = [2, layers // 2, layers - 3], "eagle_aux_hidden_state_layer_ids"
    first, entering = (
        "midlayer." if any(name.startswith("midlayer.") for name in files.names) else "layers.0.",
        files.setting(key, []),
    )
    if "speculators_model_type" in files.config:
        return _Eagle3(first, entering or usual)
    leaving = files.setting(key, [], files.setting("eagle_config", {}))  # SpecForge names the layer before
    return _Eagle3(first, [layer + 1 for layer in leaving] or entering or usual)


def _is_on(files: HeadFiles, option: str) -> bool:
    """Some writers put their options inside eagle_config."""
    return bool(files.setting(option, files.setting(option, False), files.setting("eagle_config", {})))


def _load_third(files: HeadFiles, spec: DecoderSpec, context: DrafterContext, plan: WeightPlan) -> Head:
    target, backend, hidden = context.target.spec, context.target.backend, spec.hidden
    layout, modules = _third_layout(files, target.layers), WeightLoader(files, spec, plan)
    if not all(type(layer) is int and 0 <= layer <= target.layers for layer in layout.feature_layers):
        raise DrafterError(
            f"{files.name} reads what enters layers {layout.feature_layers}, and the target has {target.layers}"
        )
    first = modules.under(layout.first_layer)
    layers = [Layer(first, has_norm=False, inputs=2 * hidden)]
    layers += [Layer(modules.under(f"layers.{n}."), n) for n in range(1, spec.layers)]
    both_norms = np.stack([first.norm(name, hidden).weight for name in ("input_layernorm", "hidden_norm")])
    norms_residual = _is_on(files, "norm_before_residual")

    def project_input(recorder: Recorder, x: Array) -> Array:
        if not norms_residual:
            recorder.program.copy(x, recorder.states, first=hidden)
        recorder.program.norm_heads(x, both_norms, spec.norm_eps)
        if norms_residual:
            recorder.program.copy(x, recorder.states, first=hidden)
        return x

    # The logits always come from the normed state. `norm_output` says whether that is also the one fed back.
    norm, feeds_normed = modules.norm("norm", hidden), _is_on(files, "norm_output")
    tokens = files.draft_tokens(target.vocabulary)
    if files.has("lm_head.weight") or "speculators_model_type" not in files.config or hidden != target.hidden:
        size = target.vocabulary if tokens is None else len(tokens)
        projection = project_by(plan, files.tensor("lm_head.weight", size, hidden))
    else:  # speculators then takes the target's rows
        projection = target_projection(context, plan, tokens)
    readout = projection.readout(backend, None if feeds_normed else norm, spec.norm_eps)
    embedding = files.embedding_for(context.target, spec.hidden)
    stage = NativeStage(context, spec, layers, project_input, embedding, norm if feeds_normed else None)
    fuse = _fuse(files, modules, len(layout.feature_layers), target.hidden)
    return Head(True, tuple(map(Tap, layout.feature_layers)), [readout], [stage], fuse, tokens)


def _fuse(files: HeadFiles, modules: WeightLoader, count: int, width: int) -> Recording:
    spec = modules.spec
    fc = modules.linear(["fc"], [spec.hidden], count * width, has_bias=False)
    norms = []  # each is [parts, the width of one]
    if _is_on(files, "norm_before_fc"):
        norms.append(modules.norm("input_norm", count * width).weight[None])
    if _is_on(files, "fc_norm"):
        norms.append(np.stack([modules.norm(f"fc_norm.{n}", width).weight for n in range(count)]))

    def record(program: Program, x: Array) -> Array:
        for weights in norms:
            program.norm_heads(x, weights, spec.norm_eps)
        program.linear(x, fc.matrix, feature := program.buffer(len(x), spec.hidden))
        return feature

    return Recording(modules.backend, record)
