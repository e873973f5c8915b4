"""Find each input's batch axis and the weights of the micro-batches, or why the batch must stay whole."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations, count, islice, product
from typing import Any

import numpy
import torch
from torch import Tensor

from leanstep.analysis.dry_run import DryRuns
from leanstep.analysis.profile import ForwardProfile
from leanstep.analysis.row_trace import RowTrace
from leanstep.analysis.tags import Mixed, Rows, Tag, Total
from leanstep.core import trees
from leanstep.core.errors import TraceTooLongError, UsageError
from leanstep.core.faults import tolerate
from leanstep.core.reasons import Code
from leanstep.runtime.normalisers import SUMS, Count, NormaliserCapture, Site
from leanstep.runtime.splitting import Axes, Divisor, Split
from leanstep.runtime.workload import Workload

_MOST_GUESSES = 10
_FEWEST_ROWS = 13


@dataclass(frozen=True)
class Unsplittable:
    reason: str
    guess: Split | None = None  # runs, but does not give the same result
    code: Code = Code.OTHER


def find_split(workload: Workload, dry_run: DryRuns, profile: ForwardProfile) -> Split | Unsplittable:
    found = (_with_splitter if workload.split_batch else _by_axes)(workload, dry_run, profile)
    if isinstance(found, Unsplittable):
        return found
    changed = sorted({*profile.buffers_changed, *profile.accumulating})
    if changed:
        return Unsplittable(
            f"{changed[0]} changes in each forward pass, so micro-batches would change it several times",
            found,
        )
    if profile.hooked:
        return Unsplittable(
            "a parameter has a gradient hook, which would see each micro-batch on its own", found
        )
    if profile.has_own_backward:
        return Unsplittable(
            "loss_fn runs a backward pass of its own, which micro-batches cannot weight", found
        )
    if profile.draws_outside_torch:
        return Unsplittable(
            "the step draws from Python's or NumPy's generator, perhaps once for the whole batch", found
        )
    return found


def _by_axes(workload: Workload, dry_run: DryRuns, profile: ForwardProfile) -> Split | Unsplittable:
    leaves = trees.leaves(workload.batch)
    for path, leaf in leaves.items():
        if not isinstance(leaf, Tensor) and trees.tensors_in(leaf):
            return Unsplittable(
                f"{trees.describe(path)} is a {type(leaf).__name__}, which only your split_batch can split"
            )
    failures = []
    for axes in islice(guess_axes(workload.batch), _MOST_GUESSES):
        found = _trace(workload, dry_run, Split(axes), _prime_from(_FEWEST_ROWS, profile))
        size = Split(axes).rows(workload.batch)
        if isinstance(found, Split) and size > _FEWEST_ROWS and profile.simulated:
            # Some code treats a large batch differently: it takes the first 256 rows, or works in chunks.
            large = _trace(workload, dry_run, Split(axes), _prime_from(size, profile))
            if isinstance(large, Split):
                same = (large.divisors, large.has_constant) == (found.divisors, found.has_constant)
                found = replace(
                    found, doubt=found.doubt or large.doubt, branches=found.branches | large.branches
                )
                found = (
                    found if same else Unsplittable("the loss has other terms at other batch sizes", found)
                )
            elif large.guess is not None:
                found = large
        if isinstance(found, Split):
            return found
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


def _prime_from(start: int, profile: ForwardProfile) -> int:
    """One that divides no size in the step."""
    primes = (n for n in count(start) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return next(prime for prime in primes if all(size % prime for size in profile.dimensions if size))


def guess_axes(batch: Any, *, single_row: bool = False) -> Iterator[Axes]:
    """Ways to read the batch, likeliest first."""
    leaves = trees.leaves(batch)
    tensors = {
        p: t for p, t in leaves.items() if isinstance(t, Tensor) and t.dim() and t.layout == torch.strided
    }
    if tensors and all(len(tensor) == 1 for tensor in tensors.values()):
        if single_row:
            yield dict.fromkeys(tensors, 0)
        return
    shared = Counter(size for tensor in tensors.values() for size in dict.fromkeys(tensor.shape[:2]))
    shared.update(len(items) for items in _lists(batch).values() if not tensors)
    later: list[Axes] = []
    for rows in [size for size, _ in shared.most_common(3) if size > 1]:
        lists = {path: 0 for path, items in _lists(batch).items() if len(items) == rows}
        choices = {
            path: [axis for axis, size in enumerate(tensor.shape[:3]) if size == rows]
            for path, tensor in tensors.items()
            if rows in tensor.shape[:3] and not any(path[: len(outer)] == outer for outer in lists)
        }
        first, second = ({p: axes[min(i, len(axes) - 1)] for p, axes in choices.items()} for i in (0, 1))
        likely = [first | lists] + ([second | lists] if second != first else [])
        yield from likely
        # An input may have as many rows as the batch by coincidence.
        for left_out in (*combinations(likely[0], 1), *combinations(likely[0], 2)):
            later.append({path: axis for path, axis in likely[0].items() if path not in left_out})
        mixed = (dict(zip(choices, axes, strict=True)) | lists for axes in product(*choices.values()))
        later += [axes for axes in islice(mixed, 8) if axes not in likely]
    yield from filter(None, later)


def _lists(node: Any, path: trees.Path = ()) -> dict[trees.Path, Any]:
    """Lists that may hold one item per row. A batch that is itself a list of tensors holds fields."""
    parts = trees.children(node)
    if parts is None:
        return {}
    alike = len({type(part) for part in parts.values()}) == 1
    if type(node) in (list, tuple) and alike and (path or not isinstance(node[0], Tensor)):
        return {path: node}
    return {p: items for key, part in parts.items() for p, items in _lists(part, (*path, key)).items()}


def _trace(workload: Workload, dry_run: DryRuns, split: Split, rows: int) -> Split | Unsplittable:
    size = split.rows(workload.batch)
    trace = RowTrace(rows)
    try:
        with dry_run(workload.batch) as run:
            batch = split.take(run.batch, [row % size for row in range(rows)])
            for path, leaf in trees.leaves(batch).items():
                if (
                    isinstance(leaf, Tensor)
                    and path not in split.axes
                    and any(path[: len(p)] == p for p in split.axes)
                ):
                    trace.set_tag(
                        leaf, Mixed(f"{trees.describe(path[:-1])} is handled row by row", certain=False)
                    )
            with torch.enable_grad(), trace:
                loss, outputs = run.passes.forward(batch, trace.sites)
            tag = trace.verdict(loss)
            found = trees.leaves(
                outputs, stop=lambda _, node: isinstance(node, list | tuple) and len(node) == rows
            )
            parts = {path: (leaf, trace.tag_of(leaf)) for path, leaf in found.items()}
    except TraceTooLongError:
        raise
    except Exception as error:
        tolerate(error, "Tracing another number of rows")
        detail = str(error).strip().partition("\n")[0][:120]
        return Unsplittable(f"the loss fails on another number of rows ({type(error).__name__}: {detail})")
    split = replace(split, draws_random=trace.draws_random, branches=frozenset(trace.branches))
    rules: dict[trees.Path, int | Divisor] = {}
    unjoinable = ""
    for path, (leaf, leaf_tag) in parts.items():
        if isinstance(leaf, int | float) and not isinstance(leaf, bool):
            leaf_tag = trace.read.get(leaf) or _number_tag(leaf, rows, bool(trace.read))
        elif isinstance(leaf, numpy.ndarray | numpy.generic):
            leaf_tag = Mixed("computed by NumPy")
        if (rule := _joining_rule(leaf, leaf_tag, rows)) is not None:
            rules[path] = rule
        elif leaf_tag is not None:
            unjoinable = f"{trees.describe(path, 'outputs')} cannot be put together from pieces"
    split = replace(split, outputs=rules)
    if isinstance(tag, Mixed):
        return Unsplittable(tag.reason, split, tag.code)
    if not isinstance(tag, Total) or not tag.divisors:
        return Unsplittable("the loss is no sum or mean over rows", split)
    for path, items in _lists(workload.batch).items() if trace.divides_by_size else ():
        if path in split.axes and isinstance(items[0], int | float):
            return Unsplittable(
                f"the loss may divide by a sum of {trees.describe(path)}, taken in Python", split
            )
    if "nothing" in tag.divisors and (len(tag.divisors) > 1 or tag.constant):
        return Unsplittable(
            "the loss adds a sum over rows to a term of another kind, so no one weight suits a piece", split
        )
    divisors = tuple(sorted(tag.divisors, key=repr))
    split = replace(split, divisors=divisors, has_constant=tag.constant, doubt=tag.doubt)
    return Unsplittable(unjoinable, split) if unjoinable else split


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


class _Reductions(NormaliserCapture):
    def __init__(self) -> None:
        super().__init__(None)
        self.means: list[Site] = []
        self.tallies: list[Site] = []

    def keep(self, site: Site, func: Any, args: Any, kwargs: dict[str, Any], result: Tensor) -> None:
        if func in SUMS and not result.requires_grad:
            self.tallies.append(site)
        elif func not in SUMS and result.requires_grad and kwargs.get("reduction") != "sum":
            self.means.append(site)


def _with_splitter(workload: Workload, dry_run: DryRuns, profile: ForwardProfile) -> Split | Unsplittable:
    """There is no axis to follow, so the weights are a guess from the loss, which the probe must confirm."""
    split = Split(
        {}, splitter=workload.split_batch, doubt="the batch is split by your split_batch", draws_random=True
    )
    micro_batches = split.parts(workload.batch, 2)
    if len(micro_batches) < 2:
        return Unsplittable("split_batch gave one micro-batch when asked for two")
    reductions = _Reductions()
    try:
        with dry_run(micro_batches[0]) as run, torch.enable_grad(), profile.sparing():
            _, outputs = run.passes.forward(run.batch, reductions)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"loss_fn fails on a micro-batch from split_batch: {type(error).__name__}: {error}"
        ) from error
    sites = reductions.means or reductions.tallies[-1:]
    divisors: tuple[Divisor, ...] = tuple(map(Count, sites)) or ("nothing",)
    rules: dict[trees.Path, int | Divisor] = {
        path: 0 if leaf.dim() else divisors[0]
        for path, leaf in trees.leaves(outputs).items()
        if isinstance(leaf, Tensor)
    }
    return replace(split, divisors=divisors, outputs=rules)
