"""The user's own defaults: the file, the variables, the flags, and an Ollama model's Modelfile."""

import json
import re
import shutil

import pytest

from forerun import LLM, ForerunError, SamplingParams
from forerun.frontend.settings import read_settings
from forerun.loader import Preset
from forerun.utils.durations import check_duration

from support import gguf_files
from support.scripted import results
from support.servers import HELLO, alone, in_process, in_thread
from support.stores import OLD, add, manifest

CONFIG = """\
default_model = "petit"
[defaults]
max_tokens = 5
min_tokens = 5
[models.small]
model = "model"
aliases = ["petit"]
system = "Sé breve."
temperature = 0.5
seed = 7
max_model_len = 300
"""
SYSTEM = [{"role": "system", "content": "Sé breve."}]


@pytest.fixture
def config(tmp_path, target, monkeypatch):
    shutil.copytree(target, tmp_path / "config/forerun/model")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    (path := tmp_path / "config/forerun/config.toml").write_text(CONFIG, "utf-8")
    return path


def test_a_flag_counts_over_a_variable_and_that_over_the_file(forerun, config, plain, monkeypatch):
    def tokens(*arguments):
        status, output, errors = forerun("generate", *arguments, "--json")
        assert (status, "small: a context of 300 tokens" in errors) == (0, True)
        return json.loads(output)["token_ids"]

    def expected(messages, **own):
        params = {"max_tokens": 5, "min_tokens": 5, "temperature": 0.5, "seed": 7} | own
        return plain.chat(messages, SamplingParams(**params))[0].token_ids

    assert tokens("hello") == tokens("Small", "hello") == tokens("hello", "-m", "petit") == expected(SYSTEM + HELLO)
    assert tokens("hello", "--system", "B") == expected([{"role": "system", "content": "B"}, *HELLO])
    monkeypatch.setenv("FORERUN_SEED", "8")
    monkeypatch.setenv("FORERUN_MAX_TOKENS", "9")
    assert tokens("hello") == expected(SYSTEM + HELLO, seed=8, max_tokens=9)
    assert tokens("hello", "--max-tokens", 2) == expected(SYSTEM + HELLO, seed=8, max_tokens=2, min_tokens=2)


@pytest.mark.slow
def test_one_models_server_has_them_and_a_request_counts_over_all(config, plain, tmp_path):
    with in_process("petit", "--top-k", 3, environment=alone(tmp_path) | {"FORERUN_SEED": "8"}) as server:
        for own in ({}, {"temperature": 0.0, "max_tokens": 7}):
            params = {"max_tokens": 5, "min_tokens": 5, "temperature": 0.5, "seed": 8, "top_k": 3} | own
            answer = server.chat(model="any name", **own).choices[0].message.content
            assert answer == plain.chat(SYSTEM + HELLO, SamplingParams(**params))[0].text
        assert re.search(
            r"tiny: a context of 300 tokens, .* GB .*, 1 thread, temperature 0.5, top-k 3, seed 8\n", server.log()
        )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_file_as_editors_save_it(config, encoding):
    clean = read_settings(None)
    config.write_text(CONFIG, encoding, newline="\r\n")
    assert read_settings(config) == clean


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[defaults]\ntemprature = 1", "has no key 'temprature'; did you mean temperature"),
        ("[models.a]\nmax-model-len = 9", "did you mean max_model_len"),
        ("[models.a]\nnum_ctx = 9", "did you mean max_model_len"),
        ("[model.a]", "did you mean models"),
        ("[server]\nprot = 1", "did you mean port"),
        ("port = 1", r"belongs under \[server\]"),
        ("[server]\ndefault_model = 'a'", "belongs at the top"),
        ("[defaults]\ncorpus = 'a'", r"belongs under \[models.NAME\]$"),
        ("[models.llama3.2]\ntop_k = 1", "a name with a dot needs quotes"),
        ("[models.a]\ntop_p = 7", r'in \[models."a"\], top_p must be'),
        ("[models.a]\nsystem = 3", "system must be text"),
        ("[models.a]\nthreads = 2026-01-01", "threads must be"),
        ("[models.a]\nreasoning_effort = 'lwo'", "reasoning_effort must be"),
        ("[models.a]\nkeep_alive = 'soon'", "keep_alive must be"),
        ("[models]\na = 1", "must be a table"),
        ("[models.a]\n[models.b]\naliases = ['A:latest']", "a and b both have the name"),
        ("[server]\nport = '80'", "port must be an integer"),
        ("version = 2", "upgrade Forerun"),
        ("a = ", "line 1|end of document"),
    ],
)
def test_a_mistake_is_named(forerun, config, text, cause):
    config.write_text(text)
    status, _, errors = forerun("serve", "--port", 0)
    assert (status, str(config) in errors, bool(re.search(cause, errors))) == (1, True, True), errors


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--config", "/no/such.toml"], "cannot be read"),
        (["--served-model-name", "a"], "--served-model-name is for one model"),
        (["--revision", "a"], "--revision is for one model"),
        (["a", "--keep-alive", "1m"], "--keep-alive is for several models"),
        (["a", "--default-model", "b"], "this server has only a"),
        (["--quantize", "int5"], "int5"),
        (["--top-p", 3], "--top-p must be"),
    ],
)
def test_flags_that_cannot_act_are_refused(forerun, flags, cause):
    status, _, errors = forerun("serve", "--port", 0, *flags)
    assert (status, cause in errors) == (1, True), errors


def test_durations():
    spelt = {"1h30m": 5400, "1.5s": 1.5, "200ms": 0.2, "0": 0, "90": 90, 7: 7, "-1m": float("inf"), -1: float("inf")}
    assert {text: check_duration("it", text) for text in spelt} == spelt


def test_thinking_has_a_default_that_any_word_of_a_request_replaces(target):
    llm = LLM(target)
    llm.tokenizer.chat_template += "{{ '<think></think>' if enable_thinking is false }}"
    llm.session.defaults.apply(Preset(reasoning_effort="low", sampling={"thinking_token_budget": 4}))

    def budget(params=None, **options):
        settings = {"template_kwargs": options.pop("kwargs", {}), **options}
        return llm.session.chat_requests([HELLO], params, **settings)[0].seq.params.thinking_token_budget

    assert [budget(), budget(reasoning_effort="none"), budget(SamplingParams(thinking_token_budget=9))] == [4, 0, 9]
    assert budget(kwargs={"enable_thinking": True}) is None


@pytest.fixture
def stored(target, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "ollama"))
    file = gguf_files.save(tmp_path / "a.gguf", target)

    def store_with(**layers):
        add(store, f"{OLD}/mario/latest", manifest(store, file, **layers))
        return LLM("ollama:mario", tree="rows:4"), LLM(file, "none")

    return store_with


def test_a_modelfile_counts_over_ollamas_own_defaults(stored, notices):
    example = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Me."}]
    given = {"temperature": 0.3, "stop": ["zz"], "num_predict": 150, "num_ctx": 400, "seed": 4, "mirostat": 1}
    llm, bare = stored(system="Sé breve.".encode(), params=given, messages=example)
    ollamas = {"top_k": 40, "top_p": 0.9, "repetition_penalty": 1.1, "repeat_last_n": 64, "logit_bias": {64: 4, 65: 4}}
    params = SamplingParams(temperature=0.3, stop="zz", max_tokens=150, seed=4, **ollamas)
    replies = llm.chat(HELLO, SamplingParams(logit_bias=ollamas["logit_bias"]))
    assert results(replies) == results(bare.chat(SYSTEM + example + HELLO, params))
    assert (llm.session.max_length, replies[0].stats.accepted > 0) == (400, True)
    assert "sets mirostat, which Forerun does not apply" in "".join(notices)
    own = [{"role": "system", "content": "Other."}]
    assert llm.chat(own + HELLO)[0].prompt_token_ids == bare.chat(own + example + HELLO, params)[0].prompt_token_ids
    assert stored()[0].session.defaults.fill(SamplingParams()).temperature == 0.8


def test_minus_one_counts_over_a_modelfile_and_its_messages_come_once(stored):
    example = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Me."}]
    with in_thread(stored(params={"num_predict": 5, "seed": 3, "repeat_penalty": 0}, messages=example)[0]) as server:

        def ask(context=(), **options):
            body = {"prompt": "a", "stream": False, "context": context, "options": options | {"ignore_eos": True}}
            return server.ask("/api/generate", body).json

        assert (ask()["eval_count"], ask(num_predict=-1)["eval_count"] > 400) == (5, True)
        assert ask()["context"] == ask()["context"] != ask(seed=-1)["context"]
        assert ask([1])["prompt_eval_count"] < ask()["prompt_eval_count"] - 10


@pytest.mark.parametrize("layers", [{"params": b"{"}, {"params": {"top_p": 3}}, {"params": [1]}, {"messages": [1]}])
def test_a_damaged_modelfile_is_named(stored, layers):
    with pytest.raises(ForerunError, match="the Modelfile of Ollama's mario"):
        stored(**layers)
