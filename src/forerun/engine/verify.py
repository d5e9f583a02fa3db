"""The one verifier. It walks down from the root, and a rule decides at each node.

Each decision is made from the committed text alone, as plain decoding would make it, so penalties
and stops need to know nothing of trees.
"""

import numpy as np

from forerun.draft import Draft
from forerun.errors import ModelError, OptionError
from forerun.ops import Backend, Pick, Ranking, Walk
from forerun.ops.arrays import Array
from forerun.sampling import SamplingRule
from forerun.sampling.rng import Distribution, Rng
from forerun.sequence import Sequence
from forerun.tree import ROOT, branches, children_of

Decision = tuple[int, int | None]  # the token, and the place among its siblings of the child that has it


def pick_ahead(
    backend: Backend, logits: Array, drafts: dict[Sequence, tuple[int, Draft]]
) -> dict[Sequence, list[Pick]]:
    """Has a device walk these trees, each given with its root's row, so that one transfer brings every pick back.

    Masks and a rejection rule's random draws follow each pick on the host, so such sequences are left out.
    """
    trees = {}
    for seq, (row, draft) in drafts.items():
        if seq.sampler.rng is None and not seq.sampler.has_masks:
            rules = list(map(seq.sampler.rule, branches(draft.tokens, draft.parents).values()))
            trees[seq] = Walk(row, draft.tokens, draft.parents, rules, seq.params.logprobs)
    return dict(zip(trees, backend.walk(logits, list(trees.values())), strict=True)) if trees else {}


def verify(backend: Backend, seq: Sequence, draft: Draft, logits: Array, picks: list[Pick] | None = None) -> list[int]:
    """Append tokens for as long as the draft has them. Returns the accepted nodes.

    `logits` is [root + nodes, vocabulary].
    """
    path: list[int] = []
    try:
        _walk(backend, seq, draft, logits, path, picks)
    except Exception as error:  # it goes to this sequence's caller, and the others in the pass go on
        seq.fail(error)
    return path


def score_prompt(backend: Backend, seq: Sequence, start: int, logits: Array) -> None:
    """`logits` are those of the rows from position `start` on."""
    while (row := seq.first_unscored_row) is not None and row < start + len(logits):
        seq.prompt_scores.append(_scores(backend, seq, logits[row - start], seq.tokens[row + 1]))


def _walk(
    backend: Backend, seq: Sequence, draft: Draft, logits: Array, path: list[int], picks: list[Pick] | None
) -> None:
    children, node = children_of(draft.parents), ROOT
    while True:
        row, drafted = logits[node - ROOT], [draft.tokens[child] for child in children[node]]
        picked, scores = picks[len(path)] if picks else (None, None)
        decision = _matched(picked, drafted) if picks else _decide(backend, seq, row, drafted, draft.q.get(node))
        if decision is None:
            seq.fail(_why_no_token(backend, seq, row))
            return
        token, place = decision
        if seq.params.logprobs is not None:
            logprob, likeliest = _scores(backend, seq, row, token, scores)
            seq.token_logprobs.append(logprob)
            seq.top_logprobs.append(likeliest)
        seq.append(token)
        if seq.finish_reason or place is None:
            seq.sources.append(None)  # the pass would have given this token anyway
            return
        node = children[node][place]
        seq.sources.append(draft.sources[node] if draft.sources else "draft")
        path.append(node)


def _scores(
    backend: Backend, seq: Sequence, logits: Array, token: int, known: tuple[float, Ranking] | None = None
) -> tuple[float, dict[int, float]]:
    logprob, likeliest = known or backend.log_probabilities(logits, token, seq.params.logprobs or 0)
    return logprob, dict(zip(*likeliest, strict=True))


def reject_or_accept(p: Distribution, q: Distribution, drafted: list[int], replacement: bool, rng: Rng) -> Decision:
    """The papers' rule, for draft tokens that were drawn from q in this order. The token is distributed as p."""
    q = np.pad(q, (0, len(p) - len(q)))
    for place, token in enumerate(drafted):
        q = q / q.sum()
        if rng.flip(p[token] / q[token]):
            return token, place
        residual = np.maximum(p - q, 0)
        if residual.any():  # otherwise p is q, and only rounding rejected the draft token
            p = residual / residual.sum()
        if not replacement:
            q[token] = 0
    return rng.draw(p), None


def _decide(
    backend: Backend, seq: Sequence, logits: Array, drafted: list[int], q: Distribution | None
) -> Decision | None:
    sampler = seq.sampler
    if sampler.rng is None:  # the match rule: the target picks with the noise that drafters share
        token = next(iter(backend.rank(logits, sampler.rule(), 1).tokens), None)
    elif (p := backend.distribution(logits, sampler.rule())) is None:
        token = None
    elif q is not None:
        return reject_or_accept(p, q, drafted, sampler.replacement, sampler.rng)
    else:  # draft tokens with no q are point masses, and testing those in turn comes to one draw from p
        token = sampler.rng.draw(p)
    return _matched(token, drafted)


def _matched(token: int | None, drafted: list[int]) -> Decision | None:
    return None if token is None else (token, drafted.index(token) if token in drafted else None)


def _why_no_token(backend: Backend, seq: Sequence, logits: Array) -> ModelError | OptionError:
    grammar = seq.sampler.grammar
    if grammar and grammar.error:
        return OptionError(f"the schema or pattern cannot be followed any further: {grammar.error}")
    if backend.rank(logits, SamplingRule(), 1).tokens:
        within = " within the schema or pattern" if grammar else ""
        return OptionError(f"logit_bias and min_tokens leave no token to choose{within}; allow at least one")
    return ModelError("the model's logits are not finite; check its weights, or try kv_dtype='float32'")
