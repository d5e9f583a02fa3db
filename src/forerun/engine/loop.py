"""Schedule, propose, forward, verify, commit, observe."""

import itertools
import threading
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from forerun.draft import MAX_SEQUENCES, Advance, BaseDrafter, Step
from forerun.engine.fair_lock import FairLock
from forerun.engine.model_runner import ModelRunner
from forerun.engine.proposals import add_drafts, load_of
from forerun.engine.scheduler import MAX_PASS_ROWS, ScheduledSequence, Scheduler
from forerun.engine.verify import pick_ahead, score_prompt, verify
from forerun.errors import ForerunError
from forerun.models import Model, Pass
from forerun.ops import Pick, Span
from forerun.ops.arrays import Array
from forerun.planner import Planner
from forerun.sequence import Sequence
from forerun.utils import forks
from forerun.utils.log import warn

_LEAST_ENCODING_SECONDS = 0.03
CLOSED = "this LLM is closed; make another"


@dataclass
class _Ticket:
    """A sequence's stats count the steps that it waits through too, which are added up when it next runs."""

    thread: int  # that added it
    seconds: float  # the engine's totals, as far as its stats have them
    drafting: float


class Engine:
    """Any thread may add sequences and step. A step advances all of them."""

    def __init__(
        self,
        target: Model,
        forward: Pass,
        scheduler: Scheduler,
        drafter: BaseDrafter | None,
        planner: Planner,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.scheduler = scheduler
        self.listeners: list[Callable[[Step], None]] = []  # called after each step, outside its time
        self.lock = FairLock()  # held during a step
        self.saturated_passes = 0  # summed over sequences: those in which not even a good drafter would have paid
        self._target = target
        self._forward = forward
        self._runner = ModelRunner(target, forward, scheduler.cache, MAX_PASS_ROWS, drafter.taps if drafter else ())
        self.drafter = drafter
        self._wants_prompt_logits = bool(drafter and drafter.wants_prompt_logits)
        self._planner = planner
        self._clock = clock
        self._seconds = self._drafting = 0.0  # of all steps
        self._last_seconds = 0.0
        self._tickets: WeakKeyDictionary[Sequence, _Ticket] = WeakKeyDictionary()
        self._has_lost_a_step = self._is_closed = False
        forks.watch(self)

    def add(self, seqs: Iterable[Sequence]) -> None:
        """Those of one request. Requests share the places in the batch evenly."""
        seqs = list(seqs)
        with self.lock:
            if self._is_closed:
                raise ForerunError(CLOSED)
            for seq in seqs:
                self._tickets[seq] = _Ticket(threading.get_ident(), self._seconds, self._drafting)
            self.scheduler.waiting.add_request(seqs)

    def run(self, seqs: list[Sequence]) -> Generator[None, None, None]:
        """Yields after each step, until all are finished. Closing it cancels them. One's error waits for the rest."""
        try:
            self.add(seqs)
            for seq in seqs:
                while not seq.finish_reason:
                    self.step()
                    yield
            if error := next((seq.error for seq in seqs if seq.error), None):
                raise error
        finally:
            self.cancel(seqs)

    def cancel(self, seqs: Iterable[Sequence]) -> None:
        """Never waits, since the garbage collector may call it from within a step. That step or the next tidies up."""
        for seq in seqs:
            seq.finish_reason = seq.finish_reason or "cancelled"
            self.scheduler.cancelled.append(seq)
        if self.lock.acquire(blocking=False):
            try:
                self.scheduler.retire_finished()
            finally:
                self.lock.release()

    def forget(self) -> None:
        """Drop all that was kept of finished requests."""
        with self.lock:
            self.scheduler.drop_prefill()
            self.scheduler.retire_finished()
            self.scheduler.cache.forget_idle()
            if self.scheduler.encoder:
                self.scheduler.encoder.forget()
            if self.drafter:
                self.drafter.forget()

    def close(self) -> None:
        """Fails every sequence that it has, after any step under way, and refuses new ones."""
        with self.lock:
            self._is_closed = True
            for seq in (seqs := [*self.scheduler.running, *self.scheduler.waiting]):
                if not seq.finish_reason:
                    seq.fail(ForerunError(CLOSED))
        self.cancel(seqs)

    def after_fork(self) -> None:
        """Other threads' requests go on in the parent alone. So do all that a step of theirs was working on."""
        self._has_lost_a_step |= (was_held := self.lock.drop_other_threads())
        for seq in (*self.scheduler.running, *self.scheduler.waiting):
            if not seq.finish_reason and (was_held or self._tickets[seq].thread != threading.get_ident()):
                seq.fail(ForerunError("the process forked while another thread worked on this reply; ask again"))

    def step(self) -> None:
        with self.lock:
            try:
                if self._has_lost_a_step:
                    self._has_lost_a_step = False
                    self.scheduler.restart()
                self.scheduler.drop_prefill()
                self.scheduler.retire_finished()
                self._step(self._clock(), self.scheduler.schedule())
                self._encode()
                self.scheduler.retire_finished()
            except BaseException:
                self.scheduler.restart()
                raise

    def step_or_fail(self) -> None:
        """For a caller that must go on. A fault in one reply's own processing fails that reply alone anyway."""
        try:
            self.step()
        except Exception as error:
            with self.lock:
                seqs = [seq for seq in self.scheduler.waiting if not seq.finish_reason]  # the step left them all there
                if drafted := [seq for seq in seqs if seq.speculates and self.drafter]:
                    warn("a step failed, so the replies under way go on without drafts", error)
                for seq in drafted:
                    seq.speculates, seq.stats.drafter = False, "none"
                for seq in () if drafted else seqs:
                    seq.fail(error)

    def prefill(self, seq: Sequence) -> bool:
        """One small pass for a sequence that generates nothing: the target's, or once that has it all, a drafter's.

        Returns whether there is more to do. It gives way to any other sequence for good, and its rows stay cached.
        """
        with self.lock:
            work: list[ScheduledSequence] = []
            try:
                self._tickets[seq] = _Ticket(threading.get_ident(), self._seconds, self._drafting)
                if work := self.scheduler.schedule_alone(seq):
                    self._step(self._clock(), work)
                    return True
                drafter = self.drafter if seq.speculates and seq in self.scheduler.running else None
                if drafter and drafter.read_prompts([seq]):
                    return True
                self.scheduler.drop_prefill()
                return False
            except BaseException:
                self.scheduler.abandon(seq, in_a_pass=bool(work))
                raise

    def _encode(self) -> None:
        """The tower gets as much time as the last pass took, so that neither it nor the replies under way stall."""
        if encoder := self.scheduler.encoder:
            began = self._clock()
            encoder.work(self.scheduler.running, max(self._last_seconds, _LEAST_ENCODING_SECONDS))
            self._seconds, self._last_seconds = self._seconds + self._clock() - began, 0.0

    def _step(self, began: float, work: list[ScheduledSequence]) -> None:
        if not work:
            return
        generated = {seq: seq.generated for seq in self.scheduler.running}
        # Before its first draft for a sequence, a drafter may read the prompt.
        is_usual = all(item.is_decoding and item.seq.generated > 1 for item in work)
        scheduled = self._clock()
        if self.drafter:
            self._add_drafts(self.drafter, work, len(generated) + len(self.scheduler.waiting))
        proposed = self._clock()

        spans, load = [item.span(self._wants_prompt_logits, self.scheduler.encoder) for item in work], load_of(work)
        logits, tapped, share, experts_read = self._runner.run(work, spans)
        picks = self._pick_ahead(work, spans, logits) if self._target.backend.verifies_on_device else {}
        self._target.backend.wait()
        passed = self._clock()

        advances = []
        row = output = 0
        for item, span in zip(work, spans, strict=True):
            advances.append(self._advance(item, row, logits[output : output + span.outputs], picks.get(item.seq)))
            row, output = row + len(span.tokens), output + span.outputs
        taps = {tap: states[:row] for tap, states in tapped.items()}
        step = Step(advances, taps)
        committed = self._clock()
        if self.drafter:
            self.drafter.observe(step._replace(advances=[one for one in advances if one.seq.speculates]))
        ended = self._clock()

        self._seconds, self._last_seconds = self._seconds + ended - began, ended - began
        self._drafting += (proposed - scheduled) + (ended - committed)
        for seq, before in generated.items():
            ticket = self._tickets[seq]
            seq.stats.add_time(self._seconds - ticket.seconds, self._drafting - ticket.drafting, is_decoding=before > 0)
            ticket.seconds, ticket.drafting = self._seconds, self._drafting
        if is_usual:
            won = sum(len(one.kept) for one in advances)
            self._planner.observe(load._replace(experts=experts_read), (passed - proposed) / share, won, ended - began)
        for listener in self.listeners:
            listener(step)

    def _add_drafts(self, drafter: BaseDrafter, work: list[ScheduledSequence], sequences: int) -> None:
        load = load_of(work)
        saving = self._planner.likely_saving(min(sequences, MAX_SEQUENCES), load.cached // load.sequences)
        if not saving:
            self.saturated_passes += sum(item.seq.generated > 0 for item in work)
        add_drafts(work, load, saving, drafter, self._planner, self.scheduler.cache)

    def _pick_ahead(
        self, work: list[ScheduledSequence], spans: list[Span], logits: Array
    ) -> dict[Sequence, list[Pick]]:
        ends = zip(work, itertools.accumulate(span.outputs for span in spans), strict=True)
        drafts = {item.seq: (end - item.sampled_rows, item.draft) for item, end in ends if item.samples}
        return pick_ahead(self._target.backend, logits, drafts)

    def _advance(self, item: ScheduledSequence, first_row: int, logits: Array, picks: list[Pick] | None) -> Advance:
        """Verify one sequence's draft, and keep the accepted path in the cache."""
        seq, start = item.seq, item.slots.length
        path: list[int] = []
        root = len(logits) - item.sampled_rows
        probed = len(logits) - len(item.draft.probe or ())
        prompt_logits, logits, probe_logits = logits[:root], logits[root:probed], logits[probed:]
        score_prompt(self._target.backend, seq, start, prompt_logits)
        if item.samples:
            is_first_token = seq.generated == 0
            path = verify(self._target.backend, seq, item.draft, logits, picks)
            if not is_first_token:
                seq.stats.add_pass(item.draft.sources, [item.draft.sources[node] for node in path])
        elif not seq.generates and item.end == len(seq.tokens) - 1:
            seq.finish_reason = seq.finish_reason or "length"
        self.scheduler.cache.commit(item.slots, item.end, path, owed=len(seq.tokens))
        self.scheduler.cache.share(item.slots, seq.keys)
        tree_row = first_row + item.end - start
        kept = [*range(first_row, tree_row), *(tree_row + node for node in path)]
        return Advance(seq, start, kept, item.draft, path, logits, prompt_logits, probe_logits)
