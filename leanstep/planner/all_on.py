"""The plan with every strategy at its strongest, for the search's last try and for the longest context."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from leanstep.core.plans import Plan
from leanstep.core.resources import Resource
from leanstep.planner.budget import Limits
from leanstep.strategies.base import Declined
from leanstep.strategies.build import conflict
from leanstep.strategies.registry import STRATEGIES, claims, strategies_of

if TYPE_CHECKING:
    from leanstep.planner.planner import Planner

SLIGHT = 0.04  # of the budget


def all_on(planner: "Planner", plan: Plan, declined: Mapping[str, Declined], limits: Limits) -> Plan:
    """The plan, with each strategy that it can take at its strongest."""
    analysis = planner.predictor.analysis
    for name, kind in STRATEGIES.items():
        offer = None if kind.role in ("fixed", "exclusive") else declined.get(name) or planner.offer(name)
        if not offer or isinstance(offer, Declined):
            continue
        family = [kind.from_settings(settings) for settings in offer[0]]
        if Resource.OPERATOR_ORDER in kind.claims:  # tiny tiles are slow, and save little more
            enough = family[-1].estimated_saving(analysis) - SLIGHT * limits.room
            family = [next(level for level in family if level.estimated_saving(analysis) >= enough)]
        strategies = strategies_of(trial := without_ruled_out(plan.using(name, family[-1].settings())))
        if not any(conflict(strategy, strategies) for strategy in strategies):
            plan = trial
    return plan


def without_ruled_out(plan: Plan) -> Plan:
    """What costs nothing is taken first, and must not stand in the way of tiles, which save more."""
    for name, settings in plan.strategies.items():
        if STRATEGIES[name].role == "zero_cost":
            needs = STRATEGIES[name].from_settings(settings).needs()
            if Resource.OPERATOR_ORDER in needs and claims(plan, Resource.OPERATOR_ORDER):
                plan = plan.using(name, None)
    return plan
