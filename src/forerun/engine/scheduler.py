"""Decides which sequences are in the next pass, and gives them room in the cache."""

from collections import deque
from dataclasses import dataclass, field

from forerun.cache import KVCache, Slots
from forerun.draft import MAX_SEQUENCES, Draft, Drafter
from forerun.ops import Span
from forerun.sequence import Sequence

PROMPT_ROWS = 256  # in one pass: enough to run at full speed, few enough not to stall the others for long


@dataclass
class Work:
    """One sequence's rows in a pass: committed tokens that the cache lacks, and then a draft."""

    seq: Sequence
    slots: Slots
    end: int  # the committed rows stop here
    draft: Draft = field(default_factory=Draft)

    @property
    def samples(self) -> bool:
        return self.end == len(self.seq.tokens)

    @property
    def is_decoding(self) -> bool:
        return self.samples and self.seq.generated > 0 and self.end - self.slots.length == 1

    @property
    def sampled_rows(self) -> int:
        return 1 + len(self.draft) if self.samples else 0

    def span(self, all_logits: bool) -> Span:
        tokens = [*self.seq.tokens[self.slots.length : self.end], *self.draft.tokens]
        outputs = len(tokens) if all_logits else self.sampled_rows
        return Span(tokens, self.slots.length, self.slots.pages, self.draft.parents, outputs)


class Scheduler:
    """First come, first served. When the cache is full, the youngest sequence gives way and is computed again later."""

    def __init__(self, cache: KVCache, drafter: Drafter | None, prompt_rows: int = PROMPT_ROWS) -> None:
        self.cache = cache
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, Slots] = {}  # oldest first
        self._drafter = drafter
        self._prompt_rows = prompt_rows

    def schedule(self) -> list[Work]:
        for seq in list(self.running):
            while seq in self.running and not self.cache.reserve(self.running[seq], len(seq.tokens)):
                self._preempt_youngest()
        self._admit()
        work = []
        prompt_rows = self._prompt_rows
        for seq, slots in self.running.items():
            rows = len(seq.tokens) - slots.length
            if rows > 1:
                rows = min(rows, prompt_rows)
                prompt_rows -= rows
            if rows:
                work.append(Work(seq, slots, slots.length + rows))
        return work

    def retire_finished(self) -> None:
        for seq in [seq for seq in self.running if seq.finish_reason]:
            self._release(seq)
        if any(seq.finish_reason for seq in self.waiting):
            self.waiting = deque(seq for seq in self.waiting if not seq.finish_reason)

    def restart(self) -> None:
        """Forget all cached state, after a step that broke off. The sequences hold verified tokens only."""
        interrupted, self.running = list(self.running), {}
        self.waiting.extendleft(seq for seq in reversed(interrupted) if seq not in self.waiting)
        self.cache.clear()
        if self._drafter:
            for seq in interrupted:
                self._drafter.release(seq)

    def _admit(self) -> None:
        owed = sum(len(seq.tokens) - slots.length - 1 for seq, slots in self.running.items())
        while self.waiting and len(self.running) < MAX_SEQUENCES and owed < self._prompt_rows:
            seq = self.waiting[0]
            slots = self.cache.open(seq.tokens[:-1], len(seq.tokens))  # the last token must run, for its logits
            if slots is None:
                break
            if not seq.generated:
                seq.stats.cached_tokens = slots.length
            self.running[seq] = slots
            self.waiting.popleft()
            owed += len(seq.tokens) - slots.length - 1
            if self._drafter:
                self._drafter.attach(seq, slots.length)

    def _preempt_youngest(self) -> None:
        seq = next(reversed(self.running))
        self.waiting.appendleft(seq)
        self._release(seq)

    def _release(self, seq: Sequence) -> None:
        self.cache.release(self.running.pop(seq), seq.tokens)
        if self._drafter:
            self._drafter.release(seq)
