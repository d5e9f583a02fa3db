"""Against Ollama's own converter: `make test-ollama`. It needs `ollama` on the PATH, and llama.cpp's source.

Each original is a tiny model with a real vocabulary and a published template, saved as its maker saves it.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from forerun import LLM, SamplingParams
from forerun.loader import open_checkpoint
from forerun.loader.families import FAMILIES, text_config

from support import chats, heads, originals, tiny, vocabularies
from support.loaded import Loaded
from support.operators import same_bits
from support.originals import ORIGINALS
from support.scripted import results

# It has no converter for their architectures, and the text model of a Mistral is one only beside its tower.
NOT_CONVERTED = {
    "ministral",
    "qwen3",
    "qwen3_moe",
    "smollm3",
    "gpt2",
    "granite",
    "granitemoe",
    "gemma4_unified_text",
    "lfm3",
}
CASES = [name for name, one in ORIGINALS.items() if one.by_ollama]
# The converter rounds a scalar to float32 before it is used, or reorders a sum.
UP_TO_ROUNDING = ("llama3", "qwen3.5", "deepseek", "phi4-mini")


def create(store, *folders):
    assert shutil.which("ollama"), "put ollama on the PATH; conda-forge has it"
    script = Path(__file__).with_name("ollama_create.py")
    command = ["unshare", "--map-root-user", "--net", sys.executable, script, store, *folders]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("ollama")


@pytest.fixture
def converted(root, monkeypatch, empty_stores):
    """Gives a case's name in Ollama's store, and its original's folder."""
    monkeypatch.setenv("OLLAMA_MODELS", str(root / "store"))

    def convert(case):
        if not (folder := root / case).exists():
            originals.save(case, folder)
            renderer = ORIGINALS[case].renderer
            (folder / "Modelfile").write_text("FROM .\n" + f"RENDERER {renderer}\n" * bool(renderer))
            done = create(root / "store", folder)
            assert done.returncode == 0, done.stderr[-3000:]
        return f"ollama:{case}", folder

    return convert


def test_every_family_has_a_case_or_no_converter():
    assert {ORIGINALS[name].family for name in CASES} == set(FAMILIES) - NOT_CONVERTED


@pytest.mark.parametrize("family", sorted(NOT_CONVERTED))
def test_ollama_has_no_converter_for(family, tmp_path):
    folder = Path(tiny.save(tmp_path / "model", **{"family": family} | originals.families.CASES[family]))
    (folder / "Modelfile").write_text("FROM .\n")
    assert "unsupported architecture" in create(tmp_path / "store", folder).stderr


@pytest.mark.parametrize("case", CASES)
def test_a_file_has_the_ids_the_chat_and_the_logits_of_its_original(converted, case, notices):
    name, folder = converted(case)
    ours, theirs = open_checkpoint(name), open_checkpoint(folder)
    assert text_config(theirs.config).model_type == ORIGINALS[case].family
    originals.assert_same_words(case, ours, theirs)
    got, expected = Loaded(name).logits(), Loaded(folder).logits()
    if case.startswith(UP_TO_ROUNDING):
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=3e-4)
    else:
        assert same_bits(got, expected)
    assert not [message for message in notices if "pre-tokenizer" in message or "RoPE base" in message]


def test_gemma_4s_vocabulary_passes_llama_cpps_tests(converted):
    tokenizer = open_checkpoint(converted("gemma4-31b")[0]).tokenizer
    texts, expected = vocabularies.expected_ids("gemma-4")
    assert len(texts) >= 45
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected
    assert [tokenizer.decode(ids) for ids in expected] == texts


@pytest.mark.parametrize("case", ["qwen3.5", "qwen3.5-moe"])
def test_a_module_drafts_as_its_original(converted, case):
    name, folder = converted(case)
    heads.assert_same(heads.drafts(name, "mtp"), heads.drafts(folder, "mtp"))
    llm, chat = LLM(name), chats.PLAIN["two turns"]
    assert llm.session.drafter_name == "suffix+mtp"
    assert llm.chat(chat, heads.NARROW)[0].token_ids == LLM(folder, "none").chat(chat, heads.NARROW)[0].token_ids


def test_real_weights_give_the_reply_of_their_original(root, smollm2, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(root / "store"))
    folder = shutil.copytree(open_checkpoint(smollm2).files.folder, root / "real")
    (folder / "Modelfile").write_text("FROM .\n")
    done = create(root / "store", folder)
    assert done.returncode == 0, done.stderr[-3000:]
    question = [{"role": "user", "content": "What is the capital of France?"}]
    greedy = SamplingParams(max_tokens=9, logprobs=1, temperature=0, repetition_penalty=1)  # not Ollama's defaults
    ours, theirs = (LLM(name).chat(question, greedy) for name in ("ollama:real", smollm2))
    assert results(ours) == results(theirs)
    assert "Paris" in ours[0].text
