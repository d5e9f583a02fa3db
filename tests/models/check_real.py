"""Real weights that are too large for `make test`, against transformers. `make test-large` downloads 9 GB."""

import pytest
import torch

from forerun import LLM, SamplingParams

from support.hub import downloaded
from support.loaded import reference
from support.scripted import results

MESSAGES = [{"role": "user", "content": "Repeat this line twice: the quick brown fox jumps over the lazy dog."}]


@pytest.mark.parametrize("name", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"])
def test_it_writes_transformers_text_and_speculation_changes_no_bit(name):
    params, options = SamplingParams(max_tokens=20, temperature=0, logprobs=0), {"enable_thinking": False}
    llm = LLM(downloaded(name), "none", quantize="none", kv_dtype="float32", model_impl="native")
    [plain] = llm.chat(MESSAGES, params, chat_template_kwargs=options)
    drafted = llm.with_drafter("suffix", "rows:6").chat(MESSAGES, params, chat_template_kwargs=options)
    assert results(drafted) == results([plain])
    assert drafted[0].stats.accepted > 5
    del llm
    text = torch.tensor([plain.prompt_token_ids + plain.token_ids[:-1]])
    best = reference(name)(text, logits_to_keep=len(plain.token_ids)).logits[0].log_softmax(1).max(1)
    assert plain.token_ids == best.indices.tolist()
    torch.testing.assert_close(torch.tensor(plain.token_logprobs), best.values, rtol=0, atol=1e-3)
