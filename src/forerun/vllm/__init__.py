"""Forerun's suffix tree and automaton, as a drafter for vLLM. Importing this needs neither vLLM nor torch."""

from forerun.vllm._proposers import CustomClassProposer, SuffixDecodingProposer

__all__ = ["CustomClassProposer", "SuffixDecodingProposer"]


def _register() -> None:
    """vLLM calls this in each of its processes, by the entry point."""
    try:
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method
    except ImportError:  # a release before 0.35, which must still start; it takes `CustomClassProposer`
        return
    register_speculative_method("forerun", "forerun.vllm._config.Config")
