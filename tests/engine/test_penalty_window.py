"""`repeat_last_n`, against transformers' logits and a penalty that is worked out afresh at each step."""

from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM

from forerun import LLM, SamplingParams

from support import tiny
from support.scripted import results

PROMPT = [3, 4, 5, 3, 9, 3, 4]
PENALTIES = {"repetition_penalty": 1.6, "presence_penalty": 0.3, "frequency_penalty": 0.2}
FEW = dict.fromkeys(range(12), 6.0)


@pytest.mark.parametrize("window", [4, 0, 1, 64])
def test_the_penalties_see_only_the_last_tokens(tmp_path, window):
    model, tokens = AutoModelForCausalLM.from_pretrained(folder := tiny.save(tmp_path, dtype=torch.float32)), [*PROMPT]
    for _ in range(30):
        logits = model(torch.tensor([tokens])).logits[0, -1].detach()
        for token, count in Counter(tokens[-window:] if window else []).items():
            logits[token] = (logits[token] / 1.6 if logits[token] > 0 else logits[token] * 1.6) - 0.3 - 0.2 * count
        logits[:12] += 6
        tokens.append(int(logits.argmax()))
    params = SamplingParams(max_tokens=30, ignore_eos=True, repeat_last_n=window, logit_bias=FEW, **PENALTIES)
    assert PROMPT + LLM(folder, kv_dtype="float32").generate([PROMPT], params)[0].token_ids == tokens


@pytest.mark.parametrize("temperature", [0.8, 0])
@pytest.mark.parametrize("drafter", ["model:{}", "auto"])
def test_it_is_exact_with_drafts_that_are_longer_than_the_window(plain, sibling, drafter, temperature):
    params = SamplingParams(
        max_tokens=200, repeat_last_n=3, temperature=temperature, seed=1, logprobs=1, logit_bias=FEW, **PENALTIES
    )
    drafted = plain.with_drafter(drafter.format(sibling), "rows:12").generate([PROMPT], params)
    assert results(drafted) == results(plain.generate([PROMPT], params))
    assert drafted[0].stats.accepted > 10
