"""Streams, interruptions, threads, and what a drafter is shown."""

import copy
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from forerun import LLM, ForerunError, SamplingParams
from forerun.draft import Draft, Tap

from support import tiny
from support.scripted import Oracle, Scripted, Thicket, assert_idle, result, results

PARAMS = SamplingParams(max_tokens=60, temperature=1, seed=1, logprobs=1, ignore_eos=True)
PROMPTS = ["one", "two " * 20, "three"]


@pytest.fixture(scope="module")
def expected(plain):
    return plain.generate(PROMPTS, PARAMS)


def joined(chunks):
    """Checks that the chunks add up to their completion."""
    *early, last = chunks
    assert all("".join(text for text, _ in chunk.pieces) == chunk.text for chunk in chunks)
    assert all(chunk.completion is None for chunk in early)
    assert "".join(chunk.text for chunk in chunks) == last.completion.text
    assert [token for chunk in chunks for token in chunk.token_ids] == last.completion.token_ids
    return result(last.completion)


def test_a_stream_of_random_bytes_adds_up_to_the_unstreamed_text(plain, expected):
    llm = plain.with_drafter(Thicket(expected), "rows:20")
    for prompt, completion in zip(PROMPTS, expected, strict=True):
        chunks = list(llm.stream(prompt, PARAMS))
        assert joined(chunks) == result(completion)
        assert len(chunks) == chunks[-1].completion.stats.target_passes + 1 < 50
        assert completion.text == plain.tokenizer.decode(completion.token_ids, skip_special_tokens=True)


def test_chat_applies_the_template(plain):
    conversation = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    [answer] = plain.chat(conversation, PARAMS)
    assert plain.tokenizer.decode(answer.prompt_token_ids) == "user: Hi<end>assistant: "
    assert joined(list(plain.stream(conversation, PARAMS))) == result(answer)
    both = plain.chat([conversation, conversation], PARAMS, chat_template_kwargs={"speaker": "cat"})
    assert [plain.tokenizer.decode(c.prompt_token_ids) for c in both] == ["user: Hi<end>cat: "] * 2


def test_closing_a_stream_frees_it_and_spares_its_neighbour(plain, expected):
    llm = plain.with_drafter(drafter := Oracle(expected), "chain:2")
    closed, dropped, kept = (llm.stream(prompt, PARAMS) for prompt in PROMPTS)
    first, _, _ = next(kept), next(closed), next(dropped)
    closed.close()
    del dropped
    gc.collect()
    assert len(drafter.attached) == 1
    assert joined([first, *kept]) == result(expected[2])
    assert_idle(llm)


def test_threads_share_one_engine(plain, sibling, expected):
    llm = plain.with_drafter(f"model:{sibling}", "rows:4")
    with ThreadPoolExecutor(6) as pool:
        streamed = pool.map(lambda prompt: joined(list(llm.stream(prompt, PARAMS))), PROMPTS * 2)
        whole = pool.map(lambda prompt: result(llm.generate(prompt, PARAMS)[0]), PROMPTS * 2)
        assert list(streamed) == list(whole) == results(expected) * 2
    assert_idle(llm)


def test_a_late_request_joins_within_a_few_steps(plain):
    llm, started, steps = plain.with_drafter("none"), threading.Event(), []
    engine = llm.session.engine

    def watch(step):
        steps.append(len(step.advances))
        started.set()
        while len(steps) == 1 and len(engine.lock._queue) < 2:  # until the late request is waiting its turn
            time.sleep(0.001)

    engine.listeners.append(watch)
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(llm.generate, "a", replace(PARAMS, max_tokens=300))
        started.wait()
        llm.generate("b", replace(PARAMS, max_tokens=3))
        long.result()
    assert steps[:5] == [1, 2, 2, 2, 1]


def test_more_prompts_than_fit_in_a_pass(plain, sibling):
    prompts, params = [[token] * (1 + token % 9) for token in range(150)], SamplingParams(max_tokens=6, logprobs=0)
    llm = plain.with_drafter(f"model:{sibling}", "rows:100")
    assert results(llm.generate(prompts, params)) == results(plain.generate(prompts, params))


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("place", ["drafter.propose", "drafter.observe", "drafter.pass", "pass", "commit"])
def test_an_interrupted_step_leaves_nothing_behind(plain, sibling, expected, monkeypatch, place, error):
    llm = plain.with_drafter(f"model:{sibling}", "rows:6")
    engine = llm.session.engine
    owner, method = {
        "drafter.propose": (engine.drafter, "propose"),
        "drafter.observe": (engine.drafter, "observe"),
        "drafter.pass": (engine.drafter.sources["model"]._forward, "run"),
        "pass": (engine._forward, "run"),
        "commit": (engine.scheduler.cache, "commit"),  # between verification and commit
    }[place]
    bystander = llm.stream(PROMPTS[2], PARAMS)
    chunks = [next(bystander)]
    original, calls = getattr(owner, method), iter(range(10**6))

    def fail_once(*args, **kwargs):
        if next(calls) == 4:
            raise error
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, method, fail_once)
    with pytest.raises(error):
        llm.generate(PROMPTS[:2], PARAMS)
    assert joined([*chunks, *bystander]) == result(expected[2])
    assert_idle(llm)
    again = llm.generate(PROMPTS, PARAMS)
    assert results(again) == results(expected)
    assert all(completion.stats.accepted > 20 for completion in again)


@pytest.mark.parametrize(
    ("drafts", "cause"),
    [
        ([Draft([tiny.VOCABULARY], [-1], [1])], "outside the vocabulary"),
        ([Draft([1, 2], [1, -1], [1, 1])], "does not come before"),
        ([Draft([1], [-1], [float("nan")])], "not a chance"),
        ([Draft([1], [], [1])], "0 parents"),
        ([Draft([1.5], [-1], [1])], "integer"),
        ([], "one valid Draft for each sequence: it has 0 for 1"),
        (Draft([1], [-1], [1]), "put it in a list"),
        (None, "one valid Draft for each"),
    ],
)
def test_a_broken_draft_is_an_error_that_names_the_drafter(plain, drafts, cause):
    class Broken(Scripted):
        def propose(self, seqs, budgets):
            return drafts

    llm = plain.with_drafter(Broken(), "rows:4")
    with pytest.raises(ForerunError, match=cause) as caught:
        llm.generate("a", PARAMS)
    assert "Broken.propose" in str(caught.value)
    assert_idle(llm)


def test_a_drafter_is_shown_the_states_of_kept_rows_and_the_logits_of_all(tmp_path):
    folder = tiny.save(tmp_path, dtype=torch.float32)
    plain, prompt = LLM(folder, "none", kv_dtype="float32"), "x" * 300
    [completion] = plain.generate(prompt, PARAMS)

    class Watcher(Thicket):
        taps = (Tap(0), Tap(2), Tap(3, normed=True))

        def observe(self, step):
            for advance in step.advances:
                assert advance.start == len(seen)
                assert len(advance.logits) == (1 + len(advance.draft) if advance.seq.generated else 0)
                seen.extend(torch.tensor(np.stack([step.taps[tap][row] for tap in self.taps])) for row in advance.kept)

    seen = []
    plain.with_drafter(Watcher([completion]), "rows:20").generate(prompt, PARAMS)
    ids = torch.tensor([completion.prompt_token_ids + completion.token_ids[:-1]])
    with torch.no_grad():
        states = AutoModelForCausalLM.from_pretrained(folder)(ids, output_hidden_states=True).hidden_states
    torch.testing.assert_close(
        torch.stack(seen), torch.stack([states[i][0] for i in (0, 2, 3)], 1), rtol=1e-3, atol=2e-3
    )


def test_a_drafter_that_wins_nothing_is_reported_once(plain, expected, notices):
    llm = plain.with_drafter(Oracle(expected, right=0), "chain:2")
    stats = llm.generate(PROMPTS, PARAMS)[0].stats
    assert (stats.drafter, stats.verify, stats.accepted, stats.target_passes) == ("Oracle", "match", 0, 59)
    llm.generate(PROMPTS, PARAMS)
    assert notices == ["the drafter Oracle had 0 tokens accepted in 177 passes; try the drafter suffix+recycle"]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.generate(""), "empty"),
        (lambda llm: llm.generate([[]]), "empty"),
        (lambda llm: llm.generate([[1, tiny.VOCABULARY]]), "token id 261"),
        (lambda llm: llm.generate([[-1]]), "token id -1"),
        (lambda llm: llm.generate([[1.0]]), "integer"),
        (lambda llm: llm.generate([1, 2]), "list of lists"),
        (lambda llm: llm.generate(None), "prompts must be"),
        (lambda llm: llm.generate("\ud800"), "Unicode"),
        (lambda llm: llm.generate(["a"], [PARAMS, PARAMS]), "1 prompts and 2 params"),
        (lambda llm: llm.generate("a", {"max_tokens": 1}), "SamplingParams"),
        (lambda llm: llm.chat("hello"), "conversation is a list"),
        (lambda llm: llm.chat([]), "conversation is a list"),
        (lambda llm: llm.chat([{"content": "a"}]), "message 1"),
        (lambda llm: llm.chat([{"role": "user", "content": 3}]), "must be text"),
        (lambda llm: llm.stream(""), "empty"),
        (lambda llm: llm.stream("a", SamplingParams(n=2)), "one choice"),
    ],
)
def test_a_bad_request_is_refused(plain, call, cause):
    with pytest.raises(ForerunError, match=cause):
        call(plain)
    assert_idle(plain)


def test_a_reply_that_fails_costs_no_other_its_result(plain, expected):
    impossible = SamplingParams(choice=["a"], min_tokens=5)
    with pytest.raises(ForerunError, match=r"reply 1 of 4 failed: .*min_tokens.*`completions`") as failure:
        plain.generate(["a", *PROMPTS], [impossible, *[PARAMS] * 3])
    assert failure.value.completions[0] is None
    assert results(failure.value.completions[1:]) == results(expected)
    assert_idle(plain)


@pytest.mark.parametrize(
    "change", ["tokens.append(1)", "tokens += [1]", "tokens[0] = 1", "del tokens[1:]", "tokens.sort()"]
)
def test_a_drafter_cannot_change_the_text_and_can_change_a_copy(plain, change):
    class Meddling(Scripted):
        def propose(self, seqs, budgets):
            for tokens in (seqs[0].tokens[:], copy.copy(seqs[0].tokens), copy.deepcopy(seqs[0].tokens)):
                exec(change, {"tokens": tokens})
            reached.append(True)
            exec(change, {"tokens": seqs[0].tokens})

    reached, llm = [], plain.with_drafter(Meddling(), "rows:4")
    with pytest.raises(ForerunError, match="cannot be changed"):
        llm.generate("a", PARAMS)
    assert reached
    assert_idle(llm)
