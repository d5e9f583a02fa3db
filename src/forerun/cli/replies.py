"""Prints a reply as it streams, and then its figures."""

import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING

from forerun.cli.colours import Palette
from forerun.outputs import Chunk, Completion
from forerun.utils import log

if TYPE_CHECKING:
    from forerun.llm import LLM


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


def report_cut(completion: Completion, llm: "LLM", max_tokens: int | None) -> None:
    """Says why a reply is unfinished, unless the user's own `max_tokens` ended it."""

    session, count = llm.session, len(completion.token_ids)
    if completion.finish_reason != "length" or count == max_tokens:
        return
    if len(completion.prompt_token_ids) + count < session.max_length:
        log.notice(f"the reply is cut off at {count} tokens, the model's default; max_tokens raises that")
        return
    is_lowered = session.max_length < session.checkpoint.spec.max_positions
    remedy = "; max_model_len or kv_cache_gb raises that" if is_lowered else ""
    log.notice(f"the reply is cut off, because the context is full at {session.max_length} tokens{remedy}")
