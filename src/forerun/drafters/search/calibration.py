"""Where each kind of drafter's `RankCalibration` starts. It turns a ranking of tokens into chances of acceptance."""

from typing import NamedTuple


class Prior(NamedTuple):
    """What is expected of a kind of drafter, before any of its draft tokens have been checked."""

    start: tuple[float, float, float]  # of a calibration: its log sharpness, and the logits of a surprise and the tail
    # A node's best child is taken to be one of these, as shares of the node's own chance. A mere mean
    # would hide the sure children, which are the ones that clear a high price.
    child_shares: tuple[float, ...] = (0.98, 0.8, 0.45)
    depths: int = 1  # that have a calibration each; the deeper ones share the last


# Where these settle: SmolLM2-135M as the draft for SmolLM2-1.7B, the former's heads, and the latter's 4-bit copy.
SIBLING = Prior((0.2, -3.0, -5.0))
OTHER_TOKENIZER = Prior((0.0, -2.5, -1.0), child_shares=(0.95, 0.7, 0.4))
PARALLEL = Prior((0.0, -2.5, 0.0), depths=6)
HEAD = Prior((0.0, -2.0, 2.5), depths=4)
OWN_COPY = Prior((0.8, -4.5, -5.0), child_shares=(0.995, 0.98, 0.85))
