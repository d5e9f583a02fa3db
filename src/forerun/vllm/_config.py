"""The method `forerun`, for vLLM 0.35. Every process of vLLM imports this, so it must not import the speculator."""

from typing import Any

from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from forerun.errors import OptionError
from forerun.vllm._drafts import Options

_DEFAULT_TOKENS = 8  # vLLM verifies every slot, filled or not


class Config(SpeculatorConfig):  # type: ignore[misc]
    speculator_class = "forerun.vllm._speculator.Speculator"

    @classmethod
    def default_model(cls, spec: Any) -> str:
        return "forerun"

    @classmethod
    def configure(cls, spec: Any) -> None:
        options = Options.of(spec)
        if spec.enable_adaptive_verification:
            raise OptionError("the method forerun does not support enable_adaptive_verification")
        if spec.num_speculative_tokens is None:
            spec.num_speculative_tokens = min(_DEFAULT_TOKENS, options.max_tree_depth)
        super().configure(spec)
