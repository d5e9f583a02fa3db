"""The rule that follows from a request at each position."""

import functools
import hashlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from forerun.sampling.params import SamplingParams
from forerun.sampling.rng import Rng
from forerun.sampling.thinking import ThinkingBudget
from forerun.structured.grammar import Grammar, Mask, allows, only


class SamplingRule(NamedTuple):
    """How one position's logits become a token, in the order in which the steps apply.

    1. The logits of `repeated` shrink by `repetition_penalty`; those of `offset_ids` gain `offsets`.
       If `allowed` is not empty, the tokens that it lacks are ruled out.
    2. At temperature 0 the largest wins. Otherwise top-k, top-p and min-p filter the distribution,
       and the largest `logit + temperature * Gumbel(key, position, token id)` wins.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    key: int = 0
    position: int = 0  # the index of the generated token
    repetition_penalty: float = 1.0
    repeated: Sequence[int] = ()
    offset_ids: Sequence[int] = ()
    offsets: Sequence[float] = ()
    allowed: Mask = ()


class Sampler:
    """One choice's history, as far as it bears on the next token.

    The target and the drafters get their rules from the same sampler, so they share its noise.
    """

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        end_tokens: frozenset[int],
        seed: int,
        choice: int,
        verify: str,
        grammar: Grammar | None = None,
        budget: ThinkingBudget | None = None,
    ) -> None:
        self.grammar, self._budget = grammar, budget
        self._thoughts = [budget.first if budget else None]  # after each token
        self._params = params
        self._end_tokens = end_tokens
        digest = hashlib.blake2b(f"{seed:x}/{choice:x}".encode(), digest_size=8).digest()
        self.key = int.from_bytes(digest, "little")
        # Greedy decoding is the same under every rule.
        self.rng = Rng(self.key) if verify != "match" and params.temperature else None
        self.replacement = verify == "rejection-replacement"
        self._window = None if params.repeat_last_n == -1 else params.repeat_last_n
        self._recent = list(prompt[-self._window :] if self._window else ())  # then all of the reply
        self._prompt = tuple(prompt if (params.repetition_penalty or 1) != 1 and self._window is None else ())
        self._counts: Counter[int] = Counter()
        self._generated = 0

    @functools.cached_property
    def _prompt_tokens(self) -> frozenset[int]:
        """Not before the reply begins, since a request may have many choices of a long prompt."""
        return frozenset(self._prompt)

    @property
    def has_masks(self) -> bool:
        return bool(self.grammar or self._thoughts[-1])

    def commit(self, token: int) -> None:
        self._thoughts.append(self._budget.after(self._thoughts[-1], token) if self._budget else None)
        self._counts[token] += 1
        self._recent.append(token)
        self._generated += 1
        if self.grammar:
            self.grammar.commit(token)

    def retract(self, token: int) -> None:
        self._counts -= Counter([token])
        self._recent.pop()
        self._generated -= 1
        self._thoughts.pop()

    def draft_rule(self, branch: Sequence[int] = ()) -> SamplingRule:
        """For drafters. Under a rejection rule the target's pick does not follow the noise, so there is none."""
        return self.rule(branch)._replace(temperature=0.0) if self.rng else self.rule(branch)

    def rule(self, branch: Sequence[int] = ()) -> SamplingRule:
        """The rule for the token after the committed ones and then `branch`."""
        params = self._params
        position = self._generated + len(branch)
        offsets = dict(params.logit_bias or {})
        presence, frequency = params.presence_penalty or 0.0, params.frequency_penalty or 0.0
        repetition = params.repetition_penalty or 1.0
        counts = self._penalised(branch) if presence or frequency or repetition != 1 else {}
        if presence or frequency:
            for token, count in counts.items():
                offsets[token] = offsets.get(token, 0.0) - presence - frequency * count
        if position < (params.min_tokens or 0):
            offsets.update(dict.fromkeys(self._end_tokens, -math.inf))
        return SamplingRule(
            temperature=params.temperature or 0.0,
            top_k=max(params.top_k or 0, 0),
            top_p=params.top_p or 1.0,
            min_p=params.min_p or 0.0,
            key=self.key,
            position=position,
            repetition_penalty=repetition,
            repeated=list(self._prompt_tokens.union(counts)) if repetition != 1 else (),
            offset_ids=list(offsets),
            offsets=list(offsets.values()),
            allowed=self._allowed(branch),
        )

    def _penalised(self, branch: Sequence[int]) -> Mapping[int, int]:
        """The count of each token of the reply. As in llama.cpp, a window reaches into the prompt too."""
        if self._window is None:
            return self._counts + Counter(branch) if branch else self._counts
        return Counter([*self._recent[-self._window :], *branch][-self._window :] if self._window else ())

    def _allowed(self, branch: Sequence[int]) -> Mask:
        mask = self.grammar.allowed(branch) if self.grammar else ()
        if self._budget:
            token = self._budget.forced(functools.reduce(self._budget.after, branch, self._thoughts[-1]))
            if token is not None and (not mask or allows(mask, token)):
                return only(token)
        return mask
