"""Estimates any plan from a few recordings: one for each choice that changes which operators run."""

import math
from dataclasses import dataclass

from leanstep.core.plans import Plan
from leanstep.planner.predictor import Outcome, Predictor
from leanstep.runtime.splitting import Split
from leanstep.strategies.base import Declined, Strategy, rejected
from leanstep.strategies.build import conflict
from leanstep.strategies.registry import STRATEGIES, strategies_of
from leanstep.tracing.context import with_rows
from leanstep.tracing.estimate import Estimate
from leanstep.tracing.lifetimes import Lifetimes

_NEAR = 1.3  # a recording serves for this many times its rows, or as many times fewer


@dataclass(frozen=True)
class _Parts:
    recorded: Plan  # the strategies that must be traced
    estimated: list[Strategy]
    share: float  # of the batch, in one pass


class Estimator:
    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._analysis = predictor, predictor.analysis
        self._recordings: dict[Plan, dict[float, Lifetimes | Outcome]] = {}
        self._estimates: dict[Plan, Outcome] = {}
        self._known_parts: dict[Plan, _Parts] = {}
        self._obstacles: dict[str, str] = {}
        # Collectives are not estimated, and a measured step cannot be taken apart.
        self._is_usable = self._analysis.ranks == 1 and predictor.context.source == "predicted"
        self._is_usable &= predictor.train  # evaluation has few plans, and no backward pass to take apart

    @property
    def is_usable(self) -> bool:
        """Only a step with one backward pass can be taken apart."""
        return self._is_usable and not self._analysis.profile.has_own_backward

    def add(self, plan: Plan, recording: Lifetimes) -> None:
        self._recordings.setdefault(plan, {})[1.0] = recording

    def outcome(self, plan: Plan) -> Outcome:
        """The plan's trace if there is one, or else an estimate."""
        if plan in self._predictor.outcomes or not self.is_usable:
            return self._predictor.outcome(plan)
        return self.estimate(plan)

    def estimate(self, plan: Plan) -> Outcome:
        if plan not in self._estimates:
            self._estimates[plan] = self.scaled(plan, 1.0)
        return self._estimates[plan]

    def scaled(self, plan: Plan, factor: float, *, optional: bool = False) -> Outcome:
        """An estimate for a batch that is `factor` times as large. `optional` counts spare scratch too."""
        try:
            parts = self._parts(plan)
        except Declined as declined:
            return Outcome(error=declined.reason)
        share = parts.share * factor
        recorded_share, recording = self._nearest(parts.recorded, share)
        if isinstance(recording, Outcome):
            return recording
        estimate = Estimate(recording, self._analysis.traits, share / recorded_share, factor / recorded_share)
        estimate.claims = frozenset().union(*(STRATEGIES[name].claims for name in plan.strategies))
        for strategy in parts.estimated:
            strategy.estimate(estimate, self._analysis)
        return Outcome(*estimate.figures(optional=optional))

    def is_recorded(self, plan: Plan) -> bool:
        """Whether its estimate takes no further trace."""
        try:
            return plan in self._estimates or self._parts(plan).recorded in self._recordings
        except Declined:
            return True

    def sharpen(self, plan: Plan) -> bool:
        """Record a pass of the plan's own size, unless one near it has been. Returns whether it did."""
        if not self.is_usable or self.estimate(plan).error:
            return False
        parts = self._parts(plan)
        known = self._recordings[parts.recorded]
        if min(_distance(share, parts.share) for share in known) < _NEAR:
            return False
        self._record(parts.recorded, parts.share)
        self._estimates.clear()
        return True

    def _parts(self, plan: Plan) -> _Parts:
        if plan not in self._known_parts:
            self._known_parts[plan] = self._taken_apart(plan)
        return self._known_parts[plan]

    def _taken_apart(self, plan: Plan) -> _Parts:
        strategies = sorted(strategies_of(plan), key=lambda strategy: strategy.layer)
        for strategy in strategies:
            if declined := conflict(strategy, strategies):
                raise declined
            if (key := repr(strategy)) not in self._obstacles:
                self._obstacles[key] = strategy.obstacle(self._analysis)
            if self._obstacles[key]:
                raise rejected(self._obstacles[key])
        estimated = [strategy for strategy in strategies if strategy.is_estimated()]
        recorded = Plan({s.name: plan.strategies[s.name] for s in strategies if not s.is_estimated()})
        for strategy in list(estimated):
            if (stand_in := strategy.recorded_as(self._analysis)) is not None:
                recorded = recorded.using(strategy.name, stand_in.settings())
                estimated.insert(0, estimated.pop(estimated.index(strategy)))  # the others build on it
        return _Parts(recorded, estimated, math.prod(s.share_of_batch(self._analysis) for s in estimated))

    def _nearest(self, plan: Plan, share: float) -> tuple[float, Lifetimes | Outcome]:
        known = self._recordings.get(plan) or self._record(plan, 1.0)
        # A size that fails, as one row may, says nothing of the others.
        usable = [s for s, found in known.items() if isinstance(found, Lifetimes) or s in (share, 1.0)]
        nearest = min(usable, key=lambda recorded: _distance(recorded, share))
        return nearest, known[nearest]

    def _record(self, plan: Plan, share: float) -> dict[float, Lifetimes | Outcome]:
        batch = self._analysis.workload.batch
        if share != 1:
            found = self._analysis.split
            split = found if isinstance(found, Split) else found.guess
            assert split is not None
            batch = with_rows(batch, split.axes, round(share * split.rows(batch)))
        known = self._recordings.setdefault(plan, {})
        known[share] = self._predictor.tried(lambda: self._predictor.recording(plan, batch=batch))
        return known


def _distance(first: float, second: float) -> float:
    return max(first / second, second / first)
