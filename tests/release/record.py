"""Records what the installed Forerun offers and stores, for the tests in this folder.

Run it once for each release, with that release installed: PYTHONPATH=tests python tests/release/record.py COMMIT
"""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from forerun import LLM

from support import heads, hub, releases, tiny
from support.releases import TARGET, run

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "head_dim": 8}


def store(scratch):
    llm = LLM(TARGET, "suffix", corpus="replies.corpus")
    llm.generate("!", releases.COUNTING)
    llm.save_corpus()
    Path("replies.corpus.lock").unlink(missing_ok=True)
    (vector := scratch / "acceptance.json").write_text("[0, 0.7, 0.2, 0.1]")
    run("tune", "--acceptance", vector, "--rows", 6, "--out", "tree.json")

    writing = ("data", "--model", TARGET, "--raw", "--minutes", 0.5)
    heads.train(*writing, "--out", "samples", "--max-disk-gb", 0.000075)
    heads.train(*writing, "--out", scratch / "plenty")
    for method in releases.HEADS:
        fewer = ["--draft-vocabulary", 64] * (method in ("medusa", "eagle3"))
        flags = "--data", scratch / "plenty", "--minutes", 1.5, "--depth", 2, *fewer
        heads.train(method, "--model", TARGET, "--out", method, *flags)
        Path(method, "README.md").unlink()

    def interrupt():
        with contextlib.suppress(FileNotFoundError, KeyError):
            if torch.load("run/unfinished/checkpoint.pt")["state"]["learner"]["steps"]:
                raise KeyboardInterrupt

    with heads.ticking_clock(interrupt), pytest.raises(AssertionError):
        run("train", *releases.UNFINISHED_RUN, "--out", "run", "--max-disk-gb", 0.0003)


if __name__ == "__main__":
    (folder := Path(__file__).parent.resolve() / sys.argv[1]).mkdir()
    os.chdir(folder)
    with tempfile.TemporaryDirectory() as name, hub.running(Path(name, "hub")) as running:
        os.environ["FORERUN_CACHE_DIR"] = name
        tiny.save("target", tiny.counter(32, **SIZES, max_position_embeddings=160))  # a head learns it in a few steps
        running.publish(TARGET, "target")
        store(Path(name))
        parts = {"names": releases.names(), "flags": releases.flags(), "routes": releases.routes()}
        parts["json_keys"] = releases.json_keys(Path(name))
    lines = (",\n".join(f"  {json.dumps(key)}: {json.dumps(x)}" for key, x in part.items()) for part in parts.values())
    sections = (f'"{name}": {{\n{text}\n}}' for name, text in zip(parts, lines, strict=True))
    Path("interface.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")
