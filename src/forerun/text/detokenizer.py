"""Turns a reply into text one token at a time, so that runs of any length give the same text."""

from collections.abc import Callable, Collection, Sequence

from forerun.loader import Tokenizer
from forerun.text.stops import Stops

_INCOMPLETE = "\ufffd"  # what a tokenizer makes of part of a character
_CONTEXT_TOKENS = 6
_MOST_UNSETTLED_TOKENS = 16


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stops: Sequence[str],
        min_tokens: int,
        hidden: Collection[int] | None = None,
        ends_at: Callable[[str], int | None] | None = None,
    ) -> None:
        """`hidden` tokens have no text, and by default are the special ones. `ends_at` acts like a stop string."""
        self._hidden, self._ends_at = hidden, ends_at
        self._tokenizer = tokenizer
        self._stops = Stops(stops) if stops else None
        self._tokens_before_stops = min_tokens
        # A token's text depends on the one before it (a leading space, say), so each is decoded in a
        # window: tokens whose text is settled, and then those that end in an incomplete character.
        windows = (list(prompt[-count:]) for count in range(_CONTEXT_TOKENS, 0, -1))
        self._window = next((window for window in windows if not self._decode(window).endswith(_INCOMPLETE)), [])
        self._settled_tokens = len(self._window)
        self._settled_characters = len(self._decode(self._window))
        self._whole = ""  # the text, up to any incomplete characters at its end
        self._unsettled = ""  # the window's text after the settled part
        self._incomplete = 0  # characters after the whole ones
        self._stopped = False
        self.unsaid = ""  # the stop string that ended it, and any text that came with that
        self.token_ends: list[int] = []  # the count of whole characters after each token

    def push(self, token: int) -> bool:
        """Returns whether this token completed a stop string. The text then ends before that string."""
        self._tokens_before_stops -= 1
        decoded = self._decode([*self._window, token])
        # Some decoders spoil a whole run of bytes for one bad one, and so give less once that has left the window.
        unsettled = decoded[min(self._settled_characters, len(decoded) - bool(self._unsettled)) :]
        if unsettled == self._unsettled and (spelling := self._hidden_spelling(token)) is not None:
            end = self._stops.add_hidden(spelling) if self._stops and spelling else None
        else:
            new = self._take(token, unsettled)
            end = self._stops.add(new) if self._stops else None
        if end is None and self._ends_at:
            end = self._ends_at(self._whole)
        self.token_ends.append(len(self._whole))
        if end is not None and self._tokens_before_stops < 0:
            self.unsaid = self._whole[end:] + (self._hidden_spelling(token) or "")
            self._whole, self._incomplete, self._stopped = self._whole[:end], 0, True
        return self._stopped

    @property
    def text(self) -> str:
        """The whole text, for when the reply has ended."""
        return self._whole + _INCOMPLETE * self._incomplete

    @property
    def certain_text(self) -> str:
        """The text without any end of it that might yet become a character or a stop string."""
        return self._whole[: self._stops.certain] if self._stops else self._whole

    def _take(self, token: int, unsettled: str) -> str:
        """Returns the whole characters that it adds."""
        known = len(self._unsettled.rstrip(_INCOMPLETE))
        earlier = self._incomplete - (len(self._unsettled) - known)  # which have left the window
        whole = unsettled.rstrip(_INCOMPLETE)
        new = _INCOMPLETE * earlier + whole[known:] if whole[known:] else ""
        self._whole += new
        self._incomplete = len(unsettled) - len(whole) + (0 if new else earlier)
        self._window.append(token)
        self._unsettled = unsettled
        if unsettled and whole == unsettled:
            self._settle(self._window[self._settled_tokens :], "")
        elif unsettled and len(self._window) - self._settled_tokens > _MOST_UNSETTLED_TOKENS:
            self._settle(self._window[-_CONTEXT_TOKENS:], _INCOMPLETE)  # only the last character can still change
        return new

    def _settle(self, window: list[int], unsettled: str) -> None:
        self._window, self._unsettled = window, unsettled
        self._settled_tokens = 0 if unsettled else len(window)  # the next context must start before this character
        self._settled_characters = len(self._decode(window)) - len(unsettled)

    def _hidden_spelling(self, token: int) -> str | None:
        """None for a token that bears on the text, even if it has added none yet."""
        spelling = self._tokenizer.convert_ids_to_tokens(token)
        if spelling is None:  # the model has more ids than its tokenizer
            return ""
        if self._hidden is not None:
            return str(spelling) if token in self._hidden else None
        return str(spelling) if not self._decode([token]) and self._tokenizer.decode([token]) else None

    def _decode(self, tokens: list[int]) -> str:
        shown = [token for token in tokens if token not in self._hidden] if self._hidden else tokens
        return str(
            self._tokenizer.decode(shown, skip_special_tokens=self._hidden is None, clean_up_tokenization_spaces=False)
        )
