"""What a built-in drafting method declares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from forerun.draft import BaseDrafter, DrafterContext
from forerun.errors import check_choice
from forerun.models import Model
from forerun.models.weight_plan import WeightPlan
from forerun.ops import Backend, WeightFormat
from forerun.ops.formats import parse_quantize


@dataclass(frozen=True, kw_only=True)
class Options:
    """A method's options are the fields of a subclass. `check` runs before anything is downloaded."""

    def check(self, method: str) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class WeightOptions(Options):
    """For a method that has weights of its own."""

    quantize: str = "auto"

    def check(self, method: str) -> None:
        check_choice(f"{method}.quantize", self.quantize, ("auto", "int8", "int4", "none"))

    def weight_format(self, backend: Backend) -> WeightFormat | None:
        """A draft step takes as long as reading its weights, unless launching the kernels takes longer."""
        if self.quantize == "auto":
            return None if backend.is_launch_bound else WeightFormat.INT8
        return parse_quantize("quantize", self.quantize)

    def plan(self, target: Model) -> WeightPlan:
        return target.plan._replace(convert_to=self.weight_format(target.backend))


class Method(NamedTuple):
    build: Callable[[str, DrafterContext, Any], BaseDrafter]  # from what follows the colon, and the options
    options: type[Options] = Options
    takes_argument: bool = False
    needs: str = ""  # if it cannot do without the argument, what that is
