"""Drafts with any `Head`."""

from dataclasses import dataclass, field, replace

import numpy as np

from forerun.draft import Budget, Draft, DrafterContext, Sequence, Step
from forerun.drafters.heads.base import Head
from forerun.drafters.heads.cache import HeadCache
from forerun.drafters.search.base import TreeDrafter, TreeSearch
from forerun.drafters.search.calibration import HEAD
from forerun.ops.arrays import (
    Array,
    concatenate,
    copy,
    stack,
)
from forerun.tree import ROOT

_MOST_UNREAD = 32  # states wait until a draft needs them, or until they fill a pass


@dataclass
class _Nodes:
    """The nodes that one stage has run for one tree. They follow the text in its cache."""

    states: dict[int, Array]  # what it gave for each, and for ROOT
    places: dict[int, int] = field(default_factory=lambda: {ROOT: ROOT})
    parents: list[int] = field(default_factory=list)
    logits: Array | None = None  # of a parallel head, for every node of this depth


class FeatureDrafter(TreeDrafter):
    """Keeps a head's caches fed with the target's hidden states."""

    caches_prefixes = True
    usual_gain = 0.7

    def __init__(self, head: Head, context: DrafterContext) -> None:
        super().__init__(context, HEAD)
        self._head, self._cache = head, HeadCache(head, context.cache)
        self.taps = head.taps
        self._tokens = None if head.tokens is None else head.tokens.astype(np.int32)

    def most_cached(self, seq: Sequence, cached: int) -> int:
        return self._cache.most_cached(seq, cached)

    def attach(self, seq: Sequence, cached: int) -> None:
        self._cache.open(seq, cached)

    def release(self, seq: Sequence) -> None:
        super().release(seq)
        self._cache.close(seq)

    def forget(self) -> None:
        for stage in self._head.stages:
            stage.cache.forget_idle()

    def observe(self, step: Step) -> None:
        super().observe(step)
        cache, stages = self._cache, self._head.stages
        taps = concatenate([step.taps[tap] for tap in self.taps], 1)
        for advance in step.advances:
            kept = advance.kept if stages else advance.kept[-1:]
            rows = taps[kept[0] : kept[-1] + 1] if kept[-1] - kept[0] < len(kept) else taps[kept]
            cache[advance.seq].add(rows, keeps_earlier=bool(stages))
        seqs = [advance.seq for advance in step.advances if stages]
        # A finished text is read to its end, for the next turn of the conversation.
        finished = [seq for seq in seqs if seq.finish_reason in ("stop", "length")]
        if (behind := [seq for seq in seqs if cache[seq].backlog > _MOST_UNREAD]) or finished:
            cache.read(finished)
            cache.read(behind, but_last=True)


class HeadDrafter(FeatureDrafter):
    def __init__(self, head: Head, context: DrafterContext) -> None:
        super().__init__(head, context)
        self._nodes: dict[Sequence, list[_Nodes]] = {}  # for each stage, or each readout if there is no stage

    def propose(self, seqs: list[Sequence], budgets: list[Budget]) -> list[Draft]:
        try:
            return super().propose(seqs, budgets)
        finally:
            self._nodes = {}

    def _start_trees(self, budgets: dict[Sequence, Budget]) -> dict[Sequence, TreeSearch]:
        head, searches = self._head, {}
        for seq in self._cache.read(list(budgets)) if head.stages else budgets:
            text, budget = self._cache[seq], budgets[seq]
            roots = (
                [states for states in text.given if states is not None]
                if head.stages
                else text.unread * len(head.readouts)
            )
            self._nodes[seq] = [_Nodes({ROOT: states[-1]}) for states in roots]
            if head.depth is not None:
                budget = replace(budget, depth=min(budget.depth, len(roots)))
            searches[seq] = self._new_search(seq, budget, len(budgets))
        return searches

    def _has_room(self, seq: Sequence, nodes: int) -> bool:
        parts = zip(self._head.stages, self._cache[seq].slots, self._nodes[seq], strict=False)
        return not self._head.is_sequential or all(
            stage.cache.reserve(slots, slots.length + len(ran.parents) + nodes) for stage, slots, ran in parts
        )

    def _expand(self, frontiers: dict[Sequence, list[int]]) -> Array:
        head, keys = self._head, [(seq, node) for seq, nodes in frontiers.items() for node in nodes]
        if head.depth is None:  # one stage and one readout serve every depth
            if keys[0][1] == ROOT:
                return head.readouts[0](stack([self._nodes[seq][0].states[ROOT] for seq in frontiers]))
            return head.readouts[0](self._run_nodes(0, keys))
        # The number of the readout that ranks a node's children.
        numbers = {(seq, node): len(self._searches[seq].branch(node)) for seq, node in keys}
        logits: dict[tuple[Sequence, int], Array] = {}
        for number in range(len(head.readouts)):
            if head.is_sequential:
                # A later stage attends to every token of a branch, so it also runs the nodes that it does not rank for.
                self._run_nodes(number, [key for key, own in numbers.items() if own <= number and key[1] != ROOT])
            if keys := [key for key, own in numbers.items() if own == number]:
                logits.update(zip(keys, self._read_out(number, keys), strict=True))
        return stack([logits[key] for key in numbers])

    def _run_nodes(self, number: int, keys: list[tuple[Sequence, int]]) -> Array:
        keys = [(seq, node) for seq, node in keys if number < len(self._nodes[seq])]
        tokens: dict[Sequence, list[int]] = {}
        inputs = []
        for seq, node in keys:
            tree, ran = self._searches[seq].tree, self._nodes[seq][number]
            inputs.append(self._nodes[seq][max(number - 1, 0)].states[tree.parents[node]])
            ran.places[node] = len(ran.parents)
            ran.parents.append(ran.places[tree.parents[node]])
            tokens.setdefault(seq, []).append(tree.tokens[node])
        spans = []
        for seq, new in tokens.items():
            slots, parents = self._cache[seq].slots[number], self._nodes[seq][number].parents
            spans.append(slots.span(new, slots.length + len(parents) - len(new), parents, len(new), seq.position_delta))
        if not spans:
            return None
        outputs = copy(self._head.stages[number].run(spans, stack(inputs)))
        for (seq, node), state in zip(keys, outputs, strict=True):
            self._nodes[seq][number].states[node] = state
        return outputs

    def _read_out(self, number: int, keys: list[tuple[Sequence, int]]) -> list[Array]:
        readout = self._head.readouts[number]
        if self._head.is_sequential:
            logits = readout(stack([self._nodes[seq][number].states[node] for seq, node in keys]))
            return list(copy(logits))  # depths may share a readout
        each = [self._nodes[seq][number] for seq, _ in keys]
        if new := list({id(ran): ran for ran in each if ran.logits is None}.values()):
            for ran, row in zip(new, copy(readout(stack([ran.states[ROOT] for ran in new]))), strict=True):
                ran.logits = row
        return [ran.logits for ran in each if ran.logits is not None]
