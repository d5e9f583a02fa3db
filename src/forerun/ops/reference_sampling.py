"""The sampling rule in plain PyTorch."""

import math

import torch
from torch import Tensor

from forerun.ops.base import Ranking
from forerun.sampling import SamplingRule
from forerun.structured.grammar import allows

_WORD = 0xFFFFFFFF


def threefry(key: int, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011), on 32-bit words held in int64."""
    keys = [key & _WORD, key >> 32, (key & _WORD) ^ (key >> 32) ^ 0x1BD11BDA]
    a, b = (a + keys[0]) & _WORD, (b + keys[1]) & _WORD
    for injection in range(1, 6):
        for by in (13, 15, 26, 6) if injection % 2 else (17, 29, 16, 24):
            a = (a + b) & _WORD
            b = ((b << by | b >> (32 - by)) & _WORD) ^ a
        a, b = (a + keys[injection % 3]) & _WORD, (b + keys[(injection + 1) % 3] + injection) & _WORD
    return a, b


def gumbel(key: int, position: int, tokens: Tensor) -> Tensor:
    a, b = threefry(key, tokens, torch.full_like(tokens, position))
    uniform = ((a >> 1).float() * 2**-31 + (b >> 8 | 1).float() * 2**-55).clamp(max=1 - 2**-24)
    return -(-(-uniform).log1p()).log()


def scores(logits: Tensor, rule: SamplingRule) -> Tensor:
    """The numbers whose argmax is the pick."""
    x, temperature = filtered(logits, rule), torch.tensor(rule.temperature)
    if temperature == 0 or not x.max().isfinite():
        return x
    return x - x.max() + temperature * gumbel(rule.key, rule.position, torch.arange(len(x)))


def filtered(logits: Tensor, rule: SamplingRule) -> Tensor:
    """After the penalties, with -inf for each token that is ruled out. Ids beyond the logits are skipped."""
    x = logits.clone()
    repeated = [token for token in rule.repeated if token < len(x)]
    penalty = rule.repetition_penalty
    x[repeated] = torch.where(x[repeated] > 0, x[repeated] / penalty, x[repeated] * penalty)
    for token, offset in zip(rule.offset_ids, rule.offsets, strict=True):
        if token < len(x):
            x[token] += offset
    if rule.allowed:
        x[[token for token in range(len(x)) if not allows(rule.allowed, token)]] = -math.inf
    peak = x.max()
    if not peak.isfinite():
        return torch.full_like(x, -math.inf)
    temperature = torch.tensor(rule.temperature)
    if temperature == 0:
        return x
    if 0 < rule.top_k < len(x):
        x[x < x.topk(rule.top_k).values[-1]] = -math.inf
    if rule.top_p < 1:
        ordered = x.sort(descending=True).values
        short = ((ordered - peak) / temperature).softmax(0).cumsum(0) < rule.top_p
        x[x < ordered[min(int(short.sum()), len(x) - 1)]] = -math.inf
    if rule.min_p > 0:
        x[x < peak + temperature * math.log(rule.min_p)] = -math.inf
    return x


def top(values: Tensor, count: int) -> Ranking:
    ordered, tokens = values.sort(descending=True, stable=True)
    count = min(count, int((ordered > -math.inf).sum()))
    return Ranking(tokens[:count].tolist(), ordered[:count].tolist())
