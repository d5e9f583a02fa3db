"""Against Ollama's own converter: `make test-ollama`."""

import subprocess
import sys
from pathlib import Path

import pytest

from support import vision
from support.vision import FAMILIES

NOT_CONVERTED = ("idefics3", "gemma4-12b")  # it has no converter for them


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in NOT_CONVERTED])
def test_a_file_has_the_logits_of_its_original(tmp_path, monkeypatch, name):
    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "store"))
    folder, script = (
        vision.save_as_published(name, tmp_path / name),
        Path(__file__).parents[1] / "gguf/ollama_create.py",
    )
    (folder / "Modelfile").write_text("FROM .\n")
    command = ["unshare", "--map-root-user", "--net", sys.executable, script, store, folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    vision.assert_same_replies(f"ollama:{name}", folder)
