"""`jacobi`: speculative Jacobi decoding. What the last pass made of a rejected chain is the next chain."""

import random
from dataclasses import dataclass, field, replace

from forerun import tree
from forerun.draft import MAX_TREE_ROWS, Budget, Draft, DrafterContext, Sequence, Step
from forerun.drafters.lookup.base import DraftBuilder, LookupDrafter
from forerun.drafters.method import Options
from forerun.drafters.selfdraft.window_gain import WindowGain
from forerun.drafters.tenants import Tenants
from forerun.errors import OptionError, check_choice, check_integer
from forerun.ops.arrays import Array, copy
from forerun.sampling.rng import Distribution
from forerun.tree import ROOT, common_length

# Of a constant, the streak, that the draft token came from logits, that it is the same as last time, and its margin.
_WEIGHTS = (-1.5, 0.5, 0.3, 1.0, 0.4)
_MOST_MARGIN = 4.0


@dataclass(frozen=True, kw_only=True)
class JacobiOptions(Options):
    window: int | None = None  # with the root
    init: str = "left"  # what fills a slot that no pass has reached
    row_width: int | None = None  # of an image, in tokens

    def check(self, method: str) -> None:
        check_choice("jacobi.init", self.init, ("left", "above", "random"))
        if self.window is not None:
            check_integer("jacobi.window", self.window, 2, MAX_TREE_ROWS)
        if self.row_width is not None:
            check_integer("jacobi.row_width", self.row_width, 1)
        elif self.init == "above":
            raise OptionError("jacobi.init=above is for images, and needs jacobi.row_width")


def build(argument: str, context: DrafterContext, options: JacobiOptions) -> "JacobiDrafter":
    return JacobiDrafter(context, options.window or MAX_TREE_ROWS, options.init, options.row_width or 0)


@dataclass
class _Iterate:
    """By position in the text."""

    rng: random.Random
    logits: dict[int, Array] = field(default_factory=dict)  # the latest for it, after draft tokens that may be wrong
    tokens: dict[int, int] = field(default_factory=dict)  # the latest draft token that was checked
    q: dict[int, Distribution] = field(default_factory=dict)  # of this step's draft, by node


class JacobiDrafter(LookupDrafter):
    def __init__(self, context: DrafterContext, window: int, init: str, row_width: int) -> None:
        super().__init__(_WEIGHTS)
        self._backend, self._vocabulary = context.target.backend, context.target.spec.vocabulary
        self._window, self._init, self._row_width = window, init, row_width
        self._iterates: dict[Sequence, _Iterate] = {}
        self._gains = Tenants(WindowGain)

    def attach(self, seq: Sequence, cached: int) -> None:
        super().attach(seq, cached)
        self._iterates[seq] = _Iterate(random.Random(len(seq.tokens)))

    def release(self, seq: Sequence) -> None:
        super().release(seq)
        self._iterates.pop(seq, None)

    def propose(self, seqs: list[Sequence], budgets: list[Budget]) -> list[Draft]:
        drafts = zip(super().propose(seqs, budgets), seqs, strict=True)
        return [replace(draft, q=self._iterates[seq].q, is_sized=True) for draft, seq in drafts]

    def add_nodes(self, seq: Sequence, budget: Budget, builder: DraftBuilder) -> None:
        iterate, gain = self._iterates[seq], self._gains.of(seq)
        iterate.q = {}
        for depth in range(min(self._window - 1, budget.depth, budget.rows - 1)):
            # The end of the chain is seldom accepted, but checking it is what makes the next chain better.
            if budget.is_auto and gain.of_part(depth) <= budget.prices[depth]:
                break
            position, parent = len(seq.tokens) + depth, depth + ROOT
            token, features, q = self._next_token(seq, position, builder.tokens, budget.sampled)
            builder.add(parent, token, *features, always=True)
            if q is not None:
                iterate.q[parent] = q

    def observe(self, step: Step) -> None:
        for advance in step.advances:
            if builder := self._open.get(advance.seq):
                iterate, end = self._iterates[advance.seq], len(advance.seq.tokens)
                nodes = tree.follow(advance.draft.tokens, advance.draft.parents, builder.tokens)
                for position, node in enumerate(nodes, builder.start):
                    iterate.tokens[position] = advance.draft.tokens[node]
                    if position + 1 >= end:
                        iterate.logits[position + 1] = copy(advance.logits[node - ROOT])
                self._gains.of(advance.seq).record(common_length(nodes, advance.path), len(nodes))
                iterate.logits = {at: row for at, row in iterate.logits.items() if at >= end}
                iterate.tokens = {at: token for at, token in iterate.tokens.items() if at >= end}
        super().observe(step)

    def _next_token(
        self, seq: Sequence, position: int, branch: list[int], draws: bool
    ) -> tuple[int, tuple[float, ...], Distribution | None]:
        """With what is known of it, and what it was drawn from. What is known of a drawn token never depends on it."""
        iterate = self._iterates[seq]
        logits = iterate.logits.get(position)
        if logits is not None and draws:
            assert seq.sampler.rng
            if (q := self._backend.distribution(logits, seq.sampler.rule(branch))) is not None:
                return seq.sampler.rng.draw(q), (1.0, 1.0, 0.0), q
        elif logits is not None:
            # Under the match rule each iteration has the same noise, so that they agree unless the logits move.
            tokens, scores = self._backend.rank(logits, seq.sampler.draft_rule(branch), 2)
            if tokens:
                margin = min(scores[0] - scores[1], _MOST_MARGIN) if len(scores) > 1 else _MOST_MARGIN
                return tokens[0], (1.0, float(tokens[0] == iterate.tokens.get(position)), margin), None
        return self._initial_token(seq, position, branch), (0.0, 0.0, 0.0), None

    def _initial_token(self, seq: Sequence, position: int, branch: list[int]) -> int:
        if self._init == "random":
            return self._iterates[seq].rng.randrange(self._vocabulary)
        place, width = position - seq.prompt_length, self._row_width
        # The top row has nothing above it, and the first column nothing to its left.
        looks_up = width and place >= width and (self._init == "above" or place % width == 0)
        source = position - (width if looks_up else 1)
        return seq.tokens[source] if source < len(seq.tokens) else branch[source - len(seq.tokens)]
