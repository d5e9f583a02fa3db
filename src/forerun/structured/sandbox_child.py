"""The program that `sandbox` runs. It imports nothing of Forerun's, and reads a grammar from each line of its input."""

import faulthandler
import json
import os
import random
import sys
import time
from typing import Any

import llguidance

_WALKS, _CHOICES = 4, 48  # random replies, and the bytes that are chosen in each
_ORPHAN_SECONDS = 120  # the parent ends a trial long before, unless it was killed itself
_PUNCTUATION = b'",]}'  # taken often, so that a walk gets out of strings and numbers


def fault_of(lark: str, samples_replies: bool, most_forced: int, limits: Any) -> str:
    if not samples_replies:  # the grammar may name a model's tokens, so it is only compiled
        is_error, messages = llguidance.LLMatcher.validate_grammar_with_warnings(lark, limits=limits)
        return messages[0] if is_error else ""
    start = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), lark, log_level=0, limits=limits)
    chooser = random.Random(0)
    for matcher in (start.deep_copy() for _ in range(_WALKS)):
        for _ in range(_CHOICES):
            if len(forced := matcher.compute_ff_bytes()) > most_forced:
                return f"it forces more than {most_forced} bytes in a row"
            if forced:
                matcher.consume_tokens(list(forced))
            mask = b"" if matcher.is_stopped() else matcher.compute_logit_bias()[:255]
            if matcher.is_error():
                return matcher.get_error()
            if not (allowed := [byte for byte, is_allowed in enumerate(mask) if is_allowed]):
                break
            marks = [byte for byte in _PUNCTUATION if mask[byte]]
            matcher.consume_token(chooser.choice(marks if marks and chooser.random() < 0.5 else allowed))
    return ""


def serve(settings: dict[str, Any]) -> None:
    limits = llguidance.LLParserLimits(**settings["limits"])
    print(os.getpid(), flush=True)
    for line in sys.stdin:
        lark, samples_replies = json.loads(line)
        began = time.process_time()
        faulthandler.dump_traceback_later(_ORPHAN_SECONDS, exit=True)  # which works even within native code
        fault = fault_of(lark, samples_replies, settings["most_forced"], limits)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps([fault, time.process_time() - began]), flush=True)


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]))
