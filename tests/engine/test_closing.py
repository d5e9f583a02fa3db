"""`close` and `with` give back all that an `LLM` holds."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from forerun import LLM, ForerunError, SamplingParams
from forerun.suffix.corpus import Corpus

from support import tiny
from support.scripted import Scripted

PARAMS = SamplingParams(max_tokens=20, ignore_eos=True)


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("drafter", ["auto", "model:{}", "layerskip:2+lookahead"])
def test_it_frees_the_weights_the_caches_and_the_files(tmp_path, no_collector, drafter):
    folder = tiny.save(tmp_path / "model")

    def held():
        paths = [one.path for one in (*psutil.Process().open_files(), *psutil.Process().memory_maps())]
        return [path for path in paths if path.startswith(folder)]

    with LLM(folder, drafter.format(folder), device="cpu") as llm:
        kept = llm.generate("a", PARAMS)
        session = llm.session
        parts = list(map(weakref.ref, (session.target, session.target.backend, session.engine.scheduler.cache)))
        del session
        assert held()
    assert ([part() for part in parts], held(), len(kept[0].token_ids)) == ([None] * 3, [], 20)
    llm.close()
    with pytest.raises(ForerunError, match="is closed"):
        llm.generate("a")


def test_it_saves_the_corpus(target, tmp_path):
    with LLM(target, corpus=tmp_path / "corpus") as llm:
        replies = [llm.generate(text, PARAMS)[0].token_ids for text in "abc"]
        session = llm.session  # so that no finalizer does it
    corpus = Corpus(tmp_path / "corpus", session.checkpoint.tokenizer.get_vocab())
    assert [list(one) for one in corpus.read()] == replies


def test_one_that_shares_the_weights_goes_on(target):
    with LLM(target) as llm:
        other, expected = llm.with_drafter("none"), llm.generate("a", PARAMS)
    assert other.generate("a", PARAMS)[0].token_ids == expected[0].token_ids


def test_streams_fail_whether_or_not_they_have_begun(plain):
    with plain.with_drafter("auto") as llm:
        begun, waiting = llm.stream("a", PARAMS), llm.stream("b", PARAMS)
        next(begun)
    for stream in (begun, waiting):
        with pytest.raises(ForerunError, match="is closed"):
            next(stream)


def test_another_threads_call_fails(plain):
    is_running = threading.Event()
    (drafter := Scripted()).observe = lambda step: is_running.set()
    with ThreadPoolExecutor(1) as pool:
        with plain.with_drafter(drafter) as llm:
            call = pool.submit(llm.generate, "a", SamplingParams(n=64, max_tokens=500, ignore_eos=True))
            is_running.wait()
        with pytest.raises(ForerunError, match="is closed"):
            call.result()
    assert not drafter.attached
