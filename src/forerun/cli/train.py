"""`forerun train`."""

import enum
import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from forerun.bench.prompts import read_prompts
from forerun.cli.options import AsJson, Lora, Revision, TrustsCode
from forerun.errors import OptionError, check_choice, check_number
from forerun.train import clock
from forerun.utils.files import user_path
from forerun.utils.imports import require
from forerun.utils.log import notice


class Goal(enum.StrEnum):
    medusa = "medusa"
    eagle = "eagle"
    eagle3 = "eagle3"
    dspark = "dspark"
    mtp = "mtp"
    mtp_parallel = "mtp-parallel"
    layerskip = "layerskip"
    data = "data"


def train(
    goal: Annotated[
        Goal, Argument(metavar="METHOD", help="medusa, eagle, eagle3, dspark, mtp, mtp-parallel, layerskip, or data.")
    ],
    model: Annotated[str, Option(help="The target: a Hugging Face id or a folder.")],
    out: Annotated[Path, Option(help="A new folder, or that of an interrupted run to go on with.")],
    minutes: Annotated[float, Option(help="For the whole run, and any earlier part of it.")],
    prompts: Annotated[Path | None, Option(help="For the target to answer. Without them it writes its own.")] = None,
    own_prompts: Annotated[float | None, Option(help="With --prompts, the share that it still writes itself.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompts as they are, with no chat template.")] = False,
    data: Annotated[Path | None, Option(help="Learn from what `train data` left here, and write no text.")] = None,
    max_disk_gb: Annotated[float, Option(help="The most that the run keeps in --out at any time.")] = 8.0,
    depth: Annotated[
        int | None, Option(min=1, max=16, help="Heads, modules, unrolled steps, or rows of a block.")
    ] = None,
    draft_vocabulary: Annotated[
        int | None, Option(min=2, help="The commonest tokens, for medusa, eagle3 and dspark.")
    ] = None,
    curriculum: Annotated[str | None, Option(help="For layerskip: rotational, the default, or gradual.")] = None,
    layer_dropout: Annotated[float | None, Option(help="For layerskip: of the last layer.  [default: 0.1]")] = None,
    exit_layer: Annotated[list[int] | None, Option(help="For layerskip: train only this exit. Repeatable.")] = None,
    learning_rate: Annotated[float | None, Option(help="Its peak. By default, from the target's width.")] = None,
    seed: Annotated[int, Option(min=0, max=2**32)] = 0,
    quantize: Annotated[str | None, Option(help="int8 or int4 has the target write sooner.")] = None,
    device: Annotated[str, Option(help="Where the head learns: auto, cpu, cuda or cuda:N.")] = "auto",
    threads: Annotated[int | None, Option(help="By default, the cores that the process may use.")] = None,
    revision: Revision = None,
    lora: Lora = None,
    trust_remote_code: TrustsCode = False,
    as_json: AsJson = False,
) -> None:
    """Train a head that drafts for a model, on text that the model writes. It needs no data set.

    layerskip trains a copy of the model itself, which then writes other text than the model did.

    Run the same command again to go on after an interruption.
    """
    began = clock.now()
    check_number("--minutes", minutes, 0, 10**6, above=True)
    check_number("--max-disk-gb", max_disk_gb, 0, 10**6, above=True)
    if learning_rate is not None:
        check_number("--learning-rate", learning_rate, 0, 1, above=True)
    own_share = float(prompts is None) if own_prompts is None else check_number("--own-prompts", own_prompts, 0, 1)
    if goal == "data":
        _refuse("train data", data=data, depth=depth, draft_vocabulary=draft_vocabulary, learning_rate=learning_rate)
        _refuse("train data", device=None if device in ("auto", "cpu") else device)
    elif data:
        _refuse("--data", prompts=prompts, own_prompts=own_prompts, raw=raw or None, quantize=quantize)
    if goal not in ("medusa", "eagle3", "dspark"):
        _refuse(goal, draft_vocabulary=draft_vocabulary)
    exits = {"curriculum": curriculum, "layer_dropout": layer_dropout, "exit_layer": exit_layer or None}
    if goal == "layerskip":
        _refuse("layerskip", depth=depth)
        check_choice("--curriculum", curriculum or "rotational", ("rotational", "gradual"))
        check_number("--layer-dropout", layer_dropout or 0, 0, 0.9)
        notice(f"this recipe changes the model: the one in {out} will not write what {model} writes")
    else:
        _refuse(goal, **exits)
    if own_share == 1:
        _refuse("--own-prompts 1", prompts=prompts)
    if prompts is None and own_share < 1:
        raise OptionError("--own-prompts below 1 needs --prompts, for the rest")
    chosen = read_prompts(user_path(prompts)) if prompts else []

    require("forerun train")
    from forerun.train import run
    from forerun.train.display import Display
    from forerun.train.exit_learner import ExitRecipe
    from forerun.train.head_learner import HeadRecipe
    from forerun.train.writing import Topic, Topics

    topics = Topics([Topic(one.history, one.turns, one.place) for one in chosen], own_share, raw, seed)
    target = {"model": model, "quantize": quantize, "threads": threads, "trust_remote_code": trust_remote_code}
    target |= {"revision": revision, "lora": lora, "device": "cpu"}  # --device is the learner's
    config = run.RunConfig(target, user_path(out), began, 60 * minutes, 1e9 * max_disk_gb, topics)
    with Display(60 * minutes) as display:
        if goal == "data":
            result = run.write_data(config, display)
        else:
            given: dict[str, Any] = {name: value for name, value in exits.items() if value is not None}
            head = HeadRecipe(goal.value, depth, draft_vocabulary, learning_rate)
            recipe = ExitRecipe(learning_rate=learning_rate, **given) if goal == "layerskip" else head
            result = run.train(config, recipe, data and user_path(data), device, display)
    print(json.dumps(result) if as_json else result["folder" if goal in ("data", "layerskip") else "drafter"])


def _refuse(context: str, **flags: Any) -> None:
    if given := [name for name, value in flags.items() if value is not None]:
        raise OptionError(f"--{given[0].replace('_', '-')} has no effect with {context}")
