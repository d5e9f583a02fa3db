"""Runs Ollama's converter on folders with a Modelfile: ollama_create.py STORE FOLDER...

Each model gets its folder's name. Start this in a network namespace, with `unshare --map-root-user --net`.
"""

import socket
import subprocess
import sys
import time
from os import environ
from pathlib import Path

store, *folders = map(Path, sys.argv[1:])
assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
(home := store.with_name("home")).mkdir(exist_ok=True)
private = {"PATH": environ["PATH"], "HOME": str(home), "OLLAMA_MODELS": str(store), "OLLAMA_NO_CLOUD": "1"}
private["OLLAMA_HOST"] = "127.0.0.1:11434"
with (
    (home / "log").open("a") as log,
    subprocess.Popen(["ollama", "serve"], env=private, stderr=log, stdout=log) as server,
):
    try:
        deadline = time.monotonic() + 120
        while subprocess.run(["ollama", "list"], env=private, capture_output=True).returncode:
            assert server.poll() is None and time.monotonic() < deadline, (home / "log").read_text()  # noqa: PT018
            time.sleep(0.2)
        for folder in folders:
            done = subprocess.run(["ollama", "create", folder.name], cwd=folder, env=private, capture_output=True)
            if done.returncode:
                sys.exit(done.stderr.decode().splitlines()[-1])
    finally:
        server.terminate()
