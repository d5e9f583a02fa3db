"""Decides which drafters are asked, and how large each draft may be."""

from forerun.planner.auto import AutoPlanner
from forerun.planner.base import Load, Planner
from forerun.planner.chains import ChainPlanner
from forerun.planner.costs import PassCosts
from forerun.planner.fixed import FixedPlanner, parse_tree
from forerun.planner.measure import pass_costs
from forerun.planner.policy import DraftPolicy

__all__ = [
    "AutoPlanner",
    "ChainPlanner",
    "DraftPolicy",
    "FixedPlanner",
    "Load",
    "PassCosts",
    "Planner",
    "parse_tree",
    "pass_costs",
]
