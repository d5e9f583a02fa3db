import os
import pty
import select
import signal
import subprocess
import sys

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
    assert (status, errors.count("/clear")) == (1, 1)


def test_ctrl_c_stops_a_reply_and_not_the_chat(tmp_path):
    folder = tiny.save(tmp_path, max_position_embeddings=100_000)
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "forerun", "chat", "--model", folder, "--logit-bias", "257=100"]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)

    def read_until(wanted):
        seen = b""
        while wanted not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 65536)
        return seen

    try:
        read_until(b"> ")
        for _ in range(2):
            os.write(ours, b"Go on\n")
            read_until(b"hellohello")
            process.send_signal(signal.SIGINT)
            assert b"Traceback" not in read_until(b"> ")
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_and_a_schema_from_files(forerun, target, tmp_path, encoding):
    (tmp_path / "template").write_text("{{ messages[0].content }}\n!", encoding, newline="\r\n")
    (tmp_path / "schema").write_text('{\n"const": "é"}', encoding, newline="\r\n")
    flags = ["--chat-template", tmp_path / "template", "--json-schema", tmp_path / "schema", "--json"]
    status, output, _ = forerun("generate", "a", "--model", target, *flags)
    assert (status, '"text": "\\"\\u00e9\\""' in output, '"prompt_token_ids": [64, 198, 0]' in output) == (
        0,
        True,
        True,
    )


def test_a_broken_template_is_named_with_its_line(forerun, target, tmp_path):
    (tmp_path / "template").write_text("a\n{% if %}")
    status, _, errors = forerun("chat", "--model", target, "--chat-template", tmp_path / "template")
    assert (status, "template, line 2" in errors) == (1, True)
