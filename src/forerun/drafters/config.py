"""Parses the arguments `drafter` and `drafter_options`, and later builds what they name."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, cast

from forerun.draft import BaseDrafter, DrafterContext, Tap
from forerun.drafters import auto
from forerun.drafters.merge.merged import REQUESTS_OWN
from forerun.drafters.method import Options, WeightOptions
from forerun.drafters.registry import METHODS
from forerun.errors import DrafterError, ForerunError, HubUnreachableError, OptionError
from forerun.loader.hub.files import is_unreachable
from forerun.utils.log import notice

DrafterArgument = str | BaseDrafter | Sequence[str | BaseDrafter]


def methods_of(drafter: DrafterArgument) -> list[str]:
    """The built-in methods that it may bring in."""
    if drafter == "auto":
        return list(auto.METHODS)
    return [part.partition(":")[0] for part in _parts(drafter) if isinstance(part, str)]


class DrafterConfig:
    """All that can be checked without the target is checked on creation."""

    def __init__(self, drafter: DrafterArgument, options: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        self._is_auto, self.methods = drafter == "auto", methods_of(drafter)
        self._parts = {} if self._is_auto else _named(_parts(drafter))
        options = {} if options is None else options
        if not isinstance(options, Mapping) or not all(isinstance(values, Mapping) for values in options.values()):
            raise OptionError(f"drafter_options must look like {{'model': {{'quantize': 'none'}}}}, not {options!r}")
        if unused := [method for method in options if method not in self.methods]:
            raise OptionError(
                f"drafter_options has options for {unused[0]!r}, which the drafter {drafter!r} does not use"
            )
        self._options = {method: _parse_options(method, values) for method, values in options.items()}

    def build(self, context: DrafterContext) -> tuple[str, dict[str, BaseDrafter]]:
        """The name of what will really run, and its sources. Plain decoding has none."""
        parts = (
            self._choose(context)
            if self._is_auto
            else {name: self._build(one, context) for name, one in self._parts.items()}
        )
        if not parts:
            return "none", {}
        # A source goes by its method's name, unless two have the same method.
        short = [part.partition(":")[0] for part in parts]
        sources = {
            name if short.count(name) == 1 else part: parts[part] for name, part in zip(short, parts, strict=True)
        }
        return "+".join(parts), sources | {
            name: self._build(name, context) for name in REQUESTS_OWN if name not in sources
        }

    def _choose(self, context: DrafterContext) -> dict[str, BaseDrafter]:
        """The first candidate that can be had. Options for a method are a wish for that method."""
        target, lookups, reason = context.target, auto.lookups(context.target), ""
        context = context._replace(trusts_code=False)  # the user trusted the target, and has not named the draft model
        every = auto.candidates(target, cast(WeightOptions | None, self._options.get("model")))
        if not (wished := [one for one in every if self._options.keys() <= set(methods_of(one.name))]):
            unused = self._options.keys() - set(methods_of(every[0].name))
            raise OptionError(
                f"drafter_options has options for {min(unused)!r}, which auto did not choose; name the drafters"
            )
        is_offline = bool(target.checkpoint.files and target.checkpoint.files.is_offline)
        for candidate in [*wished, lookups]:
            if candidate.download_gb and (is_offline := is_offline or is_unreachable(candidate.repository)):
                reason = reason or f", as {candidate.name} is not downloaded and the Hub cannot be reached"
                continue
            if candidate == lookups == every[0]:
                reason = f", as no draft model would be worth its cost for {target.checkpoint.name}"
            notice(f"drafting with {candidate.name}{reason}{candidate.needs}")
            try:
                with context.kv.undone_on_error():
                    parts = {part: self._build(part, context) for part in candidate.parts}
                    if not context.kv.has_room_for_drafters:
                        raise DrafterError(f"the KV cache has no room for {candidate.name}; kv_cache_gb raises it")
                    return parts
            except (ForerunError, MemoryError) as error:
                if isinstance(error, OptionError) or candidate == lookups:
                    raise
                reason = f" instead, because {str(error) or 'memory ran out'}"
                is_offline |= isinstance(error, HubUnreachableError)
        raise AssertionError("the lookup drafters can always be had")

    def _build(self, part: str | BaseDrafter, context: DrafterContext) -> BaseDrafter:
        if not isinstance(part, str):
            return part
        name, _, argument = part.partition(":")
        return METHODS[name].build(argument, context, self._options.get(name) or METHODS[name].options())


def _parts(drafter: DrafterArgument) -> list[str | BaseDrafter]:
    if drafter == "none":
        return []
    given: Sequence[object] = drafter if isinstance(drafter, list | tuple) and drafter else [drafter]
    return [part for one in given for part in (_split(one) if isinstance(one, str) else [_checked_object(one)])]


def _checked_object(drafter: object) -> BaseDrafter:
    if not isinstance(drafter, BaseDrafter):
        raise OptionError(
            f"drafter must be a name, an instance of a subclass of BaseDrafter, or a list of those, not {drafter!r}"
        )
    if not (isinstance(drafter.taps, tuple | list) and all(isinstance(tap, Tap) for tap in drafter.taps)):
        raise DrafterError(f"{type(drafter).__name__}.taps must be a tuple of Tap, not {drafter.taps!r}")
    return drafter


def _split(drafter: str) -> list[str | BaseDrafter]:
    """A plus in an argument, such as a folder's name, joins nothing unless a method's name follows it."""
    parts: list[str] = []
    for piece in drafter.split("+"):
        if parts and ":" in parts[-1] and piece.partition(":")[0] not in METHODS:
            parts[-1] += f"+{piece}"
        else:
            parts.append(piece)
    return [*parts]


def _named(parts: list[str | BaseDrafter]) -> dict[str, str | BaseDrafter]:
    """A user's drafter goes by its class, and a second of one class gets a number."""
    named: dict[str, str | BaseDrafter] = {}
    for number, part in enumerate(parts, 1):
        name = _checked(part) if isinstance(part, str) else type(part).__name__
        if any(other is part or other == part == name for other in named.values()):
            raise OptionError(f"the drafter names one source twice: {name}")
        named[f"{name}:{number}" if name in named else name] = part
    return named


def _checked(part: str) -> str:
    name, _, argument = part.partition(":")
    if (method := METHODS.get(name)) is None:
        raise OptionError(
            f"there is no drafter {name!r}; choose auto, none, or any of {', '.join(METHODS)} joined by +"
        )
    if argument and not method.takes_argument:
        raise OptionError(f"the drafter {name} takes nothing after a colon; its settings go in drafter_options")
    if method.needs and not argument:
        raise OptionError(f"the drafter {name} needs {method.needs}")
    return part


def _parse_options(method: str, values: Mapping[str, Any]) -> Options:
    kind = METHODS[method].options
    known = [field.name for field in dataclasses.fields(kind)]
    if unknown := [option for option in values if option not in known]:
        raise OptionError(f"the drafter {method} has no option {unknown[0]!r}; it has {', '.join(known) or 'none'}")
    (options := kind(**values)).check(method)
    return options
