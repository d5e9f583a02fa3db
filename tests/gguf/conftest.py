import pytest

from support import gguf_files, tiny
from support.systems import HOME


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """A tiny Llama whose rows are whole blocks of any type."""
    return tiny.save(tmp_path_factory.mktemp("wide"), initializer_range=0.1, **gguf_files.WIDE)


@pytest.fixture(autouse=True)
def empty_stores(tmp_path, monkeypatch):
    """No test sees the models of whoever runs it."""
    monkeypatch.setenv(HOME, str(tmp_path / "home"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.delenv("LLAMA_CACHE", raising=False)
