"""Turns a plan into hooks, and into a step."""

from collections.abc import Iterator
from contextlib import contextmanager

from leanstep.analysis.analysis import Analysis
from leanstep.analysis.ranks import rank_weights
from leanstep.backends.backend import Backend
from leanstep.core.plans import Plan
from leanstep.core.resources import Resource
from leanstep.distributed.group import Group
from leanstep.distributed.replicas import Replicas
from leanstep.runtime.hooks import Hooks
from leanstep.runtime.optimizer_set import parts_of
from leanstep.runtime.optimizer_traits import obstacle
from leanstep.runtime.schedule import MicroBatches, Schedule, WholeBatch
from leanstep.runtime.step import Step
from leanstep.runtime.weak import weakly
from leanstep.runtime.workload import Workload
from leanstep.strategies.base import Declined, Strategy, rejected
from leanstep.strategies.registry import strategies_of


def build_hooks(workload: Workload, plan: Plan, analysis: Analysis, backend: Backend) -> Hooks:
    """Apply the plan's strategies, or raise `Declined` for the first that cannot be used."""
    hooks, strategies = Hooks(workload, backend, analysis.traits), strategies_of(plan)
    hooks.claims = frozenset().union(*(strategy.claimed() for strategy in strategies))
    hooks.placement.weights_kept.update(*(strategy.resident_weights(analysis) for strategy in strategies))
    if analysis.ranks > 1 or Resource.RANKS in hooks.claims:
        group = Group(analysis.ranks, analysis.hardware)
        hooks.reducer = Replicas(hooks, group, shares_buffers=bool(analysis.profile.buffers_changed))
    for strategy in sorted(strategies, key=lambda strategy: strategy.layer):
        with _blamed(strategy):
            if declined := conflict(strategy, strategies):
                raise declined
            if reason := strategy.obstacle(analysis):
                raise rejected(reason)
            _apply(strategy, hooks, analysis)
    return hooks


def _apply(strategy: Strategy, hooks: Hooks, analysis: Analysis) -> None:
    """Apply it, with the checks that go with wrapping a block or with updating in parts."""
    wrapped, in_parts = set(hooks.wrappers), hooks.update.in_parts
    hooks.layer = strategy.layer
    strategy.apply(hooks, analysis)
    if blocks := [block for block in hooks.wrappers if block not in wrapped]:
        hooks.assume(strategy.name, "the blocks' forward methods", weakly(Hooks.own_forwards, hooks, blocks))
    if hooks.update.in_parts and not in_parts:
        parts = parts_of(hooks.optimizer)
        hooks.assume(strategy.name, "the optimizer's step or parameters", lambda: list(map(obstacle, parts)))


def build_step(workload: Workload, plan: Plan, analysis: Analysis, backend: Backend) -> Step:
    hooks = build_hooks(workload, plan, analysis, backend)
    schedule: Schedule = WholeBatch()
    for strategy in sorted(strategies_of(plan), key=lambda strategy: strategy.layer):
        schedule = strategy.schedule(schedule, analysis)
    if (
        isinstance(schedule, WholeBatch)
        and analysis.ranks > 1
        and not analysis.rank_coupling
        and (split := rank_weights(analysis))
    ):
        schedule = MicroBatches(split)
        hooks.has_modes |= split.needs_watching
    return Step(workload, hooks, schedule)


def conflict(strategy: Strategy, plan: list[Strategy]) -> Declined | None:
    """Why the strategy cannot be used, if another claims what it needs."""
    for resource in sorted(strategy.needs(), key=list(Resource).index):
        for other in plan:
            if other is not strategy and resource in other.claimed():
                return rejected(f"it cannot be used together with {other.name}, which {resource.value}")
    return None


@contextmanager
def _blamed(strategy: Strategy) -> Iterator[None]:
    try:
        yield
    except Declined as declined:
        declined.strategy = strategy.name
        raise
