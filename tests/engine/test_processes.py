"""Forks, pools of workers, and limits on a process."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading

import pytest

from forerun import LLM, ForerunError, SamplingParams
from forerun.suffix.corpus import Corpus

from support import tiny
from support.scripted import assert_idle, results

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks, and limits the address space"),
    pytest.mark.filterwarnings("ignore:.*fork.*"),
]
PARAMS = SamplingParams(max_tokens=12, logprobs=0, temperature=1, seed=1, regex="[a-z]{20}")


def holds_in_a_fork(claim):
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)  # a hang becomes a failure
            os._exit(0 if claim() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


def test_a_child_works_whatever_another_thread_was_doing(target, sibling):
    llm, stop, theirs = LLM(target, f"suffix+model:{sibling}", "rows:4", threads=2), threading.Event(), []
    expected, long = results(llm.generate("a", PARAMS)), SamplingParams(max_tokens=50, n=8, ignore_eos=True)

    def generate():
        while not stop.is_set():
            theirs.append(results(llm.generate("b" * 200, long)))

    def in_child():
        same = results(llm.generate("a", PARAMS)) == expected
        assert_idle(llm)  # the other thread's request does not run on in the child
        return same

    (thread := threading.Thread(target=generate)).start()
    try:
        assert all(holds_in_a_fork(in_child) for _ in range(12))
    finally:
        stop.set()
        thread.join()
    assert theirs == [results(llm.generate("b" * 200, long))] * len(theirs)
    assert results(llm.generate("a", PARAMS)) == expected


def test_a_stream_goes_on_in_the_child_unless_a_step_was_cut_off(plain):
    llm = plain.with_drafter("none")
    [expected], stream = llm.generate("a", PARAMS), llm.stream("a", PARAMS)
    next(stream)
    assert holds_in_a_fork(lambda: list(stream)[-1].completion.text == expected.text)

    def is_refused():
        with pytest.raises(ForerunError, match="the process forked"):
            list(stream)
        return True

    (holder := threading.Thread(target=llm.session.engine.lock.acquire)).start()
    holder.join()
    assert holds_in_a_fork(is_refused)
    llm.session.engine.lock.release()
    assert list(stream)[-1].completion.text == expected.text


_workers_llm = None


def _reply(seed):
    return _workers_llm.generate("a", SamplingParams(max_tokens=8, ignore_eos=True, temperature=2, seed=seed))[
        0
    ].token_ids


@pytest.mark.parametrize("ending", ["close", "terminate"])
def test_every_reply_of_a_pool_reaches_the_corpus(target, tmp_path, monkeypatch, ending):
    llm = LLM(target, "suffix", "rows:2", corpus=tmp_path / "corpus", threads=1)
    monkeypatch.setitem(globals(), "_workers_llm", llm)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        replies = pool.map(_reply, range(40))
        getattr(pool, ending)()
        pool.join()
    saved = Corpus(tmp_path / "corpus", tiny.tokenizer().get_vocab()).read()
    assert sorted(text.tolist() for text in saved) == sorted(replies)


LIMITED = """
import json, resource, sys
import psutil, transformers.models.llama.modeling_llama
from forerun import LLM, ForerunError, SamplingParams
target, limit = sys.argv[1], getattr(resource, sys.argv[2])
LLM(target, "none", kv_cache_gb=0.01, model_impl="transformers").generate("a", SamplingParams(max_tokens=2))
taken = psutil.Process().memory_info()
resource.setrlimit(limit, [(taken.vms if limit == resource.RLIMIT_AS else taken.data) + 2 * 10**9] * 2)
texts = []
for options in ({"drafter": f"suffix+model:{target}"}, {"model_impl": "transformers"}, {"kv_cache_gb": 100}):
    try:
        texts += [LLM(target, **options).generate("a", SamplingParams(max_tokens=8))[0].text]
    except ForerunError as error:
        texts += [str(error)]
print(json.dumps(texts))
"""


@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
@pytest.mark.slow
def test_the_default_cache_fits_in_a_limited_address_space(target, plain, limit):
    done = subprocess.run([sys.executable, "-c", LIMITED, target, limit], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    *texts, refusal = json.loads(done.stdout)
    assert texts == [plain.generate("a", SamplingParams(max_tokens=8))[0].text] * 2
    assert "raise `ulimit -v`, lower kv_cache_gb" in refusal
