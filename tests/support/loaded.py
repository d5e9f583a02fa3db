"""A model outside the engine, for comparing its logits with transformers'."""

import torch
from transformers import AutoModelForCausalLM

from forerun import LLM, SamplingParams
from forerun.cache import BlockTable, KVBudget
from forerun.loader import open_checkpoint
from forerun.models import load_model
from forerun.ops import WeightFormat, open_backend
from forerun.ops.arrays import to_torch

TOKENS = [(7 * index) % 250 for index in range(70)]
PROMPTS = [TOKENS[:3], TOKENS[:41], TOKENS[5:17]]
GREEDY = SamplingParams(max_tokens=24, ignore_eos=True, logprobs=1)


class Loaded:
    def __init__(self, folder, device="cpu", implementation="native", quantize=None, **options):
        kind = quantize and WeightFormat(quantize)
        options = {"in_floats": True} | options  # like its cache, so that float32 is a close oracle
        self.model = load_model(open_checkpoint(folder), open_backend(device), kind, implementation, **options)
        self.cache, slots = self.model.new_cache(KVBudget(10**7, "float32")), BlockTable()
        self.cache.reserve(slots, len(TOKENS))
        self.spans = [slots.span(TOKENS, 0, outputs=len(TOKENS))]

    def bind(self, **options):
        return self.model.bind(self.cache, len(TOKENS), **options)

    def logits(self):
        return to_torch(self.bind().run(self.spans))


def reference(folder):
    """The plainest code that transformers has. Its grouped products refuse odd sizes."""
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **eager).requires_grad_(False)


def assert_matches_transformers(folder, **options):
    expected = reference(folder)(torch.tensor([TOKENS]), use_cache=False).logits[0]
    torch.testing.assert_close(Loaded(folder, **options).logits(), expected, rtol=1e-4, atol=3e-4)
    if (usual := Loaded(folder, in_floats=False, **options)).model.plan.in_int16:
        theirs = reference(folder).bfloat16()(torch.tensor([TOKENS]), use_cache=False).logits[0]
        assert (usual.logits() - expected).norm() < 0.1 * (theirs - expected).norm()


def assert_greedy_in_transformers(model, completions):
    """Each token is transformers' own pick, with its logprob, given the text before it."""
    for one in completions:
        text = torch.tensor([one.prompt_token_ids + one.token_ids[:-1]])
        best = model(text, use_cache=False).logits[0, -len(one.token_ids) :].log_softmax(1).max(1)
        assert one.token_ids == best.indices.tolist()
        torch.testing.assert_close(torch.tensor(one.token_logprobs), best.values, rtol=0, atol=1e-3)


def plain_llm(folder, **options):
    return LLM(folder, "none", kv_dtype="float32", **{"quantize": "none"} | options)
