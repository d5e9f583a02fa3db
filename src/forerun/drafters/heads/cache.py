"""Keeps a head's caches in step with the text. Only true features stay in them, never a drafted node's."""

from dataclasses import dataclass, field

from forerun.cache import BlockTable, KVCache
from forerun.draft import Sequence
from forerun.drafters.heads.base import Head
from forerun.ops import PAGE_SLOTS, Span
from forerun.ops.arrays import Array, concatenate, copy, split
from forerun.utils.log import notice
from forerun.vision.placeholders import positions

_MOST_ROWS_AGAIN = 64  # that the target computes again, though it has them cached, so that the head sees their states


@dataclass
class HeadState:
    """Slot i of every stage is for the feature at position `first + i`."""

    first: int
    slots: list[BlockTable]
    unread: list[Array] = field(default_factory=list)  # taps side by side, from where the first stage has got to
    # For each stage, the states that it gave and the next has not taken. After `read`, the last is the root's.
    given: list[Array | None] = field(default_factory=list)
    backlog: int = 0  # the rows of `unread`

    def add(self, rows: Array, keeps_earlier: bool) -> None:
        if not keeps_earlier:
            self.unread, self.backlog = [], 0
        self.unread.append(rows)
        self.backlog += len(rows)


class HeadCache:
    def __init__(self, head: Head, targets: KVCache) -> None:
        self._head, self._targets = head, targets
        self._states: dict[Sequence, HeadState] = {}
        self._has_warned = False

    def __getitem__(self, seq: Sequence) -> HeadState:
        return self._states[seq]

    def most_cached(self, seq: Sequence, cached: int) -> int:
        """A cached prefix gives no states. If the head lacks much of it, the head goes without and starts later."""
        cached = min(cached, len(seq.tokens) - 1 - (seq.generated > 0))  # a resumed reply needs a state for its root
        known = self._known(seq, cached)
        if self._targets.layout.state or self._targets.stores.window:  # it cannot go on from just anywhere
            known = self._targets.known(seq.keys[:known], seq.params.cache_salt)
        return known if cached - known <= _MOST_ROWS_AGAIN else cached

    def open(self, seq: Sequence, cached: int) -> None:
        stages, salt = self._head.stages, seq.params.cache_salt
        self._states[seq] = text = HeadState(0, [BlockTable(salt=salt) for _ in stages], given=[None] * len(stages))
        for number, stage in enumerate(stages):
            text.slots[number] = stage.cache.open(self._keys(seq, number)[:cached], cached, salt) or text.slots[number]
        if any(slots.length < cached for slots in text.slots):
            self._start_again(text, cached)

    def close(self, seq: Sequence) -> None:
        if text := self._states.pop(seq, None):
            for number, stage in enumerate(self._head.stages):
                stage.cache.release(text.slots[number], () if text.first else self._keys(seq, number))
        for stage in self._head.stages:
            if not self._states and stage.cache.pages_in_use:
                stage.cache.clear()  # an interrupt lost track of some pages

    def read(self, seqs: list[Sequence], but_last: bool = False) -> list[Sequence]:
        """Runs what is unread through the stages, in one batch. Returns the sequences that had room for it."""
        head, inputs = self._head, {}
        for seq in seqs:
            text = self._states[seq]
            if text.backlog > but_last and self._make_room(text):
                unread = concatenate(text.unread)
                inputs[seq], text.unread = unread[: len(unread) - but_last], [unread[-1:]] if but_last else []
                text.backlog = len(text.unread)
        if inputs and head.fuse:
            features = split(head.fuse(concatenate(list(inputs.values()))), list(map(len, inputs.values())))
            inputs = dict(zip(inputs, features, strict=True))
        for number in range(len(head.stages)):
            self._run_stage(number, inputs if number == 0 or not head.is_sequential else self._take(number, inputs))
        return list(inputs)

    def _run_stage(self, number: int, inputs: dict[Sequence, Array]) -> None:
        if not inputs:
            return
        stage, spans = self._head.stages[number], []
        feeds_another = self._head.is_sequential and number + 1 < len(self._head.stages)
        for seq, states in inputs.items():
            text = self._states[seq]
            slots, start = text.slots[number], text.first + text.slots[number].length + self._lag(number)
            tokens = seq.tokens[start : start + len(states)]
            span = Span(tokens, slots.length, slots.pages, outputs=len(states) if feeds_another else 1)
            if seq.images:  # each feature has the position that it had in the target, counted from the first
                delta, listed = positions(seq.images, text.first + span.start, text.first + span.start + len(states))
                span = span._replace(position_delta=delta, positions=[one - text.first for one in listed])
            spans.append(span)
        outputs = split(copy(stage.run(spans, concatenate(list(inputs.values())))), [one.outputs for one in spans])
        for seq, span, states in zip(inputs, spans, outputs, strict=True):
            text = self._states[seq]
            waiting, slots = text.given[number], text.slots[number]
            text.given[number] = concatenate([waiting, states]) if feeds_another and waiting is not None else states
            stage.cache.commit(slots, slots.length + len(span.tokens))
            if not text.first and slots.length // PAGE_SLOTS > len(slots.shared):
                stage.cache.share(slots, self._keys(seq, number))

    def _take(self, number: int, seqs: dict[Sequence, Array]) -> dict[Sequence, Array]:
        """The states of the stage before, but for the last, whose token may be unknown as yet."""
        taken = {}
        for seq in seqs:
            given = self._states[seq].given
            if (states := given[number - 1]) is not None and len(states) > 1:
                taken[seq], given[number - 1] = states[:-1], states[-1:]
        return taken

    def _make_room(self, text: HeadState) -> bool:
        """In a full cache the head forgets the text so far, and if that is not enough, what it has not read."""
        for dropped in (0, text.backlog):
            rows = text.slots[0].length + text.backlog
            if all(
                stage.cache.reserve(slots, rows) for stage, slots in zip(self._head.stages, text.slots, strict=True)
            ):
                return True
            if not self._has_warned:
                self._has_warned = True
                notice("the head's cache is full, so it drafts from the end of the text; kv_cache_gb raises the limit")
            self._start_again(text, text.first + text.slots[0].length + dropped)
        text.unread, text.backlog = [], 0
        return False

    def _start_again(self, text: HeadState, first: int) -> None:
        for stage, slots in zip(self._head.stages, text.slots, strict=True):
            stage.cache.release(slots)
        text.first, text.given = first, [None] * len(text.slots)

    def _known(self, seq: Sequence, most: int) -> int:
        salt = seq.params.cache_salt
        each = (stage.cache.known(self._keys(seq, n)[:most], salt) for n, stage in enumerate(self._head.stages))
        return min(each, default=most)

    def _lag(self, number: int) -> int:
        """How many places the token that a stage reads is ahead of the feature."""
        return number + 1 if self._head.is_sequential else 0

    def _keys(self, seq: Sequence, number: int) -> list[int]:
        """Texts share a slot if they agree up to its token, so the first slot's key stands for several tokens."""
        lag = self._lag(number)
        if len(seq.tokens) <= lag:
            return []
        return [sum(token << 32 * place for place, token in enumerate(seq.keys[: lag + 1])), *seq.keys[lag + 1 :]]
