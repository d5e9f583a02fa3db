"""Programmatic dependent launch: from Hopper on, a kernel of a pass starts while the one before it is still running.

Until it has called `await_inputs`, it may read the pass's table and nothing else. At least one of its programs must
call that, or the next kernel could overtake the one before.
"""

import triton
import triton.language as tl


@triton.jit
def await_inputs() -> None:
    """It also lets the next kernel start."""
    if tl.target_info.cuda_capability_geq(9):
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
