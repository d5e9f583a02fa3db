"""Decides which sequences are in the next pass, and gives them room in the cache."""

from collections import Counter, deque
from dataclasses import dataclass, field

from forerun.cache import BlockTable, KVCache
from forerun.draft import MAX_SEQUENCES, MAX_TREE_ROWS, BaseDrafter, Draft
from forerun.engine.encoder_cache import EncoderCache
from forerun.engine.wait_queue import WaitQueue
from forerun.ops import PAGE_SLOTS, Backend, Span
from forerun.sequence import Sequence
from forerun.vision.placeholders import Placeholder, after, positions

PROMPT_ROWS = 256  # in one pass; a GPU also gives them the rows of the trees, when there are none
MAX_PASS_ROWS = PROMPT_ROWS + MAX_SEQUENCES + MAX_TREE_ROWS
_ROWS_FOR_A_THREAD = 16  # the same while replies are under way: enough to keep it busy, and no more
_IDLE_ROWS, _IDLE_ROWS_FOR_A_THREAD = 64, 4  # in a pass that a request may have to wait for: about a draft tree's


@dataclass
class ScheduledSequence:
    """One sequence's rows in a pass: committed tokens that the cache lacks, and then a draft."""

    seq: Sequence
    slots: BlockTable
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
        return 1 + self.draft.rows if self.samples else 0

    def span(self, all_logits: bool, encoder: EncoderCache | None = None) -> Span:
        drafted, parents = self.draft.with_probe()
        tokens = self.seq.tokens[self.slots.length : self.end] + drafted
        all_logits = (all_logits and self.seq.speculates) or self.seq.first_unscored_row is not None
        outputs = len(tokens) if all_logits else self.sampled_rows
        span = self.slots.span(tokens, self.slots.length, parents, outputs)
        if not (self.seq.images and encoder):
            return span
        delta, listed = positions(self.seq.images, span.start, self.end)
        return span._replace(
            position_delta=delta, positions=listed, images=encoder.rows(self.seq, span.start, self.end)
        )


class Scheduler:
    """Requests share the places evenly, and are otherwise served in their order.

    When the batch or the cache is full, the request with the most places gives up its youngest, which goes on later.
    """

    def __init__(
        self,
        cache: KVCache,
        running: dict[Sequence, BlockTable],
        drafter: BaseDrafter | None,
        backend: Backend,
        encoder: EncoderCache | None = None,
    ) -> None:
        self.cache, self.encoder = cache, encoder
        self.waiting = WaitQueue()
        self.cancelled: deque[Sequence] = deque()  # any thread may append, so that no step need search the queue
        self.running = running  # oldest first; drafters may read it
        self.preemptions = 0
        self._drafter = drafter
        self._prompt_rows, self._rows_beside_replies = (
            (MAX_TREE_ROWS, PROMPT_ROWS)
            if backend.is_launch_bound
            else (PROMPT_ROWS, _ROWS_FOR_A_THREAD * backend.threads)
        )
        self._idle_rows = (
            _IDLE_ROWS if backend.is_launch_bound else min(_IDLE_ROWS_FOR_A_THREAD * backend.threads, _IDLE_ROWS)
        )

    def favour_throughput(self) -> None:
        """Nobody watches the replies, so they may wait while prompts take whole passes."""
        self._rows_beside_replies = self._prompt_rows

    def schedule(self) -> list[ScheduledSequence]:
        for seq in list(self.running):
            while seq in self.running and not self.cache.reserve(self.running[seq], len(seq.tokens)):
                self._preempt(self._places())
        self._admit()
        owed = {seq: count for seq, slots in self.running.items() if (count := self._ready_until(seq) - slots.length)}
        rows = dict.fromkeys(owed, 1) | self._share_prompt_rows(owed)
        work = [ScheduledSequence(seq, self.running[seq], self.running[seq].length + rows[seq]) for seq in owed]
        if self.encoder:
            _keep_images_whole(work)
        return [item for item in work if item.end > item.slots.length]

    def schedule_alone(self, seq: Sequence) -> list[ScheduledSequence]:
        """A few rows of a sequence that generates nothing, if nothing else is to be done. Its last token never runs."""
        if self.waiting or any(other is not seq for other in self.running):
            self._drop(seq)
        elif not (seq in self.running or seq.finish_reason) and (opened := self._open(seq)):
            self._start(seq, opened)
        if (slots := self.running.get(seq)) is None or seq.finish_reason or slots.length == len(seq.tokens) - 1:
            return []
        end = min(slots.length + self._idle_rows, len(seq.tokens) - 1, self._ready_until(seq))
        if cut := _whole_image_at(seq, end):
            end = cut.start
        return [ScheduledSequence(seq, slots, end)] if end > slots.length else []

    def drop_prefill(self) -> None:
        """Ends any sequence that generates nothing. What it has computed stays cached."""
        for seq in [seq for seq in self.running if not seq.generates]:
            self._drop(seq)

    def abandon(self, seq: Sequence, in_a_pass: bool) -> None:
        """After a failure while it ran alone. The pages that were shared before are sound, so they stay if they can."""
        seq.finish_reason, slots = "error", self.running.pop(seq, None)
        if slots and not (in_a_pass and slots.state):  # a pass that broke off may have left half of a saved state
            self.cache.release(slots)
        if self.cache.pages_in_use and not self.running:
            self.cache.clear()
        if self._drafter and seq.speculates:
            self._drafter.release(seq)

    def retire_finished(self) -> None:
        for seq in [seq for seq in self.running if seq.finish_reason]:
            self._release(seq)
        while self.cancelled:
            self.waiting.discard(self.cancelled.popleft())

    def restart(self) -> None:
        """Forget all cached state, after a step that broke off. The sequences hold verified tokens only."""
        interrupted = list(self.running)
        self.running.clear()
        for seq in reversed(interrupted):
            self.waiting.put_first(seq)
        self.cache.clear()
        for seq in interrupted:
            if self._drafter and seq.speculates:
                self._drafter.release(seq)

    def _ready_until(self, seq: Sequence) -> int:
        """Rows of a picture wait for the tower."""
        return (
            self.encoder.ready_until(seq, self.running[seq].length) if seq.images and self.encoder else len(seq.tokens)
        )

    def _share_prompt_rows(self, owed: dict[Sequence, int]) -> dict[Sequence, int]:
        """The oldest prompt gets at least half, so that it cannot starve. The shortest come next."""
        prompts = [seq for seq in owed if owed[seq] > 1]
        left = self._prompt_rows if len(prompts) == len(owed) else min(self._prompt_rows, self._rows_beside_replies)
        rows = dict.fromkeys(prompts, 0)
        for turn, seq in enumerate([*prompts[:1], *sorted(prompts, key=owed.__getitem__)]):
            more = min(owed[seq] - rows[seq], left if turn else left // 2)
            rows[seq], left = rows[seq] + more, left - more
        return rows

    def _admit(self) -> None:
        if not self.waiting:
            return
        places = self._places()
        for seq in self.waiting.next_in_turn(MAX_SEQUENCES, places):
            if seq.finish_reason:
                self.waiting.discard(seq)
                continue
            if len(self.running) == MAX_SEQUENCES and not _is_owed_a_place(seq, places):
                break
            if self._can_wait_for_a_page(seq):
                continue
            while (slots := self._open(seq)) is None and _is_owed_a_place(seq, places):
                self._preempt(places)
            if slots is None:
                break
            places[seq.request] += 1
            self._start(seq, slots)

    def _start(self, seq: Sequence, slots: BlockTable) -> None:
        if not seq.generated:
            seq.stats.cached_tokens = slots.length
        self.running[seq] = slots
        self.waiting.take(seq)
        if self._drafter and seq.speculates:
            self._drafter.attach(seq, slots.length)

    def _drop(self, seq: Sequence) -> None:
        seq.finish_reason = seq.finish_reason or "cancelled"
        if seq in self.running:
            self._release(seq)

    def _open(self, seq: Sequence) -> BlockTable | None:
        """The last token must run, for its logits, and so must any whose scores or states are wanted."""
        if len(self.running) == MAX_SEQUENCES:
            return None
        tokens, salt = seq.keys[:-1], seq.params.cache_salt
        most = seq.first_unscored_row
        if seq.speculates and self._drafter:
            most = self._drafter.most_cached(seq, self.cache.known(tokens[:most], salt))
        shared = seq.images[-1].end if seq.images else seq.shared_length  # other questions may follow a picture
        return self.cache.open(tokens, len(seq.tokens), salt, most, shared)

    def _places(self) -> Counter[int]:
        """Of each request."""
        return Counter(seq.request for seq in self.running)

    def _can_wait_for_a_page(self, seq: Sequence) -> bool:
        """Whether a running sequence is about to compute a page of this one's prompt."""
        for other, slots in self.running.items():
            end = (slots.length // PAGE_SLOTS + 1) * PAGE_SLOTS
            if (
                end < len(seq.tokens)
                and other.params.cache_salt == seq.params.cache_salt
                and other.keys[end - PAGE_SLOTS : end] == seq.keys[end - PAGE_SLOTS : end]
                and other.keys[:end] == seq.keys[:end]
            ):
                return seq.first_unscored_row is None
        return False

    def _preempt(self, places: Counter[int]) -> None:
        seq = max(reversed(self.running), key=lambda seq: places[seq.request])
        places[seq.request] -= 1
        self.waiting.put_first(seq)
        self.preemptions += 1
        self._release(seq)

    def _release(self, seq: Sequence) -> None:
        self.cache.release(self.running.pop(seq), seq.keys)
        if self._drafter and seq.speculates:
            self._drafter.release(seq)


def _whole_image_at(seq: Sequence, end: int) -> Placeholder | None:
    """The picture that a pass may not end within, if this end would cut it."""
    return next((one for one in after(seq.images, end)[:1] if one.is_whole and one.start < end), None)


def _keep_images_whole(work: list[ScheduledSequence]) -> None:
    """A pass ends before such a picture. One that begins with it takes all of it, and then no other prompt's rows."""
    for item in work:
        if cut := _whole_image_at(item.seq, item.end):
            item.end = max(cut.start, item.slots.length)
            if item.end == item.slots.length and _is_oldest_prompt(item, work):
                for other in work:
                    other.end = other.end if other.is_decoding else other.slots.length
                item.end = cut.end
                return


def _is_oldest_prompt(item: ScheduledSequence, work: list[ScheduledSequence]) -> bool:
    return item is next(one for one in work if not one.is_decoding)


def _is_owed_a_place(seq: Sequence, places: Counter[int]) -> bool:
    """Whether another request could give up one, and still have as many as its own."""
    return max(places.values(), default=0) > places[seq.request] + 1
