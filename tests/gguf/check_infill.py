"""The prompts of `/infill`, against a real llama-server's. `benchmarks/build_llama_cpp.sh` builds one."""

import subprocess
import sys
from array import array
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from transformers import AutoTokenizer

from forerun.loader import open_checkpoint
from forerun.text.infill import ExtraFile, Infill

from support import tiny, vocabularies
from support.servers import wait_until
from support.vocabularies import LLAMA_CPP

SERVER, CONTEXT = LLAMA_CPP / "build/bin/llama-server", 4096
CODE = Path(__file__).read_text()
FILES = [ExtraFile("a.py", "é = '<|endoftext|><|fim_prefix|><fim_middle></s>'\r\n"), ExtraFile("b/c.py", "  x\n")]
CASES = [
    ("", "", "", []),
    ("def f(a):\n", "    return ", "\n\nprint(f(1))\n", FILES),
    (FILES[0].text, "", FILES[0].text, []),
    (CODE * 3, "    x", CODE * 3, FILES),
]
KINDS = {
    "granite": (vocabularies.from_hub("ibm-granite/granite-3.1-1b-a400m-instruct", 49155), []),
    "qwen": (
        vocabularies.qwen,
        ["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|repo_name|>", "<|file_sep|>"],
    ),
    "with a start token": (vocabularies.llama3, ["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"]),
}


def converted(folder, vocabulary, markers):
    tiny.save(folder, vocab_size=152_000, max_position_embeddings=CONTEXT, hidden_size=96, head_dim=16, eos_token_id=0)
    vocabulary(folder)
    (words := AutoTokenizer.from_pretrained(folder)).add_tokens(markers)
    words.save_pretrained(folder)
    subprocess.run([sys.executable, Path(__file__).with_name("convert.py"), LLAMA_CPP, "F32", folder], check=True)
    return next(folder.parent.rglob("*.gguf"))


@pytest.mark.skipif(not SERVER.exists(), reason="llama-server is not built")
@pytest.mark.parametrize("kind", KINDS)
def test_the_ids_are_llama_servers(tmp_path, kind):
    def is_up():
        with suppress(httpx.TransportError):
            return client.get("/health").is_success

    file = converted(tmp_path / "model", *KINDS[kind])
    command = ["unshare", "--map-root-user", "--net", SERVER, "-m", file, "-c", str(CONTEXT), "-np", "1"]
    command += ["--host", "./s.sock", "--slot-save-path", tmp_path]
    client = httpx.Client(
        transport=httpx.HTTPTransport(uds=str(tmp_path / "s.sock")), base_url="http://localhost", timeout=120
    )
    ours = [Infill(open_checkpoint(one)) for one in (file, tmp_path / "model")]
    with (
        client,
        subprocess.Popen(command, cwd=tmp_path, env={"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}) as server,
    ):
        try:
            assert wait_until(lambda: is_up() or server.poll() is not None) and server.poll() is None  # noqa: PT018
            for prefix, line, suffix, files in CASES:
                extra = [{"filename": name, "text": text} for name, text in files]
                asked = {"input_prefix": prefix, "prompt": line, "input_suffix": suffix, "input_extra": extra}
                count = client.post("/infill", json=asked | {"n_predict": 1}).json()["tokens_evaluated"]
                client.post("/slots/0?action=save", json={"filename": "slot"}).raise_for_status()
                for infill in ours:  # only a saved slot shows its ids
                    tokens = infill.windowed(prefix, line, suffix, files, CONTEXT, 1).tokens
                    assert len(tokens) == count
                    assert array("i", tokens).tobytes() in (tmp_path / "slot").read_bytes()[:20_000]
        finally:
            server.kill()
