"""Find the fastest plan that fits, with few traces.

Savings do not add up, since the peak moves between phases. So the search turns strategies fully
on, cheapest first, until the step fits, and then turns each back down as far as it can.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence

from leanstep.core.plans import Plan, Settings
from leanstep.planner.budget import Limits
from leanstep.planner.predictor import NEVER, Outcome, Predictor
from leanstep.strategies.base import Strategy
from leanstep.strategies.registry import STRATEGIES, strategies_of
from leanstep.tracing.timing import remapping_seconds

Candidates = Sequence[Settings]
EFFORT = 80_000  # traced operators, after which a plan that fits is no longer refined
_TIE = 1.005
_WORTH_TRYING = 0.97  # a plan that cannot beat this share of the best time is not looked into
_WORTH_A_FORWARD_PASS = 1.3
# How much faster a plan must be to be worth a change in numerics. The CPU is where people compare
# runs, and where lower precision rarely pays.
_PENALTIES = {
    "cuda": {"other_random_draws": 1.03, "lower_precision": 1.1, "inexact": 1.5},
    "cpu": {"other_random_draws": 2.0, "lower_precision": 4.0, "inexact": 4.0},
}


class Search:
    def __init__(
        self,
        predictor: Predictor,
        candidates: Mapping[str, Sequence[Candidates]],
        base: Plan,
        fits: Callable[[Outcome], bool],
        limit: int,
        limits: Limits,
        effort: int,
    ) -> None:
        """`base` holds what every plan must have. A ladder of one of its strategies starts from there."""
        self._predictor, self._candidates, self._base = predictor, candidates, base
        self._outcome, self._fits_device, self._limit = predictor.outcome, fits, limit
        self._host_limit = NEVER if limits.host is None else limits.host
        self._cap = limits.room
        self._costs: dict[Plan, float] = {}
        self._verdicts: dict[Plan, bool] = {}
        self._deadline = predictor.operators + effort

    def fits(self, plan: Plan) -> bool:
        if plan not in self._verdicts:
            self._verdicts[plan] = self._usable(plan) and self._fits_device(self._outcome(plan))
        return self._verdicts[plan]

    def _usable(self, plan: Plan) -> bool:
        return not self._outcome(plan).error and self._outcome(plan).host_bytes <= self._host_limit

    def _peak(self, plan: Plan) -> int:
        return self._outcome(plan).peak if self._usable(plan) else NEVER

    def cost(self, plan: Plan) -> float:
        if plan not in self._costs:
            self._costs[plan] = self._cost(plan)
        return self._costs[plan]

    def _cost(self, plan: Plan) -> float:
        outcome = self._outcome(plan)
        cost = outcome.seconds
        if self._predictor.hardware.is_cuda and outcome.trace is not None and self.fits(plan):
            cost += remapping_seconds(outcome.trace, self._cap)
        for strategy in strategies_of(plan) if not outcome.error else ():
            cost *= strategy.penalty * self._numerics_penalty(strategy)
        return cost

    def _numerics_penalty(self, strategy: Strategy) -> float:
        analysis = self._predictor.analysis
        return _PENALTIES["cuda" if analysis.hardware.is_gpu else "cpu"].get(strategy.numerics(analysis), 1)

    def _named(self, *roles: str) -> list[str]:
        return [name for name in self._candidates if STRATEGIES[name].role in roles]

    def _is_spent(self) -> bool:
        return self._predictor.operators > self._deadline

    def run(self) -> Plan:
        """The fastest plan that fits, or else the smallest."""
        plan = self._speed_up(self._base, "zero_cost")
        for name in self._named("zero_cost"):
            if not self.fits(plan) and self.fits(trial := plan.using(name, self._candidates[name][0][0])):
                plan = trial
        if self.fits(plan):
            return plan
        fast = self._speed_up(plan, "boolean")
        if self.fits(fast):
            return fast
        start = self._lower(fast, self._first_steps(fast))
        best = self._tune(start)
        for name in self._named("boolean"):  # one that looked no faster may spare all the dials
            if name not in start and self.fits(trial := start.using(name, self._candidates[name][0][0])):
                best = self._better(best, trial)
        for name in self._named("outer"):
            best = self._turn_pivot(name, start, best)
        if not self.fits(best):
            return self._trimmed(best)
        # A switch that costs time would be hidden by whichever dial waits longest, and so favour it.
        for name in self._named("boolean"):
            if name in best and name not in fast:
                best = self._milder(best, best.using(name, None))
        return self._simplified(self._refine(best, fast), fast)

    def run_with_fallbacks(self, best: Plan, name: str) -> Plan:
        """Search again with a strategy's reserve, if `best` is too large or changes the numerics."""
        probe = best
        if self.fits(best):
            for strategy in strategies_of(best):
                if (
                    strategy.name not in self._base
                    and self._numerics_penalty(strategy) > _WORTH_A_FORWARD_PASS
                ):
                    probe = probe.using(strategy.name, None)
            if probe == best:
                return best
        families = [[s.settings() for s in f] for f in STRATEGIES[name].fallbacks(self._predictor.analysis)]
        if not families:
            return best

        def peak(index: int) -> int:
            return self._peak(probe.using(name, families[index][-1]))

        at = len(families) // 2
        for step in (1, -1):
            while 0 <= at + step < len(families) and peak(at + step) < peak(at):
                at += step
        usual = probe.using(name, self._candidates[name][0][-1]) if name in self._candidates else probe
        if peak(at) > 0.99 * min(self._peak(usual), self._peak(probe)):
            return best
        candidates = {**self._candidates, name: [families[at]]}
        self._candidates = {name: candidates[name] for name in STRATEGIES if name in candidates}
        return self._better(best, self.run())

    def _speed_up(self, plan: Plan, role: str) -> Plan:
        for name in self._named(role):
            trial = plan.using(name, self._candidates[name][0][0])
            if name not in plan and self.cost(trial) < self.cost(plan):
                plan = trial
        return plan

    def _first_steps(self, plan: Plan) -> list[tuple[str, int]]:
        """What costs little time and no precision, at its mildest."""
        analysis = self._predictor.analysis
        return [
            (name, 0)
            for name in self._named("zero_cost", "boolean")
            if name not in plan
            and STRATEGIES[name].from_settings(self._candidates[name][0][0]).numerics(analysis)
            != "lower_precision"
        ]

    def _turn_pivot(self, name: str, start: Plan, best: Plan) -> Plan:
        family = self._candidates[name][0]
        if self.fits(best) and self.cost(start.using(name, family[0])) >= _WORTH_TRYING * self.cost(best):
            return best
        if not (family := self._runnable(start, name, family)):
            return best
        if self.fits(strongest := start.using(name, family[-1])):
            alone = self._mildest(strongest, name, family)
            best = self._better(best, alone)
            family = family[: family.index(alone.strategies[name]) if name in alone else 0]
        elif not self.fits(best):
            best = self._better(best, self._escalate(strongest))
            if not self.fits(best):
                return best
        previous = best if name not in best else None
        tuned_once = (self.fits(best) and best.using(name, None) == start) or previous is not None
        # Micro-batches about double from one try to the next, and the last level is always among them.
        for level in sorted({min(2**power - 2, len(family) - 1) for power in range(1, 8)} if family else ()):
            pivoted = start.using(name, family[level])
            if (tuned_once and self._is_spent()) or self.cost(pivoted) >= _WORTH_TRYING * self.cost(best):
                break
            tuned = self._tune(pivoted)
            best = self._better(best, tuned)
            if self.fits(tuned):
                if previous is not None and self.cost(tuned) > self.cost(previous):
                    break
                previous, tuned_once = tuned, True
        return best

    def _runnable(self, plan: Plan, name: str, family: Candidates) -> Candidates:
        """Without the strongest levels, if they fail: a micro-batch of one row may be squeezed away, say."""
        drop = 1
        while family and (last := self._outcome(plan.using(name, family[-1]))).error and not last.ran_out:
            family, drop = family[:-drop], 2 * drop
        return family

    def _better(self, first: Plan, second: Plan) -> Plan:
        return min(first, second, key=lambda p: (0, self.cost(p)) if self.fits(p) else (1, self._peak(p)))

    def _tune(self, plan: Plan) -> Plan:
        plan = self._escalate(plan)
        return self._relax(plan) if self.fits(plan) else plan

    def _escalate(self, plan: Plan) -> Plan:
        steps = [(name, -1) for name in self._named("graded")]
        steps += [(name, 0) for name in self._named("boolean") if name not in plan]
        plan = self._lower(plan, steps + [(name, -1) for name in self._named("boolean", "zero_cost")])
        for name in self._named("boolean"):
            if not self.fits(plan) and name in plan and self._peak(plan) < 2 * self._limit:
                plan = self._better(plan, plan.using(name, None))  # it may have come to raise the peak
        return plan

    def _lower(self, plan: Plan, steps: list[tuple[str, int]]) -> Plan:
        for name, level in steps:
            if self.fits(plan):
                break
            trial = self._within_host(plan, name, self._candidates[name][0][: level + 1 or None])
            # Where the peak stays, it may be in a phase that a later strategy lowers.
            both_ran_out = self._outcome(plan).ran_out and self._outcome(trial).ran_out
            if both_ran_out or self._peak(trial) <= min(NEVER - 1, self._peak(plan) * 1.05):
                plan = trial
        return plan

    def _within_host(self, plan: Plan, name: str, family: Candidates) -> Plan:
        """The strongest setting that the host has room for."""
        low, high, middle = -1, len(family), len(family) - 1
        while high - low > 1:
            fits = self._outcome(plan.using(name, family[middle])).host_bytes <= self._host_limit
            low, high = (middle, high) if fits else (low, middle)
            middle = (low + high) // 2
        return plan if low < 0 else plan.using(name, family[low])

    def _relax(self, plan: Plan, first: str = "") -> Plan:
        dearest_first = self._named("graded")[::-1]
        for name in sorted(dearest_first, key=lambda name: name != first):
            if name in plan:
                family = next(family for family in self._candidates[name] if plan.strategies[name] in family)
                plan = self._milder(plan, self._mildest(plan, name, family))
        return plan

    def _simplified(self, plan: Plan, fast: Plan) -> Plan:
        """Without the switches that it has come to do as well without. Those in `fast` gained time."""
        for name in self._named("boolean", "zero_cost"):
            if name in plan and name not in self._base:
                plan = self._milder(plan, plan.using(name, self._candidates[name][0][0]))
            if name in plan and name not in self._base and not (name in fast and self._is_spent()):
                plan = self._milder(plan, plan.using(name, None))
        return plan

    def _milder(self, plan: Plan, milder: Plan) -> Plan:
        return milder if self.fits(milder) and self.cost(milder) <= self.cost(plan) * _TIE else plan

    def _mildest(self, plan: Plan, name: str, family: Candidates) -> Plan:
        """Of a plan that fits. Guesses come from the side that does not: the other may be on a plateau."""
        levels = [self._base.strategies.get(name), *family[: family.index(plan.strategies[name]) + 1]]
        plans = [plan.using(name, settings) for settings in levels]
        if self.fits(plans[0]):
            return plans[0]
        kind, analysis = STRATEGIES[name], self._predictor.analysis
        reach = [0.0 if s is None else kind.from_settings(s).estimated_saving(analysis) for s in levels]
        before, low, high, tries = None, 0, len(levels) - 1, 0

        def slope(first: int, second: int) -> float:
            fall = self._peak(plans[first]) - self._peak(plans[second])
            return fall / (reach[second] - reach[first]) if reach[second] > reach[first] else 0.0

        while high - low > 1:
            middle, tries = (low + high) // 2, tries + 1
            rate = max(slope(low, high), 1.0 if before is None else slope(before, low))
            if tries % 4 and self._peak(plans[low]) < NEVER and rate > 0:
                excess = max(self._peak(plans[low]) - self._limit, 0) + self._limit / 100
                middle = bisect_left(reach, reach[low] + excess / rate, low + 1, high)
                if middle == high and self._limit - self._peak(plans[high]) < rate * (
                    reach[high] - reach[high - 1]
                ):
                    break
                middle = min(middle, high - 1)
            if self.fits(plans[middle]):
                high = middle
            else:
                before, low = low, middle
        return plans[high]

    def _refine(self, best: Plan, fast: Plan) -> Plan:
        """Trade one dial against the others, and try the other families of settings."""

        def is_open() -> bool:
            return not self._is_spent() and self.cost(fast) < _WORTH_TRYING * self.cost(best)

        dials = self._named("graded")
        for raised in dials:
            lowered = next((name for name in dials if name in best and name != raised), "")
            family = self._candidates[raised][0]
            present = family.index(best.strategies[raised]) if best.strategies.get(raised) in family else -1
            levels = {len(family) - 1, *(len(family) * quarters // 4 for quarters in (1, 2, 3))}
            for level in sorted(levels, reverse=True) if lowered else ():
                trial = best.using(raised, family[level])
                if (
                    level > present
                    and is_open()
                    and self.fits(trial)
                    and self.cost(trial) < 1.1 * self.cost(best)
                ):
                    best = self._better(best, self._relax(trial, first=lowered))
                    break
        for name in dials:
            for family in self._candidates[name][1:]:
                if name in best and is_open() and self.fits(trial := best.using(name, family[-1])):
                    best = self._better(best, self._mildest(trial, name, family))
        return best

    def _trimmed(self, smallest: Plan) -> Plan:
        """The smallest plan, without what hardly lowers its peak."""
        peak = self._peak(smallest)
        for name in reversed(self._named("zero_cost", "boolean", "outer", "graded")):
            trial = smallest.using(name, self._base.strategies.get(name))
            if trial != smallest and self._peak(trial) <= peak * 1.002:
                smallest = trial
        return smallest
