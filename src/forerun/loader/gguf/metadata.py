"""A GGUF file's keys, by type. As with a config's options, one that nobody reads is noticed, and not ignored."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from forerun.errors import ModelError

_REQUIRED: Any = object()
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list of texts",
    np.ndarray: "a list of numbers",
}


class Keys:
    """Those that start with `prefix`, by the rest of their names."""

    def __init__(self, model: str, metadata: Mapping[str, Any], prefix: str) -> None:
        self.model, self.prefix = model, prefix
        self._values = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, kind: type | tuple[type, ...], default: Any = _REQUIRED) -> Any:
        self._read.add(key)
        if key not in self._values:
            if default is _REQUIRED:
                raise ModelError(f"{self.model} lacks the key {self.prefix}{key}; convert the model again")
            return default
        value, kinds = self._values[key], kind if isinstance(kind, tuple) else (kind,)
        if type(value) not in kinds and not (float in kinds and type(value) is int):
            raise self.invalid(key, f"must be {_KINDS[kinds[0]]}")
        return value

    def peek(self, key: str) -> int:
        """A whole number, or else 0. The key still has to be read."""
        return value if type(value := self._values.get(key)) is int else 0

    def count(self, key: str, default: Any = _REQUIRED) -> int:
        """Some writers repeat it for each layer."""
        values = set(np.ravel(self.get(key, (int, np.ndarray), default)).tolist())
        if len(values) != 1 or type(count := values.pop()) is not int or count < 1:
            raise self.invalid(key, "must be one positive number for all layers")
        return count

    def each(self, key: str, layers: int) -> list[int]:
        """A number for each layer, from a list or from one for all."""
        values = np.ravel(self.get(key, (int, np.ndarray))).tolist()
        if len(values) not in (1, layers) or not all(isinstance(value, int) and value >= 0 for value in values):
            raise self.invalid(key, f"must be a whole number for each of {layers} layers")
        return list(values * (layers // len(values)))

    def assume(self, key: str, value: Any) -> None:
        """From now on the key has this value, for whoever reads it."""
        self._values[key] = value
        self._read.add(key)

    def expect(self, key: str, *values: Any) -> None:
        """For a key that may be there, if it changes nothing. It may have one of these values for each layer."""
        found = self._values.get(key)
        if all(one in values for one in (found.tolist() if isinstance(found, np.ndarray) else [found])):
            self._read.add(key)

    def ignore(self, *starts: str) -> None:
        self._read.update(key for key in self._values if key.startswith(starts))

    def check_all_read(self) -> None:
        if unread := [key for key in self._values if key not in self._read]:
            raise self.invalid(unread[0], "Forerun does not implement that")

    def invalid(self, key: str, why: str) -> ModelError:
        value = " ".join(f"{self._values.get(key)!r:.60}".split())
        return ModelError(f"in {self.model}, the key {self.prefix + key!r:.100} is {value}, and {why}")
