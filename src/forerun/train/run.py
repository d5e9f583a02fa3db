"""A run from start to end, within its time and its disk space."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from forerun.drafters.heads.identity import identity_of
from forerun.errors import OptionError
from forerun.frontend.args import EngineArgs
from forerun.frontend.session import Session, load_session
from forerun.ops.threads import torch_threads
from forerun.train import clock
from forerun.train.card import percentages
from forerun.train.display import Display
from forerun.train.folder import RunFolder, check_holds_only, locked
from forerun.train.learner import Learner, Recipe
from forerun.train.samples import Samples
from forerun.train.writing import SampleWriter, Topics

_WRITING_SHARE = 0.5  # of the time
_REPORTS = 10  # each with a score and a checkpoint
_MOST_SECONDS_UNSAVED = 120
_SCORING_SHARE = 0.01  # of the time for learning, for each score
_MOST_SCORED_BATCHES = 16


@dataclass
class RunConfig:
    target: dict[str, Any]  # arguments of `Session`
    out: Path
    began: float  # by the clock, less the time that earlier parts of the run took
    seconds: float
    most_bytes: float
    topics: Topics

    @property
    def spent(self) -> float:
        return clock.now() - self.began


def write_data(config: RunConfig, display: Display) -> dict[str, Any]:
    with locked(config.out):
        check_holds_only(config.out, "train-*.safetensors", "held-out-*.safetensors")
        session = load_session(EngineArgs(drafter="none", **config.target))
        samples = Samples(config.out, identity_of(session.target))
        config.began -= samples.seconds
        if samples.tokens and config.spent >= config.seconds:
            raise OptionError(f"{config.out} has had {samples.seconds / 60:.3g} minutes; give more, to add to it")
        _write(
            SampleWriter(session, samples, config.topics), samples, config, config.seconds, config.most_bytes, display
        )
        _check_enough(samples, "raise --minutes or --max-disk-gb")
    return {"folder": str(config.out), "tokens": samples.tokens, "bytes": samples.bytes, "seconds": config.spent}


def train(config: RunConfig, recipe: Recipe, data: Path | None, device_name: str, display: Display) -> dict[str, Any]:
    device = _device(device_name)
    if data and not data.is_dir():
        raise OptionError(f"--data {data} is not a folder; `forerun train data` makes one")
    with locked(config.out):
        folder = RunFolder(config.out)
        session = load_session(EngineArgs(drafter="none", **config.target))
        folder.begin({"method": recipe.method, **_settings(config, data), **recipe.settings(session.target)})
        if (result := folder.state.get("result")) is None:
            samples, threads = _samples(session, folder, config, recipe, data, display), session.target.backend.threads
            with torch_threads(threads), torch.random.fork_rng([device] if device.type == "cuda" else []):
                learner = recipe.learner(session.target, samples, config.topics.seed, device)
                del session  # its packed weights are not needed any more
                curve = _learn(learner, config, folder, display)
                result = {
                    "method": recipe.method,
                    "model": samples.target.name,
                    "folder": str(config.out),
                    "drafter": learner.drafter(config.out),
                    "tokens": samples.tokens,
                    "epochs": learner.steps / learner.batches.steps_per_epoch,
                    "curve": curve,
                }
                folder.hold_result(lambda path: learner.write(path, result), result)
        folder.finish()
    return {**result, "seconds": config.spent}


def _settings(config: RunConfig, data: Path | None) -> dict[str, Any]:
    names, topics = {name: config.target[name] for name in ("model", "lora")}, config.topics
    return {
        **{f"--{name}": str(Path(one).resolve()) if one and Path(one).exists() else one for name, one in names.items()},
        "--revision": config.target["revision"],
        "--quantize": config.target["quantize"],
        "--data": data and str(data.resolve()),
        "--seed": topics.seed,
        "--raw": topics.raw,
        "set of prompts": hashlib.sha256(ascii([one[:2] for one in topics.topics]).encode()).hexdigest()[:8],
        "--own-prompts": topics.own_share,
    }


def _samples(
    session: Session, folder: RunFolder, config: RunConfig, recipe: Recipe, data: Path | None, display: Display
) -> Samples:
    samples, is_learning = Samples(data or folder.samples, identity_of(session.target)), "learner" in folder.state
    needed = recipe.disk_bytes(session.target)
    if (held := needed + (0 if data else samples.bytes)) > config.most_bytes:
        raise OptionError(f"the checkpoints and samples need up to {held / 1e9:.3g} GB; raise --max-disk-gb")
    if spent := folder.state["seconds"] if is_learning else 0 if data else samples.seconds:
        config.began -= spent
        display.line(config.spent, f"going on with the run in {config.out}")
    if not data and not is_learning:
        writer = SampleWriter(session, samples, config.topics)
        folder.save({})
        _write(writer, samples, config, _WRITING_SHARE * config.seconds, config.most_bytes - needed, display)
    _check_enough(samples, "write more with `forerun train data`" if data else "raise --minutes or --max-disk-gb")
    return samples


def _write(
    writer: SampleWriter, samples: Samples, config: RunConfig, until: float, most_bytes: float, display: Display
) -> None:
    samples.folder.mkdir(exist_ok=True)
    before, last, longest = samples.tokens, config.spent, 0.0

    def goes_on() -> bool:
        nonlocal last, longest
        samples.seconds = now = config.spent
        last, longest = now, max(longest, now - last)
        display.status(now, f"writing: {samples.tokens:,} tokens, {samples.bytes / 1e9:.2f} GB")
        return now + 2 * longest < until  # one more step, and the last shard

    limit = ", which is all that --max-disk-gb allows" if writer.write(goes_on, most_bytes) else ""
    display.line(config.spent, f"wrote {samples.tokens - before:,} tokens{limit}")


def _learn(learner: Learner, config: RunConfig, folder: RunFolder, display: Display) -> list[dict[str, Any]]:
    start, curve = folder.state.get("start", config.spent), folder.state.get("curve", [])
    if "learner" in folder.state:
        learner.restore(folder.state.pop("learner"))
    batches = folder.state.get("batches", _MOST_SCORED_BATCHES)

    def score(until: float = math.inf) -> None:
        nonlocal batches
        loss, shares, batches = learner.score(batches, lambda: config.spent < until)
        curve.append({"seconds": config.spent, "steps": learner.steps, "loss": loss, "acceptance": shares})
        acceptance = f"acceptance {learner.acceptance_by} {percentages(shares)}"
        display.line(config.spent, f"step {learner.steps}, held out: loss {loss:.3f}, {acceptance}")

    def checkpoint() -> float:
        folder.save(
            {"learner": learner.state(), "seconds": config.spent, "start": start, "curve": curve, "batches": batches}
        )
        return config.spent

    # The first score finds how many batches the time allows. With the checkpoint, it shows how long the end takes.
    scored = config.spent
    score(until=scored + _SCORING_SHARE * (config.seconds - start))
    saved = checkpoint()
    ending, step_seconds, loss = 1.5 * (saved - scored), 0.0, None
    while (now := config.spent) + step_seconds + ending < config.seconds:
        latest = learner.step(time_left=(config.seconds - ending - now) / (config.seconds - ending - start))
        step_seconds = max(0.9 * step_seconds, config.spent - now)
        loss = latest if loss is None else loss + 0.1 * (latest - loss)
        display.status(now, f"step {learner.steps}, loss {loss:.3f}")
        is_due = now - scored > max((config.seconds - start) / _REPORTS, 5 * ending)
        if now + 3 * ending < config.seconds and (is_due or now - saved > _MOST_SECONDS_UNSAVED):
            if is_due:
                scored = now
                score()
            saved = checkpoint()
    if not learner.steps:
        raise OptionError(f"--minutes left no time to learn, after {config.spent:.0f} s; run this again with more")
    if curve[-1]["steps"] < learner.steps:
        score(until=config.seconds - ending / 4)
    return list(curve)


def _check_enough(samples: Samples, remedy: str) -> None:
    if not all(samples.shards.values()):
        raise OptionError(f"{samples.folder} has too little text to learn from ({samples.tokens} tokens); {remedy}")


def _device(name: str) -> torch.device:
    gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    choices = ["auto", "cpu", *(["cuda"] if gpus else []), *gpus]
    if name not in choices:
        raise OptionError(f"device {name!r} is not available; choose from {', '.join(choices)}")
    return torch.device(("cuda" if gpus else "cpu") if name == "auto" else name)
