"""Turns a reply into text one token at a time, so that runs of any length give the same text."""

from collections.abc import Collection, Sequence

from forerun.models import Tokenizer

_INCOMPLETE = "\ufffd"  # what a tokenizer makes of part of a character
_CONTEXT_TOKENS = 6


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stops: Sequence[str],
        min_tokens: int,
        hidden: Collection[int] | None = None,
    ) -> None:
        """`hidden` tokens have no text. By default they are the special ones."""
        self._hidden = hidden
        self._tokenizer = tokenizer
        self._stops = stops
        self._tokens_before_stops = min_tokens
        # A token's text depends on the one before it (a leading space, say), so each is decoded in a
        # window: tokens whose text is settled, and then those that end in an incomplete character.
        windows = (list(prompt[-count:]) for count in range(_CONTEXT_TOKENS, 0, -1))
        self._window = next((window for window in windows if not self._decode(window).endswith(_INCOMPLETE)), [])
        self._settled_tokens = len(self._window)
        self._settled_characters = len(self._decode(self._window))
        self._settled = ""
        self._unsettled = ""
        self._stopped = False
        self.token_ends: list[int] = []  # the count of whole characters after each token

    def push(self, token: int) -> bool:
        """Returns whether this token completed a stop string. The text then ends before that string."""
        searched = len(self._settled) + len(self._unsettled.rstrip(_INCOMPLETE))
        self._window.append(token)
        self._unsettled = self._decode(self._window)[self._settled_characters :]
        if self._unsettled and not self._unsettled.endswith(_INCOMPLETE):
            self._settled, self._unsettled = self._settled + self._unsettled, ""
            del self._window[: self._settled_tokens]
            self._settled_tokens = len(self._window)
            self._settled_characters = len(self._decode(self._window))
        self.token_ends.append(len(self._settled) + len(self._unsettled.rstrip(_INCOMPLETE)))
        self._tokens_before_stops -= 1
        if self._stops and self._tokens_before_stops < 0:
            text = self._settled + self._unsettled.rstrip(_INCOMPLETE)
            found = [at for stop in self._stops if (at := text.find(stop, max(searched - len(stop) + 1, 0))) >= 0]
            if found:
                self._settled, self._unsettled, self._stopped = text[: min(found)], "", True
        return self._stopped

    @property
    def text(self) -> str:
        """The whole text, for when the reply has ended."""
        return self._settled + self._unsettled

    @property
    def certain_text(self) -> str:
        """The text without any end of it that might yet become a character or a stop string."""
        text = self._settled + self._unsettled.rstrip(_INCOMPLETE)
        longest = max(map(len, self._stops), default=0)
        for start in range(max(len(text) - longest + 1, 0), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return text[:start]
        return text

    def _decode(self, tokens: list[int]) -> str:
        shown = [token for token in tokens if token not in self._hidden] if self._hidden else tokens
        return str(
            self._tokenizer.decode(shown, skip_special_tokens=self._hidden is None, clean_up_tokenization_spaces=False)
        )
