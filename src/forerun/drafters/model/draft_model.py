"""Drafts with a whole model that has a cache of its own."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from forerun import tree
from forerun.cache import BlockTable
from forerun.draft import MAX_SEQUENCES, MAX_TREE_ROWS, Budget, DrafterContext, Sequence, Step
from forerun.drafters.model.expanded import Expanded, Nodes
from forerun.drafters.model.window import choose_start, useful_window
from forerun.drafters.search.base import TreeDrafter, TreeSearch
from forerun.drafters.search.calibration import SIBLING, Prior
from forerun.models import Model
from forerun.ops import Span
from forerun.ops.arrays import Array
from forerun.utils.log import notice

_CATCH_UP_ROWS = 256
_IDLE_ROWS_FOR_A_THREAD = 8  # in one read that a request may have to wait for
_ROWS_WITH_ROOT = 16  # a longer backlog gets passes of its own


@dataclass
class DraftState:
    """The draft model's cache for one sequence: tokens[offset:] so far, then the last tree's expanded nodes."""

    seq: Sequence
    tokens: list[int]  # the text, in the draft model's ids
    slots: BlockTable
    new_from: int  # the target had the text before this in its cache
    offset: int = 0
    cached_from: dict[int, int] = field(default_factory=dict)  # tokens, for each offset that has been considered
    trunk: int = 0  # the tokens that the tree follows
    has_tree: bool = False
    expanded: Expanded = field(default_factory=Expanded)

    @property
    def seen(self) -> int:
        return self.offset + self.slots.length


class ModelDrafter(TreeDrafter):
    caches_prefixes = True

    def __init__(
        self, model: Model, context: DrafterContext, window: int | None = None, prior: Prior = SIBLING
    ) -> None:
        super().__init__(context, prior)
        self._model, self._backend = model, model.backend
        self._target_vocabulary = context.target.spec.vocabulary
        self._cache = model.new_cache(context.kv, "drafter")
        self._forward = model.bind(self._cache, MAX_SEQUENCES * _ROWS_WITH_ROOT + MAX_TREE_ROWS)
        self._window = min(window or useful_window(model, self._cache), model.spec.max_positions)
        self._states: dict[Sequence, DraftState] = {}
        self._reading_seconds, self._tokens_read = 0.0, 1.0
        self._has_warned = False
        self._spare_seconds = context.spare_seconds

    def attach(self, seq: Sequence, cached: int) -> None:
        tokens, slots = self._text_of(seq), BlockTable(salt=seq.params.cache_salt)
        self._states[seq] = DraftState(seq, tokens, slots, cached * len(tokens) // len(seq.tokens))

    def release(self, seq: Sequence) -> None:
        super().release(seq)
        if state := self._states.pop(seq, None):
            if not state.slots.length:  # an estimate that keeps it from reading fades, or it could never be corrected
                self._reading_seconds *= 0.97
            self._cache.release(state.slots, state.tokens[state.offset :])
        if not self._states and self._cache.pages_in_use:
            self._cache.clear()  # an interrupt lost track of some pages

    def forget(self) -> None:
        self._cache.forget_idle()

    def read_prompts(self, seqs: list[Sequence]) -> bool:
        has_more = False
        for seq in seqs:
            state, end = self._states[seq], len(self._states[seq].tokens) - 1
            if seq.generates:
                self._catch_up(state, end)
            elif self._reserve(state):
                rows = min(_IDLE_ROWS_FOR_A_THREAD * self._backend.threads, _CATCH_UP_ROWS)
                self._catch_up(state, min(end, state.seen + rows))
                has_more |= state.seen < end
        return has_more

    def catch_up_seconds(self, seqs: list[Sequence], spare_seconds: float) -> float:
        skipped = (self._backlog(self._states[seq], spare_seconds) - 2 for seq in seqs)  # a step may leave two unread
        return sum(max(tokens, 0) for tokens in skipped) * self._reading_seconds / self._tokens_read

    def observe(self, step: Step) -> None:
        super().observe(step)
        for advance in step.advances:
            if (state := self._states[advance.seq]).has_tree:
                self._keep_accepted(state)

    def _text_of(self, seq: Sequence) -> list[int]:
        """A list that grows with the sequence. A draft needs no eyes, so pictures are left out."""
        return seq.text_tokens

    def _start_trees(self, budgets: dict[Sequence, Budget]) -> dict[Sequence, TreeSearch]:
        ready = [seq for seq in budgets if self._make_room(self._states[seq])]
        return {seq: self._new_search(seq, budgets[seq], len(budgets)) for seq in ready}

    def _expand(self, frontiers: dict[Sequence, list[int]]) -> Array:
        logits = self._run({seq: (self._searches[seq].tree, nodes) for seq, nodes in frontiers.items()})
        return logits[:, : self._target_vocabulary]

    def _run(self, frontiers: Mapping[Sequence, tuple[Nodes, list[int]]]) -> Array:
        """The logits after these nodes of each tree."""
        logits = self._forward.run([self._span(self._states[seq], *nodes) for seq, nodes in frontiers.items()])
        for seq in frontiers:
            state = self._states[seq]
            state.slots.length, state.has_tree = state.trunk - state.offset, True
        return logits

    def _has_room(self, seq: Sequence, nodes: int) -> bool:
        state = self._states[seq]
        return self._cache.reserve(state.slots, state.slots.length + len(state.expanded.tokens) + nodes)

    def _make_room(self, state: DraftState) -> bool:
        """Get ready to run the root, with at most a few tokens before it. False if the cache is full."""
        if not self._reserve(state):
            return False
        if len(state.tokens) - state.seen > _ROWS_WITH_ROOT:
            self._catch_up(state, len(state.tokens) - 1)
        state.trunk = len(state.tokens)
        return True

    def _span(self, state: DraftState, growing: Nodes, nodes: list[int]) -> Span:
        start = state.slots.length + len(state.expanded.tokens)
        unread = state.tokens[state.seen : state.trunk]  # none once the root has run
        tokens = unread + state.expanded.add(growing, nodes)
        return state.slots.span(self._embeddable(tokens), start, state.expanded.parents, len(nodes))

    def _keep_accepted(self, state: DraftState) -> None:
        """Keep the expanded nodes that the text went through. Its last token is the next root."""
        path = tree.follow(state.expanded.tokens, state.expanded.parents, state.tokens[state.seen : -1])
        self._cache.commit(state.slots, state.slots.length, path)
        state.expanded, state.has_tree = Expanded(), False

    def _rewind(self, state: DraftState, length: int) -> None:
        """Forget what it has read after this many tokens."""
        if length < state.seen:
            state.expanded, state.has_tree = Expanded(), False
            state.slots = self._cache.rewind(state.slots, state.tokens[state.offset : length])
            state.offset = min(state.offset, length)

    def _catch_up(self, state: DraftState, end: int) -> None:
        if not self._reserve(state):
            return
        while state.seen < end:
            tokens = self._embeddable(state.tokens[state.seen : min(end, state.seen + _CATCH_UP_ROWS)])
            began = self._clock()
            self._forward.run([state.slots.span(tokens, state.slots.length)])
            # A short read costs a whole step, which says little of a long one.
            if len(tokens) >= _ROWS_WITH_ROOT and state.seq.generates:
                self._backend.wait()
                self._reading_seconds = 0.7 * self._reading_seconds + self._clock() - began
                self._tokens_read = 0.7 * self._tokens_read + len(tokens)
            state.slots.length += len(tokens)
        self._cache.share(state.slots, state.tokens[state.offset :])

    def _reserve(self, state: DraftState) -> bool:
        """Slots for the whole text. When that outgrows the window, it starts again further on."""
        end = len(state.tokens)
        if not self._goes_on(state):
            if end > self._most_tokens and self._window >= self._most_tokens and not self._has_warned:
                self._has_warned = True
                positions = f"the draft model's {self._most_tokens} positions"
                notice(f"the text is longer than {positions}, so it drafts from the end of it")
            self._cache.release(state.slots)
            state.offset = self._start(state, self._spare_seconds(state.seq))
            tokens, shared = state.tokens[state.offset : -1], max(state.seq.shared_length - state.offset, 0)
            state.slots = self._cache.open(tokens, end - state.offset, state.slots.salt, shared=shared) or state.slots
        return self._cache.reserve(state.slots, end - state.offset)

    @functools.cached_property
    def _most_tokens(self) -> int:
        return min(self._model.spec.max_positions, self._cache.longest(self._cache.pages))

    def _goes_on(self, state: DraftState) -> bool:
        return bool(state.slots.pages) and len(state.tokens) - state.offset <= min(self._window, self._most_tokens)

    def _backlog(self, state: DraftState, spare_seconds: float) -> int:
        if self._goes_on(state):
            return len(state.tokens) - state.seen
        return self._unread(state, self._start(state, spare_seconds))

    def _start(self, state: DraftState, spare_seconds: float) -> int:
        affordable = spare_seconds * self._tokens_read / max(self._reading_seconds, 1e-9)
        window, unread = min(self._window, self._most_tokens), functools.partial(self._unread, state)
        return choose_start(len(state.tokens), state.seq.room, window, state.new_from, affordable, unread)

    def _unread(self, state: DraftState, start: int) -> int:
        if start not in state.cached_from:
            state.cached_from[start] = self._cache.known(state.tokens[start:-1], state.slots.salt)
        return len(state.tokens) - start - state.cached_from[start]

    def _embeddable(self, tokens: list[int]) -> list[int]:
        """The target may use ids that this model lacks. Any stand-in is safe, as it only affects draft tokens."""
        return [token if token < self._model.spec.vocabulary else 0 for token in tokens]
