"""The built-in drafters, by name."""

import importlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from forerun.draft import Drafter, DrafterContext, Tap
from forerun.drafters.auto import own_copy_bytes, sibling_of
from forerun.drafters.merge.merged import REQUESTS_OWN, MergedDrafter
from forerun.errors import DrafterError, ForerunError, OptionError
from forerun.utils.log import notice

Options = Mapping[str, Mapping[str, Any]]

_MODULES = {
    **{name: f"lookup.{name}" for name in ("automaton", "grammar", "prediction", "recycle", "suffix")},
    **{name: f"heads.{name}" for name in ("eagle", "medusa", "mtp")},
    **{name: f"selfdraft.{name}" for name in ("jacobi", "layerskip", "lookahead")},
    "model": "model.draft_model",
}

# What `auto` uses beside a small sibling, and without one.
_WITH_MODEL, _WITHOUT_MODEL = ["suffix"], ["suffix", "recycle"]


def methods() -> list[str]:
    return sorted(_MODULES)


def methods_of(drafter: str | Drafter) -> list[str]:
    """The methods that a drafter's name may bring in."""
    if not isinstance(drafter, str) or drafter == "none":
        return []
    return [*_WITHOUT_MODEL, "model"] if drafter == "auto" else [part.partition(":")[0] for part in _parts(drafter)]


def check_drafter(drafter: str | Drafter, options: object) -> None:
    """Everything that can be checked before the target is loaded."""
    if not isinstance(drafter, str | Drafter) or isinstance(drafter, type):
        raise OptionError(
            f"drafter must be a name, or an object with taps, attach, propose, observe and release, not {drafter!r}"
        )
    if not isinstance(drafter, str) and not (
        isinstance(drafter.taps, tuple | list) and all(isinstance(tap, Tap) for tap in drafter.taps)
    ):
        raise DrafterError(f"{type(drafter).__name__}.taps must be a tuple of Tap, not {drafter.taps!r}")
    used = methods_of(drafter)
    for method in used:
        if method not in methods():
            raise OptionError(
                f"there is no drafter {method!r}; choose auto, none, or any of {', '.join(methods())} joined by +"
            )
    if isinstance(drafter, str) and len(set(_parts(drafter))) < len(_parts(drafter)):
        raise OptionError(f"the drafter {drafter!r} names one source twice")
    if not isinstance(options, Mapping) or not all(isinstance(values, Mapping) for values in options.values()):
        raise OptionError(f"drafter_options must look like {{'model': {{'quantize': 'none'}}}}, not {options!r}")
    for method, values in options.items():
        if method not in used:
            raise OptionError(f"drafter_options has options for {method!r}, which the drafter {drafter!r} does not use")
        parameters = inspect.signature(_builder(method)).parameters.values()
        known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
        for option in values:
            if option not in known:
                raise OptionError(f"the drafter {method} has no option {option!r}; it has {', '.join(known) or 'none'}")


def build_drafter(
    drafter: str | Drafter, options: Options, context: DrafterContext
) -> tuple[str, MergedDrafter | None]:
    """The name of what will really run, and the drafter, which is None for plain decoding."""
    if drafter == "none":
        return "none", None
    if not isinstance(drafter, str):
        parts = {type(drafter).__name__: drafter}
    elif drafter == "auto":
        parts = _choose_parts(options, context)
    else:
        parts = {part: _build(part, options, context) for part in _parts(drafter)}
    # A source goes by its method's name, unless two have the same method.
    short = [part.partition(":")[0] for part in parts]
    sources = {
        method if short.count(method) == 1 else part: parts[part] for method, part in zip(short, parts, strict=True)
    }
    sources |= {name: _build(name, {}, context) for name in REQUESTS_OWN if name not in sources}
    return "+".join(parts), MergedDrafter(sources, context.target.spec.vocabulary, context.clock)


def _choose_parts(options: Options, context: DrafterContext) -> dict[str, Drafter]:
    failure = ""
    for text, model, cost in _candidates(options, context):
        name, no_sibling = (
            "+".join(text + model),
            f", as no smaller sibling of {context.target.checkpoint.name} is known",
        )
        notice(f"drafting with {name}{failure or no_sibling * (text is _WITHOUT_MODEL)}{cost}")
        try:
            models = {part: _build(part, options, context) for part in model}
            break
        except OptionError:
            raise
        except ForerunError as error:
            failure = f" instead, because {error}"
    parts = {part: _build(part, options, context) for part in text} | models
    if unused := set(options) - {part.partition(":")[0] for part in parts}:
        raise OptionError(
            f"drafter_options has options for {min(unused)!r}, which auto did not choose; name the drafters"
        )
    return parts


def _candidates(options: Options, context: DrafterContext) -> Iterator[tuple[list[str], list[str], str]]:
    """What `auto` tries, best first: text drafters, any draft model, and words on what that costs."""
    if sibling := sibling_of(context.target.checkpoint):
        yield _WITH_MODEL, [f"model:{sibling.name}"], "" if sibling.is_downloaded else f", a download of {sibling.size}"
    is_narrow = options.get("model", {}).get("quantize", "auto") in ("auto", "int4")
    if is_narrow and (size := own_copy_bytes(context.target)):
        yield _WITHOUT_MODEL, ["model:self"], f"; its 4-bit copy takes {size / 1e9:.1f} GB"
    yield _WITHOUT_MODEL, [], ""


def _parts(drafter: str) -> list[str]:
    """A plus in an argument, such as a folder's name, joins nothing unless a method's name follows it."""
    parts: list[str] = []
    for piece in drafter.split("+"):
        if parts and ":" in parts[-1] and piece.partition(":")[0] not in methods():
            parts[-1] += f"+{piece}"
        else:
            parts.append(piece)
    return parts


def _build(part: str, options: Options, context: DrafterContext) -> Drafter:
    method, _, argument = part.partition(":")
    drafter: Drafter = _builder(method)(argument, context, **options.get(method, {}))
    return drafter


def _builder(method: str) -> Any:
    return importlib.import_module(f"{__name__}.{_MODULES[method]}").build
