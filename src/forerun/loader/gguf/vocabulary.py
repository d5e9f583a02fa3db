"""Builds a tokenizer from a GGUF file's vocabulary, so that it gives the ids that the original's would."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer, normalizers, processors

from forerun.errors import ModelError, one_line
from forerun.loader.gguf import bpe
from forerun.loader.gguf.chat_templates import own_template
from forerun.loader.gguf.metadata import Keys
from forerun.loader.gguf.ollama_dialect import is_ollamas
from forerun.loader.gguf.ollama_store import ChatFormat
from forerun.loader.gguf.pre_tokenizers import BY_LINES, PRE_TOKENIZERS, implied_rule
from forerun.loader.tokenizer.native import NativeTokenizer
from forerun.utils.log import notice_once

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = 1, 2, 3, 4, 5, 6
_MODELS = ("gpt2", "llama", "gemma4")
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}  # sic
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}
# A file names one end token, and a model's turns often end with another.
_END_SPELLINGS = {
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<turn|>", "<|endoftext|>"),
    *("<|end_of_text|>", "<|EOT|>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "<|tool_response>"),
}
_HARMONY_ENDS = {"<|return|>", "<|call|>", "<|endoftext|>"}  # there, <|end|> only closes the reasoning
_ENDS_IF_CONTROL = ("</s>", "<eos>", "<EOT>", "[EOT]", "[EOS]")  # some vocabularies have them as plain text
_OTHER_ENDS = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_INFILL_KEYS = {"prefix": "pre", "suffix": "suf", "middle": "mid"}  # the older ones
_INFILL_KEYS |= {f"fim_{name}": name for name in ("pre", "suf", "mid", "pad", "rep", "sep")}
_NEVER_STRIP = ("<unk>", "<s>", "<|endoftext|>")
_PADDING = re.compile(r"\[PAD\d+\]")  # the converters pad the list to the embedding's size
_LOOKS_SPECIAL = re.compile(r"<\|.+\|>|<(start|end)_of_\w+>|<image_soft_token>")
_OF_GEMMA4 = re.compile(r'<\|[\w"]+\|?>|<\w+\|>')
_UNKNOWN_FORMAT = ChatFormat()
_SCHEMES = ("never", "first", "always")
_LLAMA3_START = 128000
# llama.cpp reads these only for other kinds of tokenizer, for pairs of texts, or to write out text.
_UNUSED_KEYS = (
    *("fim_", "cls_token_id", "token_type_count"),
    *("clean_spaces", "precompiled_charsmap", "add_sep", "add_cls", "add_mask", "add_padding"),
    *("add_unknown", *(f"{name}_token_ids" for name in _NAMED.values())),
)
_IDLE_KEYS = ("remove_extra_whitespaces", "dna_auto_tags", "normalizer.lowercase", "normalizer.strip_accents")


class GgufVocabulary:
    """Its keys are checked at once, and the tokenizer is built on request. Tokens beyond `rows` are dropped."""

    def __init__(
        self, model: str, metadata: Mapping[str, Any], rows: int | None = None, chats: ChatFormat = _UNKNOWN_FORMAT
    ) -> None:
        self._keys = keys = Keys(model, metadata, "tokenizer.ggml.")
        self._architecture = Keys(model, metadata, "general.").get("architecture", str, "")
        if (kind := keys.get("model", str)) not in _MODELS:
            raise keys.invalid("model", f"Forerun reads only the tokenizers {', '.join(_MODELS)}")
        self._kind, self._tokens = kind, keys.get("tokens", list)[:rows]
        self._pre = "gemma4" if kind == "gemma4" else keys.get("pre", str, "") or "default"
        self._is_ollamas = is_ollamas(metadata) or (kind, self._pre) == ("llama", "gemma4")
        self._is_byte_level = kind == "gpt2" and self._pre not in BY_LINES and not self._is_mislabelled()
        if self._is_byte_level:
            self._pre = self._rule()
        self._types = self._for_each_token("token_type", np.ones(len(self._tokens), int))
        self._scores = self._for_each_token("scores", np.zeros(len(self._tokens)))
        self._merges = keys.get("merges", list, *([[]] if kind == "llama" or self._is_ollamas else []))
        self._adds_bos, self._adds_eos = self._read_adds_bos(), keys.get("add_eos_token", bool, False)
        self._space = self._read_space()
        # transformers normalises for every Qwen. Ollama's files do not say so.
        is_qwen = self._architecture.startswith("qwen") and self._pre in ("qwen2", "qwen35")
        self._is_nfc = keys.get("normalizer.nfc", bool, is_qwen and self._is_ollamas)
        usual = _SENTENCEPIECE_IDS if kind == "llama" and self._pre != "gemma4" else {}
        ids = {name: self._id(f"{key}_token_id", usual.get(name)) for name, key in _NAMED.items()}
        self._named = {f"{name}_token": id_ for name, id_ in ids.items() if id_ is not None}
        stated = self._stated_ends()
        self.end_tokens = list(dict.fromkeys([*stated, *self._spelled_ends()]))
        infill = ((name, self._id(f"{key}_token_id")) for key, name in _INFILL_KEYS.items())
        self.infill_tokens = {name: id_ for name, id_ in infill if id_ is not None}
        suppressed = keys.get("suppress_tokens", np.ndarray, np.zeros(0, int)).tolist()
        self.suppressed_tokens = [id_ for id_ in suppressed if type(id_) is int and 0 <= id_ < len(self._tokens)]
        self.chat_template = self._chat_template(metadata)
        if not self.chat_template and (self._is_ollamas or any(chats)):
            added = {self._tokens[id_] for id_ in np.flatnonzero(self._types != _NORMAL).tolist()}
            own_keys = Keys(model, metadata, f"{self._architecture}.")
            self.chat_template = own_template(own_keys, added, {self._tokens[id_] for id_ in stated}, chats)
        for key in _IDLE_KEYS:
            keys.expect(key, False)
        keys.ignore("pre", *_UNUSED_KEYS)
        keys.check_all_read()

    def tokenizer(self) -> NativeTokenizer:
        count = len(self._tokens)
        while count and (self._types[count - 1] == _UNUSED or _PADDING.fullmatch(self._tokens[count - 1])):
            count -= 1
        try:
            pieces = bpe.Pieces(self._tokens[:count], self._all_merges(), self._is_byte_level)
            added = self._added_tokens(count, pieces.twins)
            backend = self._backend(pieces, [token.content for token in added if not token.special])
            if self._is_nfc:
                backend.normalizer = normalizers.Sequence([normalizers.NFC(), *filter(None, [backend.normalizer])])
            backend.add_tokens(added)
            backend.post_processor = self._start_and_end()
        except Exception as error:  # the tokenizers library raises plain exceptions
            raise ModelError(f"the tokenizer of {self._keys.model} cannot be read: {one_line(error)}") from error
        named = {name: self._tokens[id_] for name, id_ in self._named.items()}
        return NativeTokenizer(backend, named, self.chat_template)

    @property
    def _is_gemma(self) -> bool:
        return self._pre == "gemma4" or (self._architecture.startswith("gemma") and not self._is_byte_level)

    def _is_mislabelled(self) -> bool:
        """Ollama calls every vocabulary gpt2 that it reads from tokenizer.json, and SentencePiece's too."""
        return self._pre == "default" and "<0x0A>" in self._tokens and "▁" in self._tokens

    def _rule(self) -> str:
        if self._pre == "default":
            return implied_rule(self._architecture, self._tokens) or "default"
        if self._pre not in PRE_TOKENIZERS:
            raise self._keys.invalid(
                "pre", "Forerun does not know that pre-tokenizer; use the model's safetensors checkpoint"
            )
        return str(self._pre)

    def _read_adds_bos(self) -> bool:
        """Ollama writes false where tokenizer_config.json is silent, and tokenizer.json adds the token."""
        usual = PRE_TOKENIZERS[self._pre].adds_bos if self._is_byte_level else self._pre not in BY_LINES
        if self._is_ollamas and self._pre == "llama-bpe":  # it also names Phi-4's rule so
            usual = self._keys.get("bos_token_id", int, None) == _LLAMA3_START
        stated = self._keys.get("add_bos_token", bool, usual)
        if self._pre == "gemma4" or (self._is_ollamas and self._is_gemma):
            return True
        return bool(stated or (usual and self._is_ollamas and self._kind == "gpt2" and self._architecture != "phi3"))

    def _read_space(self) -> str:
        """Where SentencePiece adds one. Ollama's files never say, and transformers' default for a Llama is first."""
        usual = "first" if self._is_ollamas and self._architecture != "phi3" else "legacy"
        usual = "never" if self._is_gemma or self._pre in BY_LINES else usual
        if (scheme := self._keys.get("metaspace.prepend_scheme", str, None)) not in (None, *_SCHEMES):
            raise self._keys.invalid("metaspace.prepend_scheme", f"must be one of {', '.join(_SCHEMES)}")
        adds_space = self._keys.get("add_space_prefix", bool, None)
        if adds_space is False and self._kind == "llama":
            return "never"
        return str(scheme or ("legacy" if adds_space else usual))

    def _all_merges(self) -> bpe.Merges:
        """Beside scores, only Ollama's list is sure to be the original's."""
        if self._kind != "llama" or (self._is_ollamas and self._merges):
            return bpe.listed_merges(self._merges)
        ids = np.flatnonzero(self._types == _NORMAL)
        return bpe.merges_by_score([self._tokens[id_] for id_ in ids.tolist()], self._scores[ids])

    def _backend(self, pieces: bpe.Pieces, added: list[str]) -> Tokenizer:
        if not self._is_byte_level:
            unknown = self._tokens[self._named["unk_token"]] if "unk_token" in self._named else None
            return bpe.sentencepiece(pieces, unknown, self._space, splits_lines=self._pre in BY_LINES)
        if self._pre != "default":
            return bpe.byte_level(pieces, PRE_TOKENIZERS[self._pre], added)
        rule, owner = ("gpt-2", "Ollama") if self._is_ollamas else ("default", "llama.cpp")
        notice_once(
            f"{self._keys.model} does not name its pre-tokenizer, so text is split by {owner}'s general rule, "
            "which may be wrong for it; a newer file of the model would name it"
        )
        return bpe.byte_level(pieces, PRE_TOKENIZERS[rule], added)

    def _added_tokens(self, count: int, twins: set[int]) -> list[AddedToken]:
        """They match whole. As in the original, Phi-3's take the spaces after them."""
        types, strips = self._types[:count], self._architecture == "phi3" and not self._is_byte_level
        special = {*np.flatnonzero(np.isin(types, (_UNKNOWN, _CONTROL))).tolist(), *self.end_tokens}
        special.update(self._named[name] for name in ("bos_token", "eos_token") if name in self._named)
        others = np.flatnonzero(types == _USER_DEFINED).tolist()
        if self._is_ollamas and self._kind == "llama" and self._pre != "gemma4":
            others += self._lost_user_defined() if self._is_gemma else []
            special.update(id_ for id_ in others if _LOOKS_SPECIAL.fullmatch(self._tokens[id_]))
        if self._pre == "gemma4":  # llama.cpp's converter marks only those that tokenizer_config.json names
            markers = (id_ for id_, text in enumerate(self._tokens) if "|" in text and _OF_GEMMA4.fullmatch(text))
            special.update(id_ for id_ in markers if self._types[id_] == _NORMAL)
        return [
            AddedToken(text, normalized=False, special=id_ in special, rstrip=strips and text not in _NEVER_STRIP)
            for id_ in sorted(special.union(others) - twins)
            if id_ < count and (text := self._tokens[id_])
        ]

    def _lost_user_defined(self) -> list[int]:
        """Ollama marks them as normal. They score 0, as does the first merge, which follows the bytes."""
        is_zero = (self._scores == 0) & ~np.signbit(self._scores) & (self._scores < 0).any()
        return list(np.flatnonzero(is_zero & (self._types == _NORMAL) & (np.roll(self._types, 1) != _BYTE)).tolist())

    def _start_and_end(self) -> Any:
        wanted = {"bos_token": self._adds_bos, "eos_token": self._adds_eos}
        names = [name for name, is_wanted in wanted.items() if is_wanted and name in self._named]
        tokens = [
            {"id": name, "ids": [self._named[name]], "tokens": [self._tokens[self._named[name]]]} for name in names
        ]
        pieces = [name for name in ("bos_token", "$A", "eos_token") if name in ("$A", *names)]
        return processors.TemplateProcessing(single=pieces, special_tokens=tokens)

    def _for_each_token(self, key: str, default: Any) -> Any:
        if len(values := self._keys.get(key, np.ndarray, default)) < len(self._tokens):
            raise self._keys.invalid(key, f"must have a number for each of the {len(self._tokens)} tokens")
        return values[: len(self._tokens)]

    def _id(self, key: str, default: int | None = None) -> int | None:
        """Old converters write -1 for none."""
        id_ = self._keys.get(key, int, default)
        return None if id_ in (None, -1, 2**32 - 1) else next(iter(self._checked(key, [id_])), None)

    def _checked(self, key: str, ids: list[Any]) -> list[int]:
        """Ollama writes the published ids for these families, whatever the vocabulary."""
        known = [id_ for id_ in ids if type(id_) is int and 0 <= id_ < len(self._tokens)]
        if len(known) < len(ids) and self._architecture not in ("gptoss", "gemma2"):
            raise self._keys.invalid(key, f"there are only {len(self._tokens)} tokens")
        return known

    def _stated_ends(self) -> list[int]:
        listed = self._checked("eos_token_ids", self._keys.get("eos_token_ids", np.ndarray, np.zeros(0, int)).tolist())
        named = [self._named.get("eos_token"), *(self._id(f"{name}_token_id") for name in _OTHER_ENDS)]
        return [id_ for id_ in (*named, *listed) if id_ is not None]

    def _spelled_ends(self) -> list[int]:
        spellings = _HARMONY_ENDS if self._architecture in ("gpt-oss", "gptoss") else _END_SPELLINGS
        controls = np.flatnonzero(self._types == _CONTROL).tolist()
        spelled = [id_ for id_, text in enumerate(self._tokens) if text in spellings]
        return spelled + [id_ for id_ in controls if self._tokens[id_] in _ENDS_IF_CONTROL]

    def _chat_template(self, metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
        keys = Keys(self._keys.model, metadata, "tokenizer.")
        default = keys.get("chat_template", str, "")
        named = {name: keys.get(f"chat_template.{name}", str) for name in keys.get("chat_templates", list, [])}
        return {**named, **({"default": default} if default else {})} if named else default or None
