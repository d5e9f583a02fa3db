import os
import select
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from forerun import SamplingParams

from support import tiny

LETTERS = dict.fromkeys(range(64, 90), 100)
FLAGS = ["--drafter", "suffix", "--max-tokens", 12, *(f"--logit-bias={token}=100" for token in LETTERS)]


def answer(plain, *texts):
    roles = ["system", *["user", "assistant"] * len(texts)]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return plain.chat(messages, SamplingParams(max_tokens=12, logit_bias=LETTERS))[0].text


def test_it_keeps_the_history_until_it_is_cleared(forerun, target, plain):
    typed = b"one\r\n\r\n" + b"a" * 600 + b"\r\ntwo\\\r\nlines\r\n/clear\r\nthree\r\n/exit\r\nnever\r\n"
    status, output, errors = forerun("chat", "--model", target, "--system", "Hi", *FLAGS, stdin=typed)
    first = answer(plain, "Hi", "one")
    assert output.splitlines() == [first, answer(plain, "Hi", "one", first, "two\nlines"), answer(plain, "Hi", "three")]
    assert (status, errors.count("leaves no room")) == (1, 1)


def test_commands_never_reach_the_model(forerun, target, plain):
    typed = b"/Help\n/claer\n/clear all\n/tmp"
    status, output, errors = forerun("chat", "--model", target, "--system", "Hi", *FLAGS, stdin=typed)
    assert (status, output.splitlines()) == (1, [answer(plain, "Hi", "/tmp")])
    for told in ("/clear starts again", "no command /claer", "no command /clear all"):
        assert told in errors


@pytest.mark.parametrize(
    "line", ["/set x", "/save x", "/load llama3.2:1b", "/set parameter top_k 5", "/Show", "/? set"]
)
def test_an_unknown_command_says_so(forerun, target, line):
    status, output, errors = forerun("chat", "--model", target, *FLAGS, stdin=line.encode())
    assert (status, output, "there is no command" in errors) == (1, "", True)


@pytest.mark.parametrize("line", [" /set x", "/etc/hosts is what?", "/no_think Hi", "/* a comment */", "/ 2"])
def test_other_text_that_starts_with_a_slash_is_a_message(forerun, target, plain, line):
    status, output, _ = forerun("chat", "--model", target, "--system", "Hi", *FLAGS, stdin=line.encode())
    assert (status, output) == (0, answer(plain, "Hi", line) + "\n")


@contextmanager
def terminal(*flags):
    """Yields the process, a way to type, and a way to read up to some text."""
    ours, theirs = pytest.importorskip("pty", reason="needs a pseudo-terminal", exc_type=ImportError).openpty()
    command = [sys.executable, "-m", "forerun", "chat", *map(str, flags)]
    settings = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=settings)

    def read_until(wanted):
        seen = b""
        while not seen.endswith(wanted):
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 1)
        return seen

    try:
        yield process, lambda keys: os.write(ours, keys), read_until
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)


READY = b"\x1b[?2004h"  # asks the terminal to mark pastes


def test_ctrl_c_stops_a_reply_and_not_the_chat(tmp_path):
    folder = tiny.save(tmp_path, max_position_embeddings=100_000)
    with terminal("--model", folder, "--logit-bias", "257=100") as (process, type_, read_until):
        read_until(READY)
        for _ in range(2):
            type_(b"Go on\n")
            read_until(b"hellohello")
            process.send_signal(signal.SIGINT)
            assert b"Traceback" not in read_until(READY)
        type_(b"\x04")
        assert process.wait(60) == 0


def test_several_lines_are_one_message_however_they_arrive(target, plain):
    expected = answer(plain, "Hi", "one\ntwo").encode()
    assert expected != answer(plain, "Hi", "one").encode()
    with terminal("--model", target, "--system", "Hi", *FLAGS) as (_, type_, read_until):
        read_until(READY)
        for keys in (b"\x1b[200~one\rtwo\x1b[201~\r", b"one\rtwo\r", b"one\\\rtwo\r", b"one\x1b\rtwo\r"):
            type_(keys)
            assert expected in read_until(READY)
            type_(b"/clear\r")
            read_until(READY)


def test_a_paste_that_is_read_in_pieces_is_one_message(tmp_path):
    folder = tiny.save(tmp_path, max_position_embeddings=4000)
    with terminal("--model", folder, *FLAGS) as (_, type_, read_until):
        read_until(READY)
        type_(b"a" * 1023 + b"\r" + b"zq\r")  # the first read ends with a line
        assert b"zq" in read_until(READY)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_and_a_schema_from_files(forerun, target, tmp_path, encoding):
    (tmp_path / "template").write_text("{{ messages[0].content }}\n!", encoding, newline="\r\n")
    (tmp_path / "schema").write_text('{\n"const": "é"}', encoding, newline="\r\n")
    flags = ["--chat-template", tmp_path / "template", "--json-schema", tmp_path / "schema", "--json"]
    status, output, _ = forerun("generate", "a", "--model", target, *flags)
    assert status == 0
    assert '"text": "\\"\\u00e9\\""' in output
    assert '"prompt_token_ids": [64, 198, 0]' in output


def test_a_broken_template_is_named_with_its_line(forerun, target, tmp_path):
    (tmp_path / "template").write_text("a\n{% if %}")
    status, _, errors = forerun("chat", "--model", target, "--chat-template", tmp_path / "template")
    assert status == 1
    assert "template, line 2" in errors


def test_the_model_may_be_an_argument_and_generate_takes_a_system_message(forerun, target, plain):
    expected = answer(plain, "Hi", "one") + "\n"
    assert forerun("chat", target, "--system", "Hi", "--reasoning-effort", "none", *FLAGS, stdin=b"one")[1] == expected
    assert forerun("generate", "one", "-m", target, "--system", "Hi", *FLAGS)[1] == expected
    assert "there are two models" in forerun("serve", target, "-m", "other")[2]
    assert "leave out --system" in forerun("generate", "one", "--raw", "--system", "Hi")[2]
