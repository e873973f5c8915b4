"""How the peak grows with the batch, and the largest batch that fits."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from leanstep.analysis.splits import guess_axes
from leanstep.core.figures import BatchScaling
from leanstep.core.plans import Plan
from leanstep.core.resources import Resource
from leanstep.planner.decision import Decision
from leanstep.planner.planner import Planner
from leanstep.planner.predictor import Outcome
from leanstep.planner.search import NEVER
from leanstep.runtime.splitting import Split
from leanstep.strategies.base import Declined
from leanstep.strategies.registry import STRATEGIES, claimant, without
from leanstep.tracing.context import with_rows

_LARGEST_FACTOR = 4096  # times the batch; beyond it no limit is reported
_FACTOR_WITH_LOOP = 4
_MOST_TRACES = 4
_FILL = 0.94  # of the budget: the rest is for the margin and the allocator's gaps
_FOR_ACTIVATIONS = [
    name
    for name, kind in STRATEGIES.items()
    if (kind.lowers & {"activations", "logits", "pairs"} or Resource.PRECISION in kind.claims)
    and not (kind.uses_host or Resource.BATCH in kind.claims)
]
_SPLIT = claimant(Resource.BATCH)


def batch_scaling(planner: Planner, decision: Decision) -> BatchScaling | None:
    """Find the largest batches by estimates. Every size that is reported has been traced."""
    analysis, room = planner.predictor.analysis, decision.limits.room
    if planner.predictor.context.source != "predicted":
        return None
    found = analysis.split if isinstance(analysis.split, Split) else analysis.split.guess
    axes = (
        found.axes
        if found and found.axes
        else next(guess_axes(analysis.workload.batch, single_row=True), None)
    )
    if not axes:
        return None
    split = Split(axes)
    rows, base = split.rows(analysis.workload.batch), planner.base

    # Where Python goes through the rows, a trace grows with them.
    is_looping = found is not None and found.has_loop
    factor = _FACTOR_WITH_LOOP if is_looping else _LARGEST_FACTOR

    def largest(plan: Plan, expandable: bool) -> int | None:
        def trace(size: int) -> Outcome:
            if size == rows:
                return planner.predictor.outcome(plan)
            return planner.predictor.variant(plan, batch=with_rows(analysis.workload.batch, axes, size))

        fits = partial(planner.fits, room=room, expandable=expandable)
        return _largest(trace, partial(peak_at, plan), fits, room, rows * factor)

    def peak_at(plan: Plan, size: int) -> int:
        if planner.estimator.is_usable:
            return planner.estimator.scaled(plan, size / rows).peak
        return traced_peak(plan, size)

    @cache
    def traced_peak(plan: Plan, size: int) -> int:
        """On a line through the traces of this batch and of one twice as large."""
        if size == rows:
            return planner.predictor.outcome(plan).peak
        if size == 2 * rows:
            return planner.predictor.variant(plan, batch=with_rows(analysis.workload.batch, axes, size)).peak
        own = traced_peak(plan, rows)
        return own + min(traced_peak(plan, 2 * rows) - own, own) * (size - rows) // rows

    own, double = peak_at(base, rows), peak_at(base, 2 * rows)
    if NEVER in (own, double):
        return None
    # The peak may sit in another phase at other sizes, so the line is anchored at this one.
    per_row = min(max(0, double - own), own) // rows
    scaling = BatchScaling(rows, own - per_row * rows, per_row, largest(base, expandable=False))
    splits = decision.declined.get(_SPLIT) or planner.offer(_SPLIT)
    if decision.fits and not isinstance(splits, Declined):
        return scaling  # micro-batches take any batch whose inputs the device can hold
    most = largest(_strongest(planner, decision), expandable=True)
    return replace(
        scaling, largest_with_strategies=None if most is None else max(most, scaling.largest_plain or 0)
    )


def _strongest(planner: Planner, decision: Decision) -> Plan:
    """The chosen plan, with everything that lowers what grows with the batch."""
    plan = strongest = without(decision.plan, Resource.ALLOCATOR)
    for name in _FOR_ACTIVATIONS if decision.fits else ():
        offer = decision.declined.get(name) or planner.offer(name)
        if not isinstance(offer, Declined):
            strongest = strongest.using(name, offer[0][-1])
    return min(strongest, plan, key=lambda trial: planner.estimator.outcome(trial).peak)


def _largest(
    trace: Callable[[int], Outcome],
    estimate: Callable[[int], int],
    fits: Callable[[Outcome], bool],
    room: int,
    most: int,
) -> int | None:
    """The largest size that a trace shows to fit, which may be 0. None if no limit is in sight."""
    high, target = most, _FILL * room
    for _ in range(_MOST_TRACES):
        size = max(1, bisect_right(range(1, high + 1), target, key=estimate))
        outcome = trace(size)
        if fits(outcome):
            return None if size == most else size
        if size == 1:
            return 0
        high = size - 1
        target = min(target, estimate(size)) * (
            0.5 if outcome.error else _FILL * min(1.0, room / outcome.peak)
        )
    return int(fits(trace(1)))
