"""Installs Forerun as users do, and runs it outside the checkout. Each tool builds the kernels anew."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
URL = f"git+{CHECKOUT.as_uri()}"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_MEGABYTES = 270
TOOLS = {"pipx": ["pipx", "install"], "uv": ["uv", "tool", "install", "--python", sys.executable]}


def run(folder, *command):
    homes = dict.fromkeys(("PIPX_HOME", "UV_TOOL_DIR"), f"{folder}/env")
    homes |= dict.fromkeys(("PIPX_BIN_DIR", "PIPX_MAN_DIR", "UV_TOOL_BIN_DIR"), f"{folder}/bin")
    done = subprocess.run(
        list(map(str, command)), cwd=folder, env=os.environ | homes, stdout=subprocess.PIPE, check=True
    )
    return done.stdout


def check(folder, command, what, has_torch=False):
    [package] = folder.glob("env/**/site-packages/forerun")
    megabytes = int(run(folder, "du", "-sk", package.parents[3]).split()[0]) * 1024 / 1e6
    assert (package.parent / "torch").exists() == (package.parent / "transformers").exists() == has_torch
    assert has_torch or megabytes <= MOST_MEGABYTES, megabytes
    for data in (
        "py.typed",
        "server/page/chat.html",
        "server/page/chat.js",
        "text/chatml-tools.jinja",
        "drafters/lookup/general_text.txt",
    ):
        assert (package / data).exists()
    flags = ["--model", MODEL, "--drafter", f"model:{MODEL}", "--tree", "chain:3", "--max-tokens", 20]
    flags += ["--model-impl", "transformers"] if has_torch else []
    completion = json.loads(run(folder, command, "generate", "What is the capital of France?", *flags, "--json"))
    assert "Paris" in completion["text"]
    assert completion["stats"]["tokens_per_pass"] > 2
    body = {"messages": [{"role": "user", "content": "Hi"}], "choice": ["yes"]}
    (folder / "requests.jsonl").write_text(json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body}))
    assert b'"yes"' in run(folder, command, "batch", "requests.jsonl", "-", "--model", MODEL)
    run(folder, command, "bench", "--model", MODEL, "--end", 1, "--max-tokens", 4, "--no-memory")
    print(f"{what} works, in {megabytes:.0f} MB", flush=True)


def with_pip(folder):
    run(folder, sys.executable, "-m", "venv", "env")
    run(folder, folder / "env/bin/pip", "--quiet", "wheel", "--no-deps", CHECKOUT)
    [wheel] = folder.glob("forerun-*.whl")
    for extra in ("", "[torch]"):
        pins = CHECKOUT / "constraints.txt"
        run(folder, folder / "env/bin/pip", "--quiet", "install", "--constraint", pins, f"{wheel}{extra}")
        check(folder, folder / "env/bin/forerun", f"pip install WHEEL{extra}", has_torch=bool(extra))


def with_tool(folder, name, source):
    program, *arguments = TOOLS[name]
    run(folder, Path(sys.executable).with_name(program), *arguments, source)
    check(folder, folder / "bin/forerun", f"{name} from {source}")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["pip", *TOOLS]:
        for source in [None] if name == "pip" else [CHECKOUT, URL]:
            with tempfile.TemporaryDirectory() as folder:
                if source:
                    with_tool(Path(folder), name, source)
                else:
                    with_pip(Path(folder))
