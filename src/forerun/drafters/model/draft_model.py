"""`model:ID`: a small model with the same vocabulary drafts for the large one. `model:self` is its 4-bit copy."""

import functools
import math
from dataclasses import dataclass, field

from forerun import tree
from forerun.cache import BlockTable
from forerun.draft import MAX_SEQUENCES, MAX_TREE_ROWS, BaseDrafter, Budget, DrafterContext, Sequence, Step
from forerun.drafters.method import WeightOptions
from forerun.drafters.model.expanded import Expanded
from forerun.drafters.model.own_copy import OwnCopyDrafter
from forerun.drafters.model.window import choose_start, useful_window
from forerun.drafters.search.base import TreeDrafter, TreeSearch
from forerun.errors import DrafterError, OptionError, check_integer
from forerun.loader import Checkpoint, SavedCheckpoint
from forerun.models import Decoder, Model, load_model
from forerun.ops import PAGE_SLOTS, Span, WeightFormat, open_backend
from forerun.ops.arrays import Array
from forerun.utils.files import user_path
from forerun.utils.log import notice

_CATCH_UP_ROWS = 256
_ROWS_WITH_ROOT = 16  # a longer backlog gets passes of its own


@dataclass(frozen=True, kw_only=True)
class ModelOptions(WeightOptions):
    device: str | None = None  # by default, the target's
    window: int | None = None  # the most tokens that it sees

    def check(self, method: str) -> None:
        super().check(method)
        if self.window is not None:
            check_integer("model.window", self.window, 2)
        if self.device is not None:
            open_backend(self.device, threads=1)


def build(argument: str, context: DrafterContext, options: ModelOptions) -> BaseDrafter:
    target, quantize, device, window = context.target, options.quantize, options.device, options.window
    backend = target.backend if device is None else open_backend(device, target.backend.threads)
    precision = options.weight_format(backend)
    if argument == "self" and not (user_path(argument) / "config.json").is_file():
        checkpoint, precision = target.checkpoint, WeightFormat.INT4 if quantize == "auto" else precision
        if target.weight_format == WeightFormat.INT4:
            raise OptionError("model:self is no faster than a target that is already in int4; use another drafter")
        if device is None and precision in (None, target.weight_format) and not target.offloaded_layers:
            notice("this copy is no narrower than the target, so model:self will not pay; leave model.quantize unset")
        if isinstance(target, Decoder) and device is None and window is None:
            return OwnCopyDrafter(Decoder(checkpoint, target.spec, backend, precision), context)
    else:
        checkpoint = SavedCheckpoint(argument, target.checkpoint.trusts_code)
        _check_same_tokens(target.checkpoint, checkpoint)
    if checkpoint.quantization and quantize not in ("auto", checkpoint.quantization):
        raise OptionError(f"{checkpoint.name} is already in {checkpoint.quantization}; leave model.quantize unset")
    model = load_model(checkpoint, backend, checkpoint.quantization or precision)
    if model.speculation != "trees":
        raise DrafterError(f"{checkpoint.name} cannot draft, because it cannot run trees; choose another draft model")
    return ModelDrafter(model, context, window)


def _check_same_tokens(target: Checkpoint, draft: SavedCheckpoint) -> None:
    """Either may have more tokens, but an id that both have must mean the same."""
    if draft.shares_tokenizer_files(target):
        return
    ours, theirs = ({id_: text for text, id_ in model.tokenizer.get_vocab().items()} for model in (target, draft))
    for id_ in sorted(ours.keys() & theirs.keys()):
        if ours[id_] != theirs[id_]:
            raise DrafterError(
                f"{draft.name} cannot draft for {target.name}: token {id_} is {theirs[id_]!r} in one and "
                f"{ours[id_]!r} in the other; choose a draft model with the target's tokenizer"
            )


@dataclass
class _State:
    """The draft model's cache for one sequence: seq.tokens[offset:] so far, then the last tree's expanded nodes."""

    slots: BlockTable
    new_from: int  # the target had the text before this in its cache
    offset: int = 0
    cached_from: dict[int, int] = field(default_factory=dict)  # tokens, for each offset that has been considered
    has_tree: bool = False
    expanded: Expanded = field(default_factory=Expanded)

    @property
    def seen(self) -> int:
        return self.offset + self.slots.length


class ModelDrafter(TreeDrafter):
    def __init__(self, model: Model, context: DrafterContext, window: int | None = None) -> None:
        super().__init__(context)
        self._model, self._backend = model, model.backend
        self._target_vocabulary = context.target.spec.vocabulary
        self._cache = model.new_cache(context.kv)
        self._forward = model.bind(self._cache, MAX_SEQUENCES * _ROWS_WITH_ROOT + MAX_TREE_ROWS)
        self._window = min(window or useful_window(model, self._cache), model.spec.max_positions)
        self._states: dict[Sequence, _State] = {}
        self._reading_seconds, self._tokens_read = 0.0, 1.0
        self._has_warned = False
        self._is_backed_off, self._spare_seconds = False, math.inf

    def attach(self, seq: Sequence, cached: int) -> None:
        self._states[seq] = _State(BlockTable(salt=seq.params.cache_salt), cached)

    def release(self, seq: Sequence) -> None:
        super().release(seq)
        if state := self._states.pop(seq, None):
            if not state.slots.length:  # an estimate that keeps it from reading fades, or it could never be corrected
                self._reading_seconds *= 0.97
            self._cache.release(state.slots, seq.tokens[state.offset :])
        if not self._states and self._cache.pages_in_use:
            self._cache.clear()  # an interrupt lost track of some pages

    def forget(self) -> None:
        self._cache.forget_idle()

    def back_off(self, is_backed_off: bool) -> None:
        self._is_backed_off = is_backed_off

    def catch_up_seconds(self, seqs: list[Sequence], spare_seconds: float) -> float:
        self._spare_seconds = spare_seconds
        skipped = (self._backlog(seq, self._states[seq]) - 2 for seq in seqs)  # a step may leave two tokens unread
        return sum(max(tokens, 0) for tokens in skipped) * self._reading_seconds / self._tokens_read

    def observe(self, step: Step) -> None:
        super().observe(step)
        for advance in step.advances:
            seq, state = advance.seq, self._states[advance.seq]
            if state.has_tree:
                self._keep_accepted(seq, state)
            elif advance.start < seq.prompt_length and not seq.finish_reason and not self._is_backed_off:
                self._catch_up(seq, state, advance.start + len(advance.kept))

    def _start_trees(self, budgets: dict[Sequence, Budget]) -> dict[Sequence, TreeSearch]:
        searches = {}
        for seq, budget in budgets.items():
            if self._make_room(seq, self._states[seq]):
                searches[seq] = self._new_search(seq, budget, len(budgets))
        return searches

    def _expand(self, frontiers: dict[Sequence, list[int]]) -> Array:
        logits = self._forward.run([self._span(seq, nodes) for seq, nodes in frontiers.items()])
        for seq in frontiers:
            state = self._states[seq]
            state.slots.length, state.has_tree = len(seq.tokens) - state.offset, True
        return logits[:, : self._target_vocabulary]

    def _has_room(self, seq: Sequence, nodes: int) -> bool:
        state = self._states[seq]
        return self._cache.reserve(state.slots, state.slots.length + len(state.expanded.tokens) + nodes)

    def _make_room(self, seq: Sequence, state: _State) -> bool:
        """Get ready to run the root, with at most a few tokens before it. False if the cache is full."""
        if not self._reserve(seq, state, len(seq.tokens)):
            return False
        if len(seq.tokens) - state.seen > _ROWS_WITH_ROOT:
            self._catch_up(seq, state, len(seq.tokens) - 1)
        return True

    def _span(self, seq: Sequence, nodes: list[int]) -> Span:
        state = self._states[seq]
        start = state.slots.length + len(state.expanded.tokens)
        unread = seq.tokens[state.seen :]  # none once the root has run
        tokens = unread + state.expanded.add(self._searches[seq].tree, nodes)
        return Span(self._embeddable(tokens), start, state.slots.pages, state.expanded.parents, len(nodes))

    def _keep_accepted(self, seq: Sequence, state: _State) -> None:
        """Keep the expanded nodes that the text went through. Its last token is the next root."""
        path = tree.follow(state.expanded.tokens, state.expanded.parents, seq.tokens[state.seen : -1])
        self._cache.commit(state.slots, state.slots.length, path)
        state.expanded, state.has_tree = Expanded(), False

    def _catch_up(self, seq: Sequence, state: _State, end: int) -> None:
        if not self._reserve(seq, state, len(seq.tokens)):
            return
        while state.seen < end:
            tokens = self._embeddable(seq.tokens[state.seen : min(end, state.seen + _CATCH_UP_ROWS)])
            began = self._clock()
            self._forward.run([Span(tokens, state.slots.length, state.slots.pages)])
            if len(tokens) >= _ROWS_WITH_ROOT:  # a shorter read costs a whole step, which says little of a long one
                self._backend.wait()
                self._reading_seconds = 0.7 * self._reading_seconds + self._clock() - began
                self._tokens_read = 0.7 * self._tokens_read + len(tokens)
            state.slots.length += len(tokens)
        self._cache.share(state.slots, seq.tokens[state.offset :])

    def _reserve(self, seq: Sequence, state: _State, end: int) -> bool:
        """Slots up to position `end`. When the text outgrows the window, it starts again further on."""
        if not self._goes_on(seq, state):
            if len(seq.tokens) > self._most_tokens and self._window >= self._most_tokens and not self._has_warned:
                self._has_warned = True
                positions = f"the draft model's {self._most_tokens} positions"
                notice(f"the text is longer than {positions}, so it drafts from the end of it")
            self._cache.release(state.slots)
            state.offset = self._start(seq, state)
            opened = self._cache.open(seq.tokens[state.offset : -1], end - state.offset, seq.params.cache_salt)
            state.slots = opened or state.slots
        return self._cache.reserve(state.slots, end - state.offset)

    @property
    def _most_tokens(self) -> int:
        return min(self._model.spec.max_positions, self._cache.pages * PAGE_SLOTS)

    def _goes_on(self, seq: Sequence, state: _State) -> bool:
        return bool(state.slots.pages) and len(seq.tokens) - state.offset <= min(self._window, self._most_tokens)

    def _backlog(self, seq: Sequence, state: _State) -> int:
        if self._goes_on(seq, state):
            return len(seq.tokens) - state.seen
        return self._unread(seq, state, self._start(seq, state))

    def _start(self, seq: Sequence, state: _State) -> int:
        affordable = self._spare_seconds * self._tokens_read / max(self._reading_seconds, 1e-9)
        unread = functools.partial(self._unread, seq, state)
        window, to_come = min(self._window, self._most_tokens), seq.max_length - len(seq.tokens)
        return choose_start(len(seq.tokens), to_come, window, state.new_from, affordable, unread)

    def _unread(self, seq: Sequence, state: _State, start: int) -> int:
        if start not in state.cached_from:
            state.cached_from[start] = self._cache.known(seq.tokens[start:-1], seq.params.cache_salt)
        return len(seq.tokens) - start - state.cached_from[start]

    def _embeddable(self, tokens: list[int]) -> list[int]:
        """The target may use ids that this model lacks. Any stand-in is safe, as it only affects guesses."""
        return [token if token < self._model.spec.vocabulary else 0 for token in tokens]
