"""The figures that a reply's client is told.

Requests with no salt share the KV cache and the drafters' memory. To them, the count of reused tokens or of right
guesses would tell whether the next token of their text is the next of someone else's.
"""

import hashlib
from collections import OrderedDict
from typing import Any

from forerun.ops import PAGE_SLOTS
from forerun.sequence import Sequence, stats_as_json

_OF_DRAFTS = (
    *("target_passes", "tokens_per_pass", "draft_seconds"),
    *("drafted", "accepted", "drafted_by_source", "accepted_by_source"),
)
_MOST_MISSES = 2**16
_SEVERAL = b""


def reported(seq: Sequence, cached_tokens: int, is_full: bool) -> dict[str, Any]:
    """Unless it `is_full`, the figures of drafts are null."""
    stats = stats_as_json(seq.stats) | {"cached_tokens": cached_tokens}
    return stats if is_full else stats | dict.fromkeys(_OF_DRAFTS)


class CachedPages:
    """Counts reuse in whole pages, and never ends the count with a page that has been guessed at.

    Rounding alone would still confirm a page's last token to someone who knows, or has chosen, the tokens before it.
    Each wrong guess misses the cache at that page. Once two prompts have missed there with different tokens, the page
    counts only if the next one is reused too, so the right guess is told what the wrong ones were.
    """

    def __init__(self) -> None:
        # From a text, to that text with the page that missed after it. Both are digests. Least recently used first.
        self._misses: OrderedDict[bytes, bytes] = OrderedDict()

    def tokens_of(self, seq: Sequence) -> int:
        """Call it once, when the prompt has been computed."""
        pages = seq.stats.cached_tokens // PAGE_SLOTS
        keys = seq.keys[: min((pages + 1) * PAGE_SLOTS, seq.prompt_length)]
        running = hashlib.blake2b(digest_size=16)
        digests = [running.digest()]  # of no page, of one, and so on
        for end in range(PAGE_SLOTS, len(keys) + 1, PAGE_SLOTS):
            running.update(repr(keys[end - PAGE_SLOTS : end]).encode())
            digests.append(running.digest())
        if len(digests) > pages + 1:
            before, missed = digests[pages:]
            self._misses[before] = missed if self._misses.pop(before, missed) == missed else _SEVERAL
            if len(self._misses) > _MOST_MISSES:
                self._misses.popitem(last=False)
        while pages and self._misses.get(digests[pages - 1], digests[pages]) != digests[pages]:
            pages -= 1
        return pages * PAGE_SLOTS
