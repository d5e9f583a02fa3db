"""The native path imports neither torch nor transformers, and without them the other features say what they lack."""

import importlib.metadata
import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from forerun import LLM, ForerunError, SamplingParams
from forerun.utils import imports

from support import gguf_files, heads, tiny

ROOT = Path(__file__).parent.parent
HEAVY = ("torch", "transformers", "threadpoolctl")
RUN = """
import io, json, sys
from forerun.cli import main

def run(*arguments):
    try:
        main(list(map(str, arguments)))
    except SystemExit as stop:
        return stop.code
"""


def python(code, *arguments, without=(), stdin=""):
    """In a new process, where importing the packages `without` fails."""
    blocked = f"import sys; sys.modules.update(dict.fromkeys({without}))"
    loaded = f"assert not [name for name in {HEAVY} if sys.modules.get(name)]"
    command = [sys.executable, "-c", "\n".join([blocked, RUN, code, loaded]), *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


COMMANDS = """
target, drafter = sys.argv[1:]
flags = "--model", target, "--drafter", drafter, "--max-tokens", 12, "--ignore-eos"
assert run("generate", "Hi", *flags, "--tree", "rows:12", "--logprobs", 1, "--json") == 0
assert run("generate", "Hi", "--model", target, "--quantize", "int4", "--json-schema", '{"const": 1}') == 0
sys.stdin = io.TextIOWrapper(io.BytesIO(b"Hi"))
assert run("chat", *flags, "--chat-template", "chatml-tools") == 0
assert run("bench", *flags, "--end", 1, "--no-memory") == 0
assert run("check", *flags, "--end", 1) == 0
"""


def test_a_gguf_file_needs_neither(tmp_path):
    folder = tiny.save(tmp_path, **gguf_files.WIDE)
    file = gguf_files.save(tmp_path / "model.gguf", folder, lambda name: "IQ3_S" if "ffn" in name else "Q4_K")
    code = 'assert run("chat", "--model", sys.argv[1], "--drafter", f"model:{sys.argv[1]}", "--max-tokens", 5) == 0'
    assert python(code, file, without=HEAVY, stdin="Hi").stdout.strip()


@pytest.mark.parametrize("without", [(), HEAVY], ids=["installed", "missing"])
def test_the_commands_need_neither(target, sibling, plain, without):
    drafter = f"suffix+recycle+model:{sibling}+layerskip:2+jacobi+{heads.trained('eagle3')}"
    reply = json.loads(python(COMMANDS, target, drafter, without=without).stdout.splitlines()[0])
    messages, params = [{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=12, ignore_eos=True, logprobs=1)
    [expected] = plain.chat(messages, params)
    assert (reply["token_ids"], reply["token_logprobs"]) == (expected.token_ids, expected.token_logprobs)
    [here] = plain.with_drafter(drafter, "rows:12").chat(messages, params)
    for name in ("drafted_by_source", "accepted_by_source"):
        assert reply["stats"][name] == getattr(here.stats, name)
    assert here.stats.tokens_per_pass > 1.5


SERVE = """
import os, signal, socket, threading, time, urllib.request

with socket.create_server(("127.0.0.1", 0)) as vacant:
    port = vacant.getsockname()[1]

def ask():
    body = {"messages": [{"role": "user", "content": "Hi"}], "choice": ["yes"]}
    url, headers = f"http://127.0.0.1:{port}/v1/chat/completions", {"Content-Type": "application/json"}
    for _ in range(600):
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            print(opener.open(urllib.request.Request(url, json.dumps(body).encode(), headers)).read().decode())
            break
        except OSError:
            time.sleep(0.1)
    signal.raise_signal(signal.SIGTERM)

threading.Thread(target=ask).start()
assert run("serve", "--model", sys.argv[1], "--port", port) == 0
"""


def test_nor_does_the_server(target):
    assert json.loads(python(SERVE, target).stdout)["choices"][0]["message"]["content"] == "yes"


REFUSED = """
from forerun import LLM, ForerunError, SamplingParams
from forerun.draft import BaseDrafter, Draft, Tap

class Own(BaseDrafter):
    taps = (Tap(1),)

    def propose(self, seqs, budgets):
        return [Draft([64], [-1], [0.5])] * len(seqs)

    def observe(self, step):
        step.taps[Tap(1)].sum()

target, other, growmap = sys.argv[1:]
llm = LLM(target, Own(), "chain:1")
[reply] = llm.generate("a", SamplingParams(max_tokens=9, logit_bias={64: 100}))
print(llm.tokenizer.encode("a"), reply.stats.accepted)
for arguments in ({"device": "cuda"}, {"device": "torch"}, {"tree": growmap},
                  {"model": other}, {"model_impl": "transformers"}):
    try:
        LLM(**{"model": target} | arguments)
    except ForerunError as error:
        print(error, file=sys.stderr)
for module in ("forerun.hf", "forerun.suffix.device"):
    try:
        __import__(module)
    except ImportError as error:
        print(error, file=sys.stderr)
run("tune", "--model", "is-never-loaded", "--out", growmap)
run("train", "medusa", "--model", target, "--out", "head", "--minutes", 1)
run("image", "--model", target, "--out", "a.png")
"""


def test_what_needs_them_says_how_to_get_them(target, tmp_path):
    (growmap := tmp_path / "tree.pt").write_bytes(b"PK")
    done = python(REFUSED, target, tiny.save(tmp_path / "other", family="olmo"), growmap, without=HEAVY)
    assert done.stdout == "[64] 4\n"
    extras = [re.search(r'pip install "\.\[(\w+)\]"', line)[1] for line in done.stderr.splitlines()]
    assert extras == ["cuda", *["torch"] * 8, "image"]


def test_the_default_install_brings_neither():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    default, extra = (
        [re.match(r"[\w-]+", one)[0] for one in wanted]
        for wanted in (project["dependencies"], project["optional-dependencies"]["torch"])
    )
    assert (extra, set(default) & set(HEAVY)) == (list(HEAVY), set())
    assert f"transformers>={imports._LEAST_TRANSFORMERS}," in "".join(project["optional-dependencies"]["torch"])


def test_an_old_transformers_that_another_program_brought_is_not_used(target, monkeypatch, request):
    real = importlib.metadata.version
    monkeypatch.setattr("importlib.metadata.version", lambda name: "4.57.1" if name == "transformers" else real(name))
    imports._newer_transformers.cache_clear()
    request.addfinalizer(imports._newer_transformers.cache_clear)
    assert type(LLM(target).tokenizer).__name__ == "NativeTokenizer"
    with pytest.raises(
        ForerunError, match=r"needs transformers 5\.17 or later; install Forerun with its `torch` extra"
    ):
        LLM(target, model_impl="transformers")
