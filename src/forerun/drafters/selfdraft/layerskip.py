"""`layerskip[:LAYER]`: the target's first layers and its head draft, and its pass goes on from where they stopped."""

from dataclasses import replace

from forerun import tree
from forerun.draft import MAX_SEQUENCES, BaseDrafter, Budget, Draft, DrafterContext, Resume, Sequence, Tap
from forerun.drafters.method import Options
from forerun.drafters.search.base import TreeDrafter, TreeSearch
from forerun.drafters.search.best_first import BestFirstTree
from forerun.drafters.search.calibration import HEAD
from forerun.drafters.selfdraft.early_exit import agreements, likely_speedup
from forerun.errors import DrafterError, OptionError
from forerun.models import Decoder
from forerun.ops.arrays import Array, copy, stack
from forerun.tree import ROOT
from forerun.utils.log import notice

_MOST_LAYERS_TRIED = 8
_LEAST_HOPE = 0.9  # with a likely speed-up below this, `auto` does not even try


def build(argument: str, context: DrafterContext, options: Options) -> BaseDrafter:
    target, name = context.target.decoder, context.target.checkpoint.name
    if target is None:
        raise DrafterError(f"layerskip needs a model that runs natively, and {name} runs on transformers' code")
    if target.spec.state:
        notice(f"layerskip drafts nothing for {name}, whose recurrent state cannot be advanced a few layers at a time")
        return _NoDrafts()
    count = target.spec.layers
    if count < 2:
        raise DrafterError(f"{name} has one layer, so there is none to skip")
    if argument and not (argument.isdecimal() and len(argument) < 9 and 1 <= int(argument) < count):
        raise OptionError(f"layerskip takes the count of layers to draft with, from 1 to {count - 1}, not {argument!r}")
    spread = {max(count * step // (_MOST_LAYERS_TRIED + 2), 1) for step in range(1, _MOST_LAYERS_TRIED + 1)}
    agreed = agreements(target, context.cache, [int(argument)] if argument else sorted(spread))
    speedup, layer = max((likely_speedup(target.spec, layer, share), layer) for layer, share in agreed.items())
    found = f"after {layer} of its {count} layers, {name} has its final token {agreed[layer]:.0%} of the time"
    if speedup <= 1:
        notice(
            f"{found}, which is too seldom to be worth its cost, so only the tree auto is safe from a slowdown; "
            "layerskip needs a model trained for early exit, as by `forerun train layerskip`"
        )
    elif not argument:
        notice(f"drafting with layerskip:{layer}; {found}")
    return LayerSkipDrafter(target, layer, context, is_hopeless=speedup < _LEAST_HOPE)


class _NoDrafts(BaseDrafter):
    def propose(self, seqs: list[Sequence], budgets: list[Budget]) -> list[Draft]:
        return [Draft()] * len(seqs)


def _has_side_branches(budget: Budget) -> bool:
    """A sampled draft has not even leaves."""
    shape = budget.shape or ()
    return len(shape if budget.sampled else set(shape)) > max(tree.depths(shape), default=0)


class LayerSkipDrafter(TreeDrafter):
    def __init__(self, target: Decoder, layer: int, context: DrafterContext, is_hopeless: bool) -> None:
        super().__init__(context, HEAD)
        self._exit, self._cache, self._slots = Tap(layer), context.cache, context.slots
        self._forward = target.bind(context.cache, MAX_SEQUENCES, [self._exit], range(layer))
        self._exit_states: dict[Sequence, list[Array]] = {}  # of the root, and of each node that has run
        self._chains: dict[Sequence, list[int]] = {}
        self._rows: dict[Sequence, int] = {}
        self._has_warned, self.usual_gain = False, 0.0 if is_hopeless else None

    def propose(self, seqs: list[Sequence], budgets: list[Budget]) -> list[Draft]:
        drafts = zip(super().propose(seqs, budgets), seqs, strict=True)
        self._rows = {}
        return [
            replace(one, resume=Resume(self._exit.layer, self._chains.pop(seq), stack(self._exit_states.pop(seq))))
            for one, seq in drafts
        ]

    def _start_trees(self, budgets: dict[Sequence, Budget]) -> dict[Sequence, TreeSearch]:
        self._exit_states, self._chains = {seq: [] for seq in budgets}, {seq: [] for seq in budgets}
        if not self._has_warned and any(_has_side_branches(budget) for budget in budgets.values()):
            self._has_warned = True
            notice("layerskip drafts a chain and leaves beside it, so it fills only part of this tree")
        # What has run must be a chain, so that it need not move in the cache.
        self._rows = {seq: budget.rows for seq, budget in budgets.items()}
        return {
            seq: self._new_search(seq, replace(budget, width=1, shape=None), len(budgets))
            if budget.sampled
            else TreeSearch(BestFirstTree(budget, self._prior.child_shares, only_best=True), len(seq.tokens))
            for seq, budget in budgets.items()
        }

    def _has_room(self, seq: Sequence, nodes: int) -> bool:
        rows = len(self._exit_states[seq]) + nodes
        return rows <= self._rows[seq] and self._cache.reserve(self._slots[seq], self._slots[seq].length + rows)

    def _expand(self, frontiers: dict[Sequence, list[int]]) -> Array:
        spans = []
        for seq, [node] in frontiers.items():
            growing, slots = self._searches[seq].tree, self._slots[seq]
            self._chains[seq] = tree.branch(growing.tokens, growing.parents, node)
            token = seq.tokens[-1] if node == ROOT else growing.tokens[node]
            spans.append(slots.span([token], slots.length + len(self._chains[seq]), (), 1, seq.position_delta))
        logits = self._forward.run(spans)
        for seq, state in zip(frontiers, self._forward.taps[self._exit], strict=False):
            self._exit_states[seq].append(copy(state))
        return logits
