"""Against llama.cpp's own converter: `make test-llama-cpp`."""

import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from forerun import LLM, SamplingParams

from support import vision, vocabularies
from support.vision import FAMILIES, asking, picture
from support.vocabularies import LLAMA_CPP


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root, script = tmp_path_factory.mktemp("converted"), Path(__file__).parents[1] / "gguf/convert.py"
    folders = [vision.save_as_published(name, root / name) for name in FAMILIES]
    done = subprocess.run([sys.executable, script, LLAMA_CPP, "F32", *folders], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return root


@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_and_its_mmproj_have_the_logits_of_their_original(converted, name):
    vision.assert_same_replies(converted / name / "F32.gguf", converted / name)


@pytest.mark.parametrize(
    ("name", "vocabulary", "template"),
    [("qwen3_5", "qwen3_5", "Qwen3.5-4B"), ("gemma4-31b", "gemma4", "google-gemma-4-31B-it")],
)
def test_a_published_template_gives_the_ids_of_transformers(tmp_path, name, vocabulary, template):
    getattr(vocabularies, vocabulary)(tmp_path)
    words = AutoTokenizer.from_pretrained(tmp_path)
    words.add_tokens(list(FAMILIES[name].tokens.values()), special_tokens=True)
    words.chat_template = vocabularies.published_template(template)
    llm = LLM(vision.save(name, tmp_path, words=words))
    conversation = [
        {"role": "system", "content": "Be brief."},
        *asking(picture(), " What is this?\n"),
        {"role": "assistant", "content": "Blots."},
        *asking("And this one, ", picture(30, 90), picture(seed=1), "\nor that?"),
    ]
    [ours] = llm.chat(conversation, SamplingParams(max_tokens=1))
    assert ours.prompt_token_ids == vision.inputs(name, conversation, words)["input_ids"][0].tolist()

    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": {}}}
    conversation += [{"role": "assistant", "content": "", "tool_calls": [call]}]
    conversation += [asking("Here:", picture(seed=2), role="tool")[0] | {"tool_call_id": "a"}]
    [state] = llm.session.chat_requests([conversation], None)
    assert len(state.seq.images) == 4
