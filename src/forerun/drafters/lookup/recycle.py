"""`recycle`: Token Recycling. Remembers what the target expected after each short context, and drafts that.

Every row of a pass has logits, and all but one would be thrown away. So this can draft tokens that
have not yet occurred in any text.
"""

import heapq
import math
from array import array
from collections import OrderedDict, abc, defaultdict
from dataclasses import dataclass

from forerun import tree
from forerun._native import logit
from forerun.draft import Budget, DrafterContext, Sequence, Step
from forerun.drafters.lookup.base import DraftBuilder, LookupDrafter
from forerun.drafters.lookup.general_text import (
    LONGEST_CONTEXT,
    MOST_SUCCESSORS,
    Context,
    NGrams,
    Successors,
    general_ngrams,
)
from forerun.drafters.method import Options
from forerun.drafters.tenants import Tenants
from forerun.errors import check_flag, check_integer
from forerun.ops import Backend, Ranking
from forerun.tree import ROOT

_NEW_SHARE = 0.4  # of an entry, for each row that updates it
_LONGER_SHARE = 0.65  # of the estimate, for a longer context over the shorter ones
_MOST_EXPANSIONS = 16
_WEIGHTS = (-1.1, 0.35, 0.85, -0.1, 0.4, 0.35)  # as they settle on SmolLM2's replies


@dataclass(frozen=True, kw_only=True)
class RecycleOptions(Options):
    max_contexts: int = 65536
    prompt: bool = False  # it learns from the prompt's rows too, which costs their logits
    general_text: bool | None = None  # its table starts from that; by default, if the target has a tokenizer

    def check(self, method: str) -> None:
        check_integer("recycle.max_contexts", self.max_contexts, 1)
        check_flag("recycle.prompt", self.prompt)
        if self.general_text is not None:
            check_flag("recycle.general_text", self.general_text)


def build(argument: str, context: DrafterContext, options: RecycleOptions) -> "RecycleDrafter":
    model = context.target.checkpoint
    is_seeded = model.has_tokenizer if options.general_text is None else options.general_text
    start = general_ngrams(model) if is_seeded else NGrams([])
    return RecycleDrafter(context.target.backend, options.max_contexts, options.prompt, start)


class _Memory:
    def __init__(self, max_contexts: int, start: NGrams) -> None:
        self._max_contexts = max_contexts
        self._start = start  # for the contexts that the table lacks
        self.table: OrderedDict[Context, Successors] = OrderedDict()  # least recent first
        # What follows anything, for a context that has never been seen.
        self._usual: defaultdict[int, float] = defaultdict(float)
        self._fallback: dict[int, float] = {}
        self._rows = self._fallback_rows = 0

    def remember(self, context: Context, likeliest: Ranking) -> None:
        fresh = {token: math.exp(value) for token, value in zip(*likeliest, strict=True) if value <= 0}
        for token, chance in fresh.items():
            self._usual[token] += chance
        self._rows += 1
        for length in range(1, len(context) + 1):
            known = self.table.pop(context[-length:], None) or self._start.get(context[-length:])
            chances = _blend(dict(zip(*known, strict=True)), fresh, _NEW_SHARE) if known else fresh
            best = sorted(chances, key=chances.__getitem__, reverse=True)[:MOST_SUCCESSORS]
            self.table[context[-length:]] = array("i", best), array("f", map(chances.__getitem__, best))
        while len(self.table) > self._max_contexts:
            self.table.popitem(last=False)

    def successors(self, context: Context) -> tuple[dict[int, float], int]:
        """Their chances, and the length of the longest context that is known."""
        chances: dict[int, float] = {}
        matched = 0
        for length in range(1, min(len(context), LONGEST_CONTEXT) + 1):
            if known := self.table.get(context[-length:]) or self._start.get(context[-length:]):
                own = dict(zip(*known, strict=True))
                chances, matched = _blend(chances, own, _LONGER_SHARE) if chances else own, length
        if not matched and self._rows > 1.2 * self._fallback_rows:
            commonest = heapq.nlargest(MOST_SUCCESSORS, self._usual, key=self._usual.__getitem__)
            self._fallback, self._fallback_rows = (
                {token: self._usual[token] / self._rows for token in commonest},
                self._rows,
            )
        return chances or self._fallback, matched


class RecycleDrafter(LookupDrafter):
    def __init__(self, backend: Backend, max_contexts: int, from_prompt: bool, start: NGrams) -> None:
        super().__init__(_WEIGHTS)
        self.wants_prompt_logits = from_prompt
        self._backend = backend
        self._max_contexts = max_contexts
        self._memories = Tenants(lambda: _Memory(max_contexts, start))

    def forget(self) -> None:
        self._memories.clear()

    def release(self, seq: Sequence) -> None:
        super().release(seq)
        self._memories.trim(lambda memory: len(memory.table), self._max_contexts)

    def observe(self, step: Step) -> None:
        super().observe(step)
        for advance in step.advances:
            tokens, draft, memory = advance.seq.tokens, advance.draft, self._memories.of(advance.seq)
            if self.wants_prompt_logits:
                for row, best in enumerate(self._backend.likeliest(advance.prompt_logits, MOST_SUCCESSORS)):
                    memory.remember(_context(tokens, advance.start + row + 1), best)
            if likeliest := self._backend.likeliest(advance.logits, MOST_SUCCESSORS):
                recent = _context(tokens, advance.start + len(advance.kept) - len(advance.path))
                branches = tree.branches(draft.tokens, draft.parents)
                # Rows of the real text go last, so that they count for most.
                for node in sorted(branches, key=lambda node: node == ROOT or node in advance.path):
                    memory.remember((recent + branches[node])[-LONGEST_CONTEXT:], likeliest[node - ROOT])

    def add_nodes(self, seq: Sequence, budget: Budget, builder: DraftBuilder) -> None:
        recent = _context(seq.tokens, len(seq.tokens))
        frontier: list[tuple[float, int, Context]] = [(-1.0, ROOT, ())]  # minus its score, a node, its branch
        for _ in range(min(budget.rows - 1, _MOST_EXPANSIONS)):
            if not frontier or -frontier[0][0] < (budget.prices[0] if budget.is_auto else 0):
                break
            _, parent, branch = heapq.heappop(frontier)
            chances, matched = self._memories.of(seq).successors(recent + branch)
            for token, chance in self._under_rule(seq, branch, chances)[: min(budget.width, budget.rows - 1)]:
                node = builder.add(parent, token, logit(chance), matched >= 1, matched >= 2, matched >= 3)
                if node is None:
                    break
                if len(branch) + 1 < budget.depth:
                    heapq.heappush(frontier, (-builder.scores[node], node, (*branch, token)))

    def _under_rule(self, seq: Sequence, branch: Context, chances: dict[int, float]) -> list[tuple[int, float]]:
        """Best first, given the request's biases and the noise that the target will draw."""
        rule = seq.sampler.draft_rule(branch)
        if rule.temperature or rule.offsets:
            tokens, offsets = list(chances), dict(zip(rule.offset_ids, rule.offsets, strict=True))
            shifts = [
                min(offsets.get(token, 0.0) + rule.temperature * noise, 30.0)
                for token, noise in zip(tokens, self._backend.noise(rule, tokens), strict=True)
            ]
            weights = [chances[token] * math.exp(shift) for token, shift in zip(tokens, shifts, strict=True)]
            total = sum(weights) + max(1 - sum(chances.values()), 0.01) * math.exp(min(rule.temperature, 30))
            chances = {token: weight / total for token, weight in zip(tokens, weights, strict=True)}
        return sorted(chances.items(), key=lambda item: -item[1])


def _context(tokens: abc.Sequence[int], end: int) -> Context:
    return tuple(tokens[max(end - LONGEST_CONTEXT, 0) : end])


def _blend(old: dict[int, float], new: dict[int, float], share: float) -> dict[int, float]:
    blended = {token: chance * (1 - share) for token, chance in old.items()}
    for token, chance in new.items():
        blended[token] = blended.get(token, 0.0) + chance * share
    return blended
