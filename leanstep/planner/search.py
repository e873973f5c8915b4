"""Find the fastest plan that fits, given a function that scores plans.

Savings do not add up, since the peak moves between phases. So the search turns strategies fully
on, cheapest first, until the step fits, and then turns each back down as far as it can.
More is not always less, so before it gives up it also tries the milder settings.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TypeVar

from leanstep.core.plans import Plan, Settings

T = TypeVar("T")
NEVER = 2**62
Candidates = Sequence[Settings]
_TIE = 1.005
_WORTH_TRYING = 0.97  # a plan that cannot beat this share of the best time is not looked into
_MOST_COMBINATIONS = 600  # up to here, every one is tried before the search gives up
_LEVELS_TRIED = 4  # of a long family, when looking for the smallest plan


@dataclass(frozen=True)
class Score:
    need: int = NEVER  # bytes of the device; NEVER if the plan cannot run
    cost: float = math.inf
    fits: bool = False
    fails: bool = False
    ran_out: bool = False  # of memory, when measured: it is too large by an unknown amount
    host_is_short: bool = False


@dataclass(frozen=True)
class Choice:
    """One strategy, as the search sees it."""

    role: str
    families: Sequence[Candidates]  # each mildest first; the first saves the most
    saving: Callable[[Settings], float] = lambda settings: 1.0  # grows along a family
    lowers_precision: bool = False


class Search:
    def __init__(
        self,
        choices: Mapping[str, Choice],
        base: Plan,
        score: Callable[[Plan], Score],
        limit: int,
        is_spent: Callable[[], bool] = lambda: False,
    ) -> None:
        """`base` holds what every plan must have. Once `is_spent`, a plan is no longer refined."""
        self._choices, self._base, self._score, self._limit = choices, base, score, limit
        self._candidates = {name: choice.families for name, choice in choices.items()}
        self._is_spent = is_spent

    def fits(self, plan: Plan) -> bool:
        return self._score(plan).fits

    def cost(self, plan: Plan) -> float:
        return self._score(plan).cost

    def _peak(self, plan: Plan) -> int:
        return self._score(plan).need

    def _named(self, *roles: str) -> list[str]:
        return [name for name, choice in self._choices.items() if choice.role in roles]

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
        for name in self._named("boolean"):  # one that looked no faster may spare the graded ones
            if name not in start and self.fits(trial := start.using(name, self._candidates[name][0][0])):
                best = self.better(best, trial)
        for name in self._named("outer"):
            best = self._try_outer(name, start, best)
        if not self.fits(best):
            best = self._smallest(best)
            if not self.fits(best):
                return self._trimmed(best)
            best = self._relax(best, roles=("graded", "outer"))
        # The time that a boolean one costs would be hidden by whichever graded one waits longest.
        for name in self._named("boolean"):
            if name in best and name not in fast:
                best = self._milder(best, best.using(name, None))
        return self._simplified(self._refine(best, fast), fast)

    def _smallest(self, best: Plan) -> Plan:
        """Change one strategy at a time while that lowers the peak. Among few plans, then try all."""
        levels = {name: self._levels(name) for name in self._choices}
        start = None
        while best != start and not self.fits(best):
            start = best
            for name in reversed(levels):
                for settings in _spread(levels[name]):
                    if not (self.fits(best) or self._is_spent()):
                        best = self.better(best, best.using(name, settings))
        if math.prod(map(len, levels.values())) <= _MOST_COMBINATIONS:
            for combination in product(*(reversed(found) for found in levels.values())):
                if self.fits(best) or self._is_spent():
                    break
                chosen = {name: s for name, s in zip(levels, combination, strict=True) if s is not None}
                best = self.better(best, Plan({**self._base.strategies, **chosen}))
        return best

    def _levels(self, name: str) -> list[Settings | None]:
        """Every setting of a strategy, from its absence to its strongest."""
        others = (settings for family in reversed(self._candidates[name]) for settings in family)
        return [*([] if name in self._base else [None]), *others]

    def _speed_up(self, plan: Plan, role: str) -> Plan:
        for name in self._named(role):
            trial = plan.using(name, self._candidates[name][0][0])
            if name not in plan and self.cost(trial) < self.cost(plan):
                plan = trial
        return plan

    def _first_steps(self, plan: Plan) -> list[tuple[str, int]]:
        """What costs little time and no precision, at its mildest."""
        names = self._named("zero_cost", "boolean")
        return [(name, 0) for name in names if name not in plan and not self._choices[name].lowers_precision]

    def _try_outer(self, name: str, start: Plan, best: Plan) -> Plan:
        family = self._candidates[name][0]
        if self.fits(best) and self.cost(start.using(name, family[0])) >= _WORTH_TRYING * self.cost(best):
            return best
        if not (family := self._runnable(start, name, family)):
            return best
        if self.fits(strongest := start.using(name, family[-1])):
            alone = self._mildest(strongest, name, family)
            best = self.better(best, alone)
            family = family[: family.index(alone.strategies[name]) if name in alone else 0]
        elif not self.fits(best):
            best = self.better(best, self._escalate(strongest))
            if not self.fits(best):
                return best
        previous = best if name not in best else None
        tuned_once = (self.fits(best) and best.using(name, None) == start) or previous is not None
        # Micro-batches about double from one try to the next, and the last level is always among them.
        for level in sorted({min(2**power - 2, len(family) - 1) for power in range(1, 8)} if family else ()):
            split = start.using(name, family[level])
            if (tuned_once and self._is_spent()) or self.cost(split) >= _WORTH_TRYING * self.cost(best):
                break
            tuned = self._tune(split)
            best = self.better(best, tuned)
            if self.fits(tuned):
                if previous is not None and self.cost(tuned) > self.cost(previous):
                    break
                previous, tuned_once = tuned, True
        return best

    def _runnable(self, plan: Plan, name: str, family: Candidates) -> Candidates:
        """Without the strongest levels, if they fail: a micro-batch of one row may be squeezed away, say."""
        drop = 1
        while family and (last := self._score(plan.using(name, family[-1]))).fails and not last.ran_out:
            family, drop = family[:-drop], 2 * drop
        return family

    def better(self, first: Plan, second: Plan) -> Plan:
        return min(first, second, key=lambda p: (0, self.cost(p)) if self.fits(p) else (1, self._peak(p)))

    def _tune(self, plan: Plan) -> Plan:
        plan = self._escalate(plan)
        return self._relax(plan) if self.fits(plan) else plan

    def _escalate(self, plan: Plan) -> Plan:
        steps = [(name, -1) for name in self._named("graded")]
        plan = self._lower(plan, steps)
        # The host's memory has held these back, and a later strategy may have freed some of it.
        steps = [(name, -1) for name, _ in steps if self._is_held_back(plan, name)]
        steps += [(name, 0) for name in self._named("boolean") if name not in plan]
        plan = self._lower(plan, steps + [(name, -1) for name in self._named("boolean", "zero_cost")])
        for name in self._named("boolean"):
            if not self.fits(plan) and name in plan and self._peak(plan) < 2 * self._limit:
                plan = self.better(plan, plan.using(name, None))  # it may have come to raise the peak
        return plan

    def _is_held_back(self, plan: Plan, name: str) -> bool:
        return name in plan and plan.strategies[name] != self._candidates[name][0][-1]

    def _lower(self, plan: Plan, steps: list[tuple[str, int]]) -> Plan:
        for name, level in steps:
            if self.fits(plan):
                break
            trial = self._within_host(plan, name, self._candidates[name][0][: level + 1 or None])
            # Where the peak stays, it may be in a phase that a later strategy lowers.
            both_ran_out = self._score(plan).ran_out and self._score(trial).ran_out
            if both_ran_out or self._peak(trial) <= min(NEVER - 1, self._peak(plan) * 1.05):
                plan = trial
        return plan

    def _within_host(self, plan: Plan, name: str, family: Candidates) -> Plan:
        """The strongest setting that the host has room for."""
        low, high, middle = -1, len(family), len(family) - 1
        while high - low > 1:
            fits = not self._score(plan.using(name, family[middle])).host_is_short
            low, high = (middle, high) if fits else (low, middle)
            middle = (low + high) // 2
        return plan if low < 0 else plan.using(name, family[low])

    def _relax(self, plan: Plan, roles: tuple[str, ...] = ("graded",)) -> Plan:
        for name in reversed(self._named(*roles)):  # the dearest first
            if name in plan:
                plan = self._eased(plan, name)
        return plan

    def _simplified(self, plan: Plan, fast: Plan) -> Plan:
        """Drop the boolean strategies that it no longer needs. Those in `fast` gained time."""
        for name in self._named("boolean", "zero_cost"):
            if name in plan and name not in self._base:
                plan = self._milder(plan, plan.using(name, self._candidates[name][0][0]))
            if name in plan and name not in self._base and not (name in fast and self._is_spent()):
                plan = self._milder(plan, plan.using(name, None))
        return plan

    def _milder(self, plan: Plan, milder: Plan) -> Plan:
        return milder if self.fits(milder) and self.cost(milder) <= self.cost(plan) * _TIE else plan

    def _mildest(self, plan: Plan, name: str, family: Candidates) -> Plan:
        """Find the mildest setting that fits. Guesses come from the other side, as this may be a plateau."""
        levels = [self._base.strategies.get(name), *family[: family.index(plan.strategies[name]) + 1]]
        plans = [plan.using(name, settings) for settings in levels]
        if self.fits(plans[0]):
            return plans[0]
        saving = [0.0 if settings is None else self._choices[name].saving(settings) for settings in levels]
        before, low, high, tries = None, 0, len(levels) - 1, 0

        def slope(first: int, second: int) -> float:
            fall = self._peak(plans[first]) - self._peak(plans[second])
            return fall / (saving[second] - saving[first]) if saving[second] > saving[first] else 0.0

        while high - low > 1:
            middle, tries = (low + high) // 2, tries + 1
            rate = max(slope(low, high), 1.0 if before is None else slope(before, low))
            if tries % 4 and self._peak(plans[low]) < NEVER and rate > 0:
                excess = max(self._peak(plans[low]) - self._limit, 0) + self._limit / 100
                middle = bisect_left(saving, saving[low] + excess / rate, low + 1, high)
                if middle == high and self._limit - self._peak(plans[high]) < rate * (
                    saving[high] - saving[high - 1]
                ):
                    break
                middle = min(middle, high - 1)
            if self.fits(plans[middle]):
                high = middle
            else:
                before, low = low, middle
        return plans[high]

    def _refine(self, best: Plan, fast: Plan) -> Plan:
        """Trade one strategy against the others while that gains, and try the other families of settings."""

        def is_open() -> bool:
            return not self._is_spent() and self.cost(fast) < _WORTH_TRYING * self.cost(best)

        graded, start = self._named("graded"), None
        while start is None or self.cost(best) < _WORTH_TRYING * self.cost(start):
            start = best
            for raised in self._named("graded", "outer", "boolean"):
                family = self._candidates[raised][0]
                for settings in reversed(_spread(family)):
                    if settings == best.strategies.get(raised) or not is_open():
                        break
                    best = self._exchanged(best, best.using(raised, settings), raised)
        for name in graded:
            for family in self._candidates[name][1:]:
                if name not in best or not is_open():
                    break
                own = next(found for found in self._candidates[name] if best.strategies[name] in found)
                if len(own) == len(family):  # it may be the same levels, done another way
                    alike = best.using(name, family[own.index(best.strategies[name])])
                    best = self.better(best, self._relax(alike)) if self.fits(alike) else best
                if self.fits(trial := best.using(name, family[-1])):
                    best = self.better(best, self._mildest(trial, name, family))
                elif self.cost(trial) < _WORTH_TRYING * self.cost(best):  # the others may make room for it
                    trial = self._lower(
                        trial, [(other, -1) for other in graded if other != name and other in best]
                    )
                    best = self.better(best, self._relax(trial)) if self.fits(trial) else best
        return best

    def _exchanged(self, best: Plan, trial: Plan, raised: str) -> Plan:
        """The faster of `best` and of `trial` with one of the other strategies turned down."""
        if not self.fits(trial):
            return best
        for name in self._named("graded", "outer", "boolean"):
            if name == raised or name not in trial or self._is_spent():
                continue
            if self.cost(trial.using(name, self._base.strategies.get(name))) * _TIE < self.cost(best):
                eased = self._relax(self._eased(trial, name), roles=("graded", "outer"))
                best = eased if self.cost(eased) * _TIE < self.cost(best) else best
        return best

    def _eased(self, plan: Plan, name: str) -> Plan:
        family = next(family for family in self._candidates[name] if plan.strategies[name] in family)
        return self._milder(plan, self._mildest(plan, name, family))

    def _trimmed(self, smallest: Plan) -> Plan:
        """The smallest plan, without what hardly lowers its peak."""
        peak = self._peak(smallest)
        for name in reversed(self._named("zero_cost", "boolean", "outer", "graded")):
            trial = smallest.using(name, self._base.strategies.get(name))
            if trial != smallest and self._peak(trial) <= peak * 1.002:
                smallest = trial
        return smallest


def _spread(levels: Sequence[T]) -> list[T]:
    """A few of the levels, with the first two and the last two among them."""
    last = len(levels) - 1
    picked = {
        0,
        min(1, last),
        max(0, last - 1),
        *(last * part // _LEVELS_TRIED for part in range(_LEVELS_TRIED + 1)),
    }
    return [levels[index] for index in sorted(picked)]
