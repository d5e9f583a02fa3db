"""The user's own defaults: for the server, for every model, and for models by name. It imports little."""

import dataclasses
import difflib
import json
import os
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from forerun import system
from forerun.errors import (
    ConfigError,
    ForerunError,
    OptionError,
    check_choice,
    check_flag,
    check_integer,
    check_version,
)
from forerun.frontend.args import EngineArgs
from forerun.sampling import SamplingParams
from forerun.sampling.params import PRESET_FIELDS
from forerun.utils.durations import check_duration
from forerun.utils.files import read_text, user_path
from forerun.utils.names import plain_name
from forerun.utils.options import check_options, option

if TYPE_CHECKING:
    from forerun.loader import Preset

_VERSION = 1
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max", "default")


def _check_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise OptionError(f"{name} must be text in quotes, not {value!r}")
    return value


def _check_texts(name: str, value: object) -> list[str]:
    return [_check_text(name, one) for one in (value if isinstance(value, list | tuple) else [value])]


def _check_key(name: str, key: object) -> str:
    if not (isinstance(key, str) and key and key.isascii() and key.isprintable() and key == key.strip()):
        raise OptionError(f"{name} must be printable ASCII, not empty and with no space around it")
    return key


def _check_keys(name: str, value: object) -> list[str]:
    return [_check_key(name, one) for one in (value if isinstance(value, list | tuple) else [value])]


def _check_url(name: str, value: object) -> str:
    """As in OLLAMA_HOST, the scheme may be left out."""
    url = _check_text(name, value).rstrip("/").removesuffix("/v1")
    url = url if "://" in url else f"http://{url}"
    try:
        parts = urlsplit(url)
        is_whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_whole = False
    if not (is_whole and url.isascii() and url.isprintable()) or set(url) & set("@?# "):
        raise OptionError(f"{name} must be an address such as http://127.0.0.1:11434, with any key in upstream_key")
    return url


@dataclass(frozen=True)
class ServerArgs:
    host: str = option("127.0.0.1", "The address to listen on.", _check_text)
    port: int = option(8000, "0 takes any free port.", check_integer, least=0, most=65535)
    api_key: list[str] | None = option(None, "A key that clients must send.", _check_keys)
    allow_origin: list[str] | None = option(None, "A web origin whose pages may call it.", _check_texts)
    allow_host: list[str] | None = option(None, "A name other than localhost by which it is called.", _check_texts)
    upstream: str | None = option(None, "An Ollama or llama-server that gets what Forerun does not serve.", _check_url)
    upstream_key: str | None = option(None, "The key of that server, if it has one.", _check_key)
    max_models: int = option(3, "The most models that are loaded at once.", check_integer, least=1)
    max_queue: int = option(1024, "The most replies of a model that may run or wait at once.", check_integer, least=1)
    full_stats: bool = option(
        False, "Give all figures without a cache_salt too, to clients that trust each other.", check_flag
    )

    def __post_init__(self) -> None:
        check_options(self)


SERVER_KEYS = [one.name for one in dataclasses.fields(ServerArgs)]
_ENGINE_KEYS = [one.name for one in dataclasses.fields(EngineArgs)]
MODEL_KEYS = [*_ENGINE_KEYS, *PRESET_FIELDS, "system", "reasoning_effort", "keep_alive", "aliases"]
OF_ONE_MODEL = ("model", "aliases", "revision", "lora", "mmproj", "corpus", "chat_template")
TEXT_KEYS = (
    *("model", "revision", "lora", "mmproj", "drafter", "tree", "quantize", "device", "corpus", "prompt_cache"),
    *("chat_template", "tool_call_format", "system", "reasoning_effort"),
)
PATH_KEYS, MAYBE_PATH_KEYS = ("corpus", "prompt_cache"), ("model", "lora", "mmproj", "tree", "chat_template")
_OTHERS_NAMES = {
    "num_ctx": "max_model_len",
    "num_predict": "max_tokens",
    "num_thread": "threads",
    "repeat_penalty": "repetition_penalty",
    "think": "reasoning_effort",
}


@dataclass(frozen=True)
class ModelSettings:
    name: str  # that clients use
    values: dict[str, Any]  # by `MODEL_KEYS`, as JSON can hold them

    @property
    def names(self) -> list[str]:
        return [self.name, *self.values.get("aliases", ())]

    @property
    def keep_alive(self) -> float:
        return check_duration("keep_alive", self.values.get("keep_alive", "5m"))

    def engine_args(self) -> EngineArgs:
        return EngineArgs(**self._among(_ENGINE_KEYS))

    def preset(self) -> "Preset":
        from forerun.loader import Preset

        return Preset(self.values.get("system"), self._among(PRESET_FIELDS), self.values.get("reasoning_effort"))

    def check(self) -> None:
        """All that can be checked without the model."""
        for key, value in self._among(TEXT_KEYS).items():
            _check_text(key, value)
        if "threads" in self.values:
            check_integer("threads", self.values["threads"], 1)
        if "reasoning_effort" in self.values:
            check_choice("reasoning_effort", self.values["reasoning_effort"], _EFFORTS)
        try:
            json.dumps(self.values.get("drafter_options"))
        except TypeError:
            raise OptionError("drafter_options cannot have a date or a time") from None
        self.engine_args(), SamplingParams(**self._among(PRESET_FIELDS)), self.keep_alive

    def _among(self, keys: Collection[str]) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if key in keys}


@dataclass
class Settings:
    default_model: str | None = None
    server: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    flags: dict[str, Any] = field(default_factory=dict)  # for a model, over all of the above

    def of(self, name: str) -> ModelSettings:
        """For a name or an alias in the file, or for any other model."""
        for own_name, own in self.models.items():
            if plain_name(name) in map(plain_name, [own_name, *own.get("aliases", ())]):
                model = name if plain_name(name) == plain_name(own_name) and name.startswith("ollama:") else own_name
                return ModelSettings(own_name, {"model": model} | self.defaults | own | self.flags)
        return ModelSettings(name, {"model": name} | self.shared())

    def shared(self) -> dict[str, Any]:
        """For a model that the file does not name."""
        return self.defaults | self.flags


def usual_config_path() -> Path:
    return user_path(system.user_folder("config") / "config.toml")


def read_settings(given: str | os.PathLike[str] | None) -> Settings:
    """From the file that is given, or else from the usual one if that exists."""
    path = usual_config_path() if given is None else user_path(given)
    if given is None and not os.path.lexists(path):
        return Settings()
    text = read_text(path)
    try:
        return _parsed(tomllib.loads(text), path.absolute().parent)
    except (tomllib.TOMLDecodeError, RecursionError, ForerunError) as error:
        raise ConfigError(f"{path}: {error}") from None


def _parsed(tables: dict[str, Any], folder: Path) -> Settings:
    check_version("it", tables.get("version", _VERSION), _VERSION)
    _table("the top of the file", tables, ("version", "default_model", "server", "defaults", "models"))
    default = _check_text("default_model", tables["default_model"]) if "default_model" in tables else None
    shared = [key for key in MODEL_KEYS if key not in OF_ONE_MODEL]
    settings = Settings(default, _table("[server]", tables.get("server", {}), SERVER_KEYS))
    ServerArgs(**settings.server)
    settings.defaults = _model_table("[defaults]", tables.get("defaults", {}), shared, folder)
    owners: dict[str, str] = {}
    for name, table in _table("[models]", tables.get("models", {}), None).items():
        settings.models[name] = own = _model_table(f'[models."{name}"]', table, MODEL_KEYS, folder)
        for one in [name, *own.get("aliases", ())]:
            if not one.strip():
                raise OptionError("a model's name cannot be empty")
            if owners.setdefault(plain_name(one), name) != name:
                raise OptionError(f"{owners[plain_name(one)]} and {name} both have the name {one}")
    return settings


def _model_table(place: str, given: object, keys: Collection[str], folder: Path) -> dict[str, Any]:
    table = _table(place, given, keys)
    try:
        if "aliases" in table:
            table["aliases"] = _check_texts("aliases", table["aliases"])
        ModelSettings("", table).check()
    except OptionError as error:
        raise OptionError(f"in {place}, {error}") from None
    for key in table.keys() & {*PATH_KEYS, *MAYBE_PATH_KEYS}:  # a path starts at the file's own folder
        path = user_path(folder / user_path(table[key]))
        if key in PATH_KEYS or table[key].startswith(".") or (table[key] and path.exists()):
            table[key] = str(path)
    return table


def _table(place: str, table: object, keys: Collection[str] | None) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise OptionError(f"{place} must be a table, not {type(table).__name__}")
    if keys and (key := next((key for key in table if key not in keys), None)) is not None:
        raise OptionError(f"{place} has no key {key!r}; {_remedy(key, table[key], keys)}")
    return dict(table)


def _remedy(key: str, value: object, keys: Collection[str]) -> str:
    if key in SERVER_KEYS:
        return "it belongs under [server]"
    if key in MODEL_KEYS and not (key == "model" and isinstance(value, Mapping)):
        return "it belongs under [models.NAME]" + ("" if key in OF_ONE_MODEL else " or [defaults]")
    if key == "default_model":
        return "it belongs at the top, before any table"
    near = difflib.get_close_matches(key.lower(), keys, 1)
    if isinstance(value, Mapping) and "system" in keys and not near:
        return 'a name with a dot needs quotes, as in [models."llama3.2"]'
    return f"did you mean {_OTHERS_NAMES.get(key) or difflib.get_close_matches(key.lower(), keys, 1, 0)[0]}?"
