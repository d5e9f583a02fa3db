"""Prints a reply as it streams, and then its figures."""

import sys
from contextlib import ExitStack

from forerun.cli.colours import Palette
from forerun.outputs import Chunk, Completion
from forerun.utils import log


class ReplyPrinter(ExitStack):
    """Once text is on the screen, notices wait until its last line has ended."""

    def __init__(self, palette: Palette | None) -> None:
        super().__init__()
        self._palette, self._has_begun = palette, False

    def print(self, chunk: Chunk) -> Completion | None:
        if not self._has_begun:
            self._has_begun = True
            self.enter_context(log.held())
            self.callback(print, flush=True)
        print(self._palette.paint(chunk) if self._palette else chunk.text, end="", flush=True)
        return chunk.completion


def report(completion: Completion) -> None:
    stats = completion.stats
    figures = [f"{len(completion.token_ids)} tokens", f"the first after {stats.prefill_seconds:.2f} s"]
    if stats.target_passes:
        figures += [f"then {stats.tokens_per_second:.1f} tokens/s", f"{stats.tokens_per_pass:.2f} a pass"]
    if len(stats.accepted_by_source) > 1:
        figures[-1] += f" ({', '.join(f'{count} from {name}' for name, count in stats.accepted_by_source.items())})"
    label = "plain" if stats.drafter == "none" else "speculative"
    print(f"{label}: {', '.join(figures)}" + ("" if stats.exact else " (not bit-exact)"), file=sys.stderr)
