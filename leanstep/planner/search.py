"""Find the fastest plan that fits, with few traces.

Savings do not add up, since the peak moves between phases. So the search turns strategies fully
on, cheapest first, until the step fits, and then turns each back down as far as it can.
"""

from collections.abc import Callable, Mapping, Sequence

from leanstep.planner.predictor import NEVER, Outcome, Predictor
from leanstep.plans import Plan, Settings
from leanstep.strategies.registry import STRATEGIES, strategies_of

Ladder = Sequence[Settings]
_EFFORT = 250_000  # traced operators, after which a plan that fits is no longer refined
_TIE = 1.005
# How much faster a plan must be to be worth a change in numerics. The CPU is where people compare
# runs, and where lower precision rarely pays.
_RELUCTANCE = {
    "cuda": {"other_random_draws": 1.03, "lower_precision": 1.1, "inexact": 1.5},
    "cpu": {"other_random_draws": 2.0, "lower_precision": 4.0, "inexact": 4.0},
}


class Search:
    def __init__(
        self,
        predictor: Predictor,
        ladders: Mapping[str, Sequence[Ladder]],
        base: Plan,
        fits: Callable[[Outcome], bool],
        limit: int,
        host_limit: int | None,
    ) -> None:
        """`base` holds what every plan must have. A ladder of one of its strategies starts from there."""
        self._predictor, self._ladders, self._base = predictor, ladders, base
        self._outcome, self._fits_device, self._limit = predictor.outcome, fits, limit
        self._host_limit = NEVER if host_limit is None else host_limit
        self._verdicts: dict[Plan, bool] = {}
        self._start = predictor.operators

    def fits(self, plan: Plan) -> bool:
        if plan not in self._verdicts:
            outcome = self._outcome(plan)
            self._verdicts[plan] = self._usable(plan) and self._fits_device(outcome)
        return self._verdicts[plan]

    def _usable(self, plan: Plan) -> bool:
        return not self._outcome(plan).error and self._outcome(plan).host_bytes <= self._host_limit

    def cost(self, plan: Plan) -> float:
        cost, survey = self._outcome(plan).seconds, self._predictor.survey
        for strategy in strategies_of(plan) if not self._outcome(plan).error else ():
            cost *= strategy.reluctance * _RELUCTANCE[survey.hardware.kind].get(strategy.numerics(survey), 1)
        return cost

    def _named(self, *roles: str) -> list[str]:
        return [name for name in self._ladders if STRATEGIES[name].role in roles]

    def _tired(self) -> bool:
        return self._predictor.operators - self._start > _EFFORT

    def run(self) -> Plan:
        """The fastest plan that fits, or else the smallest."""
        plan = self._speed_up(self._base, "free")
        for name in self._named("free"):
            if not self.fits(plan) and self.fits(trial := plan.using(name, self._ladders[name][0][0])):
                plan = trial
        if self.fits(plan):
            return plan
        start = self._speed_up(plan, "switch")
        if self.fits(start):
            return start
        best = self._tune(start)
        for name in self._named("pivot"):
            best = self._turn_pivot(name, start, best)
        if not self.fits(best):
            return self._trimmed(best)
        return self._refine(best)

    def _speed_up(self, plan: Plan, role: str) -> Plan:
        for name in self._named(role):
            if name not in plan and self.cost(
                trial := plan.using(name, self._ladders[name][0][0])
            ) < self.cost(plan):
                plan = trial
        return plan

    def _turn_pivot(self, name: str, start: Plan, best: Plan) -> Plan:
        ladder = self._ladders[name][0]
        if self.fits(strongest := start.using(name, ladder[-1])):
            alone = self._mildest(strongest, name, ladder)
            best = self._better(best, alone)
            ladder = ladder[: ladder.index(alone.strategies[name])]
        elif not self.fits(best):
            smallest = self._escalate(strongest)
            if not self.fits(smallest):
                return self._better(best, smallest)
            best = smallest
        previous = best if name not in best and self.fits(best) else None
        position = 0
        while position < len(ladder):
            pivoted = start.using(name, ladder[position])
            if (previous is not None and self._tired()) or self.cost(pivoted) >= self.cost(best):
                break
            tuned = self._tune(pivoted, keep=name)
            best = self._better(best, tuned)
            if self.fits(tuned):
                if previous is not None and self.cost(tuned) > self.cost(previous):
                    break
                previous = tuned
            # Pieces about double each time, and the last rung is always tried.
            position = (
                len(ladder)
                if position == len(ladder) - 1
                else min(position + max(2, position), len(ladder) - 1)
            )
        return best

    def _better(self, first: Plan, second: Plan) -> Plan:
        def rank(plan: Plan) -> tuple[int, float]:
            if self.fits(plan):
                return 0, self.cost(plan)
            return 1, self._outcome(plan).peak if self._usable(plan) else NEVER

        return min(first, second, key=rank)

    def _tune(self, plan: Plan, keep: str = "") -> Plan:
        plan = self._escalate(plan)
        return self._relax(plan, keep=keep) if self.fits(plan) else plan

    def _escalate(self, plan: Plan) -> Plan:
        # The mildest setting of what is free, then dials at their strongest, then what is left to tighten.
        steps = [(name, 0) for name in self._named("free", "switch") if name not in plan]
        late = [(name, 0) for name, _ in steps if self._changes_precision(name)]
        steps = [step for step in steps if step not in late] + [(name, -1) for name in self._named("dial")]
        steps += late + [(name, -1) for name in self._named("switch", "free")]
        for name, rung in steps:
            if self.fits(plan):
                return plan
            ladder = self._ladders[name][0]
            trial = self._within_host(plan, name, ladder[: rung + 1 or None])
            # Where the peak stays, it may be in a phase that a later strategy lowers.
            if self._usable(trial) and self._outcome(trial).peak <= self._outcome(plan).peak * 1.05:
                plan = trial
        for name in self._named("switch", "dial"):
            if not self.fits(plan) and name in plan and name not in self._base:
                plan = self._better(plan, plan.using(name, None))  # it may have come to raise the peak
        return plan

    def _changes_precision(self, name: str) -> bool:
        strategy = STRATEGIES[name].from_settings(self._ladders[name][0][0])
        return strategy.numerics(self._predictor.survey) == "lower_precision"

    def _within_host(self, plan: Plan, name: str, ladder: Ladder) -> Plan:
        """The strongest setting that the host has room for."""
        low, high, middle = -1, len(ladder), len(ladder) - 1
        while high - low > 1:
            fits = self._outcome(plan.using(name, ladder[middle])).host_bytes <= self._host_limit
            low, high = (middle, high) if fits else (low, middle)
            middle = (low + high) // 2
        return plan if low < 0 else plan.using(name, ladder[low])

    def _relax(self, plan: Plan, keep: str = "", first: str = "") -> Plan:
        names = [*reversed(self._named("dial")), *self._named("switch", "free")]
        for name in sorted(names, key=lambda name: name != first):
            if name in plan and name != keep:
                ladder = next(ladder for ladder in self._ladders[name] if plan.strategies[name] in ladder)
                plan = self._milder(plan, self._mildest(plan, name, ladder))
                if STRATEGIES[name].role != "dial" and name in plan:
                    plan = self._milder(plan, plan.using(name, ladder[0]))
        return plan

    def _milder(self, plan: Plan, milder: Plan) -> Plan:
        return milder if self.fits(milder) and self.cost(milder) <= self.cost(plan) * _TIE else plan

    def _mildest(self, plan: Plan, name: str, ladder: Ladder) -> Plan:
        """Of a plan that fits. Guesses from the peaks at both ends, and bisects when a guess was poor."""

        def at(rung: int) -> Plan:
            return plan.using(name, ladder[rung] if rung >= 0 else self._base.strategies.get(name))

        low, high, guess = -1, ladder.index(plan.strategies[name]), True
        if self.fits(at(low)):
            return at(low)
        while high - low > 1:
            width, over, under = high - low, self._outcome(at(low)).peak, self._outcome(at(high)).peak
            share = (over - self._limit) / (over - under) if guess and NEVER > over > under else 0.5
            middle = min(high - 1, max(low + 1, low + round(share * width + 0.3)))
            low, high = (low, middle) if self.fits(at(middle)) else (middle, high)
            guess = not guess or high - low <= width / 2
        return at(high)

    def _refine(self, best: Plan) -> Plan:
        """Trade one dial against the others, and try the other families of settings."""
        dials = self._named("dial")
        for name in dials:
            for ladder in self._ladders[name][1:]:
                if name in best and not self._tired() and self.fits(trial := best.using(name, ladder[-1])):
                    best = self._better(best, self._mildest(trial, name, ladder))
        for raised in dials:
            lowered = next((name for name in dials if name in best and name != raised), "")
            if self._tired() or not lowered:
                continue
            ladder = self._ladders[raised][0]
            for rung in dict.fromkeys((len(ladder) - 1, len(ladder) // 4)):
                trial = best.using(raised, ladder[rung])
                if trial != best and self.fits(trial) and self.cost(trial) < 1.25 * self.cost(best):
                    best = self._better(best, self._relax(trial, first=lowered))
                    break
        return best

    def _trimmed(self, smallest: Plan) -> Plan:
        """The smallest plan, without what does not lower its peak."""
        peak = self._outcome(smallest).peak
        for name in reversed(self._named("free", "switch", "pivot", "dial")):
            trial = smallest.using(name, self._base.strategies.get(name))
            if trial != smallest and self._usable(trial) and self._outcome(trial).peak <= peak * 1.002:
                smallest = trial
        return smallest
