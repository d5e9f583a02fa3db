"""Decides how large each draft may be."""

from forerun.planner.auto import AutoPlanner
from forerun.planner.base import Planner
from forerun.planner.costs import PassCosts, measure_costs
from forerun.planner.fixed import FixedPlanner, parse_tree

__all__ = ["AutoPlanner", "FixedPlanner", "PassCosts", "Planner", "measure_costs", "parse_tree"]
