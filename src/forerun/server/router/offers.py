"""The models that the router offers: those of the user's file, and all others on the machine that can run.

A request's name is only ever looked up here. It never becomes a path.
"""

import difflib
import json
import subprocess
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from forerun.frontend.settings import ModelSettings, Settings
from forerun.loader.gguf.ollama_store import OLLAMA
from forerun.loader.local_models import among, by_plain_name
from forerun.server.blobs import BlobCache
from forerun.server.catalog import LoadedModel, ModelCard, ModelDetails
from forerun.server.errors import ApiError
from forerun.server.router import child
from forerun.utils.log import notice, warn
from forerun.utils.names import plain_name

_UNFINISHED = "the process that opened its files did not finish; see the server's log"
_DESCRIBING_SECONDS = 120  # for each model


@dataclass(eq=False)
class Offer:
    """It is replaced when its files change."""

    settings: ModelSettings
    paths: list[Path]
    stamp: list[tuple[int, int]]  # of those
    card: ModelCard | None = None
    reason: str = ""  # why it has none, and cannot run
    details: ModelDetails | None = None

    @property
    def is_current(self) -> bool:
        return _stamp_of(self.paths) == self.stamp


class Offers:
    def __init__(self, settings: Settings, loaded: Callable[[], list[LoadedModel]]) -> None:
        self._settings, self.loaded, self.responses = settings, loaded, BlobCache()
        self._offers: dict[str, Offer] = {}  # by each of their plain names
        self._refreshing, self._detailing = threading.Lock(), threading.Lock()

    def refresh(self) -> None:
        """Only the models that are new or changed are opened."""
        with self._refreshing:
            offers: dict[str, Offer] = {}
            for settings, paths in self._on_the_machine():
                offer, old = Offer(settings, paths, _stamp_of(paths)), self._offers.get(plain_name(settings.name))
                is_same = (
                    old
                    and old.reason != _UNFINISHED
                    and (old.settings, old.paths, old.stamp) == (settings, paths, offer.stamp)
                )
                for name in settings.names:
                    offers.setdefault(plain_name(name), old if old and is_same else offer)
            new = [one for one in dict.fromkeys(offers.values()) if not (one.card or one.reason)]
            for offer, answer in zip(new, _described(new, with_details=False), strict=True):
                offer.card, offer.reason = answer.get("card") and ModelCard(*answer["card"]), answer.get("error", "")
                if offer.reason and offer.settings.name in self._settings.models:
                    warn(f"{offer.settings.name} is not offered: {offer.reason}")
                elif offer.reason:
                    notice(f"{offer.settings.name!r} is not offered: {offer.reason}")
            self._offers = offers

    def at_hand(self, name: str | None) -> Offer | None:
        """If it can be found with no search."""
        offer = self._offers.get(plain_name(name or self._settings.default_model or ""))
        return offer if offer and offer.card and offer.is_current else None

    def find(self, name: str | None, or_default: bool = True) -> Offer:
        default = self._settings.default_model if or_default or not name else None
        offer = self._named(name) if name else None
        if not offer and default:
            offer = self._named(name := default)
        if not (offer or name) and len(runnable := self.runnable()) == 1:
            return runnable[0]
        if not offer:
            raise self._missing(name)
        if not offer.card:
            raise ApiError(f"Forerun cannot run {offer.settings.name}: {offer.reason}", 404, code="model_not_found")
        return offer

    def cards(self) -> dict[str, ModelCard]:
        """The default comes first, since clients start with that one."""
        self.refresh()
        default = self.at_hand(None)
        offers = sorted(self.runnable(), key=lambda offer: offer is not default)
        return {name: one.card for one in offers for name in one.settings.names if one.card}

    def has(self, name: str | None) -> bool:
        return bool(name and (offer := self._named(name)) and offer.card)

    def card(self, name: str | None) -> tuple[str, ModelCard]:
        offer = self.find(name)
        assert offer.card
        fitting = (one for one in offer.settings.names if plain_name(one) == plain_name(name or ""))
        return next(fitting, offer.settings.name), offer.card

    def details(self, name: str | None) -> ModelDetails:
        offer = self.find(name)
        with self._detailing:
            if offer.details is None:
                [answer] = _described([offer], with_details=True)
                if "error" in answer:
                    raise ApiError(f"Forerun cannot run {offer.settings.name}: {answer['error']}", 500)
                offer.details = ModelDetails(*answer["details"])
        return offer.details

    def runnable(self) -> list[Offer]:
        return [offer for offer in dict.fromkeys(self._offers.values()) if offer.card]

    def _named(self, name: str) -> Offer | None:
        if offer := self.at_hand(name):
            return offer
        self.refresh()
        return self._offers.get(among(plain_name(name), self._offers) or "")

    def _missing(self, name: str | None) -> ApiError:
        if not name:
            return ApiError("the request names no model; name one, or set default_model", param="model")
        names = {plain_name(one): one for offer in self.runnable() for one in offer.settings.names}
        near = "".join(
            f"did you mean {names[one]}? " for one in difflib.get_close_matches(plain_name(name[:200]), names, 1)
        )
        remedy = "/v1/models lists those that it has, and `forerun pull` downloads another"
        return ApiError(
            f"the model {name:.80} is not found; {near}{remedy}", 404, param="model", code="model_not_found"
        )

    def _on_the_machine(self) -> Iterable[tuple[ModelSettings, list[Path]]]:
        """With the files that each is made of. Those of the user's file come first, and so keep their names."""
        local = by_plain_name()
        for settings in map(self._settings.of, self._settings.models):
            source = settings.values["model"]
            if model := local.get(among(plain_name(source), local) or ""):
                values, listed = settings.values | {"model": model.name}, model.name.removeprefix(OLLAMA)
                if source == settings.name and plain_name(source) != plain_name(listed):  # it is that model's table
                    values["aliases"] = [*values.get("aliases", ()), listed]
                yield replace(settings, values=values), [*model.paths, *model.settings]
            else:
                yield settings, [Path(source), *sorted(Path(source).glob("*.*"))]
        for model in local.values():
            settings = ModelSettings(model.name.removeprefix(OLLAMA), self._settings.shared() | {"model": model.name})
            yield settings, [*model.paths, *model.settings]


def _stamp_of(paths: list[Path]) -> list[tuple[int, int]]:
    stamp = []
    for path in paths:
        with suppress(OSError, ValueError):
            stamp.append(((stat := path.stat()).st_mtime_ns, stat.st_size))
    return stamp


def _described(offers: list[Offer], with_details: bool) -> list[dict[str, Any]]:
    """If the child dies on one, another goes on with the rest."""
    answers: list[dict[str, Any]] = []
    while rest := offers[len(answers) :]:
        asked = {"models": [(one.settings.name, one.settings.values) for one in rest], "with_details": with_details}
        try:
            output = subprocess.run(
                child.command("describe"),
                input=json.dumps(asked).encode() + b"\n",
                stdout=subprocess.PIPE,
                env=child.environment(),
                timeout=_DESCRIBING_SECONDS * len(rest),
                check=False,
            ).stdout
        except subprocess.TimeoutExpired as error:
            output = error.stdout or b""
        answers += map(json.loads, output.split(b"\n")[:-1])
        if len(answers) < len(offers):
            answers.append({"error": _UNFINISHED})
    return answers
