"""The prompt cache on disk gives a new engine the bits of a cold run."""

import os
import random
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from forerun import LLM, ForerunError, SamplingParams
from forerun.ops import PAGE_SLOTS, open_backend

from support import families, own_drafters, tiny

PARAMS = SamplingParams(max_tokens=40, ignore_eos=True, logprobs=1)
SIZE = {"max_position_embeddings": 1024}
CASES = {
    "attention": {},
    "windows": families.CASES["gemma4_text"],
    "delta rule": families.CASES["qwen3_5_text"],
    "convolutions": families.CASES["lfm2"],
}


def text(length, seed=0):
    return random.Random(seed).choices(range(250), k=length)


def result(completion):
    return completion.token_ids, completion.token_logprobs


def run(folder, cache, prompt, params=PARAMS, drafter="none", **options):
    """In an engine of its own."""
    return LLM(
        folder, drafter, "auto" if drafter in ("none", "auto") else "rows:5", prompt_cache=cache, **options
    ).generate([prompt], params)[0]


@pytest.fixture(scope="module", params=CASES)
def folder(request, tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), **CASES[request.param], **SIZE)


@pytest.mark.parametrize("drafter", ["suffix", "auto"])
def test_a_new_engine_goes_on_from_the_prompt_and_from_the_reply(folder, tmp_path, drafter):
    first = run(folder, tmp_path, prompt := text(310))
    assert first.stats.cached_tokens == 0
    longer = prompt + first.token_ids + text(20, 1)
    for tokens, cached in ((prompt, 288), (longer, 320)):
        got = run(folder, tmp_path, tokens, drafter=drafter)
        assert (result(got), got.stats.cached_tokens) == (result(run(folder, None, tokens)), cached)


@pytest.mark.parametrize("drafter", ["none", "auto"])
def test_a_shared_start_is_reused_once_two_texts_have_parted_there(folder, tmp_path, drafter):
    prompts = [text(200) + text(150, seed) for seed in (1, 2, 3)]
    *_, got = (run(folder, tmp_path, prompt, drafter=drafter) for prompt in prompts)
    assert (result(got), got.stats.cached_tokens) == (result(run(folder, None, prompts[-1])), 192)


@pytest.mark.parametrize("harm", ["cut", "flipped", "emptied", "swapped", "removed"])
def test_damage_is_computed_again_and_mended(folder, tmp_path, harm):
    expected, chance = run(folder, tmp_path, prompt := text(310)), random.Random(0)
    for kind in ("kv", "state"):
        files = sorted(tmp_path.glob(f"*.{kind}"), key=lambda path: -path.stat().st_mtime_ns)
        for path in files[3:5] if kind == "kv" else files:
            data = bytearray(path.read_bytes())
            data[chance.randrange(len(data))] ^= 4
            other = next(tmp_path.glob("*.kv")).read_bytes() + b"\0" * (kind == "state")
            path.write_bytes({"cut": path.read_bytes()[:-1], "flipped": data, "swapped": other}.get(harm, b""))
            if harm == "removed":
                path.unlink()
    runs = [run(folder, tmp_path, prompt) for _ in range(2)]
    assert [result(one) for one in runs] == [result(expected)] * 2
    assert runs[0].stats.cached_tokens <= 4 * PAGE_SLOTS
    assert runs[1].stats.cached_tokens == 288


def test_a_small_cache_in_memory_takes_what_it_has_room_for(folder, tmp_path):
    prompts = [text(310, seed) for seed in range(4)]
    expected = LLM(folder, "none", prompt_cache=tmp_path).generate(prompts, PARAMS)
    roomy = LLM(folder, "none").session.engine.scheduler.cache
    size = 1.3e-9 * roomy.pages_needed(400) * roomy.stores.page_bytes
    llm = LLM(folder, "suffix", "rows:4", prompt_cache=tmp_path, kv_cache_gb=size, max_model_len=400)
    got = llm.generate(prompts * 2, PARAMS)
    assert list(map(result, got)) == list(map(result, expected * 2))
    assert [one.stats.cached_tokens >= 288 for one in got] == [True] * 8
    assert llm.session.engine.scheduler.cache.pages_in_use == 0


def test_a_draft_model_reads_none_of_it_again(target, sibling, tmp_path, monkeypatch):
    rows = []
    for _ in range(2):
        llm = LLM(target, f"model:{sibling}", "rows:5", prompt_cache=tmp_path)
        forward, counted = llm.session.engine.drafter.sources["model"]._forward, []
        monkeypatch.setattr(
            forward,
            "run",
            lambda spans, run=forward.run, counted=counted: counted.append(len(spans[0].tokens)) or run(spans),
        )
        stats = llm.generate([text(310)], PARAMS)[0].stats
        rows.append((sum(counted), stats.accepted))
    assert rows[0][1] == rows[1][1] > 5
    assert rows[0][0] - rows[1][0] == 288


def test_an_mtp_module_has_its_pages_too(tmp_path):
    model = tiny.model(**CASES["delta rule"])
    folder = own_drafters.save_qwen(tmp_path / "model", model, own_drafters.mtp_module(model))
    guesses = []
    for cached in (0, 288):
        llm = LLM(folder, "mtp", "chain:2", prompt_cache=tmp_path / "cache")
        guesses.append(own := [])
        llm.session.engine.listeners.append(lambda step, own=own: own.extend(step.advances[0].draft.tokens))
        assert llm.generate([text(310)], PARAMS)[0].stats.cached_tokens == cached
    assert guesses[0] == guesses[1] != []


def test_whatever_could_change_a_bit_is_kept_apart(tmp_path):
    from peft import LoraConfig, get_peft_model

    folder, cache, prompt = tiny.save(tmp_path / "model"), tmp_path / "cache", text(100)
    for name in "ab":
        adapted = get_peft_model(tiny.model(), LoraConfig(r=2, target_modules=["k_proj"], init_lora_weights=False))
        adapted.save_pretrained(tmp_path / name)
    others = [{}, {"quantize": "int8"}, {"kv_dtype": "float32"}, {"lora": tmp_path / "a"}, {"lora": tmp_path / "b"}]
    others += [{"quantize": "none"}]
    others += [{"params": replace(PARAMS, cache_salt=salt)} for salt in ("a", "b")]
    others += [{"device": "cpu:portable"}] * (open_backend("cpu").name != "cpu:portable")
    for cached in (0, 96):
        assert [run(folder, cache, prompt, **options).stats.cached_tokens for options in others] == [cached] * len(
            others
        )
    tiny.edit_json(f"{folder}/config.json", rms_norm_eps=0.1)
    assert run(folder, cache, prompt).stats.cached_tokens == 0
    tiny.save(folder, noise=0.1, rms_norm_eps=0.1)
    assert run(folder, cache, prompt).stats.cached_tokens == 0


def test_it_stays_within_its_limit_and_removes_only_its_own_files(target, tmp_path):
    (tmp_path / "notes.kv").write_text("mine")
    os.utime(tmp_path / "notes.kv", (0, 0))
    llm = LLM(target, "none", prompt_cache=tmp_path, prompt_cache_gb=1e-3)
    for seed in range(20):
        llm.generate([text(100) + text(200, seed + 1)], PARAMS)
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 1_000_004
    cached = [run(target, tmp_path, text(100) + text(200, seed)).stats.cached_tokens for seed in (20, 1)]
    assert (cached, (tmp_path / "notes.kv").read_text()) == ([288, 96], "mine")


def test_a_killed_process_leaves_what_it_had_read(target, plain, tmp_path):
    program = f"""if True:
        import os, signal, forerun
        llm = forerun.LLM({target!r}, "none", prompt_cache={str(tmp_path)!r})
        llm.session.engine.listeners.append(lambda step: os._exit(9))
        llm.generate([{text(400)}])"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 9
    got = run(target, tmp_path, text(400))
    assert (result(got), got.stats.cached_tokens) == (result(plain.generate([text(400)], PARAMS)[0]), 256)


def test_a_folder_that_is_deleted_or_blocked_costs_only_time(target, tmp_path, notices):
    llm = LLM(target, "none", prompt_cache=(cache := tmp_path / "cache"))
    shutil.rmtree(cache)
    llm.generate([text(100)], PARAMS)
    assert run(target, cache, text(100)).stats.cached_tokens == 96
    shutil.rmtree(cache)
    cache.touch()
    assert result(llm.generate([text(99, 1)], PARAMS)[0]) == result(run(target, None, text(99, 1)))
    assert 1 <= len([one for one in notices if "cannot be written" in one]) <= 2  # once for each cause


def test_what_it_cannot_do_is_refused(target, tmp_path):
    (tmp_path / "file").touch()
    for options, cause in (
        ({"prompt_cache": tmp_path / "file"}, "must be a folder"),
        ({"prompt_cache": ""}, "must be a folder"),
        ({"prompt_cache": True}, "must be a folder"),
        ({"prompt_cache_gb": 1}, "there is none"),
        ({"prompt_cache": tmp_path, "device": "torch"}, "natively on the CPU"),
    ):
        with pytest.raises(ForerunError, match=cause):
            LLM(target, "none", **options)
