"""The examples in the docs run."""

import re
from pathlib import Path

import pytest

from forerun import SamplingParams

from support import tiny

ROOT = Path(__file__).parent.parent


def run_examples(page, target=None, **names):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    exec(code.replace('"HuggingFaceTB/SmolLM2-1.7B-Instruct"', repr(target)).replace('"cuda"', '"cpu"'), names)
    return names


@pytest.mark.parametrize("page", ["README.md", "docs/library.md"])
def test_the_library_examples(page, target, capsys):
    text = run_examples(page, target, model=tiny.model())["answer"].text
    assert len(text) > 5
    assert text in capsys.readouterr().out


def test_the_drop_in_example(target, capsys):
    assert "generate" not in vars(run_examples("docs/transformers.md", target)["model"])
    output = capsys.readouterr()
    assert "Once upon a time" in output.out
    assert "falls back" not in output.err


def test_the_index_example():
    assert run_examples("docs/drafters.md")["draft"].match_len == 2


def test_the_example_drafter(plain):
    llm = plain.with_drafter(run_examples("docs/writing-a-drafter.md")["Echo"](4), "rows:5")
    assert llm.generate("aaaa", SamplingParams(max_tokens=21, logit_bias={64: 100}))[0].stats.tokens_per_pass == 5


def test_the_device_automatons_example():
    assert run_examples("docs/cuda.md")["matched"].tolist() == [2]
