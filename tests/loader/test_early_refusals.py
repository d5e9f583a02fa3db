"""Whether a model can run, and will fit, is decided from its config."""

import json

import pytest

from forerun import LLM, ForerunError

from support import hub, tiny

REFUSED = {
    "no causal model": ({"model_type": "llava"}, "no causal model"),
    "too large, natively": ({"model_type": "deepseek_v3"}, r"needs 13\d\d\.\d GB"),
    "too large, even in MXFP4": (
        {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}},
        r"needs 6\d\.\d GB",
    ),
    "too large for the transformers backend": ({"model_type": "cohere2", "num_hidden_layers": 40}, "GB of memory"),
    "another quantisation": ({"model_type": "mistral3", "quantization_config": {"quant_method": "fp8"}}, "FP8"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_no_weights_are_fetched_for_a_model_that_is_refused(tmp_path, monkeypatch, case):
    config, cause = REFUSED[case]
    monkeypatch.setattr("forerun.system.available_memory", lambda: 16 * 10**9)
    tiny.save(folder := tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(config))
    with hub.running(tmp_path / "cache") as server, pytest.raises(ForerunError, match=cause):
        LLM(server.publish("someone/model", folder), "none")
    assert not [path for path in server.requests if path.endswith(".safetensors")]
