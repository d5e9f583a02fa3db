"""How every script reports a figure. It imports little, so that it adds nothing to a measurement of memory."""

import statistics


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f})"
