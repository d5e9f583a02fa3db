import dataclasses
import json
import os
import subprocess
import sys
import threading

import pytest

from forerun import LLM, ForerunError, SamplingParams
from forerun.cli import standard_input
from forerun.cli.generate import _speed
from forerun.cli.spelling import with_flags
from forerun.sequence import Stats
from forerun.utils.log import notice

from support import tiny
from support.scripted import result


@pytest.mark.parametrize("command", [[], ["generate"], ["bench"], ["check"], ["tune"], ["corpus"]])
def test_help_imports_no_torch(command):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "forerun", *command, "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0
    assert "Usage: forerun" in process.stdout
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "numpy"}


def test_text_goes_to_standard_output_and_figures_to_standard_error(forerun, target, sibling, plain):
    flags = ["--model", target, "--drafter", f"model:{sibling}", "--max-tokens", 20, "--ignore-eos", "--compare"]
    status, out, err = forerun("generate", "Hi", *flags)
    assert (status, out) == (
        0,
        plain.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=20, ignore_eos=True))[0].text + "\n",
    )
    assert all(words in err for words in ("speculative: 20 tokens", "plain: 20 tokens", "The two texts are identical"))


@pytest.mark.parametrize(
    ("stats", "verdict"),
    [
        (Stats(9, 0, 0, decode_seconds=0.7), "No draft token was accepted, so the difference in speed is noise."),
        (Stats(9, 5, 0, decode_seconds=2), "in speed is noise, and what drafting cost (0.50x)."),
        (Stats(8, 5, 1, decode_seconds=0.5), "2.00x plain. Saved passes explain 1.12x at most, and the rest is noise."),
        (Stats(3, 9, 6, decode_seconds=0.5), "Decode speed: 2.00x plain."),
    ],
)
def test_compare_claims_no_gain_that_speculation_cannot_explain(stats, verdict):
    assert _speed(stats, Stats(9, decode_seconds=1)).endswith(verdict)


def test_a_notice_waits_until_the_reply_has_ended(forerun, target, monkeypatch):
    def stream(*arguments, **options):
        notice("before")
        for chunk in original(*arguments, **options):
            yield chunk
            notice("during")

    original = LLM.stream
    monkeypatch.setattr(LLM, "stream", stream)
    monkeypatch.setattr(sys, "stderr", sys.stdout)
    flags = ["--model", target, "--drafter", "none", "--logit-bias", "64=100", "--max-tokens", 3]
    lines = forerun("generate", "Hi", *flags)[1].splitlines()
    assert lines[1:-1] == ["forerun: before", "aaa", *["forerun: during"] * 3]


def test_advice_is_spelt_as_flags_and_only_on_the_command_line(forerun, target, monkeypatch):
    monkeypatch.setattr("forerun.system.available_memory", lambda: 1000)
    assert "a smaller model or --quantize int8; or set --offload," in forerun("generate", "Hi", "--model", target)[2]
    with pytest.raises(ForerunError, match="or quantize='int8'; or set offload=True,"):
        LLM(target)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("raise kv_cache_gb, or lower max_model_len", "raise --kv-cache-gb, or lower --max-model-len"),
        ("max_model_len=40 gives; device=cuda:0, lora=a/b", "--max-model-len 40 gives; --device cuda:0, --lora a/b"),
        ("drafter_options has options", "--drafter-option has options"),
        ("a/max_model_len 'kv_dtype' kv_dtype.json model.quantize=none, the model's tree", None),
    ],
)
def test_only_options_are_respelt(message, expected):
    assert with_flags(message) == (expected or message)


def test_compare_shares_a_seed_when_sampling(forerun, target, sibling):
    flags = ["--model", target, "--drafter", f"model:{sibling}", "--max-tokens", 20, "--temperature", 2, "--compare"]
    assert "identical" in forerun("generate", "Hi", *flags)[2]


FORMS = {"json_schema": ('{"const": 12}', "12"), "regex": ("a{3}", "aaa"), "choice": ("one", "one")}


@pytest.mark.parametrize("name", FORMS)
def test_the_forms_of_a_reply_are_flags(forerun, target, name):
    flags = [f"--{name.replace('_', '-')}", FORMS[name][0], "--no-speculate"]
    status, out, err = forerun("generate", "Hi", "--model", target, *flags)
    assert (status, out) == (0, FORMS[name][1] + "\n")
    assert "plain: " in err


def test_every_sampling_parameter_is_a_flag_and_json_is_the_completion(forerun, target, plain):
    values = {
        "max_tokens": 25,
        "min_tokens": 2,
        "temperature": 1.2,
        "top_k": 30,
        "top_p": 0.9,
        "min_p": 0.01,
        "seed": 3,
    }
    values |= {
        "stop": "never",
        "repetition_penalty": 1.2,
        "presence_penalty": 0.5,
        "frequency_penalty": -1,
        "repeat_last_n": 5,
        "logprobs": 2,
        "prediction": "abc",
        "cache_salt": "mine",
    }
    params = SamplingParams(**values, stop_token_ids=[4, 5], ignore_eos=True, logit_bias={7: 3.5}, n=1)
    assert [name for name, value in dataclasses.asdict(params).items() if value is None] == [
        *FORMS,
        "grammar",
        "thinking_token_budget",
    ]
    flags = [part for name, value in values.items() for part in (f"--{name.replace('_', '-')}", value)]
    flags += ["--stop-token-ids", 4, "--stop-token-ids", 5, "--ignore-eos", "--logit-bias", "7=3.5", "--n", 1]
    status, out, _ = forerun("generate", "Hi", "--raw", "--json", "--model", target, *flags)
    printed = json.loads(out)
    stats = printed.pop("stats")
    assert status == 0
    assert stats["exact"] is True
    assert (stats["tokens_per_pass"], stats["tokens_per_second"]) == (
        24 / stats["target_passes"],
        24 / stats["decode_seconds"],
    )
    assert printed == json.loads(json.dumps(result(plain.generate("Hi", params)[0])))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_standard_input_reads_the_same_however_it_was_saved(forerun, target, plain, encoding, newline):
    stdin = f"é{newline}b{newline}".encode(encoding)
    _, out, _ = forerun("generate", "-", "--model", target, "--max-tokens", 1, "--json", stdin=stdin)
    assert plain.tokenizer.decode(json.loads(out)["prompt_token_ids"]) == "user: é\nb<end>assistant: "


@pytest.mark.parametrize(
    ("arguments", "stdin", "expected"),
    [
        (["What code?"], b"It is 42.\n", "user: It is 42.\n\nWhat code?<end>assistant: "),
        (["What code?"], b"\n", "user: What code?<end>assistant: "),
        ([], b"It is 42.\n", "user: It is 42.<end>assistant: "),
        (["b", "--raw"], b"a\n", "a\nb"),
    ],
)
def test_piped_input_goes_before_the_prompt(forerun, target, plain, arguments, stdin, expected):
    _, out, _ = forerun("generate", *arguments, "--model", target, "--max-tokens", 1, "--json", stdin=stdin)
    assert plain.tokenizer.decode(json.loads(out)["prompt_token_ids"]) == expected


def test_a_wait_for_input_is_announced_and_what_comes_late_is_read(monkeypatch):
    (reading, writing), announced = os.pipe(), threading.Event()

    def write_once_announced():
        os.write(writing, b"early, ")
        if announced.wait(60):
            os.write(writing, b"late")
        os.close(writing)

    monkeypatch.setattr(standard_input, "_SILENT_SECONDS", 0.01)
    monkeypatch.setattr(standard_input, "notice", lambda message: announced.set())
    threading.Thread(target=write_once_announced).start()
    with os.fdopen(reading) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        assert standard_input.read_input() == "early, late"


def test_input_that_nohup_has_closed_is_empty(monkeypatch):
    with os.fdopen(os.open(os.devnull, os.O_WRONLY)) as unreadable:
        monkeypatch.setattr(sys, "stdin", unreadable)
        assert standard_input.read_input() == ""


@pytest.mark.parametrize("command", [["generate"], ["generate", "--json"], ["generate", "--n", 2], ["chat"]], ids=str)
def test_a_reply_that_the_context_ends_says_so(forerun, target, command):
    def errors(*flags):
        return forerun(*command, "--model", target, "--max-model-len", 32, "--ignore-eos", *flags, stdin=b"Hi")[2]

    for flags in ([], ["--max-tokens", 100]):
        assert "the context is full at 32 tokens; --max-model-len or --kv-cache-gb raises that" in errors(*flags)
    assert "cut off" not in errors("--max-tokens", 3)


def test_a_reply_that_the_models_default_length_ends_says_so(forerun, tmp_path):
    folder = tiny.save(tmp_path, generation={"max_new_tokens": 5})
    assert "cut off at 5 tokens, the model's default" in forerun("generate", "Hi", "-m", folder, "--ignore-eos")[2]


def test_show_drafts_colours_exactly_the_accepted_tokens(forerun, target):
    flags = [
        "--model",
        target,
        "--drafter",
        "automaton",
        "--tree",
        "chain:2",
        "--logit-bias",
        "64=100",
        "--max-tokens",
        8,
    ]
    _, out, err = forerun("generate", "aaa", "--raw", "--show-drafts", *flags)
    assert out.replace("\x1b[32ma\x1b[0m", "G") == "aGaGaGaa\n"
    assert "\x1b[32mautomaton" in err


def test_several_choices_are_one_json_object(forerun, target):
    _, out, _ = forerun("generate", "Hi", "--model", target, "--max-tokens", 9, "--temperature", 2, "--n", 3, "--json")
    assert len({tuple(choice["token_ids"]) for choice in json.loads(out)["choices"]}) == 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([""], "empty"),
        (["-"], "empty"),
        ([], "empty"),
        (["x" * 600], "no room within the limit of 512"),
        (["Hi", "--top-p", "2"], "--top-p must be"),
        (["Hi", "--top-p", "most"], "--top-p"),
        (["Hi", "--model", "~nobody-here/model"], "no folder"),
        (["Hi", "--model", "x" * 300], "too long"),
        (["Hi", "--show-drafts", "--json"], "--show-drafts"),
        (["Hi", "--colour"], "--colour"),
        (["Hi", "--logprobs", "1"], "--json"),
        (["Hi", "--logit-bias", "7"], "ID=BIAS"),
        (["Hi", "--stop-token-ids", "999"], "token id 999"),
        (["Hi", "--drafter-option", "quantize"], "METHOD.NAME=VALUE"),
        (["Hi", "--drafter-option", "model.quantize=none"], "does not use"),
    ],
)
def test_a_users_error_is_one_line(forerun, target, arguments, cause):
    status, out, err = forerun("generate", "--model", target, "--drafter", "none", *arguments)
    assert status != 0
    assert (out, len([line for line in err.splitlines() if "a context of" not in line])) == ("", 1)
    assert cause in err
