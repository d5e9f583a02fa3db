"""The one verifier."""

from torch import Tensor

from forerun.draft import Draft
from forerun.errors import ModelError, OptionError
from forerun.ops import Backend
from forerun.sampling import Rule
from forerun.sequence import Sequence
from forerun.tree import ROOT, children_by_token


def verify(backend: Backend, seq: Sequence, draft: Draft, logits: Tensor) -> list[int]:
    """Append what the target itself picks, for as long as the draft has guessed it. Returns the accepted nodes.

    This is the `match` rule. Each pick is made as plain decoding would make it, from the committed
    text alone, so penalties and stops need to know nothing of trees. `logits` is [root + nodes, vocabulary].
    """
    children = children_by_token(draft.tokens, draft.parents)
    path: list[int] = []
    node = ROOT
    while True:
        row = logits[node - ROOT]
        picks = backend.rank(row, seq.sampler.rule(), 1).tokens
        if not picks:
            seq.fail(_why_no_token(backend, row))
            return path
        if seq.params.logprobs is not None:
            logprob, likeliest = backend.log_probabilities(row, picks[0], seq.params.logprobs)
            seq.token_logprobs.append(logprob)
            seq.top_logprobs.append(dict(zip(*likeliest, strict=True)))
        seq.append(picks[0])
        if seq.finish_reason or (node, picks[0]) not in children:
            return path
        node = children[node, picks[0]]
        path.append(node)


def _why_no_token(backend: Backend, logits: Tensor) -> ModelError | OptionError:
    if backend.rank(logits, Rule(), 1).tokens:
        return OptionError("logit_bias and min_tokens leave no token to choose; allow at least one")
    return ModelError("the model's logits are not finite; check its weights, or try kv_dtype='float32'")
