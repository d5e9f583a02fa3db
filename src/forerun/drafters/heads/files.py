"""A head's checkpoint: a config, and tensors as safetensors or as PyTorch saves them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from forerun.drafters.heads.identity import Identity, check_made_for, fingerprint, identity_of, is_alike
from forerun.errors import DrafterError, ForerunError, ModelError, check_version, one_line
from forerun.loader.checkpoint import Tensors
from forerun.loader.hub.files import ModelFiles
from forerun.loader.json_files import read_json
from forerun.loader.tensors.files import checked_tensor
from forerun.loader.tensors.shards import INDEX, Shards
from forerun.models import Model
from forerun.ops.arrays import Array, HostArray, dtype_name
from forerun.utils.log import warn

FORMAT_VERSION = 1  # of the key `forerun` in the config of a head that was trained here

_KINDS = {bool: "true or false", int: "a whole number", str: "text", list: "a list", dict: "an object"}
_WHOLE_MODELS = ("model.safetensors", "pytorch_model.bin")
_FILENAMES = (
    *("medusa_lm_head.safetensors", "medusa_lm_head.pt", "mtp.safetensors"),
    *(name + ending for name in _WHOLE_MODELS for ending in ("", INDEX)),
)


class HeadFiles(Tensors):
    """Of a sharded checkpoint, only the shards that are read are downloaded."""

    def __init__(self, source: str | ModelFiles, method: str) -> None:
        self.source = ModelFiles(source) if isinstance(source, str) else source
        self.name = name = self.source.name
        self.config = read_json(self.source.folder / "config.json") or {}
        self._read: set[str] = set()
        filenames = [one for one in _FILENAMES if one.startswith(method) or one.startswith(_WHOLE_MODELS)]
        at_hand = [one for one in filenames if (self.source.folder / one).is_file()]
        filename = next((one for one in at_hand or filenames if self.source.fetch(one)), None)
        if filename is None:
            is_unfinished = (self.source.folder / "unfinished").is_dir()
            remedy = "run its `forerun train` command again, to finish it" if is_unfinished else "give a head's folder"
            raise ModelError(f"{name} has none of the files {', '.join(filenames)}; {remedy}")
        self._shards = Shards(self.source, filename)
        self.names = {name: name for name in self._shards.homes}  # each with its name in the files

    def has(self, name: str) -> bool:
        return name in self.names

    def drop_prefix(self, prefix: str) -> None:
        """From each name that has it."""
        self.rename(prefix, "")

    def rename(self, prefix: str, new: str) -> None:
        self.names = {re.sub(f"^{re.escape(prefix)}", new, name): stored for name, stored in self.names.items()}

    def count(self, pattern: str) -> int:
        """One more than the highest number that stands for `{}` at the start of a name. `pattern` is a regex."""
        found = (re.match(pattern.replace("{}", "([0-9]{1,4})"), name) for name in self.names)
        return max((int(match[1]) + 1 for match in found if match), default=0)

    def peek(self, name: str) -> HostArray | None:
        return self._shards.read(self.names[name]) if name in self.names else None

    def shape(self, name: str) -> tuple[int, ...]:
        if (tensor := self.peek(name)) is None:
            raise ModelError(f"{self.name} has no tensor {name}")
        return tensor.shape

    def tensor(self, name: str, *shape: int) -> HostArray:
        self._read.add(name)
        return checked_tensor(self.name, name, self.peek(name), shape)

    def integers(self, name: str, size: int) -> HostArray:
        self._read.add(name)
        tensor = self.peek(name)
        if tensor is None or tensor.shape != (size,):
            checked_tensor(self.name, name, tensor, (size,))
        assert tensor is not None
        if tensor.dtype.kind not in "biu":
            raise ModelError(f"in {self.name}, {name} is {dtype_name(tensor.dtype)}, and it must hold integers")
        return tensor.astype(np.int64)

    def check_tokens(self, name: str, tokens: HostArray, vocabulary: int) -> HostArray:
        if not (0 <= tokens.min() <= tokens.max() < vocabulary and len(np.unique(tokens)) == len(tokens)):
            raise DrafterError(f"in {self.name}, {name} does not give distinct tokens from 0 to {vocabulary - 1}")
        return tokens

    def draft_tokens(self, vocabulary: int) -> HostArray | None:
        """The target's id for each logit, if the head has fewer."""
        size = self.setting("draft_vocab_size", vocabulary)
        # With the whole vocabulary, some writers leave the maps out and some leave them at zero.
        tokens = np.arange(size)
        if size != vocabulary or self.has("d2t"):
            tokens = self.check_tokens("d2t", tokens + self.integers("d2t", size), vocabulary)  # it holds offsets
        if self.has("t2d"):
            kept = self.integers("t2d", vocabulary).nonzero()[0]
            if size != vocabulary and not np.array_equal(kept, np.sort(tokens)):
                raise DrafterError(f"in {self.name}, t2d and d2t name different tokens")
        return None if np.array_equal(tokens, np.arange(vocabulary)) else tokens

    def check_all_read(self, prefix: str = "", harmless: tuple[str, ...] = ()) -> None:
        """A tensor that nothing reads means a variant of the network, which would run and draft badly."""
        for name in sorted(self.names.keys() - self._read):
            if name.startswith(prefix) and not name.endswith(("rotary_emb.inv_freq", *harmless)):
                raise DrafterError(f"{self.name} has the tensor {name}, for which its config and layout have no place")

    def check_target(self, target: Model, made_for: Identity) -> None:
        """`made_for` is what the method's own layout says. A head that was trained here says more."""
        if (ours := self.config.get("forerun")) is not None:
            check_version(self.name, ours["version"], FORMAT_VERSION, ModelError)
            check_made_for(self.name, Identity(**ours["target"]), identity_of(target))
            made_for = made_for._replace(name=None)
        check_made_for(self.name, made_for, identity_of(target))

    def embedding_for(self, target: Model, width: int) -> Array:
        """The head's own, or else the target's."""
        if self.has("embed_tokens.weight") or width != target.spec.hidden:
            return self.own_embedding("embed_tokens.weight", target, width)
        return target.embeddings().embedding

    def own_embedding(self, name: str, target: Model, width: int) -> HostArray:
        """Most heads only copy their target's, so one that differs is a sign of another target. A few train it."""
        table, vocabulary = self.tensor(name, target.spec.vocabulary, width), target.spec.vocabulary
        if width == target.spec.hidden and not is_alike(
            fingerprint(table, vocabulary), identity_of(target).fingerprint or []
        ):
            warn(
                f"the {name} of {self.name} is unlike that of {target.checkpoint.name}; was it made for another model?"
            )
        return table

    @contextmanager
    def config_errors(self) -> Iterator[None]:
        try:
            yield
        except (ForerunError, MemoryError):
            raise
        except Exception as error:  # a config can be wrong in any way
            cause = f"it lacks {error}" if isinstance(error, KeyError) else one_line(error)
            raise ModelError(f"the config.json of {self.name} does not describe a head: {cause}") from error

    def setting(self, name: str, default: Any, fields: dict[str, Any] | None = None) -> Any:
        """A missing or null key is the default, and any other value must be of its type."""
        value = (self.config if fields is None else fields).get(name)
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        if value is not None and (type(value) is not type(default) or (type(value) is int and value < 0)):
            raise ModelError(f"the config.json of {self.name} has {name}={value!r}; it must be {_KINDS[type(default)]}")
        return default if value is None else value
