"""Find each input's batch axis and the weights of the micro-batches, or why the batch must stay whole."""

import math
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Any

import numpy
import torch
from torch import Tensor

from leanstep import _torch
from leanstep.analysis.axes import axes_of_parts, guess_axes, lists_in
from leanstep.analysis.branches import Altered, with_branches
from leanstep.analysis.dry_run import DryRun, DryRuns
from leanstep.analysis.own_gradients import objection_to
from leanstep.analysis.profile import ForwardProfile
from leanstep.analysis.readings import Readings
from leanstep.analysis.reductions import Reductions
from leanstep.analysis.row_trace import RowTrace, UsersCall, UsersCalls
from leanstep.analysis.state import StateChanges, StateWatch, changes_each_pass
from leanstep.analysis.statistics import StatisticsFinder
from leanstep.analysis.tags import Mixed, Picked, Rows, Tag, Total
from leanstep.core import trees
from leanstep.core.errors import TraceTooLongError, UsageError
from leanstep.core.faults import tolerate
from leanstep.core.frames import Line, where
from leanstep.core.reasons import Code
from leanstep.runtime.bytecode import is_users
from leanstep.runtime.normalisers import Count
from leanstep.runtime.splitting import Axes, Divisor, Split
from leanstep.runtime.statistics import inputs_of
from leanstep.runtime.workload import Workload

__all__ = ["Unsplittable", "find_split", "guess_axes"]

_Parts = dict[trees.Path, tuple[Any, Tag | None]]
_MOST_GUESSES = 10
_FEWEST_ROWS = 13
_NO_ROWS = 2**61 - 1  # a prime that divides no size


@dataclass(frozen=True)
class Unsplittable:
    reason: str
    guess: Split | None = None  # runs, but does not give the same result
    code: Code = Code.OTHER
    has_statistics: bool = False  # of the inputs alone, which could be taken before the split


def find_split(
    workload: Workload, dry_run: DryRuns, profile: ForwardProfile, *, is_alone: bool = True
) -> Split | Unsplittable:
    """Unless the process `is_alone`, it has only a part of the batch."""
    if workload.split_batch:
        found = _with_splitter(workload, dry_run, profile)
    else:
        found = _by_axes(workload, dry_run, profile, is_alone=is_alone)
    if isinstance(found, Unsplittable):
        return found
    if profile.buffers_changed:
        return Unsplittable(changes_each_pass(min(profile.buffers_changed)), found)
    if profile.has_backward_hooks:
        return Unsplittable("a gradient hook would see each micro-batch on its own", found)
    if profile.has_own_backward:
        return Unsplittable(
            "loss_fn runs a backward pass of its own, which micro-batches cannot weight", found
        )
    if objection := found.objection_to(workload.batch):
        return Unsplittable(objection, found)
    if profile.reseeds:
        return Unsplittable("the step sets a seed, so each micro-batch would get the same draws", found)
    if profile.draws_outside_torch:
        return Unsplittable(
            "the step draws from Python's or NumPy's generator, perhaps once for the whole batch", found
        )
    return found


def _by_axes(
    workload: Workload, dry_run: DryRuns, profile: ForwardProfile, *, is_alone: bool
) -> Split | Unsplittable:
    leaves = trees.leaves(workload.batch)
    for path, leaf in leaves.items():
        if not isinstance(leaf, Tensor) and trees.tensors_in(leaf):
            return Unsplittable(
                f"{trees.describe(path)} is a {type(leaf).__name__}, which only your split_batch can split"
            )
    failures = []
    for axes in islice(guess_axes(workload.batch, bytes_along=profile.bytes_along), _MOST_GUESSES):
        found, state = _along(axes, workload, dry_run, profile)
        if isinstance(found, Unsplittable) and found.has_statistics and is_alone:
            other, state = _along(axes, workload, dry_run, profile, hides_statistics=True)
            if isinstance(other, Unsplittable):
                found = replace(found, reason=other.reason, code=other.code)
            elif not (other.branches or other.reads_values):  # another way may have other statistics
                found = other
        if isinstance(found, Split):
            return _with_state(found, state)
        failures.append(found)
        if found.code is Code.BATCH_NORM:
            break
    array = next((path for path, leaf in leaves.items() if isinstance(leaf, numpy.ndarray)), None)
    if array is not None and not (trees.tensors_in(workload.batch) and any(f.guess for f in failures)):
        return Unsplittable(
            f"only tensors are split, and {trees.describe(array)} is a NumPy array: convert it"
        )
    if not failures:
        return Unsplittable("the batch has one row")
    return next((failure for failure in failures if failure.guess), failures[0])


def _along(
    axes: Axes,
    workload: Workload,
    dry_run: DryRuns,
    profile: ForwardProfile,
    *,
    hides_statistics: bool = False,
) -> tuple[Split | Unsplittable, StateChanges]:
    tracer = _Tracer(workload, dry_run, Split(axes), _prime_from(_FEWEST_ROWS, profile), hides_statistics)
    small, size = tracer.prove(watches_state=True), Split(axes).rows(workload.batch)
    found = small.found
    most = size if profile.simulated else 0  # real tensors of that size may not fit
    if isinstance(found, Split) and (most > _FEWEST_ROWS or small.reads_size):
        rows = _prime_from(max(most, tracer.rows + 1), profile)
        found = _at_both_sizes(
            found, small, replace(tracer, split=replace(found, doubt=""), rows=rows).prove()
        )
    if isinstance(found, Split) and small.reads_size and _takes_one_path(found):
        same = (rows for rows in (1, 2) if rows >= found.fewest_rows and tracer.calls_at(rows) == small.calls)
        found = replace(found, fewest_rows=next(same, tracer.rows))
    return found, small.state


def _at_both_sizes(split: Split, small: "_Traced", large: "_Traced") -> Split | Unsplittable:
    """Some code treats a large batch differently: it takes the first 256 rows, or works in chunks."""
    if isinstance(large.found, Unsplittable):
        return split if large.found.guess is None else large.found
    found = replace(large.found, doubt=split.doubt or large.found.doubt, outputs=split.outputs)
    if (found.divisors, found.has_constant) != (split.divisors, split.has_constant):
        return Unsplittable("the loss has other terms at other batch sizes", split)
    theirs = large.readings.numbers()
    for line, numbers in small.readings.numbers().items():
        if theirs.get(line, numbers) != numbers and not (found.branches or found.doubt):
            return Unsplittable(f"a number {where(line)} depends on the size of the batch", found)
    if (others := small.calls ^ large.calls) and _takes_one_path(found):
        line = min(((code, number) for _, code, number in others), key=where)
        return Unsplittable(f"the code {where(line)} runs only for some sizes of the batch", found)
    return found


def _takes_one_path(split: Split) -> bool:
    """Whether the values in the batch have no say in which code runs."""
    return not (split.branches or split.doubt)


def _with_state(split: Split, state: StateChanges) -> Split | Unsplittable:
    if state.obstacle:
        return Unsplittable(state.obstacle, split)
    return replace(split, rebinds=state.rebinds, logs=state.logs)


def _prime_from(start: int, profile: ForwardProfile) -> int:
    """One that divides no size in the step."""
    primes = (n for n in count(start) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return next(prime for prime in primes if all(size % prime for size in profile.dimensions if size))


@dataclass(frozen=True)
class _Traced:
    found: Split | Unsplittable
    readings: Readings
    state: StateChanges = field(default_factory=StateChanges)
    calls: frozenset[UsersCall] = frozenset()
    reads_size: bool = False


@dataclass(frozen=True)
class _Tracer:
    """Traces one reading of the batch, at one number of rows."""

    workload: Workload
    dry_run: DryRuns
    split: Split
    rows: int
    hides_statistics: bool = False

    def prove(self, *, watches_state: bool = False) -> _Traced:
        """Trace it, and then again for each value that Python reads."""
        traced = self._trace(watches_state=watches_state)
        if isinstance(traced.found, Unsplittable):
            return traced
        found = with_branches(traced.found, traced.readings, self._altered)
        if isinstance(found, str):
            return replace(traced, found=Unsplittable(found, traced.found))
        return replace(traced, found=found)

    def _altered(self, lines: Collection[tuple[Line, int]]) -> Altered:
        traced = self._trace(lines)
        if isinstance(traced.found, Split):
            return Altered(traced.readings, split=traced.found)
        return Altered(traced.readings, raised=traced.found.guess is None)

    def _trace(self, altered: Collection[tuple[Line, int]] = (), *, watches_state: bool = False) -> _Traced:
        split, rows = self.split, self.rows
        has_lists = not lists_in(self.workload.batch).keys().isdisjoint(split.axes)
        trace, state = RowTrace(rows, altered, has_lists=has_lists), StateChanges()
        try:
            # A wrong guess of the axes may make torch warn about shapes.
            with self.dry_run(self.workload.batch) as run, warnings.catch_warnings(action="ignore"):
                watch = StateWatch(run.workload.reach) if watches_state else None
                tag, parts = self._pass(run, trace)

                def again() -> RowTrace:
                    self._pass(run, second := RowTrace(rows, has_lists=has_lists))
                    return second

                if watch is not None and isinstance(tag, Total):
                    state = watch.judge(trace, again)
        except TraceTooLongError:
            raise
        except Exception as error:
            tolerate(error, "Tracing another number of rows")
            detail = str(error).strip().partition("\n")[0][:120]
            reason = f"the loss fails on another number of rows ({type(error).__name__}: {detail})"
            return _Traced(Unsplittable(reason), trace.readings)
        found, calls = self._judge(trace, tag, parts), trace.sites
        return _Traced(found, trace.readings, state, frozenset(calls.made), calls.reads_size)

    def calls_at(self, rows: int) -> set[UsersCall] | None:
        """What the user's code calls for so few rows. None if it fails on them."""
        try:
            with self.dry_run(self.workload.batch) as run, torch.enable_grad():
                run.passes.forward(self.split.take(run.batch, slice(rows)), calls := UsersCalls())
        except Exception as error:
            tolerate(error, "A pass over few rows")
            return None
        return calls.made

    def _pass(self, run: DryRun, trace: RowTrace) -> tuple[Tag | None, _Parts]:
        """Return the tag of the loss, and each output with its own."""
        axes, rows, size = self.split.axes, self.rows, self.split.rows(run.batch)
        batch = self.split.take(run.batch, [row % size for row in range(rows)])

        def tagged(path: trees.Path, leaf: Any) -> Any:
            outer = next((own for own in axes if path[: len(own)] == own != path), None)
            if isinstance(leaf, Tensor) and outer is not None:
                reason = f"{trees.describe(outer)} is handled row by row"
                trace.set_tag(leaf := leaf.clone(), Picked(reason, rows=frozenset({path[len(outer)]})))
            return leaf

        batch = trees.map_leaves(tagged, batch)
        inputs = inputs_of(batch, run.batch, axes)
        trace.sites.beneath = StatisticsFinder(trace, inputs, hides=self.hides_statistics)
        with torch.enable_grad(), trace:
            loss, outputs = run.passes.forward(batch, trace.sites)
        nodes = [node for node, kind in _torch.custom_nodes(loss) if is_users(kind.__module__)]
        trace.obstacles += filter(None, (objection_to(node, rows, loss.device) for node in nodes))
        found = trees.leaves(
            outputs, stop=lambda _, node: isinstance(node, list | tuple) and len(node) == rows
        )
        return trace.verdict(loss), {path: (leaf, trace.tag_of(leaf)) for path, leaf in found.items()}

    def _judge(self, trace: RowTrace, tag: Tag | None, parts: _Parts) -> Split | Unsplittable:
        assert isinstance(trace.sites.beneath, StatisticsFinder)
        found, statistics = self._judge_sums(trace, tag, parts), trace.sites.beneath.found()
        if isinstance(found, Unsplittable):
            return replace(
                found, has_statistics=bool(statistics.visits) and found.code is not Code.BATCH_NORM
            )
        return replace(found, statistics=statistics) if self.hides_statistics else found

    def _judge_sums(self, trace: RowTrace, tag: Tag | None, parts: _Parts) -> Split | Unsplittable:
        rules, unjoinable = _joining_rules(parts, trace.readings, self.rows)
        split = replace(
            self.split,
            draws_random=trace.draws_random,
            outputs=rules,
            fewest_rows=1 + trace.needs_two_rows,
            has_loop=trace.loops.has_loop,
        )
        if isinstance(tag, Mixed):
            return Unsplittable(tag.reason, split, tag.code if tag.certain else Code.NOT_UNDERSTOOD)
        if not isinstance(tag, Total) or not tag.divisors:
            return Unsplittable("the loss is no sum or mean over rows", split, Code.NOT_UNDERSTOOD)
        for path, items in lists_in(self.workload.batch).items() if trace.divides_by_size else ():
            if path in split.axes and isinstance(items[0], int | float):
                reason = f"the loss may divide by a sum of {trees.describe(path)}, taken in Python"
                return Unsplittable(reason, split, Code.NOT_UNDERSTOOD)
        if "nothing" in tag.divisors and (len(tag.divisors) > 1 or tag.constant):
            reason = "the loss adds a sum over rows to a term of another kind, so no one weight suits both"
            return Unsplittable(reason, split)
        divisors = tuple(sorted(tag.divisors, key=repr))
        split = replace(split, divisors=divisors, has_constant=tag.constant, doubt=tag.doubt)
        return Unsplittable(unjoinable, split) if unjoinable else split


def _joining_rules(
    parts: _Parts, readings: Readings, rows: int
) -> tuple[dict[trees.Path, int | Divisor], str]:
    """How to join each output, and why one cannot be joined."""
    rules: dict[trees.Path, int | Divisor] = {}
    unjoinable = ""
    for path, (leaf, tag) in parts.items():
        if isinstance(leaf, int | float) and not isinstance(leaf, bool):
            tag = readings.tags.get(leaf) or _number_tag(leaf, rows, bool(readings.tags))
        elif isinstance(leaf, numpy.ndarray | numpy.generic):
            tag = Mixed("computed by NumPy")
        if (rule := _joining_rule(leaf, tag, rows)) is not None:
            rules[path] = rule
        elif tag is not None:
            unjoinable = f"{trees.describe(path, 'outputs')} cannot be put together from micro-batches"
    return rules, unjoinable


def _number_tag(number: float, rows: int, any_read: bool) -> Tag | None:
    """A Python number among the outputs, which no operator made."""
    if isinstance(number, int) and number and number % rows == 0:
        return Total(frozenset({"nothing"}))
    return Mixed("computed in Python") if any_read else None


def _joining_rule(leaf: Any, tag: Tag | None, rows: int) -> int | Divisor | None:
    if isinstance(leaf, list | tuple):
        return 0
    if isinstance(leaf, numpy.ndarray) and rows in leaf.shape:
        return leaf.shape.index(rows)
    if isinstance(tag, Rows) and isinstance(leaf, Tensor) and not tag.positions:
        in_order = tag.ragged or leaf.size(tag.axis) == (tag.run or 1) * rows
        return tag.axis if in_order else None
    if isinstance(tag, Total) and tag.divisors:
        if "nothing" in tag.divisors:
            return "nothing" if len(tag.divisors) == 1 and not tag.constant else None
        return max(tag.divisors, key=lambda divisor: (isinstance(divisor, Count), repr(divisor)))
    return None


def _with_splitter(workload: Workload, dry_run: DryRuns, profile: ForwardProfile) -> Split | Unsplittable:
    """Unless it only cuts rows there is no axis to follow, and the weights are a guess for the probe."""
    split = Split(
        {}, splitter=workload.split_batch, doubt="the batch is split by your split_batch", draws_random=True
    )
    micro_batches, objection = split.parts(workload.batch, 2), ""
    if len(micro_batches) < 2:
        return Unsplittable("split_batch gave one micro-batch when asked for two")
    if axes := axes_of_parts(workload.batch, micro_batches):
        traced, state = _along(axes, workload, dry_run, profile)
        if isinstance(traced, Split):
            return _with_state(replace(traced, splitter=split.splitter, doubt=split.doubt), state)
        if traced.guess and traced.code is not Code.NOT_UNDERSTOOD:
            objection = traced.reason
    reductions = Reductions()
    try:
        with dry_run(micro_batches[0]) as run, torch.enable_grad(), profile.sparing():
            watch = StateWatch(run.workload.reach)
            first, outputs = _tainted(run, reductions)
            state = watch.judge(first, lambda: _tainted(run, Reductions())[0])
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"loss_fn fails on a micro-batch from split_batch: {type(error).__name__}: {error}"
        ) from error
    divisors, objection = reductions.divisors(), objection or reductions.objection
    rules: dict[trees.Path, int | Divisor] = {
        path: 0 if leaf.dim() else divisors[0]
        for path, leaf in trees.leaves(outputs).items()
        if isinstance(leaf, Tensor)
    }
    split = replace(split, divisors=divisors, outputs=rules)
    return Unsplittable(objection, split) if objection else _with_state(split, state)


def _tainted(run: DryRun, reductions: Reductions) -> tuple[RowTrace, Any]:
    """Run a pass in which all that comes from the batch has a tag. Returns its trace and its outputs."""
    trace = RowTrace(_NO_ROWS)
    for tensor in trees.tensors_in(run.batch):
        trace.set_tag(tensor, Mixed("comes from the batch"))
    with trace:
        return trace, run.passes.forward(run.batch, reductions)[1]
