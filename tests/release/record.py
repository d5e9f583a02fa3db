"""Records what the installed Forerun offers and stores, for the tests in this folder.

Run it once for each release, with that release installed, and name the kinds of stored data that are new in it:

    PYTHONPATH=tests python tests/release/record.py COMMIT dspark batch chats
"""

import contextlib
import functools
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from forerun import LLM

from support import heads, hub, releases, servers, tiny
from support.releases import TARGET, run

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "head_dim": 8}
WRITING = ("data", "--model", TARGET, "--raw", "--minutes", 0.5)


def corpus(scratch):
    llm = LLM(TARGET, "suffix", corpus="replies.corpus")
    llm.generate("!", releases.COUNTING)
    llm.save_corpus()
    Path("replies.corpus.lock").unlink(missing_ok=True)


def tree(scratch):
    (vector := scratch / "acceptance.json").write_text("[0, 0.7, 0.2, 0.1]")
    run("tune", "--acceptance", vector, "--rows", 6, "--out", "tree.json")


def samples(scratch):
    heads.train(*WRITING, "--out", "samples", "--max-disk-gb", 0.000075)


def head(method, scratch):
    if not (scratch / "plenty").exists():
        heads.train(*WRITING, "--out", scratch / "plenty")
    fewer = ["--draft-vocabulary", 64] * (method in ("medusa", "eagle3"))
    flags = "--data", scratch / "plenty", "--minutes", 1.5, "--depth", 2, *fewer
    heads.train(method, "--model", TARGET, "--out", method, *flags)
    Path(method, "README.md").unlink()


def unfinished_run(scratch):
    def interrupt():
        with contextlib.suppress(FileNotFoundError, KeyError):
            if torch.load("run/unfinished/checkpoint.pt")["state"]["learner"]["steps"]:
                raise KeyboardInterrupt

    with heads.ticking_clock(interrupt), pytest.raises(AssertionError):
        run("train", *releases.UNFINISHED_RUN, "--out", "run", "--max-disk-gb", 0.0003)


def batch(scratch):
    """Of five requests, two have results, one has an error, one has half a result, and one has nothing."""
    bodies = [{"prompt": [token], "max_tokens": 4} for token in range(5)]
    bodies[1]["temperature"] = "hot"
    lines = [json.dumps({"custom_id": f"r{n}", "url": servers.COMPLETE, "body": one}) for n, one in enumerate(bodies)]
    Path("batch").mkdir()
    Path("batch/requests.jsonl").write_text("\n".join(lines) + "\n")
    (first := scratch / "first.jsonl").write_text("\n".join(lines[:4]))
    with pytest.raises(AssertionError):  # for the bad request
        run("batch", first, results := Path("batch/results.jsonl"), "--model", TARGET)
    os.truncate(results, results.stat().st_size - 200)


def chats(scratch):
    """All that the page keeps in the browser, after two chats, of which one has two turns and a comparison."""
    from playwright.sync_api import expect, sync_playwright

    with sync_playwright() as playwright, servers.in_thread(LLM(TARGET, "suffix", "rows:4")) as server:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.route(
            f"**{servers.CHAT}",
            lambda route: route.continue_(post_data=route.request.post_data_json | {"choice": [releases.PAGE_REPLY]}),
        )
        page.goto(server.url)

        def click(name):
            page.get_by_role("button", name=name, exact=True).last.click()
            page.wait_for_timeout(1500)
            expect(page.get_by_role("button", name="Send", exact=True)).to_be_enabled()

        for number, texts in enumerate(releases.PAGE_CHATS):
            click("New chat")
            page.get_by_label("Temperature").fill(str(number / 2))
            for text in texts:
                page.get_by_label("Message").fill(text)
                click("Send")
        click("Run again without speculation")
        Path("local_storage.json").write_text(json.dumps(page.evaluate("({ ...localStorage })"), indent=1) + "\n")


KINDS = {one.__name__: one for one in (corpus, tree, samples, unfinished_run, batch, chats)}
KINDS |= {method: functools.partial(head, method) for method in releases.HEADS}

if __name__ == "__main__":
    (folder := Path(__file__).parent.resolve() / sys.argv[1]).mkdir()
    os.chdir(folder)
    with tempfile.TemporaryDirectory() as name, hub.running(Path(name, "hub")) as running:
        os.environ["FORERUN_CACHE_DIR"] = name
        tiny.save("target", tiny.counter(32, **SIZES, max_position_embeddings=160))  # a head learns it in a few steps
        running.publish(TARGET, "target")
        for kind in sys.argv[2:]:
            KINDS[kind](Path(name))
        parts = {"names": releases.names(), "flags": releases.flags(), "routes": releases.routes()}
        parts["json_keys"] = releases.json_keys(Path(name))
    lines = (",\n".join(f"  {json.dumps(key)}: {json.dumps(x)}" for key, x in part.items()) for part in parts.values())
    sections = (f'"{name}": {{\n{text}\n}}' for name, text in zip(parts, lines, strict=True))
    Path("interface.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")
