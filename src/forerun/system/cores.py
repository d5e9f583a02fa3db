"""Which cores are worth a thread."""

_ENOUGH_FAST_CORES = 4


def worth_using(cores: int, fast: int) -> int:
    """Each loop ends with its slowest thread, so efficiency cores are left out where there are enough of the others."""
    return fast if fast >= _ENOUGH_FAST_CORES else max(cores, 1)
