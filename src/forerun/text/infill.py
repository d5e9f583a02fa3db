"""Prompts for filling in the middle of a file, laid out as llama-server lays them out."""

import functools
import json
from collections.abc import Iterable
from typing import NamedTuple

import tokenizers

from forerun.errors import PromptError
from forerun.loader import Checkpoint
from forerun.text.prompts import check_unicode

# For each of llama.cpp's keys, how the families spell that token.
_SPELLINGS = {
    "pre": "<|fim_prefix|> <fim_prefix> <fim-prefix> <\uff5cfim▁begin\uff5c> ▁<PRE> <PRE> <|code_prefix|> <|prefix|>",
    "suf": "<|fim_suffix|> <fim_suffix> <fim-suffix> <\uff5cfim▁hole\uff5c> ▁<SUF> <SUF> <|code_suffix|> <|suffix|>",
    "mid": "<|fim_middle|> <fim_middle> <fim-middle> <\uff5cfim▁end\uff5c> ▁<MID> <MID> <|code_middle|> <|middle|>",
    "pad": "<|fim_pad|> <fim_pad> <fim-pad> <PAD> [PAD]",
    "rep": "<|repo_name|> <|fim_repo|> <fim-repo> <reponame> <REPO>",
    "sep": "<|file_sep|>",
}
_OTHER_ENDS = ("<|endoftext|>", "▁<EOT>")
_WINDOW = 2048  # llama-server's default batch: three quarters for the text before the cursor, and the rest for after


class ExtraFile(NamedTuple):
    name: str
    text: str


class InfillPrompt(NamedTuple):
    tokens: list[int]
    is_truncated: bool


class Infill:
    def __init__(self, model: Checkpoint) -> None:
        self._model, self._backend = model, getattr(model.tokenizer, "backend_tokenizer", None)
        spelt = {key: ids[0] for key, texts in _SPELLINGS.items() if (ids := self._ids_of(texts.split()))}
        self._ids = spelt | dict(model.infill_tokens)
        self.is_supported = self._ids.keys() >= {"pre", "suf", "mid"}
        self.end_tokens = [self._ids[key] for key in ("pad", "rep", "sep") if key in self._ids]
        self.end_tokens += self._ids_of(_OTHER_ENDS)
        self._markers = frozenset([*self._ids.values(), *self.end_tokens])

    def whole(self, prefix: str, suffix: str) -> list[int]:
        return self._extra(()) + self._around_cursor(self._encode(prefix), self._encode(suffix))

    def windowed(
        self, prefix: str, line: str, suffix: str, files: Iterable[ExtraFile], max_length: int, max_tokens: int | None
    ) -> InfillPrompt:
        """With only the text that is near the cursor, and the last of the other files. `line` ends the prefix."""
        window = min(_WINDOW, max_length * 3 // 4)
        extra, before, own, after = self._extra(files), *map(self._encode, (prefix, line, suffix))
        kept_before = before[max(len(before) - 3 * (window // 4), 0) :]
        kept_after = after[: max(window // 4 - 2 - len(own), 0)]
        kept_before = (kept_before + own)[-window:]
        middle = self._around_cursor(kept_before, kept_after)
        reply = min(max_tokens or max_length, max_length // 8)
        kept_extra = extra[max(len(extra) - min(max_length - window + 2, max_length - len(middle) - reply), 0) :]
        return InfillPrompt(kept_extra + middle, (kept_before, kept_after, kept_extra) != (before + own, after, extra))

    def _around_cursor(self, before: list[int], after: list[int]) -> list[int]:
        if not self.is_supported:
            raise PromptError(
                f"{self._model.name} has no tokens for filling in the middle of a text; use a model for code, "
                "such as Qwen2.5-Coder or Granite, or leave out the suffix"
            )
        tokenizer, ids = self._model.tokenizer, self._ids
        start = [tokenizer.bos_token_id] if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] else []
        return [*start, ids["pre"], *before, ids["suf"], *after, ids["mid"]]

    def _extra(self, files: Iterable[ExtraFile]) -> list[int]:
        """No request names its project or its own file, and llama-server's stand-ins are kept."""
        ids = self._ids
        tokens = [ids["rep"], *self._encode("myproject\n")] if "rep" in ids else []
        for name, text in files:
            tokens += (
                [ids["sep"], *self._encode(f"{name}\n")] if "sep" in ids else self._encode("\n\n--- snippet ---\n\n")
            )
            tokens += self._encode(text)
        return tokens + ([ids["sep"], *self._encode("filename\n")] if "sep" in ids else [])

    def _encode(self, text: str) -> list[int]:
        """A special token that a file spells out stays text."""
        tokens = self._model.tokenizer.encode(check_unicode(text), add_special_tokens=False, verbose=False)
        if self._special.isdisjoint(tokens):
            return tokens
        return list(self._literal.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def _ids_of(self, texts: Iterable[str]) -> list[int]:
        return [id_ for text in texts if self._backend and (id_ := self._backend.token_to_id(text)) is not None]

    @functools.cached_property
    def _special(self) -> frozenset[int]:
        return self._markers | {id_ for id_, one in self._model.tokenizer.added_tokens_decoder.items() if one.special}

    @functools.cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        """A copy, since its switch would act on every thread. Few files need it."""
        assert self._backend
        described = json.loads(self._backend.to_str()) | {"truncation": None, "padding": None}
        for token in described["added_tokens"]:
            token["special"] = token["id"] in self._special
        copy = tokenizers.Tokenizer.from_str(json.dumps(described))
        copy.encode_special_tokens = True
        return copy
