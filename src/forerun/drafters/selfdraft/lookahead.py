"""`lookahead`: a window of Jacobi iterations runs beside the text, and its n-grams are the drafts."""

import random
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field, replace

from forerun import tree
from forerun.draft import Advance, Budget, Draft, DrafterContext, Sequence, Step
from forerun.drafters.lookup.base import DraftBuilder, LookupDrafter
from forerun.drafters.method import Options
from forerun.drafters.selfdraft.window_gain import WindowGain
from forerun.drafters.tenants import Tenants
from forerun.errors import DrafterError, check_flag, check_integer
from forerun.tree import ROOT
from forerun.utils.log import notice

Gram = tuple[int, ...]

_ROWS_FOR_A_ROW = 2
_WEIGHTS = (-2.0, 0.4, 1.2, 0.9, 0.8)


@dataclass(frozen=True, kw_only=True)
class LookaheadOptions(Options):
    """The first three are the paper's W, N and G."""

    window: int = 7
    ngram: int = 5
    guesses: int = 7
    prompt: bool = False  # the pool takes the reply's n-grams, and with this the prompt's too

    def check(self, method: str) -> None:
        check_integer("lookahead.window", self.window, 1, 128)
        check_integer("lookahead.ngram", self.ngram, 2, 16)
        check_integer("lookahead.guesses", self.guesses, 1, 128)
        check_flag("lookahead.prompt", self.prompt)


def build(argument: str, context: DrafterContext, options: LookaheadOptions) -> "LookaheadDrafter":
    if context.target.speculation != "trees":
        raise DrafterError(
            f"lookahead needs trees, and {context.target.checkpoint.name} checks only chains; try jacobi"
        )
    return LookaheadDrafter(context, options.window, options.ngram, options.guesses, options.prompt)


@dataclass
class _Window:
    # columns[c][r] stands r + c places after the root, which is columns[0][0].
    columns: list[list[int]]
    ages: list[int]  # a column's n-grams count once its random start has left it
    # By first token, the rest of each n-gram, oldest first, and whether the text itself had it.
    pool: defaultdict[int, OrderedDict[Gram, bool]] = field(default_factory=lambda: defaultdict(OrderedDict))
    pooled: int = 0  # tokens of the text


class LookaheadDrafter(LookupDrafter):
    def __init__(self, context: DrafterContext, width: int, ngram: int, ngrams: int, from_prompt: bool) -> None:
        super().__init__(_WEIGHTS)
        self._backend, self._vocabulary = context.target.backend, context.target.spec.vocabulary
        self._width, self._height, self._most_ngrams, self._from_prompt = width, ngram - 1, ngrams, from_prompt
        self._windows: dict[Sequence, _Window] = {}
        self._gains = Tenants(WindowGain)
        self._has_warned = False

    def attach(self, seq: Sequence, cached: int) -> None:
        super().attach(seq, cached)
        rng, known = random.Random(len(seq.tokens)), [token for token in seq.tokens if token < self._vocabulary] or [0]
        columns = [rng.choices(known, k=self._height) for _ in range(self._width)]
        self._windows[seq] = _Window(columns, [0] * self._width, pooled=0 if self._from_prompt else seq.prompt_length)

    def release(self, seq: Sequence) -> None:
        super().release(seq)
        self._windows.pop(seq, None)

    def propose(self, seqs: list[Sequence], budgets: list[Budget]) -> list[Draft]:
        drafts = zip(super().propose(seqs, budgets), seqs, budgets, strict=True)
        return [replace(draft, probe=self._probe(seq, budget)) for draft, seq, budget in drafts]

    def add_nodes(self, seq: Sequence, budget: Budget, builder: DraftBuilder) -> None:
        window = self._windows[seq]
        for end in range(max(window.pooled, self._height), len(seq.tokens)):
            if max(text := seq.tokens[end - self._height : end + 1]) < self._vocabulary:
                self._pool(window, text, is_text=True)
        window.pooled = len(seq.tokens)
        grams = window.pool.get(seq.tokens[-1], OrderedDict())
        # The trie of the n-grams, a level at a time. Those that share a node support it.
        level = [(ROOT, list(reversed(grams)))]
        for depth in range(min(self._height, budget.depth)):
            parents, level = level, []
            for parent, through in parents:
                groups: defaultdict[int, list[Gram]] = defaultdict(list)
                for gram in through:
                    groups[gram[depth]].append(gram)
                for token, group in sorted(groups.items(), key=lambda item: -len(item[1])):
                    features = len(group) / len(through), float(depth > 0), float(any(grams[gram] for gram in group))
                    if (node := builder.add(parent, token, *features)) is not None:
                        level.append((node, group))

    def observe(self, step: Step) -> None:
        for advance in step.advances:
            if builder := self._open.get(advance.seq):
                won = advance.seq.tokens[builder.start : builder.start + len(advance.path)]
                # The window gets no credit for what the text's own n-grams had too.
                own = [n for n in tree.follow(builder.tokens, builder.parents, won) if not builder.features[n][-1]]
                self._gains.of(advance.seq).record(len(own), self._advance_window(advance))
        super().observe(step)

    def _probe(self, seq: Sequence, budget: Budget) -> Draft:
        """Column by column, so that the planner can cut it anywhere. Each hangs from row 0, which is a chain."""
        share = budget.rows * self._width // (self._width + self._most_ngrams)
        fitting = (
            budget.probe_rows + (budget.rows - 1 if budget.is_auto else min(share, budget.rows - 1)) + 1
        ) // self._height
        if not fitting and not budget.is_auto and not self._has_warned:
            self._has_warned = True
            notice(
                f"{budget.rows} rows leave no room for lookahead's window; the tree is too small, or the cache is full"
            )
        tokens, parents, scores, top = list[int](), list[int](), list[float](), ROOT
        for number, column in enumerate(
            self._windows[seq].columns[: max(min(fitting, seq.room - self._height + 1), 0)]
        ):
            parent, worth = top, min(self._gains.of(seq).of_part(number) / self._height, 1.0)
            # Half a column is no use, and its n-grams will need rows of their own to be checked in.
            if budget.is_auto and worth <= _ROWS_FOR_A_ROW * budget.prices[max((number + 1) * self._height - 2, 0)]:
                break
            for row, token in enumerate(column):
                if row or number:
                    tokens.append(token)
                    parents.append(parent)
                    scores.append(worth)
                    parent = len(tokens) - 1
                    top = top if row else parent
        return Draft(tokens, parents, scores)

    def _advance_window(self, advance: Advance) -> int:
        """Each column that ran gains the target's pick after it, and moves up a row. Returns how many did."""
        seq, window = advance.seq, self._windows[advance.seq]
        window.columns[0][0] = seq.tokens[self._open[seq].start - 1]
        rule = seq.sampler.rule()._replace(temperature=0.0, allowed=())  # greedy, but with the penalties
        count = (len(advance.probe_logits) + 1) // self._height
        for number, column in enumerate(window.columns[:count]):
            last = (number + 1) * self._height - 2
            logits = advance.logits[0] if last < 0 else advance.probe_logits[last]
            column += self._backend.rank(logits, rule, 1).tokens or [0]
            window.ages[number] += 1
            if window.ages[number] >= self._height:
                self._pool(window, column, is_text=False)
            del column[0]
        return count

    def _pool(self, window: _Window, gram: list[int], is_text: bool) -> None:
        grams, rest = window.pool[gram[0]], tuple(gram[1:])
        grams[rest] = grams.pop(rest, False) or is_text
        if len(grams) > self._most_ngrams:
            grams.popitem(last=False)
