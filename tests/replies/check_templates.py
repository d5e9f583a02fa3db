"""Published chat templates, from the source of llama.cpp: `make test-llama-cpp`.

FORERUN_TEMPLATES may name a folder of more. Each of those that has a known form of call must read back too.
"""

import os
from pathlib import Path

import pytest

from support.replies import MARKINGS, round_trips

PUBLISHED = Path(__file__).parents[2] / "build/peers/llama.cpp/models/templates"
FORMS = {
    "Qwen-Qwen2.5-7B-Instruct": ("hermes", None),
    "Qwen-Qwen3-0.6B": ("hermes", "think thought"),
    "Qwen3-Coder": ("qwen3_xml", None),
    "Qwen3.5-4B": ("qwen3_xml", "think thought"),
    "GLM-4.6": ("glm45", "think thought"),
    "GLM-4.7-Flash": ("glm47", "think thought"),
    "google-gemma-4-31B-it": ("gemma4", "gemma4 thought"),
    "openai-gpt-oss-120b": ("harmony", "harmony thought"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral", "mistral thought"),
    "unsloth-mistral-Devstral-Small-2507": ("mistral", None),
    "Mistral-Small-3.2-24B-Instruct-2506": ("mistral_v11", None),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral_v3", None),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama3", None),
    "meta-llama-Llama-3.2-3B-Instruct": ("llama3", None),
    "deepseek-ai-DeepSeek-V3.1": ("deepseek_v31", None),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("deepseek_v3", None),
    "LFM2-8B-A1B": ("lfm2", None),
    "LFM2.5-Instruct": ("lfm2", "think thought"),
    "ibm-granite-granite-3.3-2B-Instruct": ("granite", "think thought"),
    "ibm-granite-granite-4.0": ("hermes", None),
}
MORE = sorted(Path(os.environ["FORERUN_TEMPLATES"]).glob("*.jinja")) if "FORERUN_TEMPLATES" in os.environ else []


@pytest.mark.parametrize("marking", MARKINGS)
@pytest.mark.parametrize("name", FORMS)
def test_what_a_template_writes_reads_back(name, marking):
    assert round_trips((PUBLISHED / f"{name}.jinja").read_text(), marking) == FORMS[name]


@pytest.mark.parametrize("marking", MARKINGS)
@pytest.mark.parametrize("path", MORE, ids=lambda path: path.stem)
def test_more_templates(path, marking):
    form, reasoning = round_trips(path.read_text(), marking)
    print(path.stem, form, reasoning)
    if not form:
        pytest.skip("it has no known form of call")
