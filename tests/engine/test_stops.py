"""A run of accepted tokens must end exactly where plain decoding ends."""

from dataclasses import replace

import pytest

from forerun import LLM, ForerunError, SamplingParams

from support import tiny
from support.scripted import Oracle, Scripted, assert_idle, chain, result

PROMPT = [1, tiny.END, 2]
LETTERS = dict.fromkeys(range(64, 90), 100)  # a to z, so that the text is printable
BASE = SamplingParams(max_tokens=30, temperature=3, seed=3, logprobs=1, logit_bias=LETTERS)


@pytest.fixture(scope="module")
def whole(plain):
    return plain.generate([PROMPT], BASE)[0]


def check(plain, whole, length, reason, **changes):
    """Both ways, the reply is the first `length` tokens of the whole."""
    params = replace(BASE, **changes)
    llm = plain.with_drafter(Oracle([whole]), "chain:7")
    [got] = llm.generate([PROMPT], params)
    assert result(got) == result(plain.generate([PROMPT], params)[0])
    assert (got.token_ids, got.token_logprobs) == (whole.token_ids[:length], whole.token_logprobs[:length])
    assert (got.finish_reason, len(got.top_logprobs)) == (reason, length)
    assert got.stats.target_passes == -(-(length - 1) // 8)
    assert_idle(llm)
    return got


@pytest.mark.parametrize("at", range(12))
def test_an_end_token_at_each_offset(plain, whole, at):
    first = whole.token_ids.index(whole.token_ids[at])
    assert check(plain, whole, first + 1, "stop", stop_token_ids=[whole.token_ids[at]]).text == whole.text[:first]


@pytest.mark.parametrize("form", ["one", "list", "none", "ignored"])
def test_the_models_own_end_tokens(tmp_path, whole, form):
    end = whole.token_ids[4]
    eos = {"one": end, "list": [0, end], "none": None, "ignored": end}[form]
    llm = LLM(tiny.save(tmp_path, words=tiny.tokenizer(eos=None), generation={"eos_token_id": eos}), "none")
    if form in ("one", "list"):
        check(llm, whole, whole.token_ids.index(end) + 1, "stop")
    else:
        check(llm, whole, 30, "length", ignore_eos=form == "ignored")


def test_an_end_token_in_the_prompt_or_in_a_rejected_draft_ends_nothing(plain, whole):
    class Ender(Scripted):
        def draft(self, seq, budget):
            return chain([tiny.END, tiny.END])

    [got] = plain.with_drafter(Ender(), "chain:2").generate([PROMPT], BASE)
    assert result(got) == result(whole)
    assert len(got.token_ids) == 30 < got.stats.drafted


@pytest.mark.parametrize("at", [0, 2, 7, 8, 15])  # the second run starts at token 9
def test_a_stop_string_within_or_across_runs(plain, whole, at):
    assert check(plain, whole, at + 3, "stop", stop=whole.text[at : at + 3]).text == whole.text[:at]


def test_the_earliest_stop_wins(plain, whole):
    stops = [whole.text[5:8], whole.text[3:5], whole.text[2:5]]
    assert check(plain, whole, 5, "stop", stop=stops).text == whole.text[:2]


def test_min_tokens_holds_off_a_stop_string(plain, whole):
    got = check(plain, whole, 14, "stop", stop=[whole.text[1:4], whole.text[11:14]], min_tokens=4)
    assert got.text == whole.text[:11]


@pytest.mark.parametrize("cap", [1, 2, 3, 9, 10])
def test_the_length_cap(plain, whole, cap):
    assert check(plain, whole, cap, "length", max_tokens=cap).stats.drafted <= max(cap - 2, 0)


@pytest.mark.parametrize(("cap", "length", "reason"), [(4, 4, "length"), (5, 5, "stop"), (6, 5, "stop")])
def test_a_stop_near_the_cap(plain, whole, cap, length, reason):
    check(plain, whole, length, reason, max_tokens=cap, stop=whole.text[2:5])


@pytest.mark.parametrize("length", range(52, 64))
def test_replies_end_at_the_context_limit_in_a_cache_with_no_slot_to_spare(target, plain, sibling, length):
    prompt, params = [list(range(length))], SamplingParams(ignore_eos=True, logprobs=0)
    expected = plain.generate(prompt, replace(params, max_tokens=64 - length))
    for drafter, gigabytes in ((Oracle(expected), 53e-6), (f"model:{sibling}", 106e-6)):
        llm = LLM(target, drafter, "rows:12", max_model_len=64, kv_cache_gb=gigabytes)
        assert llm.session.engine.scheduler.cache.pages == 2
        assert result(llm.generate(prompt, params)[0]) == result(expected[0])


@pytest.mark.parametrize("length", [64, 65])
def test_a_prompt_that_leaves_no_room_fails_before_any_work(target, length):
    llm = LLM(target, drafter := Scripted(), "rows:4", max_model_len=64)
    with pytest.raises(ForerunError, match=rf"prompt 2: the prompt has {length} tokens .* limit of 64"):
        llm.generate([[1], [1] * length])
    assert drafter.attachments == 0


def test_the_limit_that_a_cache_sets_is_the_same_with_any_drafter(target, sibling):
    params = SamplingParams(ignore_eos=True)
    plain, drafted = (
        LLM(target, name, kv_cache_gb=2.3e-4).generate([[1]], params)[0] for name in ("none", f"model:{sibling}")
    )
    assert (result(drafted), len(plain.token_ids)) == (result(plain), 191)


def test_a_small_cache_lowers_the_limit_and_says_so(target, notices):
    [completion] = LLM(target, "none", kv_cache_gb=70e-6).generate([[1]], SamplingParams(ignore_eos=True))
    assert (len(completion.token_ids), completion.finish_reason) == (63, "length")
    assert any("holds 64 tokens" in message for message in notices)


def test_a_stop_string_that_is_a_special_token(plain):
    params = SamplingParams(max_tokens=4, ignore_eos=True, logit_bias={tiny.END: 100}, stop="<end>")
    [got] = plain.generate([PROMPT], params)
    assert (got.text, got.token_ids, got.finish_reason) == ("", [tiny.END], "stop")
