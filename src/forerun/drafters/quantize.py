from forerun.errors import Quantize, check_choice, check_quantize
from forerun.ops import Backend


def draft_precision(method: str, quantize: object, backend: Backend) -> Quantize | None:
    """On a CPU, a draft step takes as long as reading its weights. On a GPU, it is launching the kernels that does."""
    if quantize == "auto":
        return None if backend.gpu else "int8"
    name = f"{method}.quantize"
    return check_quantize(name, check_choice(name, quantize, ("auto", "int8", "int4", "none")))
