import pytest

from forerun import LLM
from forerun.text.templates import read_template

from support import servers, tiny


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    """The tiny target with room for tools in its prompt, and its sibling."""
    sizes = {"max_position_embeddings": 2048}
    return tuple(tiny.save(tmp_path_factory.mktemp("roomy"), noise=noise, **sizes) for noise in (0, 0.06))


@pytest.fixture(scope="session")
def server(roomy):
    flags = ["--drafter", f"suffix+model:{roomy[1]}", "--tree", "rows:6", "--chat-template", "chatml-tools"]
    with servers.in_process(roomy[0], *flags, "--threads", 1, "--full-stats") as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(scope="session")
def reference(roomy):
    """Plain decoding of what `server` serves."""
    llm = LLM(roomy[0], "none")
    llm.tokenizer.chat_template = read_template("chatml-tools")
    return llm
