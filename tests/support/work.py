"""Counts work, which unlike time is the same on every machine."""

import sys


def lines_run(function):
    """The lines of Python that this thread runs within the call. Each turn of a loop counts."""
    count, before = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count
