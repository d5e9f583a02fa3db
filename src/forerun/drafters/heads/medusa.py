"""Medusa: for each depth, residual blocks and a projection. docs/heads.md lists the layouts."""

from typing import NamedTuple

from forerun.draft import DrafterContext
from forerun.drafters.heads.base import Head, Projection, Recording, RowMap, project_by, target_projection
from forerun.drafters.heads.drafter import HeadDrafter
from forerun.drafters.heads.files import HeadFiles
from forerun.drafters.heads.identity import Identity
from forerun.drafters.method import WeightOptions
from forerun.errors import DrafterError
from forerun.models import Tap
from forerun.models.weight_loader import Linear
from forerun.models.weight_plan import WeightPlan
from forerun.ops import Backend, Program
from forerun.ops.arrays import Array, HostArray, to_float32


class _Layout(NamedTuple):
    prefix: str
    block: str  # of head k, number j
    is_vllm: bool = False


_LAYOUTS = (
    *(_Layout(prefix, "{k}.{j}.linear") for prefix in ("", "medusa_head.")),
    *(_Layout(prefix, "blocks.{k}.layers.{j}", is_vllm=True) for prefix in ("", "medusa_heads.")),
)


def build(argument: str, context: DrafterContext, options: WeightOptions) -> HeadDrafter:
    return HeadDrafter(load_medusa(argument, context, options.plan(context.target)), context)


def load_medusa(name: str, context: DrafterContext, plan: WeightPlan) -> Head:
    files = HeadFiles(name, "medusa")
    with files.config_errors():
        return _load(files, context, plan)


def _load(files: HeadFiles, context: DrafterContext, plan: WeightPlan) -> Head:
    target, backend, hidden = context.target, context.target.backend, context.target.spec.hidden
    for layout in _LAYOUTS:
        block = layout.prefix + layout.block
        if heads := files.count(block.format(k="{}", j="[0-9]+")):
            break
    else:
        raise DrafterError(f"{files.name} is no Medusa head: it has no tensor like 0.0.linear.weight")
    config, name = files.config, files.setting("base_model_name_or_path", "")
    files.check_target(target, Identity(name, config.get("hidden_size"), config.get("vocab_size")))
    # Some published configs count fewer heads than there are. One that counts more has lost some.
    keys = ("num_heads", "num_hidden_layers") if layout.is_vllm else ("medusa_num_heads", "medusa_num_layers")
    heads = max(heads, files.setting(keys[0], 0))
    depth = max(files.count(block.format(k="[0-9]+", j="{}")), files.setting(keys[1], 0))
    has_bias = not layout.is_vllm or files.setting("medusa_fc_bias", False)

    def linear(module: str) -> Linear:
        matrix = plan.matrix([files.tensor(f"{module}.weight", hidden, hidden)])
        return Linear(matrix, to_float32(files.tensor(f"{module}.bias", hidden)) if has_bias else None)

    blocks = [[linear(block.format(k=k, j=j)) for j in range(depth)] for k in range(heads)]
    tokens = _token_map(files, layout, target.spec.vocabulary)
    names = [
        layout.prefix + (f"lm_heads.{k}.weight" if layout.is_vllm else f"{k}.{depth}.weight") for k in range(heads)
    ]
    if files.setting("original_lm_head", False) if layout.is_vllm else not any(map(files.has, names)):
        own = next(filter(files.has, [names[0], *([f"{layout.prefix}lm_head.weight"] if layout.is_vllm else [])]), None)
        shared = _projection(files, own, tokens, context, plan) if own else target_projection(context, plan, tokens)
        projections = [shared] * heads
    else:
        projections = [_projection(files, name, tokens, context, plan) for name in names]
    files.check_all_read(layout.prefix)
    readouts = [_readout(backend, *parts) for parts in zip(blocks, projections, strict=True)]
    return Head(False, (Tap(target.spec.layers, normed=True),), readouts, tokens=tokens)


def _token_map(files: HeadFiles, layout: _Layout, vocabulary: int) -> HostArray | None:
    name = f"{layout.prefix}token_map"
    given = files.peek(name)
    size = files.setting("truncated_vocab_size", vocabulary if given is None else given.size)
    if given is None and size == vocabulary:
        return None
    return files.check_tokens(name, files.integers(name, size), vocabulary)


def _projection(
    files: HeadFiles, name: str, tokens: HostArray | None, context: DrafterContext, plan: WeightPlan
) -> Projection:
    spec, given = context.target.spec, files.peek(name)
    if tokens is not None and given is not None and given.shape[:1] == tokens.shape and len(tokens) < spec.vocabulary:
        weights = files.tensor(name, len(tokens), spec.hidden)
    else:
        weights = files.tensor(name, spec.vocabulary, spec.hidden)[slice(None) if tokens is None else tokens]
    return project_by(plan, weights)


def _readout(backend: Backend, blocks: list[Linear], projection: Projection) -> RowMap:
    def record(program: Program, x: Array) -> Array:
        inner = program.buffer(*x.shape)
        for block in blocks:
            program.linear(x, block.matrix, inner, block.bias)
            program.activate(inner, "silu", inner)
            program.add(inner, x)
        return projection.record(program, x)

    return Recording(backend, record)
