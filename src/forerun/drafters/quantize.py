"""The option `quantize`, which every drafter with weights has."""

from forerun.errors import check_choice
from forerun.ops import Backend, WeightFormat
from forerun.ops.formats import parse_quantize


def draft_precision(method: str, quantize: object, backend: Backend) -> WeightFormat | None:
    """On a CPU, a draft step takes as long as reading its weights. On a GPU, it is launching the kernels that does."""
    if quantize == "auto":
        return None if backend.gpu else WeightFormat.INT8
    name = f"{method}.quantize"
    return parse_quantize(name, check_choice(name, quantize, ("auto", "int8", "int4", "none")))
