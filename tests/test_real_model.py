import pytest
import torch
from transformers import AutoModelForCausalLM

from forerun import LLM, SamplingParams
from forerun.cache import BlockTable, KVBudget
from forerun.ops import Span

from support.loaded import GREEDY, assert_greedy_in_transformers, reference
from support.scripted import results

pytestmark = pytest.mark.real

QUESTIONS = [
    "Why do leaves change colour in autumn?",
    "Write a Python function to reverse a string.",
    "日本語で挨拶して 🙂",
]
CONVERSATIONS = [[{"role": "user", "content": question}] for question in QUESTIONS]


@pytest.fixture(scope="module")
def llm(smollm2):
    return LLM(smollm2, drafter="none")


def test_logits_and_greedy_text_agree_with_transformers_in_float32(smollm2, llm):
    [completion] = llm.chat(CONVERSATIONS[0], SamplingParams(max_tokens=40))
    tokens = completion.prompt_token_ids + completion.token_ids
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(smollm2, local_files_only=True, dtype=torch.float32)(
            torch.tensor([tokens])
        ).logits[0]
    assert expected[len(completion.prompt_token_ids) - 1 : -1].argmax(1).tolist() == completion.token_ids

    def logits(target, kv_dtype):
        cache, slots = target.new_cache(KVBudget(10**8, kv_dtype)), BlockTable()
        cache.reserve(slots, len(tokens))
        return torch.from_numpy(
            target.bind(cache, len(tokens)).run([Span(tokens, 0, slots.pages, outputs=len(tokens))])
        )

    assert (logits(LLM(smollm2, "none", quantize="none").session.target, "float32") - expected).abs().max() < 1e-3
    wide, usual = expected.double().log_softmax(1), logits(llm.session.target, "auto").double().log_softmax(1)
    assert (wide.exp() * (wide - usual)).sum(1).mean() < 1e-5


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_its_int8_copy_drafts_well_and_changes_no_bit(smollm2, llm, temperature):
    params = SamplingParams(max_tokens=48, temperature=temperature, top_p=0.95, seed=17, logprobs=2)
    expected = [llm.chat(conversation, params)[0] for conversation in CONVERSATIONS]
    got = llm.with_drafter(f"model:{smollm2}", "rows:6").chat(CONVERSATIONS, params)
    assert results(got) == results(expected)
    assert sum(c.stats.accepted for c in got) > 2.8 * sum(c.stats.target_passes for c in got)
    assert [c.text for c in got] == [llm.tokenizer.decode(c.token_ids, skip_special_tokens=True) for c in got]


@pytest.mark.slow
def test_gpt2_agrees_with_transformers_and_distilgpt2_drafts_for_it(gpt2):
    llm, prompts = LLM(gpt2, tree="rows:6", kv_dtype="float32"), ["The capital of France is", "In 1969, scientists"]
    got = llm.generate(prompts, GREEDY)
    assert_greedy_in_transformers(reference(gpt2), got)
    assert results(got) == results(llm.with_drafter("none").generate(prompts, GREEDY))
    assert got[0].stats.drafter == "suffix+model:distilbert/distilgpt2"
    assert sum(c.stats.accepted_by_source["model"] for c in got) > 0.8 * sum(c.stats.target_passes for c in got)


def test_the_transformers_backend_writes_the_decoders_text(smollm2, llm):
    adapted = LLM(smollm2, f"model:{smollm2}", "rows:6", model_impl="transformers")
    got = adapted.chat(CONVERSATIONS[:2], GREEDY)
    assert [c.text for c in got] == [c.text for c in llm.chat(CONVERSATIONS[:2], GREEDY)]
    assert all(c.stats.tokens_per_pass > 3 for c in got)


EDIT = """Rename `total` to `result`, and give the whole function again.

def add_up(numbers):
    total = 0
    for number in numbers:
        if number is not None:
            total += number
    return total
"""


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize(
    ("drafter", "question", "least_tokens_per_pass"),
    [("auto", EDIT, 1.9), ("model:self", QUESTIONS[0], 2.5)],
    ids=["edit", "chat"],
)
def test_the_tree_auto_saves_passes_and_changes_no_bit(
    machine, llm, drafter, question, least_tokens_per_pass, temperature
):
    params = SamplingParams(max_tokens=48, temperature=temperature, seed=3, logprobs=1)
    plain, drafted = (
        llm.with_drafter(one).chat([{"role": "user", "content": question}], params) for one in ("none", drafter)
    )
    assert results(drafted) == results(plain)
    assert drafted[0].stats.tokens_per_pass > least_tokens_per_pass


def test_the_general_text_lets_recycle_draft_a_first_reply(llm):
    params, accepted = SamplingParams(max_tokens=40, logprobs=1), {}
    expected = results(llm.chat(CONVERSATIONS[:2], params))
    for general_text in (None, False):
        drafted = llm.with_drafter("recycle", "rows:4", drafter_options={"recycle": {"general_text": general_text}})
        got = drafted.chat(CONVERSATIONS[:2], params)
        assert results(got) == expected
        accepted[general_text] = sum(one.stats.accepted for one in got)
    assert accepted[None] >= accepted[False] + 12


@pytest.mark.slow
def test_every_default_with_a_real_sibling(machine, gpt2):
    llm, prompt = LLM(gpt2), "In 1969, scientists"
    [drafted], [plain] = llm.generate(prompt, GREEDY), llm.with_drafter("none").generate(prompt, GREEDY)
    assert results([drafted]) == results([plain])
    assert drafted.stats.accepted_by_source["model"] >= 8
    assert drafted.stats.tokens_per_pass > 1.6
