"""A run from start to end, within its time and its disk space."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from forerun.errors import OptionError
from forerun.heads.files import FORMAT_VERSION
from forerun.heads.identity import identity_of
from forerun.llm import LLM
from forerun.notices import notice
from forerun.ops.threads import torch_threads
from forerun.train import clock
from forerun.train.card import model_card, percentages
from forerun.train.display import Display
from forerun.train.folder import HeadFolder, claimed
from forerun.train.learner import Learner, Recipe, checkpoint_bytes
from forerun.train.methods import METHODS
from forerun.train.samples import Samples
from forerun.train.writing import Topics, Writer

_WRITING_SHARE = 0.5  # of the time
_REPORTS = 10  # each with a score and a checkpoint
_MOST_SECONDS_UNSAVED = 120
_SECONDS_FOR_A_SCORED_BATCH = 60  # of training, so that scoring takes a small share of any run
_MOST_SCORED_BATCHES = 16


@dataclass
class Plan:
    target: dict[str, Any]  # arguments of `LLM`
    out: Path
    began: float  # by the clock, less the time that earlier parts of the run took
    seconds: float
    most_bytes: float
    topics: Topics

    @property
    def spent(self) -> float:
        return clock.now() - self.began


def write_data(plan: Plan, display: Display) -> dict[str, Any]:
    with claimed(plan.out, "train-*.safetensors", "held-out-*.safetensors"):
        llm = LLM(drafter="none", **plan.target)
        samples = Samples(plan.out, identity_of(llm._target))
        plan.began -= samples.seconds
        _write(llm, samples, plan, plan.seconds, plan.most_bytes, display)
        _check_enough(samples, "raise --minutes or --max-disk-gb")
    return {"folder": str(plan.out), "tokens": samples.tokens, "bytes": samples.bytes, "seconds": plan.spent}


def train_head(
    plan: Plan,
    method: str,
    depth: int | None,
    draft_vocabulary: int | None,
    learning_rate: float | None,
    data: Path | None,
    device_name: str,
    display: Display,
) -> dict[str, Any]:
    kind, topics, device = METHODS[method], plan.topics, _device(device_name)
    if data and not data.is_dir():
        raise OptionError(f"--data {data} is not a folder; `forerun train data` makes one")
    settings = {
        "method": method,
        "--model": plan.target["model"],
        "--depth": depth,
        "--draft-vocabulary": draft_vocabulary,
        "--data": data and str(data.resolve()),
        "--seed": topics.seed,
        "set of prompts": hashlib.sha256(ascii([one[:2] for one in topics.topics]).encode()).hexdigest()[:8],
    }
    with claimed(plan.out, "unfinished"):
        folder = HeadFolder(plan.out)
        saved = folder.resume(settings)
        llm = LLM(drafter="none", **plan.target)
        target, threads = llm._target, llm._target.backend.threads
        size = _draft_vocabulary(draft_vocabulary, target.spec.vocabulary, kind.trims_vocabulary)
        recipe = Recipe(kind, depth or kind.default_depth, size, learning_rate, topics.seed)
        room = plan.most_bytes - (needed := checkpoint_bytes(recipe, target.spec.hidden))
        if room < 0:
            raise OptionError(f"the checkpoints alone need up to {needed / 1e9:.3g} GB; raise --max-disk-gb")
        samples = Samples(data or folder.samples, identity_of(target))
        if spent := saved["seconds"] if saved and saved["learner"] else 0 if data else samples.seconds:
            plan.began -= spent
            display.line(plan.spent, f"going on with the run in {plan.out}")
        if not data and not (saved and saved["learner"]):
            if device.type != "cpu":
                notice("the target writes its text on the CPU, and only the head learns on the GPU")
            writer_start = {"learner": None}
            _write(
                llm,
                samples,
                plan,
                _WRITING_SHARE * plan.seconds,
                room,
                display,
                lambda: folder.save(settings, writer_start),
            )
        _check_enough(samples, "write more with `forerun train data`" if data else "raise --minutes or --max-disk-gb")
        tables, positions = target.tables(), target.spec.max_positions
        del llm, target  # only its tables are needed now

        with torch_threads(threads), torch.random.fork_rng([device] if device.type == "cuda" else []):
            learner = Learner(recipe, samples, tables, positions, device)
            curve = _learn(learner, plan, saved, lambda state: folder.save(settings, state), display)
            config, tensors = learner.network.export()
        result = {
            "method": method,
            "model": samples.target.name,
            "folder": str(plan.out),
            "drafter": f"{kind.drafter}:{plan.out}",
            "tokens": samples.tokens,
            "epochs": learner.steps / learner.batches.steps_per_epoch,
            "curve": curve,
        }
        config["forerun"] = {"version": FORMAT_VERSION, "target": samples.target._asdict()}
        folder.finish(config, tensors, model_card(result, kind.drafter))
    return result | {"seconds": plan.spent}


def _write(
    llm: LLM,
    samples: Samples,
    plan: Plan,
    until: float,
    most_bytes: float,
    display: Display,
    on_start: Callable[[], None] = lambda: None,
) -> None:
    writer = Writer(llm, samples, plan.topics)
    on_start()
    samples.folder.mkdir(parents=True, exist_ok=True)
    last, longest = plan.spent, 0.0

    def goes_on() -> bool:
        nonlocal last, longest
        samples.seconds = now = plan.spent
        last, longest = now, max(longest, now - last)
        display.status(now, f"writing: {samples.tokens:,} tokens, {samples.bytes / 1e9:.2f} GB")
        return now + 2 * longest < until  # one more step, and the last shard

    is_full = writer.write(goes_on, most_bytes)
    display.line(plan.spent, f"wrote {samples.tokens:,} tokens" + ", which is all that --max-disk-gb allows" * is_full)


def _learn(
    learner: Learner, plan: Plan, saved: dict[str, Any] | None, save: Callable[[dict[str, Any]], None], display: Display
) -> list[dict[str, Any]]:
    start, curve = plan.spent, []
    if saved and saved["learner"]:
        learner.restore(saved["learner"])
        start, curve = saved["start"], saved["curve"]
    batches = int(min(max((plan.seconds - start) / _SECONDS_FOR_A_SCORED_BATCH, 1), _MOST_SCORED_BATCHES))

    def score() -> None:
        loss, acceptance = learner.score(batches)
        curve.append({"seconds": plan.spent, "steps": learner.steps, "loss": loss, "acceptance": acceptance})
        display.line(
            plan.spent,
            f"step {learner.steps}, held out: loss {loss:.3f}, acceptance by depth {percentages(acceptance)}",
        )

    def checkpoint() -> None:
        save({"learner": learner.state(), "seconds": plan.spent, "start": start, "curve": curve})

    # Timing the first score and checkpoint shows how long the end will take.
    scored = plan.spent
    score()
    checkpoint()
    saved_at = plan.spent
    ending, step_seconds, loss = 1.5 * (saved_at - scored), 0.0, None
    while (now := plan.spent) + step_seconds + ending < plan.seconds:
        latest = learner.step(time_left=(plan.seconds - ending - now) / (plan.seconds - ending - start))
        step_seconds, loss = (
            max(0.9 * step_seconds, plan.spent - now),
            latest if loss is None else loss + 0.1 * (latest - loss),
        )
        display.status(plan.spent, f"step {learner.steps}, loss {loss:.3f}")
        is_due = plan.spent - scored > max((plan.seconds - start) / _REPORTS, 5 * ending)
        if plan.spent + 3 * ending < plan.seconds and (is_due or plan.spent - saved_at > _MOST_SECONDS_UNSAVED):
            if is_due:
                scored = plan.spent
                score()
            checkpoint()
            saved_at = plan.spent
    if not learner.steps:
        raise OptionError(f"--minutes left no time to learn, after {plan.spent:.0f} s; run this again with more")
    if curve[-1]["steps"] < learner.steps:
        score()
    return curve


def _check_enough(samples: Samples, remedy: str) -> None:
    if not all(samples.shards.values()):
        raise OptionError(f"{samples.folder} has too little text to learn from ({samples.tokens} tokens); {remedy}")


def _draft_vocabulary(wanted: int | None, whole: int, is_trimmed: bool) -> int:
    if wanted and wanted > whole:
        raise OptionError(f"--draft-vocabulary is {wanted}, and the model has only {whole} tokens")
    return wanted or (min(whole, max(16_384, min(whole // 3, 32_000))) if is_trimmed else whole)


def _device(name: str) -> torch.device:
    gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    choices = ["auto", "cpu", *["cuda"] * bool(gpus), *gpus]
    if name not in choices:
        raise OptionError(f"device {name!r} is not available; choose from {', '.join(choices)}")
    return torch.device(("cuda" if gpus else "cpu") if name == "auto" else name)
