"""Builds a tokenizer from a GGUF file's vocabulary, so that it gives the ids that llama.cpp would."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from forerun.errors import ModelError, one_line
from forerun.loader.gguf.metadata import Keys
from forerun.loader.gguf.pre_tokenizers import PRE_TOKENIZERS
from forerun.loader.tokenizer import NativeTokenizer
from forerun.loader.tokenizer_files import sentencepiece_decoder
from forerun.utils.log import notice_once

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_MODELS = ("gpt2", "llama", "gemma4")
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}  # sic
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}
# A file names one end token, and a model's turns often end with another.
_END_SPELLINGS = {
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<turn|>", "<|endoftext|>"),
    *("<|end_of_text|>", "<|EOT|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
}
_HARMONY_ENDS = {"<|return|>", "<|call|>", "<|endoftext|>"}  # there, <|end|> only closes the reasoning
_ENDS_IF_CONTROL = ("</s>", "<eos>")  # some vocabularies have them as HTML
_OTHER_ENDS = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_NEVER_STRIP = ("<unk>", "<s>", "<|endoftext|>")
# Ollama's Gemma 3 keeps its template outside the file, in Go's syntax.
_GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<start_of_turn>"
    "{{ 'model' if message.role == 'assistant' else 'user' }}\n{{ message.content | trim }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


class GgufVocabulary:
    """Its keys are checked at once, and the tokenizer is built on request. Tokens beyond `rows` are dropped."""

    def __init__(self, model: str, metadata: Mapping[str, Any], rows: int | None = None) -> None:
        self._keys = keys = Keys(model, metadata, "tokenizer.ggml.")
        self._architecture = Keys(model, metadata, "general.").get("architecture", str, "")
        if (kind := keys.get("model", str)) not in _MODELS:
            raise keys.invalid("model", f"Forerun reads only the tokenizers {', '.join(_MODELS)}")
        self._kind, pre = kind, keys.get("pre", str, "") or "default"
        self._tokens = tokens = keys.get("tokens", list)[:rows]
        self._types = self._for_each_token("token_type", np.ones(len(tokens), int))
        self._scores = self._for_each_token("scores", np.zeros(len(tokens)))
        self._merges = keys.get("merges", list, *([[]] if kind == "llama" else []))
        if kind == "gpt2" and pre == "default" and tokens[128009:128010] == ["<|eot_id|>"]:
            pre = "llama-bpe"  # the first files of Llama 3, which Ollama still serves, do not name it
        if kind == "gpt2" and pre not in PRE_TOKENIZERS:
            raise keys.invalid(
                "pre", "Forerun does not know that pre-tokenizer; use the model's safetensors checkpoint"
            )
        self._pre = pre
        self._adds_bos = kind == "gemma4" or keys.get("add_bos_token", bool, kind == "llama" or self._rule_adds_bos)
        self._adds_eos = keys.get("add_eos_token", bool, False)
        self._adds_space = keys.get("add_space_prefix", bool, kind == "llama")
        self._is_nfc = keys.get("normalizer.nfc", bool, False)
        usual = _SENTENCEPIECE_IDS if kind == "llama" else {}
        ids = {name: self._id(f"{key}_token_id", usual.get(name)) for name, key in _NAMED.items()}
        self._named = {f"{name}_token": id_ for name, id_ in ids.items() if id_ is not None}
        self.end_tokens = self._end_tokens()
        self.chat_template = self._chat_template(metadata)
        for key in (
            "add_sep_token",
            "add_mask_token",
            "add_padding_token",
            "add_unknown_token",
            "remove_extra_whitespaces",
        ):
            keys.expect(key, False)
        keys.ignore("fim_", "prefix_token_id", "suffix_token_id", "middle_token_id", "cls_token_id", "add_bos_token")
        keys.ignore("token_type_count", "clean_spaces", "bos_token_ids", "suppress_tokens")
        keys.check_all_read()

    def tokenizer(self) -> NativeTokenizer:
        count = len(self._tokens)
        while count and self._types[count - 1] == _UNUSED:  # the converter pads the list to the embedding's size
            count -= 1
        ids = dict(zip(self._tokens[:count], range(count), strict=True))
        if len(ids) < count:
            raise self._keys.invalid("tokens", f"has {Counter(self._tokens).most_common(1)[0][0]!r:.40} twice")
        try:
            backend = self._byte_level(ids) if self._kind == "gpt2" else self._sentencepiece(ids)
            if self._is_nfc:
                backend.normalizer = normalizers.Sequence([normalizers.NFC(), *filter(None, [backend.normalizer])])
            backend.add_tokens(self._added_tokens(count))
            backend.post_processor = self._start_and_end()
        except Exception as error:  # the tokenizers library raises plain exceptions
            raise ModelError(f"the tokenizer of {self._keys.model} cannot be read: {one_line(error)}") from error
        named = {name: self._tokens[id_] for name, id_ in self._named.items()}
        return NativeTokenizer(backend, named, self.chat_template)

    @property
    def _rule_adds_bos(self) -> bool:
        return self._kind == "gpt2" and PRE_TOKENIZERS[self._pre].adds_bos

    def _byte_level(self, ids: dict[str, int]) -> Tokenizer:
        if self._pre == "default":
            notice_once(
                f"{self._keys.model} does not name its pre-tokenizer, so text is split by llama.cpp's general rule, "
                "which may be wrong for it; a newer file of the model would name it"
            )
        rule = PRE_TOKENIZERS[self._pre]
        backend = Tokenizer(models.BPE(ids, self._listed_merges(), ignore_merges=rule.ignore_merges))
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.splits]
        as_bytes, alphabet = pre_tokenizers.ByteLevel(False, use_regex=False), set(pre_tokenizers.ByteLevel.alphabet())
        backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
        # An added token is plain text, and the decoder would take one such as ü for the spelling of a byte.
        added = (self._tokens[id_] for id_ in np.flatnonzero(self._types == _USER_DEFINED).tolist())
        respellings = [
            decoders.Replace(Regex(rf"\A{re.escape(text)}\z"), as_bytes.pre_tokenize_str(text)[0][0])
            for text in added
            if not text.isascii() and alphabet.issuperset(text)
        ]
        backend.decoder = (
            decoders.Sequence([*respellings, decoders.ByteLevel()]) if respellings else decoders.ByteLevel()
        )
        return backend

    def _sentencepiece(self, ids: dict[str, int]) -> Tokenizer:
        merges = self._merges_by_score() if self._kind == "llama" else self._listed_merges()
        unknown = self._tokens[self._named["unk_token"]] if "unk_token" in self._named else None
        backend = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        leading = [normalizers.Prepend("▁")] * self._adds_space
        backend.normalizer = normalizers.Sequence([*leading, normalizers.Replace(" ", "▁")])
        if self._kind == "gemma4":
            backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
        backend.decoder = sentencepiece_decoder(*[decoders.Strip(" ", left=1)] * self._adds_space)
        return backend

    def _listed_merges(self) -> list[tuple[str, str]]:
        return [(merge[: (space := merge.find(" ", 1))], merge[space + 1 :]) for merge in self._merges]

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours that make the token with the highest score."""
        order = np.argsort(-self._scores.astype(float), kind="stable")
        pieces = [self._tokens[id_] for id_ in order[self._types[order] == _NORMAL].tolist()]
        known = set(pieces)
        return [
            (left, right)
            for piece in pieces
            for cut in range(len(piece) - 1, 0, -1)
            if (left := piece[:cut]) in known and (right := piece[cut:]) in known
        ]

    def _added_tokens(self, count: int) -> list[AddedToken]:
        """They match whole. As in the original, Phi-3's take the spaces after them."""
        types, strips = self._types[:count], (self._architecture, self._kind) == ("phi3", "llama")
        special = {*np.flatnonzero(np.isin(types, (_UNKNOWN, _CONTROL))).tolist(), *self.end_tokens}
        special.update(self._named[name] for name in ("bos_token", "eos_token") if name in self._named)
        return [
            AddedToken(text, normalized=False, special=id_ in special, rstrip=strips and text not in _NEVER_STRIP)
            for id_ in sorted(special.union(np.flatnonzero(types == _USER_DEFINED).tolist()))
            if id_ < count and (text := self._tokens[id_])
        ]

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
        if (id_ := self._keys.get(key, int, default)) in (None, -1, 2**32 - 1):
            return None
        if not 0 <= id_ < len(self._tokens):
            raise self._keys.invalid(key, f"there are only {len(self._tokens)} tokens")
        return int(id_)

    def _end_tokens(self) -> list[int]:
        listed = self._keys.get("eos_token_ids", np.ndarray, np.zeros(0, int)).tolist()
        if any(type(id_) is not int or not 0 <= id_ < len(self._tokens) for id_ in listed):
            raise self._keys.invalid("eos_token_ids", f"there are only {len(self._tokens)} tokens")
        named = [self._named.get("eos_token"), *(self._id(f"{name}_token_id") for name in _OTHER_ENDS)]
        spellings = _HARMONY_ENDS if self._architecture == "gpt-oss" else _END_SPELLINGS
        spelled = [id_ for id_, text in enumerate(self._tokens) if text in spellings]
        spelled += [
            id_ for id_ in np.flatnonzero(self._types == _CONTROL).tolist() if self._tokens[id_] in _ENDS_IF_CONTROL
        ]
        return [id_ for id_ in dict.fromkeys([*named, *listed, *spelled]) if id_ is not None]

    def _chat_template(self, metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
        keys = Keys(self._keys.model, metadata, "tokenizer.")
        default = keys.get("chat_template", str, _GEMMA_TEMPLATE if self._is_ollamas_gemma else "")
        named = {name: keys.get(f"chat_template.{name}", str) for name in keys.get("chat_templates", list, [])}
        return {**named, **({"default": default} if default else {})} if named else default or None

    @property
    def _is_ollamas_gemma(self) -> bool:
        return self._architecture == "gemma3" and "add_padding_token" in self._keys
