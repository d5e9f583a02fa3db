"""Records operators as launches of Triton kernels, fusing each with its neighbour where it can."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from triton import cdiv

from forerun.errors import UnfitForGpuError
from forerun.ops.arrays import HostArray, to_torch
from forerun.ops.base import Activation, Experts, KVStore, Matrix, Program, Routing, Span, StateShape
from forerun.ops.cuda import tiling
from forerun.ops.cuda.kernels import attention, product, rope, routing, rowwise
from forerun.ops.cuda.replay import Grid, Launch, Replayer
from forerun.ops.gpu import Gpu
from forerun.ops.tensors import TensorMatrix, TensorStore


class CudaProgram(Program):
    def __init__(self, gpu: Gpu, uses_cublas: bool) -> None:
        self.device, self._gpu, self._uses_cublas = gpu.device, gpu, uses_cublas
        self._replayer = Replayer(gpu, uses_cublas)
        self._table = self._replayer.table.whole
        self._selected = False
        self._scratches: dict[tuple[Any, ...], Tensor] = {}

    def buffer(self, rows: int, width: int) -> Tensor:
        return torch.empty(rows, width, dtype=torch.float32, device=self.device)

    def embed(self, table: Matrix, out: Tensor, scale: float = 1.0) -> None:
        self._replayer.vocabulary = min(self._replayer.vocabulary, table.outputs)
        self._look_up(table, out, scale, by_position=False)

    def embed_positions(self, table: Matrix, out: Tensor) -> None:
        self._look_up(table, out, 1.0, by_position=True)

    def linear(
        self, x: Tensor, weights: Matrix, out: Tensor, bias: HostArray | None = None, accumulate: bool = False
    ) -> None:
        self._admit(x, out, fit=(x.shape[1], out.shape[1]) == (weights.inputs, weights.outputs))
        staged, added = self._stage(x, weights), None if bias is None else self._constant(bias)
        if self._uses_cublas and not weights.kind:
            sums, transposed = self._scratch("sums", len(x), weights.outputs), weights.tensors[0].T
            widening: Any = {} if staged.dtype == torch.float32 else {"out_dtype": torch.float32}
            self._append(lambda rows: torch.mm(staged[:rows], transposed, **widening, out=sums[:rows]))
            self._map("add" if accumulate else "copy", sums, out, bias=added)
            return
        splits = tiling.product_splits(self._gpu, weights)
        arguments = {"bias": added, "accumulates": accumulate, "splits": splits, "count": self._count}
        if splits > 1:
            rows = min(len(x), tiling.most_rows_in_splits(self._gpu, weights))
            tiles = cdiv(rows, tiling.LEAST_ROWS) * cdiv(weights.outputs, tiling.LEAST_OUTPUTS)
            arguments["partials"] = self._scratch("sums", rows, splits * weights.outputs)
            arguments["arrivals"] = self._scratch("arrivals", 1, tiles, torch.int32)
        self._multiply(staged, weights, out, tiling.product(self._gpu, weights, splits), arguments)

    def rms_norm(self, x: Tensor, weight: HostArray, eps: float, out: Tensor) -> None:
        self._norm(x, weight[None], None, eps, out)

    def layer_norm(self, x: Tensor, weight: HostArray, bias: HostArray, eps: float, out: Tensor) -> None:
        self._norm(x, weight[None], self._constant(bias), eps, out)

    def norm_heads(self, x: Tensor, weights: HostArray, eps: float) -> None:
        self._norm(x, weights, None, eps, x)

    def rotations(
        self, frequencies: HostArray, scale: float, out: Tensor, offset: int = 0, axes: Sequence[int] = ()
    ) -> None:
        """No picture gets here, and text has one position on all axes."""
        if offset:
            _refuse("RoPE at another position")
        self._admit(out, fit=out.shape[1] == 2 * len(frequencies))
        arguments = {"frequencies": self._constant(frequencies), "scale": float(scale), "half": len(frequencies)}
        self._launch(rope.rotations, tiling.whole_rows(len(frequencies)), out=out, table=self._table, **arguments)

    def rope(self, x: Tensor, rotations: Tensor, heads: int, dim: int) -> None:
        self._admit(x, rotations, fit=rotations.shape[1] <= dim and heads * dim <= x.shape[1])
        self._turn_and_cache(x, heads, dim, turns=rotations, half=rotations.shape[1] // 2, turned=heads)

    def attention(
        self,
        qkv: Tensor,
        store: KVStore,
        layer: int,
        scale: float,
        out: Tensor,
        window: int = 0,
        soft_cap: float = 0.0,
        causal: bool = True,
        sinks: HostArray | None = None,
    ) -> None:
        if sinks is not None:
            _refuse("attention sinks")
        assert isinstance(store, TensorStore)
        _, heads, dim, _ = store.shape
        queries = out.shape[1] // dim
        self._admit(qkv, out, fit=qkv.shape[1] == (queries + 2 * heads) * dim and queries % heads == 0)
        self.cache_kv(qkv, store, layer)

        tiles = tiling.Attention(self._gpu, store.shape, queries // heads)
        self._replayer.fit_tiles(tiles.body_height, tiles.tail_height)
        parts = queries * max(len(qkv), tiles.splits * min(len(qkv), tiles.most_rows_in_splits))
        arguments = _layer_of(store, layer) | {"qkv": qkv, "table": self._table, "group": queries // heads, "dim": dim}
        arguments |= {"weighted": self._scratch("weighted", parts, dim), "softmaxes": self._scratch("peaks", parts, 2)}
        arguments |= {"scale": float(scale), "window": window, "cap": float(soft_cap), "causal": causal}
        self._launch(attention.attend_to_bodies, tiles.bodies, **arguments)
        self._launch(attention.attend_to_tails, tiles.tails, out=out, **arguments)

    def cache_kv(self, x: Tensor, store: KVStore, layer: int) -> None:
        assert isinstance(store, TensorStore)
        layers, heads, dim, _ = store.shape
        self._admit(x, fit=x.shape[1] >= 2 * heads * dim and x.shape[1] % dim == 0 and 0 <= layer < layers)
        self._replayer.stores.add(store)
        turning = self._last(rope.turn_and_cache, "x", x)
        fused = {}
        if turning and turning.arguments["dim"] == dim and "cache" not in turning.arguments:
            self._replayer.steps.pop()
            fused = {name: turning.arguments[name] for name in ("turns", "half", "turned")}
        self._turn_and_cache(x, x.shape[1] // dim, dim, **_layer_of(store, layer), **fused)

    def convolve(self, x: Tensor, kernel: HostArray, shifts: Tensor, block: int, out: Tensor) -> None:
        taps, width = kernel.shape
        fits = x.shape[1] == out.shape[1] == width and x is not out and block > 0
        self._admit(x, shifts, out, fit=fits and shifts.shape[1] % taps == 0 and taps * width % shifts.shape[1] == 0)
        sizes = {"taps": taps, "groups": shifts.shape[1] // taps, "period": block, "width": width}
        arguments = {"x": x, "weights": self._constant(kernel), "shifts": shifts, "out": out, "count": self._count}
        self._launch(rowwise.convolve, tiling.columns(width, 1), **arguments, **sizes)

    def gate(self, gate_and_up: Tensor, activation: Activation, out: Tensor) -> None:
        self._admit(gate_and_up, out, fit=gate_and_up.shape[1] == 2 * out.shape[1])
        self._map(activation, gate_and_up, out, is_gated=True)

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> None:
        self._admit(x, out, fit=x.shape[1] == out.shape[1])
        self._map(activation, x, out)

    def mix_experts(self, x: Tensor, router_logits: Tensor, experts: Experts, out: Tensor) -> None:
        first, second, rule, _, *vectors = experts
        if rule != Routing(*rule[:3]) or any(vector is not None for vector in vectors):
            _refuse("this routing of experts")
        is_whole = len(first) == len(second) == router_logits.shape[1] >= rule.chosen
        self._admit(x, router_logits, out, fit=is_whole and x.shape[1] == out.shape[1] == first[0].inputs)
        staged, chosen = self._stage(x, first[0]), rule.chosen
        # A visit is one row's to one of its experts, and has the number row * chosen + rank.
        weights, visits, loads = self._route(router_logits, chosen, rule.normalise, len(x))
        both = self._scratch("gates", len(x) * chosen, first[0].outputs)
        inner = self._staging(len(both), second[0])
        results = self._scratch("results", len(both), out.shape[1])
        routes = {"count": loads, "visits": visits, "capacity": len(x)}
        up, down = (tiling.product(self._gpu, one[0], experts=len(one)) for one in (first, second))
        self._multiply(staged, first[0], both, up, routes | {"others": self._offsets(first), "share": chosen})
        gating = {"width": second[0].inputs, "each": chosen, "is_gated": True, "staged": inner}
        self._map(experts.activation, both, None, **gating)
        self._multiply(inner, second[0], results, down, routes | {"others": self._offsets(second)})
        self._map("mix", results, out, shares=weights, chosen=chosen)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._admit(x)
        self._map("cap", x, x, cap=float(cap))

    def add(self, x: Tensor, out: Tensor, scale: float = 1.0) -> None:
        if scale != 1:
            _refuse("a scaled sum")
        self._admit(x, out, fit=x.shape[1] == out.shape[1])
        self._map("add", x, out)

    def copy(self, x: Tensor, out: Tensor, first: int = 0) -> None:
        self._admit(x, out, fit=0 <= first <= x.shape[1] - out.shape[1])
        self._map("copy", x, out, first=first)

    def select_outputs(self, x: Tensor, out: Tensor) -> None:
        self._admit(x, fit=x.shape[1] == out.shape[1] and not self._selected)
        self._selected = True
        self._admit(out)
        # In place, a row could be overwritten before it is read.
        gathered = self._scratch("gathered", *out.shape) if x.data_ptr() == out.data_ptr() else out
        self._map("select", x, gathered, table=self._table)
        if gathered is not out:
            self._map("copy", gathered, out)

    def linear_heads(self, x: Tensor, weights: Sequence[Matrix], out: Tensor) -> None:
        _refuse("linear_heads")

    def embed_images(self, out: Tensor, part: int = 0) -> None:
        _refuse("embed_images")

    def clamp(self, x: Tensor, low: float, high: float, out: Tensor) -> None:
        _refuse("clamp")

    def short_conv(self, x: Tensor, weights: HostArray, shape: StateShape, layer: int, out: Tensor) -> None:
        _refuse("short_conv")

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, constants: HostArray, shape: StateShape, layer: int, out: Tensor
    ) -> None:
        _refuse("delta_rule")

    def scale_by_position(self, x: Tensor, beta: float, period: int) -> None:
        _refuse("scale_by_position")

    def scale(self, x: Tensor, factor: float) -> None:
        _refuse("scale")

    def multiply(self, x: Tensor, out: Tensor) -> None:
        _refuse("multiply")

    def call(self, function: Callable[[], None]) -> None:
        self._replayer.may_capture = False
        self._append(lambda _: function())

    def run(self, spans: Sequence[Span]) -> None:
        self._replayer.run(spans)

    @property
    def _count(self) -> Callable[[], Tensor]:
        return self._replayer.table.count_of_outputs if self._selected else self._table

    def _admit(self, *buffers: Tensor, fit: bool = True) -> None:
        if not fit:
            raise ValueError("the buffers do not fit the operator")
        if not all(one.device == self.device and one.dtype == torch.float32 and one.is_contiguous() for one in buffers):
            raise ValueError(f"a buffer is not a contiguous float32 tensor on {self.device}")
        limit = "most_outputs" if self._selected else "most_rows"
        setattr(self._replayer, limit, min(getattr(self._replayer, limit), *map(len, buffers)))

    def _append(self, step: Callable[[int], Any]) -> None:
        self._replayer.steps.append((step, self._selected))

    def _launch(self, kernel: Any, shape: Grid, **arguments: Any) -> None:
        overlaps = self._gpu.capability >= (9, 0)  # as kernels/overlap.py describes
        self._append(Launch(kernel, shape, arguments | {"launch_pdl": overlaps}))

    def _last(self, kernel: Any, argument: str, buffer: Tensor) -> Launch | None:
        """The launch before this one, if it is of that kernel and on that buffer."""
        step, on_outputs = self._replayer.steps[-1] if self._replayer.steps else (None, False)
        is_match = isinstance(step, Launch) and step.kernel is kernel and step.arguments.get(argument) is buffer
        return step if isinstance(step, Launch) and is_match and on_outputs == self._selected else None

    def _constant(self, values: HostArray) -> Tensor:
        return to_torch(values).to(self.device, torch.float32, copy=True).contiguous()

    def _scratch(self, use: str, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """All layers share one for each use and shape. It starts as zeros."""
        key = use, rows, width, dtype
        if key not in self._scratches:
            self._scratches[key] = torch.zeros(rows, width, dtype=dtype, device=self.device)
        return self._scratches[key]

    def _staging(self, rows: int, weights: TensorMatrix) -> Tensor:
        """Its padding is never written, and so stays zero."""
        return self._scratch(f"{weights.inputs} inputs", rows, tiling.padded(weights.inputs), weights.input_type)

    def _stage(self, x: Tensor, weights: TensorMatrix) -> Tensor:
        """x as a product reads it. If the kernel before wrote all of x, that writes this too."""
        staged = self._staging(len(x), weights)
        writers = (
            self._last(kernel, "out", x) for kernel in (rowwise.norm, rowwise.map_rows, attention.attend_to_tails)
        )
        writer = next(filter(None, writers), None)
        if writer and "staged" not in writer.arguments and writer.arguments.get("width", x.shape[1]) == x.shape[1]:
            writer.arguments["staged"] = staged
        else:
            self._map("copy", x, None, width=x.shape[1], staged=staged)
        return staged

    def _map(self, kind: str, x: Tensor, out: Tensor | None, **arguments: Any) -> None:
        if kind in ("sigmoid", "swiglu_oai"):
            _refuse(f"the activation {kind}")
        arguments = {"kind": kind, "x": x, "out": out, "count": self._count, "stride": x.shape[1]} | arguments
        width = arguments.setdefault("width", 0 if out is None else out.shape[1])
        self._launch(rowwise.map_rows, tiling.columns(width, arguments.get("each", 1)), **arguments)

    def _norm(self, x: Tensor, weights: HostArray, bias: Tensor | None, eps: float, out: Tensor) -> None:
        heads, width = weights.shape
        self._admit(x, out, fit=heads * width <= x.shape[1] == out.shape[1])
        arguments = {"weights": self._constant(weights), "bias": bias, "eps": float(eps), "count": self._count}
        sizes = {"stride": x.shape[1], "heads": heads, "width": width}
        self._launch(rowwise.norm, tiling.whole_rows(width, heads), x=x, out=out, **arguments, **sizes)

    def _look_up(self, table: TensorMatrix, out: Tensor, scale: float, by_position: bool) -> None:
        self._admit(out, fit=out.shape[1] == table.inputs and not self._selected)
        arguments = {"out": out, "table": self._table, "scale": float(scale), "by_position": by_position}
        self._launch(product.look_up, tiling.look_up(table.inputs), **_described(table), **arguments)

    def _turn_and_cache(self, x: Tensor, heads: int, dim: int, **arguments: Any) -> None:
        sizes = {"stride": x.shape[1], "heads": heads, "dim": dim}
        self._launch(rope.turn_and_cache, tiling.whole_rows(dim, heads), x=x, table=self._table, **sizes, **arguments)

    def _multiply(self, x: Tensor, weights: TensorMatrix, out: Tensor, shape: Grid, arguments: dict[str, Any]) -> None:
        self._launch(product.multiply, shape, x=x, out=out, **_described(weights), **arguments)

    def _route(self, logits: Tensor, chosen: int, normalise: bool, rows: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each visit's weight, each expert's visits, and how many those are."""
        total = logits.shape[1]
        shares, choices = self._scratch("shares", rows, chosen), self._scratch("choices", rows, chosen, torch.int32)
        visits, loads = self._scratch("visits", total, rows, torch.int32), self._scratch("loads", 1, total, torch.int32)
        common = {"choices": choices, "count": self._count, "chosen": chosen}
        scoring = {"logits": logits, "shares": shares, "experts": total, "normalises": normalise}
        self._launch(routing.route, tiling.whole_rows(total), **scoring, **common)
        self._launch(routing.gather, lambda _: ((total,), {}), visits=visits, loads=loads, capacity=rows, **common)
        return shares, visits, loads

    def _offsets(self, matrices: Sequence[TensorMatrix]) -> Tensor:
        """[expert, 3]: how many elements each one's tensors lie after the first one's."""
        if len({(one.outputs, one.inputs, one.kind, one.input_type) for one in matrices}) > 1:
            raise ValueError("the experts differ in their sizes or types")
        offsets = torch.zeros(len(matrices), 3, dtype=torch.int64, device="cpu")
        for expert, matrix in enumerate(matrices):
            for number, (ours, first) in enumerate(zip(matrix.tensors, matrices[0].tensors, strict=True)):
                offsets[expert, number] = (ours.data_ptr() - first.data_ptr()) // first.element_size()
        self._scratches |= {("kept", id(one)): one for matrix in matrices for one in matrix.tensors}
        return offsets.to(self.device)


def _refuse(what: str) -> NoReturn:
    raise UnfitForGpuError(f"there is no Triton kernel for {what}")


def _layer_of(store: TensorStore, layer: int) -> dict[str, Any]:
    return {"cache": lambda: store.data[:, layer], "layers": store.shape.layers, "kv_heads": store.shape.heads}


def _described(matrix: TensorMatrix) -> dict[str, Any]:
    tensors = dict(zip(("weights", "scales", "zeros"), [*matrix.tensors, None, None], strict=False))
    return tensors | {"outputs": matrix.outputs, "inputs": matrix.inputs, "kind": matrix.kind and str(matrix.kind)}
