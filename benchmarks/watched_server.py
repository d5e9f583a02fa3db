"""Runs the `forerun` command of this Python, and at its end writes what memory it took to the file named first."""

import json
import re
import sys
from pathlib import Path

from forerun.cli import main
from forerun.frontend.session import Session
from forerun.ops.cpu import parts_of


def peak_bytes() -> int:
    """Linux only. getrusage would include the peak of the process that started this one."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def memory_of(session: Session, loading_peak: int) -> dict[str, int]:
    """A draft model's weights and cache count with the target's. Recurrent states and a head count as the rest."""
    sources = getattr(session.engine.drafter, "sources", {}).values()
    pairs = [(session.target, session.engine.scheduler.cache)]
    pairs += [(one._model, one._cache) for one in sources if hasattr(one, "_model")]
    matrices = [
        matrix
        for weights in (model.weights for model, _ in pairs)
        for matrix in (weights.embedding, weights.head, *(one for layer in weights.layers for one in layer.matrices))
    ]
    weights = sum({id(part): part.nbytes for matrix in matrices for part in parts_of(matrix)}.values())
    cached, peak = sum(cache._touched * cache.stores.page_bytes for _, cache in pairs), peak_bytes()
    # The cache never shrinks, and was empty during loading.
    return {"peak": peak, "weights": weights, "KV cache": cached, "rest": max(peak - cached, loading_peak) - weights}


def watch(report: Path, arguments: list[str]) -> None:
    loaded, load = [], Session.__init__

    def load_and_note(session: Session, *given: object) -> None:
        load(session, *given)
        loaded.append((session, peak_bytes()))

    Session.__init__ = load_and_note
    try:
        main(arguments)
    finally:
        if loaded and sys.platform == "linux":
            report.write_text(json.dumps(memory_of(*loaded[-1])))


if __name__ == "__main__":
    watch(Path(sys.argv[1]), sys.argv[2:])
