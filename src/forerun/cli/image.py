"""`forerun image`."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from forerun.cli.options import AsJson, parse_drafter_options
from forerun.errors import OptionError
from forerun.sampling import SamplingParams
from forerun.sequence import stats_as_json
from forerun.utils.files import user_path, write_atomically
from forerun.utils.imports import require


def image(
    model: Annotated[str, Option(help="Janus or ImageGPT: a Hugging Face id or a folder.")],
    out: Annotated[Path, Option(metavar="FILE.png")],
    prompt: Annotated[str | None, Argument(help="What to draw, for a model that takes text.")] = None,
    drafter: Annotated[str, Option(help="jacobi, none, or drafters of text alone, joined by +.")] = "jacobi",
    tree: Annotated[str, Option(help="auto, or chain:15 for the paper's window.")] = "auto",
    verify: Annotated[str, Option(help="match, or rejection for the paper's rule.")] = "match",
    drafter_option: Annotated[list[str] | None, Option(metavar="METHOD.NAME=VALUE", help="Repeatable.")] = None,
    guidance: Annotated[float | None, Option(help="1 is none. By default the model's own, or 5.")] = None,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 1.0,
    top_k: Annotated[int | None, Option(help="Sample from this many likeliest codes.")] = None,
    top_p: Annotated[float | None, Option(help="Sample from the likeliest codes with this much probability.")] = None,
    seed: Annotated[int | None, Option(help="The same seed gives the same picture, with any drafter.")] = None,
    n: Annotated[int, Option(min=1, max=64, help="Pictures, side by side.")] = 1,
    scale: Annotated[int, Option(min=1, max=32, help="Repeat each pixel, to enlarge a small picture.")] = 1,
    quantize: Annotated[str | None, Option(help="int8 or int4 quantises it, and changes its pictures.")] = None,
    device: Annotated[str, Option(help="auto, cpu, cpu:INSTRUCTION_SET, or torch (the slow reference).")] = "auto",
    threads: Annotated[int | None, Option(help="By default, the cores that the process may use.")] = None,
    kv_dtype: Annotated[str, Option(help="auto (16 bits), int8 or float32.")] = "auto",
    as_json: AsJson = False,
) -> None:
    """Draw with an autoregressive image model, by speculative Jacobi decoding."""
    params = SamplingParams(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed, n=n)
    out, options = user_path(out), parse_drafter_options(drafter_option)
    if out.suffix.lower() != ".png" or out.is_dir() or not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise OptionError(f"--out {out} must name a .png file in a folder that exists and can be written")
    require("forerun image", "torch", "transformers", "threadpoolctl", "PIL", extra="image")
    from rich.console import Console
    from rich.progress import Progress

    from forerun.image.generator import ImageGenerator

    generator = ImageGenerator(
        model, prompt, drafter, tree, verify, guidance, quantize, device, threads, options, kv_dtype
    )
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("drawing", total=n * generator.tokens)
        seqs = generator.generate(params, lambda tokens: bar.update(task, completed=tokens))
    write_atomically(out, generator.png(seqs, scale))
    passes, seconds = sum(seq.stats.target_passes for seq in seqs), max(seq.stats.decode_seconds for seq in seqs)
    print(
        f"{n * generator.tokens} tokens in {seconds:.1f} s, {n * (generator.tokens - 1) / max(passes, 1):.2f} a pass",
        file=sys.stderr,
    )
    pictures = [{"token_ids": seq.tokens[seq.prompt_length :], "stats": stats_as_json(seq.stats)} for seq in seqs]
    print(json.dumps({"file": str(out), "pictures": pictures}) if as_json else out)
