"""The part of a layer that treats each token by itself: an MLP, a mixture of experts, or both."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from forerun.loader.spec import LayerSpec, MixtureSpec, StackedExperts
from forerun.models.recorder import Recorder
from forerun.models.weight_loader import Linear, Norm, WeightLoader
from forerun.ops import Experts, Matrix
from forerun.ops.arrays import Array, HostArray, to_float32
from forerun.ops.formats import as_floats, take_outputs


class FeedForward(Protocol):
    matrices: list[Matrix]

    def record(self, recorder: Recorder, x: Array, norm: Norm | None) -> None:
        """It adds its output to the recorder's states, after any norm."""


def load_feed_forward(loader: WeightLoader, layer: LayerSpec) -> FeedForward:
    spec = loader.spec
    if layer.mixture and not layer.mixture.is_beside_mlp:
        return Mixture(loader, layer.mixture)
    mlp = Mlp(loader, [*spec.names.mlp_in, spec.names.mlp_out], spec.intermediate, spec.mlp_bias)
    return MixtureBesideMlp(loader, layer.mixture, mlp) if layer.mixture else mlp


class Mlp:
    def __init__(self, loader: WeightLoader, modules: Sequence[str], inner: int, has_bias: bool = False) -> None:
        """The last of the modules is the down projection."""
        spec, self._inner = loader.spec, inner
        self.first = loader.linear(modules[:-1], [inner] * (1 + spec.gated), spec.hidden, has_bias)
        self.second = loader.linear(modules[-1:], [spec.hidden], inner, has_bias)
        self.matrices = [self.first.matrix, self.second.matrix]

    def record(self, recorder: Recorder, x: Array, norm: Norm | None) -> None:
        recorder.residual(self.activations(recorder, x), self.second, norm)

    def activations(self, recorder: Recorder, x: Array) -> Array:
        spec, program, out = recorder.spec, recorder.program, recorder.buffer("inner", self._inner)
        wide = recorder.linear(x, self.first, "wide", (1 + spec.gated) * self._inner)
        (program.gate if spec.gated else program.activate)(wide, spec.activation, out)
        return out


class Mixture:
    def __init__(self, loader: WeightLoader, mixture: MixtureSpec) -> None:
        spec, names, count = loader.spec, loader.spec.names, mixture.routing.experts
        router = next((name for name in names.routers if loader.has(f"{name}.weight")), names.routers[0])
        rows = [loader.weight(router, count, spec.hidden)]
        if names.shared_expert_gate:  # one more logit
            rows.append(loader.weight(names.shared_expert_gate, 1, spec.hidden))
        bias = loader.vector(f"{router}.bias", count) if mixture.has_biases else None
        self._router = Linear(loader.plan.as_stored.matrix(list(map(as_floats, rows))), bias)
        self._logits = count + len(rows) - 1

        stacked = next((one for one in names.stacked_experts if loader.has(one.gate_and_up)), None)
        pairs = [_expert(loader, mixture, stacked, number) for number in range(count)]
        first, second = ([linear.matrix for linear in part] for part in zip(*pairs, strict=True))
        self.experts = Experts(
            first,
            second,
            mixture.routing._replace(scale=mixture.routing.scale * spec.residual_scale),
            spec.activation,
            loader.vector(names.choice_bias, count) if names.choice_bias else None,
            loader.vector("router.per_expert_scale", count) if mixture.is_beside_mlp else None,
            *(_stacked_biases(part) for part in zip(*pairs, strict=True)),
        )
        shared = [f"{names.shared_expert}.{part}_proj" for part in ("gate", "up", "down")]
        self._shared = Mlp(loader, shared, mixture.shared_intermediate) if mixture.shared_intermediate else None
        self.matrices = [self._router.matrix, *first, *second, *(self._shared.matrices if self._shared else ())]

    def record(self, recorder: Recorder, x: Array, norm: Norm | None) -> None:
        program, count, logits = recorder.program, self.experts.routing.experts, self.route(recorder, x)
        program.mix_experts(x, logits[:, :count], self.experts, recorder.states)
        if self._shared:
            inner = self._shared.activations(recorder, x)
            if self._logits > count:
                program.activate(gate := logits[:, count:], "sigmoid", gate)
                program.multiply(gate, inner)
            recorder.residual(inner, self._shared.second, None)

    def route(self, recorder: Recorder, x: Array) -> Array:
        return recorder.linear(x, self._router, "router logits", self._logits)


class MixtureBesideMlp:
    """Gemma 4's. The router and the experts each read the states through a norm of their own."""

    def __init__(self, loader: WeightLoader, mixture: MixtureSpec, mlp: Mlp) -> None:
        hidden = loader.spec.hidden
        self._mlp, self._mixture = mlp, Mixture(loader, mixture)
        self._router_norm = Norm(loader.vector("router.scale", hidden) * np.float32(hidden**-0.5))
        self._before_experts = loader.norm("pre_feedforward_layernorm_2", hidden)
        self._after_mlp, self._after_experts = (loader.norm(f"post_feedforward_layernorm_{n}", hidden) for n in (1, 2))
        self.matrices = [*mlp.matrices, *self._mixture.matrices]

    def record(self, recorder: Recorder, x: Array, norm: Norm | None) -> None:
        assert norm
        program, mixed = recorder.program, recorder.buffer("mixed")
        total = recorder.linear(self._mlp.activations(recorder, x), self._mlp.second, "dense", recorder.spec.hidden)
        recorder.norm(total, self._after_mlp, total)
        logits = self._mixture.route(recorder, recorder.norm(recorder.states, self._router_norm, mixed))
        program.scale(mixed, 0)
        program.mix_experts(recorder.enter(self._before_experts), logits, self._mixture.experts, mixed)
        program.add(recorder.norm(mixed, self._after_experts, mixed), total)
        program.add(recorder.norm(total, norm, total), recorder.states)


def _expert(
    loader: WeightLoader, mixture: MixtureSpec, stacked: StackedExperts | None, number: int
) -> tuple[Linear, Linear]:
    count, inner, hidden = mixture.routing.experts, mixture.intermediate, loader.spec.hidden
    if stacked is None:
        mlp = Mlp(loader, [name.format(number) for name in loader.spec.names.expert], inner, mixture.has_biases)
        return mlp.first, mlp.second

    def linear(name: str, outputs: int, inputs: int, order: slice | HostArray) -> Linear:
        place = loader.prefix + name, number, (count, outputs, inputs), stacked.transposed
        matrix = loader.matrix(f"{name}.{number}", lambda: [take_outputs(loader.checkpoint.expert(*place), order)])
        bias = to_float32(loader.tensor(f"{name}_bias", count, outputs)[number, order]) if mixture.has_biases else None
        return Linear(matrix, bias)

    order = np.r_[0 : 2 * inner : 2, 1 : 2 * inner : 2] if stacked.interleaved else slice(None)
    return linear(stacked.gate_and_up, 2 * inner, hidden, order), linear(stacked.down, hidden, inner, slice(None))


def _stacked_biases(linears: Sequence[Linear]) -> HostArray | None:
    biases = [one.bias for one in linears if one.bias is not None]
    return np.stack(biases) if biases else None
