"""Installs Forerun as users do, lightly, from a wheel and from a git URL, and runs it outside the checkout."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

with tempfile.TemporaryDirectory() as folder:

    def run(*command):
        return subprocess.run(list(map(str, command)), cwd=folder, check=True, stdout=subprocess.PIPE).stdout

    run(sys.executable, "-m", "venv", "env")
    pip = [f"{folder}/env/bin/pip", "--quiet"]
    run(*pip, "wheel", "--no-deps", CHECKOUT)
    [wheel], install = (
        Path(folder).glob("forerun-*.whl"),
        [*pip, "install", "--constraint", CHECKOUT / "constraints.txt"],
    )
    run(*install, "--requirement", CHECKOUT / "requirements-light.txt")
    for source in (["--no-deps", wheel], [wheel], [f"git+{CHECKOUT.as_uri()}"]):
        run(*install, *source)
        assert any(Path(folder).glob("env/lib/*/site-packages/torch")) == ("--no-deps" not in source)
        megabytes = int(run("du", "-sk", "env").split()[0]) * 1024 / 1e6
        run(f"{folder}/env/bin/python", "-c", "import forerun.server.app, forerun.server.launch")
        flags = ["--model", MODEL, "--drafter", f"model:{MODEL}", "--tree", "chain:3", "--max-tokens", 20, "--json"]
        completion = json.loads(run(f"{folder}/env/bin/forerun", "generate", "What is the capital of France?", *flags))
        assert "Paris" in completion["text"]
        assert completion["stats"]["accepted"] > 0
        run(f"{folder}/env/bin/forerun", "bench", "--model", MODEL, "--end", 1, "--max-tokens", 4, "--no-memory")
        for data in ("py.typed", "server/page/chat.html", "server/page/chat.js", "text/chatml-tools.jinja"):
            assert list(Path(folder).glob(f"env/lib/*/site-packages/forerun/{data}"))
        run(*pip, "uninstall", "--yes", "forerun")
        print(*source, f"works, in {megabytes:.0f} MB")
