import importlib.machinery
import importlib.metadata
import importlib.util
import io
import logging
import os
import sys
from contextlib import nullcontext

import pytest
from hypothesis import HealthCheck, settings

from support.workers import take_share_of_cores

take_share_of_cores()
pytest.register_assert_rewrite("support.vision")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if folder := os.environ.get("FORERUN_TEST_NATIVE"):  # `make sanitize` has a build of its own
    import forerun as package

    spec = importlib.machinery.PathFinder.find_spec("forerun._native", [folder])
    package._native = sys.modules["forerun._native"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package._native)

from support.devices import GPU, INTERPRETED  # noqa: E402
from support.hub import downloaded  # noqa: E402

if not GPU:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or `auto` would take a GPU
if INTERPRETED:
    importlib.import_module("support.interpreter")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run the first case of each test that is not marked slow")


def pytest_collection_modifyitems(config, items):
    if importlib.metadata.version("transformers").startswith("5.17."):
        for item in (item for item in items if "lfm3" in item.name):
            item.add_marker(pytest.mark.skip("this transformers lacks the family"))
    if config.getoption("quick"):
        firsts = {}
        for item in items:
            if not item.get_closest_marker("slow"):
                firsts.setdefault((item.path, item.originalname), item)
        kept = set(firsts.values())
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = firsts.values()


@pytest.fixture(scope="session", autouse=True)
def private_cost_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FORERUN_CACHE_DIR", str(tmp_path_factory.mktemp("costs")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))  # and not the developer's own defaults
        yield


@pytest.fixture(scope="session", autouse=True)
def suites_gpu():
    """With FORERUN_TEST_GPU, whatever leaves its device to `auto` gets the Triton kernels."""
    from forerun.ops import open_backend

    from support.pretend_gpu import PretendGpu

    with pytest.MonkeyPatch.context() as patch, PretendGpu(10**10).installed() if INTERPRETED else nullcontext() as gpu:
        if GPU:
            patch.setattr("forerun.ops._tested_gpu_or", lambda host: open_backend("cuda", host.threads))
        yield gpu


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """A tiny random Llama, in bfloat16."""
    from support import tiny

    return tiny.save(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def sibling(tmp_path_factory):
    """The target with noise on its weights: right often, but not always."""
    from support import tiny

    return tiny.save(tmp_path_factory.mktemp("sibling"), noise=0.06)


@pytest.fixture(scope="session")
def plain(target):
    from forerun import LLM

    return LLM(target, drafter="none")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Engines that are made while it is in use run on its clock."""
    from support.machine import Machine

    monkeypatch.setenv("FORERUN_CACHE_DIR", str(tmp_path / "costs"))
    (machine := Machine()).install(monkeypatch)
    return machine


@pytest.fixture(scope="session")
def smollm2():
    return downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def smollm3_words():
    """SmolLM3 for its tokenizer and template. Its weights are never fetched."""
    from forerun.loader import SavedCheckpoint

    return SavedCheckpoint(downloaded("HuggingFaceTB/SmolLM3-3B", with_weights=False))


@pytest.fixture(scope="session")
def gpt2():
    downloaded("distilbert/distilgpt2")
    return downloaded("openai-community/gpt2")


@pytest.fixture
def notices():
    from forerun.utils.log import notice_once

    notice_once.cache_clear()
    messages = []
    handler = logging.Handler()
    handler.addFilter(lambda record: record.name == "forerun")  # and not the log of requests
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("forerun").addHandler(handler)
    yield messages
    logging.getLogger("forerun").removeHandler(handler)


@pytest.fixture
def forerun(capsys, monkeypatch):
    """Runs the command in this process. Returns its status, output and standard error."""
    from forerun.cli import main

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main(list(map(str, arguments)))
        return exit_.value.code, *capsys.readouterr()

    return run
