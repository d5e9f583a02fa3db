"""What a request asks for, and how each token is then chosen."""

from forerun.sampling.params import MAX_LOGPROBS, VERIFY_RULES, SamplingParams
from forerun.sampling.sampler import Sampler, SamplingRule

__all__ = ["MAX_LOGPROBS", "VERIFY_RULES", "Sampler", "SamplingParams", "SamplingRule"]
