"""The budget of a thought, its effort, and its place in a reply and in the next prompt."""

import functools
import json
from dataclasses import replace

import pytest

from forerun import LLM, ForerunError, SamplingParams
from forerun.replies.forms import CALL_FORMS, REASONING_FORMS
from forerun.replies.reply_format import ReplyFormat
from forerun.sampling.thinking import ThinkingBudget, as_bytes

from support import tiny
from support.replies import MARKERS, words
from support.scripted import Oracle
from support.servers import HELLO

SAMPLED = SamplingParams(max_tokens=70, temperature=1, seed=3, logprobs=0, logit_bias={tiny.END: -100})
SCHEMA = {"properties": {"a": {"type": "null"}}, "required": ["a"], "additionalProperties": False, "type": "object"}
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.reasoning_content }}|{{ m.content }}<end>{% endfor %}assistant: "


def thinker(folder, name="think", marking="special", ending=None):
    form, tokenizer = REASONING_FORMS[name], words(marking)
    ending = ending or f"{{{{ {form.start!r} if enable_thinking is not false else {form.start + form.end!r} }}}}"
    tokenizer.chat_template = TURNS + ending
    return LLM(tiny.save(folder, words=tokenizer, vocab_size=len(tokenizer)), "none")


def unprompted(llm, params=SAMPLED):
    """It writes no marker of its own accord."""
    added = llm.tokenizer.get_added_vocab()
    return replace(
        params, logit_bias={added[marker]: -100 for marker in MARKERS if marker in added} | params.logit_bias
    )


@pytest.mark.parametrize("marking", ["spelled", "special"])
@pytest.mark.parametrize("name", REASONING_FORMS)
def test_a_thought_ends_at_its_budget_with_the_same_bits_under_speculation(tmp_path, name, marking):
    plain, form = thinker(tmp_path, name, marking), REASONING_FORMS[name]
    letters = dict.fromkeys(range(64, 90), 20)
    params = unprompted(plain, replace(SAMPLED, logit_bias=letters))
    [free], [cut] = (plain.chat(HELLO, replace(params, thinking_token_budget=budget)) for budget in (-1, 11))
    assert (free.reasoning, free.content) == (free.text, "")
    assert cut.text.startswith(free.text[:11] + form.padding + form.end)
    assert (cut.reasoning, cut.content) == (free.text[:11], cut.text.partition(form.end)[2])
    for drafter, least in ((Oracle([free]), 9), (Oracle([cut]), 50), ("model:self", 20)):
        [got] = plain.with_drafter(drafter, "rows:8").chat(HELLO, replace(params, thinking_token_budget=11))
        assert (got.token_ids, got.token_logprobs) == (cut.token_ids, cut.token_logprobs)
        assert got.stats.accepted >= least


@pytest.mark.parametrize("marking", ["spelled", "special"])
def test_a_thought_that_the_model_starts_is_counted_from_its_marker(tmp_path, marking):
    llm = thinker(tmp_path, marking=marking, ending="{# <think> #}")
    [start] = llm.chat(HELLO, unprompted(llm, replace(SAMPLED, thinking_token_budget=0)))
    assert (start.reasoning, start.content) == ("", start.text)  # it did not think, so nothing was forced
    [request] = llm.session.requests([[1]], replace(SAMPLED, thinking_token_budget=2))
    thought = llm.tokenizer.encode(" <think>ab")
    assert not any(request.seq.sampler.rule(thought[:end]).allowed for end in range(len(thought)))
    assert request.seq.sampler.rule(thought).allowed
    assert not request.seq.sampler.rule(llm.tokenizer.encode(" <think>a</think>bcd")).allowed


def test_a_budget_never_cuts_a_character_and_the_schema_follows(tmp_path):
    llm = thinker(tmp_path)
    for budget in range(1, 12):
        [got] = llm.chat(
            HELLO, unprompted(llm, replace(SAMPLED, thinking_token_budget=budget, json_schema=SCHEMA, logit_bias={}))
        )
        assert json.loads(got.content) == {"a": None}
        assert budget <= len(got.text.partition("\n</think>")[0].encode()) + 1 <= budget + 4
        assert "\ufffd" not in got.reasoning


def test_a_reply_to_a_schema_has_a_thought_only_if_asked_and_says_so(tmp_path, notices):
    llm = thinker(tmp_path)
    params = SamplingParams(json_schema=SCHEMA, max_tokens=200)
    assert llm.chat(HELLO, params)[0].text == '{"a": null}'
    assert [one for one in notices if "has no reasoning" in one] != []
    [got] = llm.chat(HELLO, unprompted(llm, replace(params, logit_bias={})), reasoning_effort="minimal")
    assert (got.content, 128 <= len(got.reasoning.encode()) < 132) == ('{"a": null}', True)


@pytest.mark.parametrize("effort", [None, "none"])
@pytest.mark.parametrize("name", REASONING_FORMS)
def test_without_a_thought_the_text_is_just_the_answer(tmp_path, name, effort):
    llm = thinker(tmp_path, name, ending=f"{{# {REASONING_FORMS[name].start} #}}")
    eager = dict.fromkeys(llm.tokenizer.encode(REASONING_FORMS[name].start), 50)
    assert llm.chat(HELLO, SamplingParams(choice=["1"], logit_bias=eager), reasoning_effort=effort)[0].text == "1"


def test_an_effort_goes_to_the_template_if_that_reads_it(tmp_path):
    def prompt(llm, effort):
        return llm.tokenizer.decode(llm.chat(HELLO, SAMPLED, reasoning_effort=effort)[0].prompt_token_ids)

    switched = thinker(tmp_path / "a")
    assert [prompt(switched, effort).endswith("</think>") for effort in ("none", "low", None)] == [True, False, False]
    with pytest.raises(ForerunError, match="reasoning_effort must be 'none' or"):
        prompt(switched, "much")
    own = thinker(tmp_path / "b", ending="{{ reasoning_effort }}<think>")
    assert prompt(own, "much").endswith("much<think>")
    assert own.chat(HELLO, SAMPLED, reasoning_effort="none")[0].text.startswith("\n</think>")


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content", "thinking"])
def test_earlier_reasoning_reaches_the_template_by_any_name(tmp_path, field):
    llm = thinker(tmp_path)
    [got] = llm.chat([*HELLO, {"role": "assistant", "content": "A", field: "Hm"}, *HELLO], SamplingParams(max_tokens=1))
    assert "assistant: Hm|A" in llm.tokenizer.decode(got.prompt_token_ids)


def test_a_thought_that_was_the_answer_is_shown_once(tmp_path):
    llm, said = thinker(tmp_path), {"role": "assistant", "content": "A", "reasoning_content": "A\n"}
    [got] = llm.chat([*HELLO, said, *HELLO], SamplingParams(max_tokens=1))
    assert "assistant: |A" in llm.tokenizer.decode(got.prompt_token_ids)


def test_a_model_that_does_not_reason_says_that_it_passes_over_both(plain, notices):
    [got] = plain.chat(HELLO, replace(SAMPLED, thinking_token_budget=1), reasoning_effort="low")
    assert got.token_ids == plain.chat(HELLO, SAMPLED)[0].token_ids
    assert [one.partition(" is ignored")[0] for one in notices] == ["reasoning_effort", "thinking_token_budget"]


def test_a_thought_that_is_opened_again_is_closed_at_once(tmp_path):
    plain = thinker(tmp_path)
    eager = {plain.tokenizer.get_added_vocab()["<think>"]: 7, tiny.END: -100}
    params = replace(unprompted(plain), thinking_token_budget=3)
    params = replace(params, logit_bias=params.logit_bias | eager | dict.fromkeys(range(64, 90), 5))
    [got] = plain.chat(HELLO, params)
    later = got.text.partition("</think>")[2].removesuffix("<think>").removesuffix("<think>\n")
    assert later.count("<think>") == later.count("<think>\n</think>") > 2
    assert (got.reasoning, "think>" in got.content) == (got.text.partition("\n</think>")[0], False)
    for drafter in ("auto", Oracle([got])):
        assert plain.with_drafter(drafter).chat(HELLO, params)[0].token_logprobs == got.token_logprobs


def test_lead_bytes_do_not_escape_the_budget(tmp_path):
    llm = thinker(tmp_path)
    lead = llm.tokenizer.encode("é")[0]
    [got] = llm.chat(HELLO, SamplingParams(max_tokens=20, logit_bias={lead: 100}, thinking_token_budget=4))
    assert got.token_ids[:9] == [lead] * 7 + llm.tokenizer.encode("\n</think>")


@pytest.mark.parametrize(
    ("text", "is_forced"),
    [
        ("ab<tool_call>\n<function=f>\n<parameter=a>\n<think>", False),
        ("ab\n<function=f>\n<parameter=a>\nlong", False),
        ("a `<tool_call>` b", True),
        ("a <tool_call> tag", True),
    ],
)
def test_the_budget_ends_where_a_call_ends_the_thought(text, is_forced):
    form = REASONING_FORMS["think"]
    reply_format = ReplyFormat(form, "begun", form=CALL_FORMS["qwen3_xml"], functions={"f": None}, calls="auto")
    markers = reply_format.in_thought(as_bytes), reply_format.after_thought(as_bytes)
    budget = ThinkingBudget(5, form.start, form.end, list(b"</think>"), lambda byte: bytes([byte]), True, *markers)
    assert (budget.forced(functools.reduce(budget.after, text.encode(), budget.first)) is not None) == is_forced
