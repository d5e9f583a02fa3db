"""The mean KL divergence of each quantised model from its own engine's 16-bit model, on the same tokens."""

import argparse
import re
import subprocess
from pathlib import Path

import numpy as np
import openvino_peer
import torch
from contenders import GGUF, LLAMA_CPP_BIN, PEERS, TARGET

from forerun.bench.prompts import read_prompts
from forerun.cache import BlockTable, KVBudget
from forerun.loader import open_checkpoint
from forerun.models import load_model
from forerun.ops import Span, WeightFormat, open_backend
from forerun.system import usable_cores

CONTEXT = 512  # llama-perplexity scores the second half of each chunk, but for its last token
KINDS = "int8", "int4"


def llama_perplexity(file: Path, *flags: object) -> str:
    command = [
        LLAMA_CPP_BIN / "llama-perplexity",
        "-m",
        file,
        "-t",
        usable_cores(),
        "-c",
        CONTEXT,
        "-b",
        CONTEXT,
    ]
    done = subprocess.run(list(map(str, [*command, *flags])), capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def log_probabilities(name: str | Path, kind: str | None, chunks: list[list[int]]) -> torch.Tensor:
    model = load_model(open_checkpoint(name), open_backend("cpu"), kind and WeightFormat(kind))
    cache, slots = model.new_cache(KVBudget(10**9, "auto")), BlockTable()
    cache.reserve(slots, CONTEXT)
    forward = model.bind(cache, CONTEXT)
    spans = (Span(chunk[:-1], 0, slots.pages, outputs=CONTEXT // 2 - 1) for chunk in chunks)
    return torch.cat([torch.from_numpy(forward.run([span])).log_softmax(1) for span in spans])


def divergence(wide: torch.Tensor, narrow: torch.Tensor) -> tuple[float, float]:
    """The mean and its standard error, from log probabilities [tokens, vocabulary]."""
    each = (wide.exp() * (wide - narrow)).sum(1)
    return each.mean().item(), each.std().item() / len(each) ** 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, required=True, help="the text is these prompts, joined")
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--chunks", type=int, default=4)
    parser.add_argument("--files", type=Path, nargs="+", help="GGUF files that both engines run: the first in 16 bits")
    parser.add_argument("--openvino", action="store_true", help="also its exported weights, from Forerun's 16 bits")
    arguments = parser.parse_args()
    wide_file, *files = arguments.files or [PEERS / GGUF[None]]
    # Forerun's model and its quantize, and llama.cpp's file.
    cases = [(file, None, file) for file in files] or [(TARGET, kind, PEERS / GGUF[kind]) for kind in KINDS]
    text, base = PEERS / "divergence.txt", PEERS / "divergence.logits"
    # A long prompt is cut. The text is scored in the second half of each of its first chunks.
    text.write_text(
        "\n\n".join(prompt.turns[0][:1000] for prompt in read_prompts(arguments.prompts)[:: arguments.every])
    )
    llama_perplexity(wide_file, "-f", text, "--chunks", arguments.chunks, "--kl-divergence-base", base)
    # The file starts with a mark of 8 bytes, the context, the vocabulary, the count of chunks, and their tokens.
    count = int(np.fromfile(base, np.int32, 5)[4])
    chunks = np.fromfile(base, np.int32, count * CONTEXT, offset=20).reshape(count, CONTEXT).tolist()
    wide = log_probabilities(wide_file if files else TARGET, None, chunks)
    for name, kind, file in cases:
        ours, error = divergence(wide, log_probabilities(name, kind, chunks))
        report = llama_perplexity(file, "--kl-divergence-base", base, "--kl-divergence")
        [(theirs, their_error)] = re.findall(r"Mean\s+KLD:\s+([0-9.]+)\s+±\s+([0-9.]+)", report)
        print(
            f"{kind or file.name}, {len(wide)} tokens: Forerun {ours:.6f} ± {error:.6f}, "
            f"llama.cpp {theirs} ± {their_error}, ratio {ours / float(theirs):.2f}",
            flush=True,
        )
    if arguments.openvino:
        logits = torch.from_numpy(openvino_peer.logits([chunk[:-1] for chunk in chunks]))[:, CONTEXT // 2 :]
        print("OpenVINO {:.6f} ± {:.6f}".format(*divergence(wide, logits.flatten(0, 1).log_softmax(1))))


if __name__ == "__main__":
    main()
