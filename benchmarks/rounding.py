"""The KL divergence that products in int16, and each format of the KV cache, add to float32 at the end of a text."""

import argparse
from pathlib import Path

import numpy as np
from documents import document

from forerun.cache import BlockTable, KVBudget
from forerun.loader import open_checkpoint
from forerun.models import Model, load_model
from forerun.ops import open_backend

ROWS = 256  # in a pass. Those of the last two are scored


def log_probabilities(model: Model, dtype: str, tokens: list[int]) -> np.ndarray:
    cache, slots, scored = model.new_cache(KVBudget(10**10, dtype)), BlockTable(), []
    cache.reserve(slots, len(tokens))
    forward = model.bind(cache, ROWS)
    for end in range(len(tokens) % ROWS or ROWS, len(tokens) + 1, ROWS):
        start, outputs = max(end - ROWS, 0), ROWS if end >= len(tokens) - ROWS else 0
        scored.append(forward.run([slots.span(tokens[start:end], start, outputs=outputs)]).astype(np.float64))
    logits = np.concatenate(scored)
    logits -= logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="in 16 bits: rounding activations to 8 would magnify any difference")
    parser.add_argument("cases", nargs="*", default=["products", "int16", "int8"], help="products, or a kv_dtype")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--texts", type=int, default=1, help="that start at different articles")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    checkpoint, backend = open_checkpoint(arguments.model), open_backend(arguments.device)
    model = load_model(checkpoint, backend, in_floats=True)
    starts = (number / arguments.texts for number in range(arguments.texts))
    texts = [document(arguments.prompts, checkpoint.tokenizer, arguments.tokens, start=start) for start in starts]
    wides = [log_probabilities(model, "float32", tokens) for tokens in texts]
    for case in arguments.cases:
        # Compressing has the same bits, and rounds a mixture too.
        narrow, dtype = (
            (load_model(checkpoint, backend, compress=True), "float32") if case == "products" else (model, case)
        )
        pairs = zip(wides, texts, strict=True)
        each = np.concatenate(
            [(np.exp(wide) * (wide - log_probabilities(narrow, dtype, text))).sum(1) for wide, text in pairs]
        )
        mean = f"{each.mean():.2g} ± {each.std() / len(each) ** 0.5:.1g}"
        print(
            f"{case}, {len(each)} tokens: mean {mean}, median {np.median(each):.2g}, most {each.max():.2g}", flush=True
        )


if __name__ == "__main__":
    main()
