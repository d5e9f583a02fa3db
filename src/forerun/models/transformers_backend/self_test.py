"""Tries a way of running a model against the model's own plain forward."""

import random
from collections.abc import Callable

import torch

from forerun.cache import BlockTable, KVBudget, KVCache
from forerun.loader.spec import Unsupported
from forerun.models.base import Pass, Speculation
from forerun.models.transformers_backend.calls import Caller
from forerun.ops import Span
from forerun.ops.arrays import Array, to_torch

_PROMPT, _REPLY = 5, 3
# Shares of the logits' spread. Where activations are rounded, a difference in the last bit can move a whole step.
_TOLERANCE, _ROUNDED_TOLERANCE = 2e-3, 0.1


class SelfTest:
    def __init__(self, caller: Caller, rounds_activations: bool) -> None:
        vocabulary = caller.spec.vocabulary
        # From the middle of the vocabulary, where there are no special tokens.
        *self._text, self._wrong = random.Random(0).choices(
            range(vocabulary // 4, vocabulary // 2 + 1), k=_PROMPT + _REPLY + 1
        )
        self._tolerance = _ROUNDED_TOLERANCE if rounds_activations else _TOLERANCE
        self._expected = caller(self._text, list(range(len(self._text))), use_cache=False)[0]

    def run(
        self, speculation: Speculation, new_cache: Callable[[KVBudget], KVCache], bind: Callable[[KVCache], Pass]
    ) -> None:
        """Raises `Unsupported` unless a prompt, a partly accepted draft and one more step all come out right."""
        cache, slots, other = new_cache(KVBudget(2**31, "float32", most_pages=8)), BlockTable(), BlockTable()
        forward, text, wrong = bind(cache), self._text, self._wrong
        for one in (slots, other):
            cache.reserve(one, 2 * len(text))
        # Beside another sequence.
        spans = [Span([wrong] * 2, 0, other.pages), Span(text[:_PROMPT], 0, slots.pages, outputs=1)]
        self._compare(forward.run(spans), _PROMPT - 1)
        root, right, last = text[_PROMPT:]
        if speculation == "none":
            for at in (_PROMPT, _PROMPT + 1):
                self._compare(forward.run([Span([text[at]], at, slots.pages, outputs=1)]), at)
        else:
            # The right token has a wrong child, and in a tree, a wrong elder sibling.
            tokens, parents = (
                ([wrong, right, wrong], [-1, -1, 1]) if speculation == "trees" else ([right, wrong], [-1, 0])
            )
            logits = forward.run([Span([root, *tokens], _PROMPT, slots.pages, parents, 1 + len(tokens))])
            self._compare(logits[[0, -2]], _PROMPT)
            cache.commit(slots, _PROMPT + 1, [len(tokens) - 2], owed=len(text))
        self._compare(forward.run([Span([last], len(text) - 1, slots.pages, outputs=1)]), len(text) - 1)

    def _compare(self, logits: Array, first: int) -> None:
        expected = self._expected[first : first + len(logits)]
        allowed = expected > torch.finfo(torch.float16).min  # some models mask a few tokens
        if (
            not (to_torch(logits) - expected)[allowed].square().mean().sqrt()
            <= self._tolerance * expected[allowed].std()
        ):
            raise Unsupported("its logits came out differently in the self-test")
