"""The built-in drafters, one file each, found by name.

The file `NAME.py` defines `build(argument, setting, *, option=default, ...)`, which gets what follows
the colon in `NAME:argument`. Its keyword arguments are its `drafter_options`. Files that start with an
underscore are shared parts.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any

from forerun.draft import Drafter, Setting
from forerun.drafters._pairing import sibling_of
from forerun.errors import ForerunError, OptionError
from forerun.notices import notice

Options = Mapping[str, Mapping[str, Any]]


def methods() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))


def methods_of(drafter: str) -> list[str]:
    """The methods that a drafter's name may bring in."""
    return ["model"] if drafter == "auto" else [] if drafter == "none" else [drafter.partition(":")[0]]


def check_drafter(drafter: object, options: object) -> None:
    """Everything that can be checked before the target is loaded."""
    if isinstance(drafter, str):
        used = methods_of(drafter)
        if not set(used) <= set(methods()):
            raise OptionError(f"there is no drafter {drafter!r}; choose from auto, none, {', '.join(methods())}")
    elif isinstance(drafter, Drafter) and not isinstance(drafter, type):
        used = []
    else:
        raise OptionError(
            f"drafter must be a name, or an object with taps, attach, propose, observe and release, not {drafter!r}"
        )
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


def build_drafter(drafter: str | Drafter, options: Options, setting: Setting) -> tuple[str, Drafter | None]:
    """The name of what will really run, and the drafter, which is None for plain decoding."""
    if not isinstance(drafter, str):
        return type(drafter).__name__, drafter
    if drafter == "none":
        return drafter, None
    if drafter == "auto":
        return _build_auto(options, setting)
    method, _, argument = drafter.partition(":")
    return drafter, _builder(method)(argument, setting, **options.get(method, {}))


def _build_auto(options: Options, setting: Setting) -> tuple[str, Drafter | None]:
    target = setting.target.checkpoint
    sibling = sibling_of(target)
    if sibling is None:
        notice(
            f"no smaller sibling of {target.name} is known, so decoding is plain; name one with the drafter model:ID"
        )
        return "none", None
    notice(f"drafting with model:{sibling.name}" + ("" if sibling.is_downloaded else f", a download of {sibling.size}"))
    try:
        return build_drafter(f"model:{sibling.name}", options, setting)
    except OptionError:
        raise
    except ForerunError as error:
        notice(f"decoding is plain, because {error}")
        return "none", None


def _builder(method: str) -> Any:
    return importlib.import_module(f"{__name__}.{method}").build
