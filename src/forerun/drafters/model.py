"""`model:ID`: a small model with the same vocabulary drafts for the large one."""

import itertools
import time
from dataclasses import dataclass, field

from forerun import tree
from forerun.cache import Slots
from forerun.draft import MAX_SEQUENCES, Budget, Draft, Sequence, Setting, Step, Tap
from forerun.drafters._calibration import RankCalibration
from forerun.drafters._growth import GrowingTree
from forerun.errors import DrafterError, OptionError, check_choice
from forerun.models import Checkpoint, Decoder, ForwardPass
from forerun.notices import notice
from forerun.ops import Ranking, Span
from forerun.tree import ROOT

_CANDIDATES = 8  # ranked at each node
_CATCH_UP_ROWS = 256
_ROWS_WITH_ROOT = 16  # a longer backlog gets passes of its own
# Other drafters' guesses run with the root. A row costs a small share of the step that it may save.
_HINT_ROWS = 10
_LEAST_HINT_SCORE = 0.15


def build(argument: str, setting: Setting, *, quantize: str = "int8") -> "ModelDrafter":
    if not argument:
        raise OptionError("the drafter model needs an id or a folder, as in model:HuggingFaceTB/SmolLM2-135M-Instruct")
    int8 = check_choice("model.quantize", quantize, ("int8", "none")) == "int8"
    checkpoint = Checkpoint(argument)
    _check_same_tokens(setting.target.checkpoint, checkpoint)
    return ModelDrafter(Decoder(checkpoint, setting.target.backend, int8), setting)


def _check_same_tokens(target: Checkpoint, draft: Checkpoint) -> None:
    """Either may have more tokens, but an id that both have must mean the same."""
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

    slots: Slots = field(default_factory=Slots)
    offset: int = 0  # above 0 once the text outgrows the draft model's positions
    tokens: list[int] = field(default_factory=list)  # of the expanded nodes, in the order of their slots
    parents: list[int] = field(default_factory=list)
    rankings: dict[int, Ranking] = field(default_factory=dict)  # what each of them, and ROOT, expects next

    @property
    def seen(self) -> int:
        return self.offset + self.slots.length


class ModelDrafter:
    taps: tuple[Tap, ...] = ()
    runs_model = True

    def __init__(self, model: Decoder, setting: Setting) -> None:
        self._model = model
        self._target_vocabulary = setting.target.spec.vocabulary
        self._cache = model.new_cache(setting.kv)
        self._forward = ForwardPass(model, self._cache, MAX_SEQUENCES * (_ROWS_WITH_ROOT + _HINT_ROWS))
        self._calibration = RankCalibration()
        self._states: dict[Sequence, _State] = {}
        self._step_seconds = 0.0

    def attach(self, seq: Sequence, cached: int) -> None:
        self._states[seq] = _State()

    def release(self, seq: Sequence) -> None:
        if state := self._states.pop(seq, None):
            self._cache.release(state.slots, seq.tokens[state.offset :])
        if not self._states and self._cache.pages_in_use:
            self._cache.clear()  # an interrupt lost track of some pages

    def forget(self) -> None:
        self._cache.forget_idle()

    def observe(self, step: Step) -> None:
        for advance in step.advances:
            seq, state = advance.seq, self._states[advance.seq]
            if state.rankings:
                self._keep_accepted(seq, state)
            elif advance.start < seq.prompt_length and not seq.finish_reason:
                self._catch_up(seq, state, advance.start + len(advance.kept))

    def propose(self, seqs: list[Sequence], budgets: list[Budget]) -> list[Draft]:
        trees = {
            seq: GrowingTree(budget, self._worth_checking(budget.hint))
            for seq, budget in zip(seqs, budgets, strict=True)
        }
        slot_of: dict[Sequence, dict[int, int]] = {seq: {ROOT: ROOT} for seq in seqs}  # node -> expanded node
        frontiers = {seq: [ROOT, *range(len(trees[seq].tokens))] for seq in seqs}
        trees = {seq: trees[seq] for seq in seqs if self._make_room(seq, self._states[seq], len(trees[seq].tokens))}
        frontiers = {seq: frontiers[seq] for seq in trees}
        while frontiers:
            began = time.perf_counter()
            spans = [self._span(seq, trees[seq], nodes, slot_of[seq]) for seq, nodes in frontiers.items()]
            logits = self._forward.run(spans)[:, : self._target_vocabulary]
            rows = iter(range(len(logits)))
            for seq, nodes in frontiers.items():
                self._states[seq].slots.length = len(seq.tokens) - self._states[seq].offset
                for node in nodes:
                    rule = seq.sampler.rule(trees[seq].branch(node))
                    ranking = self._model.backend.rank(logits[next(rows)], rule, _CANDIDATES)
                    self._states[seq].rankings[slot_of[seq][node]] = ranking
                    chances = self._calibration.chances(ranking.scores)
                    trees[seq].add_children(node, ranking.tokens, chances, seq.end_tokens)
            frontiers, gain = self._next_frontiers({seq: trees[seq] for seq in frontiers})
            seconds = time.perf_counter() - began
            self._step_seconds += 0.1 * (seconds - self._step_seconds) if self._step_seconds else seconds
            if gain < budgets[0].rate * self._step_seconds:
                break
        return [trees[seq].draft() if seq in trees else Draft() for seq in seqs]

    def _worth_checking(self, hint: Draft) -> Draft:
        likely = itertools.takewhile(lambda node: hint.scores[node] >= _LEAST_HINT_SCORE, range(len(hint)))
        return hint.select(list(likely)[:_HINT_ROWS])

    def _make_room(self, seq: Sequence, state: _State, nodes: int) -> bool:
        """Get ready to run the root and these nodes, with at most a few tokens before. False if the cache is full."""
        if not self._reserve(seq, state, len(seq.tokens) + nodes):
            return False
        if len(seq.tokens) - state.seen > _ROWS_WITH_ROOT:
            self._catch_up(seq, state, len(seq.tokens) - 1)
        return True

    def _span(self, seq: Sequence, growing: GrowingTree, nodes: list[int], slot_of: dict[int, int]) -> Span:
        state = self._states[seq]
        start, tokens = state.slots.length + len(state.tokens), seq.tokens[state.seen :]  # none once the root has run
        for node in nodes:
            if node != ROOT:
                slot_of[node] = len(state.tokens)
                tokens.append(growing.tokens[node])
                state.tokens.append(growing.tokens[node])
                state.parents.append(slot_of[growing.parents[node]])
        return Span(self._embeddable(tokens), start, state.slots.pages, state.parents, len(nodes))

    def _next_frontiers(self, trees: dict[Sequence, GrowingTree]) -> tuple[dict[Sequence, list[int]], float]:
        frontiers, total_gain = {}, 0.0
        for seq, growing in trees.items():
            state = self._states[seq]
            nodes, gain = growing.frontier()
            if nodes and self._cache.reserve(state.slots, state.slots.length + len(state.tokens) + len(nodes)):
                frontiers[seq] = nodes
                total_gain += gain
        return frontiers, total_gain

    def _keep_accepted(self, seq: Sequence, state: _State) -> None:
        """Keep the expanded nodes that the text went through, and learn from the picks made there."""
        won = seq.tokens[state.seen :]
        path = tree.follow(state.tokens, state.parents, won[:-1])  # the last token is the next root
        for node, token in zip([ROOT, *path], won, strict=False):
            tokens, scores = state.rankings[node]
            self._calibration.learn(scores, tokens.index(token) if token in tokens else None)
        self._cache.commit(state.slots, state.slots.length, path)
        state.tokens, state.parents, state.rankings = [], [], {}

    def _catch_up(self, seq: Sequence, state: _State, end: int) -> None:
        if not self._reserve(seq, state, len(seq.tokens)):
            return
        while state.seen < end:
            tokens = self._embeddable(seq.tokens[state.seen : min(end, state.seen + _CATCH_UP_ROWS)])
            self._forward.run([Span(tokens, state.slots.length, state.slots.pages)])
            state.slots.length += len(tokens)
        self._cache.share(state.slots, seq.tokens[state.offset :])

    def _reserve(self, seq: Sequence, state: _State, end: int) -> bool:
        """Slots up to position `end`. Past the draft model's last position, it starts again from half a window back."""
        window = self._model.spec.max_positions
        if len(seq.tokens) - state.offset > window:
            if state.offset == 0:
                notice(f"the text is longer than the draft model's {window} positions, so it drafts from the end of it")
            self._cache.release(state.slots)
            state.offset = len(seq.tokens) - (window + 1) // 2
        if not state.slots.pages:
            state.slots = self._cache.open(seq.tokens[state.offset : -1], end - state.offset) or state.slots
        return self._cache.reserve(state.slots, end - state.offset)

    def _embeddable(self, tokens: list[int]) -> list[int]:
        """The target may use ids that this model lacks. Any stand-in is safe, as it only affects guesses."""
        return [token if token < self._model.spec.vocabulary else 0 for token in tokens]
