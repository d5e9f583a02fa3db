"""transformers' decoding loop, on logits that the engine has run ahead to make.

Processors, criteria and the streamer get the very calls that they would get from transformers: one for each
position, with the whole batch. The engine only has to draft what they will pick.
"""

import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput

from forerun.errors import OptionError
from forerun.hf._rows import Prepared, Row
from forerun.ops.threads import torch_threads
from forerun.sampling import SamplingParams
from forerun.text import encode_prompt


def decode(
    prepared: Prepared,
    model: Any,
    prompts: list[list[int]],
    input_ids: Any,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
) -> Any:
    checkpoint = prepared.session.checkpoint
    prompts = [encode_prompt(checkpoint, prompt) for prompt in prompts]
    params = _likely_params(config, input_ids.shape[1], checkpoint.spec.vocabulary)
    seed = int(torch.randint(2**62, ())) if config.do_sample else 0
    # Without an end token, transformers lets a row that has stopped go on until all have.
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    keeps = config.return_dict_in_generate
    all_scores: Any = () if keeps and config.output_scores else None
    all_logits: Any = () if keeps and config.output_logits else None
    unfinished = torch.ones(len(prompts), dtype=torch.bool, device="cpu")

    with ExitStack() as cleanup:
        rows = {
            number: cleanup.enter_context(Row(prepared, model, prompt, params, seed, number))
            for number, prompt in enumerate(prompts)
        }
        cleanup.enter_context(torch_threads(1))
        if streamer is not None:
            streamer.put(input_ids)
        while unfinished.any():
            logits = torch.zeros(len(prompts), checkpoint.spec.vocabulary, dtype=torch.float32, device="cpu")
            for number, row in rows.items():
                logits[number] = row.next_logits()
            scores = processors(input_ids, logits)
            picks = [
                rows[number].pick(scores[number]) if number in rows else int(config._pad_token_tensor.flatten()[0])  # noqa: SLF001
                for number in range(len(prompts))
            ]
            all_scores = None if all_scores is None else (*all_scores, scores)
            all_logits = None if all_logits is None else (*all_logits, logits)
            tokens = torch.tensor(picks, device="cpu")
            input_ids = torch.cat([input_ids, tokens[:, None]], 1)
            unfinished &= ~criteria(input_ids, all_scores)
            if streamer is not None:
                streamer.put(tokens)
            for number in [number for number in rows if pads and not unfinished[number]]:
                rows.pop(number).close()
    if streamer is not None:
        streamer.end()
    return GenerateDecoderOnlyOutput(sequences=input_ids, scores=all_scores, logits=all_logits) if keeps else input_ids


def _likely_params(config: Any, width: int, vocabulary: int) -> SamplingParams:
    """As much of the config as the engine can imitate. Whatever it misses costs time, and changes no token."""
    ends: Tensor | None = config._eos_token_tensor  # noqa: SLF001
    most = max(config.max_length - width, 1)
    suppressed = () if config.suppress_tokens is None else config.suppress_tokens
    fields = {
        "max_tokens": most,
        "min_tokens": min(max((config.min_length or 0) - width, 0), most),
        "stop_token_ids": [] if ends is None else ends.flatten().tolist(),
        "repetition_penalty": config.repetition_penalty,
        "logit_bias": {int(token): -math.inf for token in suppressed if token < vocabulary},
        "temperature": 1.0 if config.do_sample else 0.0,
    }
    if config.do_sample:
        fields |= {
            name: value for name in ("temperature", "top_k", "top_p", "min_p") if (value := getattr(config, name))
        }
    params: dict[str, Any] = {"temperature": float(config.do_sample)}
    for name, value in fields.items():
        try:
            SamplingParams(**{name: value})
        except OptionError:  # transformers allows wider ranges
            continue
        params[name] = value
    return SamplingParams(**params)
