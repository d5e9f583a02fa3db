"""Other people's programs against the router, each with the manual's settings: `make test-programs`."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from huggingface_hub import constants, snapshot_download

from support.servers import in_process, wait_until

ROOT = Path(__file__).parents[2]
PROGRAMS, PEERS = ROOT / "build/programs", ROOT / "build/peers"
OURS, THEIRS = "http://127.0.0.1:8000", "127.0.0.1:11435"
MODELFILE = 'FROM model.gguf\nSYSTEM "Your name is Mario."\nPARAMETER temperature 0\nPARAMETER num_ctx 3000\n'


def documented(title):
    """The first block of code under that title."""
    return re.search(rf"# {title}\n.*?```\w+\n(.*?)```", (ROOT / "docs/clients.md").read_text(), re.DOTALL)[1]


def private(home, **more):
    return {"PATH": os.environ["PATH"], "HOME": str(home), "DO_NOT_TRACK": "1", **more}


def run(home, *command, settings="", **more):
    command = ["sh", "-c", f'{settings}\nexec "$@"', "sh", *map(str, command)]
    done = subprocess.run(command, cwd=home, env=private(home, **more), input="", capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    return done.stdout


def answers(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success


@contextmanager
def started(home, url, *command, settings="", **more):
    command = ["sh", "-c", f'{settings}\nexec "$@"', "sh", *map(str, command)]
    with (
        (home / "log").open("w") as log,
        subprocess.Popen(command, cwd=home, env=private(home, **more), stdout=log, stderr=log) as process,
    ):
        try:
            wait_until(lambda: answers(url) or process.poll() is not None, 300)
            assert process.poll() is None, (home / "log").read_text()
            yield
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
    assert shutil.which("ollama"), "put ollama on the PATH; conda-forge has it"
    home, small = (
        tmp_path_factory.mktemp("home"),
        snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", local_files_only=True, allow_patterns="*.json"),
    )
    own = {"OLLAMA_HOST": THEIRS, "OLLAMA_NO_CLOUD": "1"}
    with started(home, f"http://{THEIRS}", "ollama", "serve", **own):
        for name, source, lines in [
            ("mario", small, MODELFILE),
            ("all-minilm", PROGRAMS / "minilm", "FROM model.gguf"),
        ]:
            converter = [sys.executable, PEERS / "llama.cpp/convert_hf_to_gguf.py", source, "--outfile", "model.gguf"]
            run(home, *converter, "--outtype", "f16", PYTHONPATH=str(PEERS / "converter"))
            (home / "Modelfile").write_text(lines)
            run(home, "ollama", "create", name, **own)
        (home / "config.toml").write_text(documented("Clients and agents"))
        environment = private(
            home, HF_HUB_CACHE=constants.HF_HUB_CACHE, FORERUN_CACHE_DIR=str(ROOT / "build/programs/cache")
        )
        flags = ["--config", home / "config.toml", "--port", 8000, "--upstream", THEIRS]
        with in_process(None, *flags, environment=environment) as server:
            yield server
            print(server.log())
            assert "Traceback" not in server.log()


def test_ollamas_own_command(server, tmp_path):
    def ollama(*arguments):
        return run(tmp_path, "ollama", *arguments, OLLAMA_HOST=OURS)

    assert {"smol", "mario:latest", "all-minilm:latest"} <= set(ollama("list").split())
    shown = " ".join(ollama("show", "mario").split())
    for fact in ("architecture llama", "parameters 134.5M", "context length 3000", "temperature 0", "is Mario."):
        assert fact in shown
    assert "embedding" in ollama("show", "all-minilm")
    assert "Mario" in ollama("run", "mario", "What is your name?")
    assert re.search(r"mario:latest .* 100% CPU +3000 +4 minutes from now", ollama("ps"))
    ollama("run", "--keepalive", "-1m", "mario", "Say hello.")
    assert "Forever" in ollama("ps")
    ollama("stop", "mario")
    assert "mario" not in ollama("ps")
    ollama("cp", "mario", "luigi")
    assert "Mario" in ollama("run", "luigi", "What is your name?")
    assert re.search(r"/api/generate 200, .* luigi:latest, .* tokens/s", server.log())


@pytest.mark.parametrize("library", ["langchain", "llama-index"])
def test_retrieval(server, tmp_path, library):
    assert "7391" in run(tmp_path, PROGRAMS / "rag/bin/python", Path(__file__).with_name("retrieval.py"), library, OURS)


@pytest.fixture
def project():
    """With a short path, which a small model can copy."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "door.txt").write_text("The door opens with 7391.\n")
        yield Path(folder)


def test_claude_code_makes_a_tool_round_trip(server, project):
    asked = f"Use the Read tool on {project}/door.txt, and tell me the number in it."
    command = [PROGRAMS / "npm/node_modules/.bin/claude", "-p", asked, "--output-format", "json", "--max-turns", 4]
    result = json.loads(run(project, *command, settings=documented("Claude Code")))
    assert ("7391" in result["result"], result["num_turns"] > 1) == (True, True)


def test_aider_makes_an_edit(server, tmp_path):
    (file := tmp_path / "shapes.py").write_text("def area(width, height):\n    return width + height\n")
    command = [
        PROGRAMS / "aider/bin/aider",
        "--no-git",
        "--yes-always",
        "--message",
        "area must multiply. Fix it.",
        file,
    ]
    run(tmp_path, *command, settings=documented("aider"))
    assert "return width * height" in file.read_text()


def test_continue_makes_a_tool_round_trip(server, project):
    (config := project / "config.yaml").write_text(documented("Continue"))
    command = [
        PROGRAMS / "npm/node_modules/.bin/cn",
        "--config",
        config,
        "-p",
        "Use the Read tool on door.txt, and tell me the number in it.",
    ]
    assert "7391" in run(project, *command, CONTINUE_TELEMETRY_ENABLED="0")


def test_open_webui_lists_embeds_and_chats(server, tmp_path):
    url, own = (
        "http://127.0.0.1:8080",
        {"DATA_DIR": str(tmp_path), "OFFLINE_MODE": "true", "ANONYMIZED_TELEMETRY": "false"},
    )
    command = [PROGRAMS / "webui/bin/open-webui", "serve", "--host", "127.0.0.1"]
    with (
        started(tmp_path, f"{url}/health", *command, settings=documented("Open WebUI"), **own),
        httpx.Client(base_url=f"{url}/api", trust_env=False, timeout=600) as client,
    ):
        account = {"name": "test", "email": "test@example.com", "password": "for this test"}
        client.headers["Authorization"] = f"Bearer {client.post('/v1/auths/signup', json=account).json()['token']}"
        assert "smol" in [one["id"] for one in client.get("/models").json()["data"]]
        page = {"file": ("door.txt", b"The door of the boathouse opens with the code 7391.", "text/plain")}
        file = client.post("/v1/files/", files=page, params={"process_in_background": False}).json()
        asked = {"model": "smol", "messages": [{"role": "user", "content": "What is the code for the boathouse?"}]}
        answer = client.post("/chat/completions", json=asked | {"files": [{"type": "file", "id": file["id"]}]}).json()
        assert "7391" in answer["choices"][0]["message"]["content"]
