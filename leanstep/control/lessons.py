"""What earlier batches and failures have taught, which every later plan must respect."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from leanstep.core.errors import UsageError
from leanstep.core.faults import Failure
from leanstep.core.plans import Plan
from leanstep.core.reasons import Code
from leanstep.core.resources import Resource
from leanstep.strategies.registry import claimant, claims, only, without

_MOST_BLOCK_FAULTS, _MOST_VIOLATIONS = 3, 8
_SETTLED_RUNS = 50  # after so many good steps, planning again costs little
_TIGHTER = 0.85  # of what a plan that ran out of memory was predicted to need
_A_LITTLE_TIGHTER, _MOST_TRIES_WITH_MORE_ROOM = 0.95, 2


@dataclass
class Lessons:
    precision: str  # "auto" until a step has run
    given: Plan | None  # the user's plan, or one that is preferred, for as long as it serves
    preferred_for: int | None = None  # the elements of the batch that it is for, unless it is the user's
    tightened: int | None = None  # the budget to plan for, once a prediction has proved too low
    has_new_rates: bool = False  # real steps have corrected them, so a cached plan may no longer be the best
    placed: Plan = field(default_factory=Plan)  # where state has been put, which later plans keep
    excluded: dict[str, str] = field(default_factory=dict)  # strategies, with the reason
    excluded_blocks: dict[str, str] = field(default_factory=dict)
    rank_coupling: str | None = None  # what real data said of a split between ranks that no trace proves
    _verified: set[Any] = field(default_factory=set)
    _block_faults: int = 0
    _tries_with_more_room: list[int | None] = field(default_factory=list)  # `tightened` before each
    _violations: Counter[str] = field(default_factory=Counter)

    def exclude(self, strategy: str, reason: str) -> None:
        self.excluded[strategy] = reason
        self.placed, self.given = self.placed.using(strategy, None), None

    def prefer(self, plan: Plan | None, elements: int) -> None:
        self.given, self.preferred_for = plan, elements

    def adopt(self, plan: Plan) -> bool:
        """Keep the plan's placement from now on. Returns whether that is a change."""
        before = self.placed
        kept = without(before, Resource.RANKS) if claims(plan, Resource.RANKS) else before
        self.placed = Plan({**kept.strategies, **only(plan, lambda kind: kind.places_state).strategies})
        return self.placed != before

    def is_verified(self, plan: Plan, train: bool) -> bool:
        # Evaluation has no gradients to get wrong, and only a split can change its loss.
        return not (train or claims(plan, Resource.BATCH)) or _parts(plan, train) <= self._verified

    def trust(self, plan: Plan, train: bool) -> None:
        self._verified |= _parts(plan, train)

    def distrust(self) -> None:
        self._verified.clear()

    def failed_verification(self, failure: Failure, *, first: bool) -> None:
        name = claimant(failure.strategy)
        if first and self.given is not None and name in self.given:
            raise UsageError(
                f"The plan's {name} failed verification. {failure.reason} "
                "Take it out of the plan, or pass no plan."
            )
        self.given = None
        self._block_faults += bool(failure.blocks)
        if failure.blocks and self._block_faults <= _MOST_BLOCK_FAULTS:
            self.excluded_blocks |= dict.fromkeys(
                failure.blocks, "gave other gradients when it was run again"
            )
        else:
            self.exclude(name, failure.reason)

    def broke_assumption(self, failure: Failure, *, runs: int) -> None:
        """A fresh trace of the batch may see what has changed. If it has just had one, the strategy goes."""
        name = claimant(failure.strategy)
        self._violations[name] = 1 if runs > _SETTLED_RUNS else self._violations[name] + 1
        if failure.code is Code.LASTING:
            self.exclude(name, f"It was given up: {failure.reason}.")
            return
        if not runs or self._violations[name] > _MOST_VIOLATIONS:
            self.exclude(name, f"It would not be exact: {failure.reason}.")
        self.distrust()

    def needed_more(self, failure: Failure, need: int) -> None:
        """Leave the strategy a little more room. If that does not help, it goes, and the room comes back."""
        name = claimant(failure.strategy)
        self._tries_with_more_room.append(self.tightened)
        self.leave_room(need)
        if len(self._tries_with_more_room) > _MOST_TRIES_WITH_MORE_ROOM:
            self.exclude(name, f"It was given up: {failure.reason}.")
            self.tightened = self._tries_with_more_room[0]

    def leave_room(self, need: int) -> None:
        self.given, self.tightened = None, int(min(need, self.tightened or need) * _A_LITTLE_TIGHTER)

    def ran_out(self, need: int, available: int) -> None:
        self.given = None
        if available >= need:  # nothing took the memory, so the prediction was low
            self.tightened = int(min(need, self.tightened or need) * _TIGHTER)

    def overshot(self, need: int, peak: int, budget: int) -> bool:
        """A step ran, but took more than the budget. Returns whether planning again is worth it."""
        tightened = int(need * budget / peak * 0.98)
        if self.tightened is not None and tightened >= 0.97 * self.tightened:
            return False
        self.tightened, self.given = tightened, None
        return True

    def share(self, everyone: list["Lessons"]) -> None:
        """Take over what any rank has learned."""
        self.tightened = min((e.tightened for e in everyone if e.tightened is not None), default=None)
        self.given = None if any(other.given is None for other in everyone) else self.given
        for other in everyone:
            self.excluded |= other.excluded
            self.excluded_blocks |= other.excluded_blocks
            self._verified &= other._verified


def _parts(plan: Plan, train: bool) -> set[Any]:
    """What a verification vouches for: each strategy, each kind of setting, and each block that it wraps."""
    blocks = {(name, b) for name, settings in plan.strategies.items() for b in settings.get("blocks", ())}
    blocks |= {(name, (key,)) for name, settings in plan.strategies.items() for key in settings}
    return {(train, part) for part in ("the step", *plan.strategies, *blocks)}
