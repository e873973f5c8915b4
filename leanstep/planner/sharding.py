"""Weighs whole replicas against sharded weights."""

from typing import TYPE_CHECKING

from leanstep.analysis.analysis import Analysis
from leanstep.backends.backend import size_of
from leanstep.core.plans import Plan
from leanstep.core.resources import Resource
from leanstep.strategies.base import Declined
from leanstep.strategies.registry import STRATEGIES, claimant, claims, without

if TYPE_CHECKING:
    from leanstep.planner.selection import Selection

_SHARDS = claimant(Resource.REDUCTION)
_STATE_OFFLOADS = [n for n, kind in STRATEGIES.items() if kind.uses_host and "optimizer_state" in kind.lowers]
_SIDE_STREAMS_SHARE = 0.05  # left free if possible: FSDP2's streams each keep a cache of their own


def search_across_ranks(selection: "Selection", base: Plan, declined: dict[str, Declined]) -> Plan:
    """Search with and without sharded weights, which change what every other strategy is worth."""
    planner, search, score, room = selection.planner, selection.search, selection.score, selection.limits.room

    def added(plan: Plan, name: str) -> Plan | None:
        offer = declined.get(name) or planner.offer(name)
        if isinstance(offer, Declined):
            declined[name] = offer
            return None
        plan = plan.using(name, offer[0][0])
        return None if score(plan).fails else plan

    def merit(plan: Plan) -> tuple[bool, float]:
        found = score(plan)
        return not found.fits, found.cost if found.fits else found.need

    def with_shards(start: Plan) -> Plan:
        if not planner.hardware.is_cuda:
            return search(start, declined)
        spare = int(room * _SIDE_STREAMS_SHARE)
        # Offloading a share of what is sharded already frees little, and its candidates take many traces.
        plan = search(start, declined | dict.fromkeys(_STATE_OFFLOADS, Declined("")), spare)
        if not score(plan).fits:
            return search(start, declined)
        # But it may spare micro-batches, each of which gathers every weight again.
        return min(plan, search(start, declined, spare), key=merit) if claims(plan, Resource.BATCH) else plan

    if _SHARDS in base:
        return with_shards(base)
    plans = []
    if replica_bytes(planner.predictor.analysis) <= room:
        plans.append(plan := search(base, declined))
        fits = score(plan).fits
        if planner.options.train and fits and (overlapped := added(plan, claimant(Resource.BUCKETS))):
            plans.append(overlapped)
        if fits and all(STRATEGIES[name].role == "zero_cost" or name in base for name in plan.strategies):
            return min(plans, key=merit)
    if sharded := added(without(base, Resource.RANKS), _SHARDS):
        plans.append(with_shards(sharded))
    return min(plans, key=merit) if plans else search(base, declined)


def replica_bytes(analysis: Analysis) -> int:
    """What no strategy takes from a rank that has the whole model. It only spares a hopeless search."""
    profile = analysis.profile
    gradients = [
        p for p in profile.gradient_order if p not in profile.sparse_gradients and analysis.options.train
    ]
    return sum(map(size_of, [*analysis.workload.parameters(), *gradients]))
