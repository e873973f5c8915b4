"""Weighs whole replicas against sharded weights."""

from dataclasses import replace
from typing import TYPE_CHECKING

from leanstep.analysis.analysis import Analysis
from leanstep.backends.backend import size_of
from leanstep.core.plans import Plan
from leanstep.core.resources import Resource
from leanstep.planner.budget import Limits
from leanstep.planner.search import Search
from leanstep.strategies.base import Declined
from leanstep.strategies.registry import STRATEGIES, claimant, claims, without

if TYPE_CHECKING:
    from leanstep.planner.planner import Planner

_SHARDS = claimant(Resource.REDUCTION)
_STATE_OFFLOADS = [n for n, kind in STRATEGIES.items() if kind.uses_host and "optimizer_state" in kind.lowers]
_SIDE_STREAMS_SHARE = 0.05  # left free if possible: FSDP2's streams each keep a cache of their own


def search_across_ranks(
    planner: "Planner", base: Plan, limits: Limits, declined: dict[str, Declined]
) -> Plan:
    """Search with and without sharded weights, which change what every other strategy is worth."""
    search = planner.search
    judge = Search(
        planner.predictor, {}, base, lambda o: planner.fits(o, limits.room), limits.room, limits, effort=0
    )

    def added(plan: Plan, name: str) -> Plan | None:
        offer = declined.get(name) or planner.offer(name)
        if isinstance(offer, Declined):
            declined[name] = offer
            return None
        plan = plan.using(name, offer[0][0])
        return None if planner.predictor.outcome(plan).error else plan

    def merit(plan: Plan) -> tuple[bool, float]:
        fits = judge.fits(plan)
        return not fits, judge.cost(plan) if fits else planner.predictor.outcome(plan).peak

    def with_shards(start: Plan) -> Plan:
        if not planner.hardware.is_cuda:
            return search(start, limits, declined)
        spare = int(limits.room * _SIDE_STREAMS_SHARE)
        roomy = replace(limits, taken=limits.taken + spare)
        # Offloading a share of what is sharded already frees little, and its candidates take many traces.
        plan = search(start, roomy, declined | dict.fromkeys(_STATE_OFFLOADS, Declined("")))
        if not judge.fits(plan):
            return search(start, limits, declined)
        # But it may spare micro-batches, each of which gathers every weight again.
        split = claims(plan, Resource.BATCH)
        return min(plan, search(start, roomy, declined), key=merit) if split else plan

    if _SHARDS in base:
        return with_shards(base)
    plans = []
    if replica_bytes(planner.predictor.analysis) <= limits.room:
        plans.append(search(base, limits, declined))
        if (
            planner.options.train
            and judge.fits(plans[0])
            and (overlapped := added(plans[0], claimant(Resource.BUCKETS)))
        ):
            plans.append(overlapped)
        costless = all(STRATEGIES[n].role == "zero_cost" or n in base for n in plans[0].strategies)
        if costless and judge.fits(plans[0]):
            return min(plans, key=merit)
    if sharded := added(without(base, Resource.RANKS), _SHARDS):
        plans.append(with_shards(sharded))
    return min(plans, key=merit) if plans else search(base, limits, declined)


def replica_bytes(analysis: Analysis) -> int:
    """What no strategy takes from a rank that has the whole model. It only spares a hopeless search."""
    profile = analysis.profile
    gradients = [
        p for p in profile.gradient_order if p not in profile.sparse_gradients and analysis.options.train
    ]
    return sum(map(size_of, [*analysis.workload.parameters(), *gradients]))
