"""`forerun tune`."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from forerun.cli.options import DRAFTER_HELP, AsJson, ModelFlags, PromptFlags, SamplingFlags, with_flag_groups
from forerun.errors import OptionError

_ROWS, _LEVELS, _WIDTH = 64, 16, 8


@with_flag_groups
def tune(
    *,
    model: ModelFlags,
    drafter: Annotated[str, Option(help=DRAFTER_HELP)] = "auto",
    prompts: PromptFlags,
    sampling: SamplingFlags,
    width: Annotated[
        int | None, Option(min=1, max=256, help=f"Ranks of child to measure.  [default: {_WIDTH}]")
    ] = None,
    rows: Annotated[
        int | None, Option(min=1, max=1024, help=f"The most rows, with the root.  [default: {_ROWS}]")
    ] = None,
    levels: Annotated[int | None, Option(min=1, help=f"The most levels, with the root.  [default: {_LEVELS}]")] = None,
    acceptance: Annotated[Path | None, Option(help="Run no model: take this acceptance vector, and --rows.")] = None,
    config: Annotated[Path | None, Option(help="Run no model: take Sequoia's search config.")] = None,
    out: Annotated[Path | None, Option(help="Save the tree here, as a growmap if it ends in .pt.")] = None,
    as_json: AsJson = False,
) -> None:
    """Find the best fixed tree, by Sequoia's method, for --tree FILE.

    It measures acceptance and costs on this machine and saves tree.json, unless it is given files to work from.
    """
    if acceptance or config:
        unused: dict[str, Any] = {"drafter": drafter != "auto", "width": width}
        unused |= {"acceptance": acceptance, "rows": rows, "levels": levels} if config else {}
        for group in (model, prompts, sampling):
            unused |= {field.name: getattr(group, field.name) != field.default for field in dataclasses.fields(group)}
        if given := [name for name, is_given in unused.items() if is_given]:
            raise OptionError(
                f"--{given[0].replace('_', '-')} has no effect with --{'config' if config else 'acceptance'}"
            )
        if acceptance and rows is None:
            raise OptionError("--acceptance needs --rows, since there are no costs to choose a size by")
    elif model.tree != "auto":
        raise OptionError("--tree has no effect here, as tune chooses the tree; limit it with --rows and --levels")
    if out and (out.is_dir() or not out.parent.is_dir()):
        raise OptionError(f"--out {out} must name a file in a folder that exists")

    from forerun.planner import sequoia, tree_files
    from forerun.tree import depths

    if out:
        tree_files.check_writable(out)
    details: dict[str, Any]
    if config:
        search = tree_files.read_search_config(config)
        # Sequoia counts a draft step for the root's level too.
        seconds = {size: time + search.level_seconds for size, time in search.pass_seconds.items()}
        tuned, per_token = sequoia.fastest_tree(search.acceptance, seconds, search.level_seconds, search.levels)
        details = {"acceptance": search.acceptance}
        if plain := search.pass_seconds.get(1):  # without the time of one row, there is nothing to compare with
            if plain <= per_token:
                tuned, per_token = sequoia.Tuned([], 1.0), plain
            details["predicted_speedup"] = plain / per_token
        out = out or search.out
    elif acceptance and rows:
        details = {"acceptance": tree_files.read_acceptance(acceptance)}
        tuned = sequoia.Search(details["acceptance"], rows, levels or rows).tree(rows, levels or rows)
    else:
        out = out or _default_file()
        params, chosen = sampling.repeatable(max_tokens=64), prompts.read()

        from forerun.bench.compare import read_only_corpus
        from forerun.bench.tune import tune_on_model

        with read_only_corpus(model.cold_arguments(prompts.raw) | {"drafter": drafter}) as arguments:
            limits = width or _WIDTH, rows or _ROWS, levels or _LEVELS
            tuned, details = tune_on_model(arguments, chosen, params, prompts.raw, *limits)

    size = {"rows": 1 + len(tuned.parents), "levels": 1 + max(depths(tuned.parents), default=0)}
    details = {"expected_tokens": tuned.expected_tokens, **size, **details}
    if as_json:
        print(json.dumps({"parents": tree_files.with_root(tuned.parents), **details}))
    else:
        gain = f", and {details['predicted_speedup']:.2f}x plain" if "predicted_speedup" in details else ""
        print(
            f"{size['rows']} rows in {size['levels']} levels "
            f"should give {tuned.expected_tokens:.4f} tokens a pass{gain}"
        )
        print(f"parents: {tree_files.with_root(tuned.parents)}")
    if out:
        tree_files.write_tree(out, tuned.parents, details)
        print(f"Saved. Use it with --tree {out}", file=sys.stderr)


def _default_file() -> Path:
    """It may replace an earlier tree, and nothing else."""
    from forerun.planner.tree_files import read_tree

    if (path := Path("tree.json")).exists():
        try:
            read_tree(path)
        except OptionError:
            raise OptionError(f"{path} exists, and is not a tree; name the file to write with --out") from None
    return path
