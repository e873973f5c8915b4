"""How the peak grows with the batch, and the largest batch that fits."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from leanstep.analysis.splits import guess_axes
from leanstep.core import trees
from leanstep.core.figures import BatchScaling
from leanstep.core.plans import Plan
from leanstep.core.resources import Resource
from leanstep.planner.planner import Decision, Planner
from leanstep.planner.predictor import Outcome
from leanstep.runtime.splitting import Axes, Split
from leanstep.strategies.base import Declined
from leanstep.strategies.registry import STRATEGIES, claimant, without
from leanstep.tracing.context import resized

_LARGEST_FACTOR = 4096  # times the batch; beyond it no limit is reported
_MOST_TRACES = 4
_FOR_ACTIVATIONS = [
    name
    for name, kind in STRATEGIES.items()
    if (kind.lowers & {"activations", "logits", "pairs"} or Resource.PRECISION in kind.claims)
    and not (kind.uses_host or Resource.BATCH in kind.claims)
]
_SPLIT = claimant(Resource.BATCH)


def batch_scaling(planner: Planner, decision: Decision) -> BatchScaling | None:
    """Every size reported was traced: a line through small batches can be far off."""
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

    def sized(plan: Plan) -> Callable[[int], Outcome]:
        def outcome(size: int) -> Outcome:
            if size == rows:
                return planner.predictor.outcome(plan)
            return planner.predictor.variant(plan, batch=_with_rows(analysis.workload.batch, axes, size))

        return outcome

    plain = sized(base)
    own, double = plain(rows), plain(2 * rows)
    if own.error or double.error:
        return None
    per_row = max(0, double.peak - own.peak) // rows
    # The peak may sit in another phase at other sizes, so the line is anchored at this one.
    per_row = min(per_row, own.peak // rows)
    known = {rows: own, 2 * rows: double}
    largest = _largest(
        plain, known, lambda outcome: planner.fits(outcome, room, expandable=False), room, rows
    )
    scaling = BatchScaling(rows, own.peak - per_row * rows, per_row, largest)
    splits = decision.declined.get(_SPLIT) or planner.offer(_SPLIT)
    if decision.fits and not isinstance(splits, Declined):
        return scaling  # micro-batches take any batch whose inputs the device can hold
    strongest = _strongest(planner, decision)
    lean = sized(strongest)
    most = _largest(lean, {rows: lean(rows)}, lambda outcome: planner.fits(outcome, room), room, rows)
    return replace(scaling, largest_with_strategies=None if most is None else max(most, largest or 0))


def _with_rows(batch: Any, axes: Axes, size: int) -> Any:
    def change(path: trees.Path, leaf: Any) -> Any:
        if path not in axes:
            return leaf
        if isinstance(leaf, Tensor):
            return resized(leaf, axes[path], size)
        return type(leaf)(leaf[row % len(leaf)] for row in range(size))

    return trees.map_leaves(change, batch, stop=lambda path, _: path in axes)


def _strongest(planner: Planner, decision: Decision) -> Plan:
    """The chosen plan, with everything that lowers what grows with the batch."""
    plan = strongest = without(decision.plan, Resource.ALLOCATOR)
    for name in _FOR_ACTIVATIONS if decision.fits else ():
        offer = decision.declined.get(name) or planner.offer(name)
        if not isinstance(offer, Declined):
            strongest = strongest.using(name, offer[0][-1])
    return min(strongest, plan, key=lambda trial: planner.predictor.outcome(trial).peak)


def _largest(
    at: Callable[[int], Outcome],
    known: dict[int, Outcome],
    fits: Callable[[Outcome], bool],
    room: int,
    rows: int,
) -> int | None:
    verdicts = {size: fits(outcome) for size, outcome in known.items()}
    for _ in range(_MOST_TRACES):
        low = max((size for size, fit in verdicts.items() if fit), default=0)
        high = min((size for size, fit in verdicts.items() if not fit and size > low), default=None)
        if high is not None and high - low <= max(1, low // 20):
            break
        if low >= rows * _LARGEST_FACTOR:
            return None
        traced = sorted((s for s in known if not known[s].error), key=lambda s: abs(known[s].peak - room))[:2]
        size = 2 * low if high is None else (low + high) // 2
        if len(traced) == 2:
            (first, near), (second, far) = ((s, known[s].peak) for s in traced)
            slope = (far - near) / (second - first)
            size = int(first + (0.96 * room - near) / slope) if slope > 0 else 1 if not low else 16 * low
        step = max(1, low // 20)
        size = max(low + step, min(size, rows * _LARGEST_FACTOR if high is None else high - step))
        known[size] = at(size)
        verdicts[size] = fits(known[size])
    return max((size for size, fit in verdicts.items() if fit), default=0)
