"""Split a batch into micro-batches, weight their losses, and join their outputs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.core import tracer, trees
from leanstep.core.errors import UsageError
from leanstep.core.faults import PlanViolation
from leanstep.core.frames import Line, where
from leanstep.core.resources import Resource
from leanstep.runtime.code_path import CodePath
from leanstep.runtime.generators import RandomState, global_generators
from leanstep.runtime.normalisers import Count, NormaliserCapture, Site
from leanstep.runtime.outputs import joined, unjoinable, weighted
from leanstep.runtime.statistics import Statistics, WholeBatchValues
from leanstep.runtime.workload import SplitBatch

Divisor = Literal["nothing", "rows"] | Count  # what a sum over rows is divided by
Axes = Mapping[trees.Path, int]
_STRATEGY = Resource.BATCH


@dataclass(frozen=True)
class Split:
    """How a batch can be split, and how its micro-batches add up."""

    axes: Axes  # each input's batch axis; inputs that have none are left out
    divisors: tuple[Divisor, ...] = ("rows",)  # one for each kind of term in the loss
    has_constant: bool = False  # the loss has a term that no row affects
    outputs: Mapping[trees.Path, int | Divisor] = field(default_factory=dict)  # an axis, or a divisor
    branches: frozenset[Line] = frozenset()  # the micro-batches must all go the same way at each
    splitter: SplitBatch | None = None
    doubt: str = ""  # why the trace alone does not prove that the split is exact
    inexact: str = ""  # why it is not exact, where the user has opted in
    draws_random: bool = field(default=False, compare=False)
    untraced: frozenset[tuple[Line, bool]] = frozenset()  # ways of a branch for which it is not proved
    reads_values: bool = False  # Python sees a value of the batch before the loss is complete
    read_counts: frozenset[tuple[Line, Count]] = frozenset()  # denominators that pass through Python
    rebinds: frozenset[str] = frozenset()  # attributes that each pass sets to the same tensor, made anew
    logs: str = ""  # a list or a loss that each pass leaves behind, and that no pass reads
    fewest_rows: int = 1  # of a micro-batch
    has_loop: bool = False  # Python goes through the rows one by one
    statistics: Statistics | None = None  # that are taken over the whole batch

    def rows(self, batch: Any) -> int:
        return next(self._lengths(batch), 1)

    def _lengths(self, batch: Any) -> Iterator[int]:
        for path, axis in self.axes.items():
            leaf = batch
            for key in path:
                leaf = (trees.children(leaf) or {})[key]
            yield leaf.size(axis) if isinstance(leaf, Tensor) else len(leaf)

    def sites(self) -> set[Site]:
        counts = (*self.divisors, *self.outputs.values(), *(count for _, count in self.read_counts))
        return {count.site for count in counts if isinstance(count, Count)}

    @property
    def needs_watching(self) -> bool:
        """Whether each micro-batch's counts or decisions must be read while it runs."""
        return bool(self.branches or self.sites() or self.statistics)

    def objection_to(self, batch: Any) -> str:
        """Gradients are corrected once a count is known, but only those of the weights."""
        if any(isinstance(divisor, Count) for divisor in self.divisors) and not self.inexact:
            for path, leaf in trees.leaves(batch).items():
                if isinstance(leaf, Tensor) and leaf.requires_grad:
                    return f"{trees.describe(path)} would get its gradient before the loss's count is known"
        return ""

    def take(self, batch: Any, rows: slice | Sequence[int]) -> Any:
        def part(path: trees.Path, leaf: Any) -> Any:
            if path not in self.axes:
                return leaf
            if isinstance(leaf, list | tuple):
                return leaf[rows] if isinstance(rows, slice) else type(leaf)(leaf[row] for row in rows)
            taken = leaf[(slice(None),) * self.axes.get(path, 0) + (rows,)]
            # The model may call `view` on it, as it could on the whole.
            return taken.contiguous() if isinstance(leaf, Tensor) and leaf.is_contiguous() else taken

        return trees.map_leaves(part, batch, stop=lambda path, _: path in self.axes)

    def parts(self, batch: Any, count: int) -> list[Any]:
        """At most `count` micro-batches, the largest first. Give each to `piece` when its turn comes."""
        if self.splitter is not None:
            random = RandomState(global_generators(torch.device("cpu")))  # the plain loop never calls it
            micro_batches = self.splitter(batch, count)
            random.restore()
            if isinstance(micro_batches, Tensor | Mapping) or not (
                micro_batches := list(micro_batches or ())
            ):
                raise UsageError("split_batch(batch, pieces) must return a list of smaller batches.")
            if self.axes and sum(map(self.rows, micro_batches)) != self.rows(batch):
                raise PlanViolation(_STRATEGY, "split_batch no longer cuts the batch into its rows")
            return micro_batches
        rows = self.rows(batch)
        if count > 1 and set(self._lengths(batch)) - {rows}:
            raise PlanViolation(_STRATEGY, "the inputs no longer have the same number of rows")
        count = max(1, min(count, rows // self.fewest_rows))
        size, longer = divmod(rows, count)
        starts = [index * size + min(index, longer) for index in range(count + 1)]
        return [slice(start, stop) for start, stop in pairwise(starts)]

    def micro_batch(self, batch: Any, part: Any) -> Any:
        return part if self.splitter is not None else self.take(batch, part)


class LossWeights:
    """The weights of one batch's micro-batches.

    The whole batch's denominator is known only at the last micro-batch, so earlier micro-batches are weighted
    against an estimate, and their gradients are corrected if it turns out wrong.
    """

    def __init__(self, split: Split, total_rows: int) -> None:
        self.split = split
        self._total_rows = total_rows
        self._lead = next((d for d in split.divisors if isinstance(d, Count)), split.divisors[0])
        self.count = self._lead if isinstance(self._lead, Count) else None  # that the loss divides by
        self._sites = split.sites()
        self._counted: list[dict[Any, float]] = []
        self._losses: list[Tensor] = []
        self._outputs: list[Any] = []
        self._tail: tuple[str, ...] | None = None
        self._reference = 0.0
        self._returned_early = False
        self._decisions: dict[Line, list[Any]] = {}
        self.values = WholeBatchValues(split.statistics) if split.statistics else None

    def watcher(self, path: CodePath | None = None) -> NormaliserCapture | None:
        if path is None and not self.split.needs_watching:
            return None
        divisions = [line for line, _ in self.split.read_counts]
        watcher = NormaliserCapture(self._sites, self.split.branches, divisions, path)
        watcher.beneath = self.values
        return watcher

    def add(
        self, loss: Tensor, outputs: Any, rows: int, watcher: NormaliserCapture | None, repeats: int = 1
    ) -> None:
        counts = watcher.counts if watcher is not None else {}
        self._returned_early = isinstance(self._lead, Count) and self._lead.site not in counts
        if tracer.simulated():
            counted = dict.fromkeys(self._sites, float(rows))
            tracer.note("sync" if self._sites else "host", 0)
        else:
            counted = {site: float(counts.get(site, 0)) for site in self._sites}
        self.add_counted(loss, outputs, rows, counted, repeats)
        if not tracer.simulated() and not self.split.inexact:
            self._check(loss, watcher)

    def add_counted(
        self, loss: Tensor, outputs: Any, rows: int, counted: dict[Any, float], repeats: int = 1
    ) -> None:
        self._counted += [{**counted, "rows": rows}] * repeats
        self._losses += [loss.detach()] * repeats
        self._outputs += [outputs, *(trees.map_tensors(Tensor.clone, outputs) for _ in range(repeats - 1))]

    def share_of(self, rows: int) -> float:
        """A micro-batch's weight, where the loss has no `count`."""
        return 1.0 if self._lead == "nothing" else rows / self._total_rows

    def _check(self, loss: Tensor, watcher: NormaliserCapture | None) -> None:
        if (path := unjoinable(self._outputs[0], self._outputs[-1], self.split.outputs)) is not None:
            raise PlanViolation(
                _STRATEGY, f"{trees.describe(path, 'outputs')} differs between the micro-batches"
            )
        if any(count < 0 for count in self._counted[-1].values()):
            raise PlanViolation(_STRATEGY, "the loss of a micro-batch divides by a negative sum")
        if self.is_empty():
            if loss.item() != 0 and not math.isnan(loss.item()):
                raise PlanViolation(_STRATEGY, "a micro-batch with nothing to count still has a loss")
            return
        if watcher is not None:
            self._check_readings(watcher)
        tail = _torch.scalar_tail(loss)
        if self.split.has_loop:
            tail = tuple(sorted({*tail, "AddBackward0"}))
        if self._tail not in (None, tail):
            raise PlanViolation(_STRATEGY, "the loss has other terms in some micro-batches than in the rest")
        self._tail = tail

    def _check_readings(self, watcher: NormaliserCapture) -> None:
        for line, taken in watcher.decisions.items():
            if self._decisions.setdefault(line, taken) != taken:
                raise PlanViolation(_STRATEGY, f"the micro-batches go different ways {where(line)}")
            if any((line, way) in self.split.untraced for way in taken):
                raise PlanViolation(
                    _STRATEGY, f"the step goes a way {where(line)} that needs the whole batch"
                )
        for line, count in self.split.read_counts:
            expected = count.denominator(self._counted[-1][count.site])
            if not any(math.isclose(number, expected, rel_tol=1e-6) for number in watcher.numbers[line]):
                raise PlanViolation(_STRATEGY, f"the loss no longer divides by its count {where(line)}")

    @property
    def tail(self) -> tuple[str, ...] | None:
        return self._tail

    def is_empty(self) -> bool:
        """Whether the latest micro-batch has nothing to count, so that its mean is 0/0."""
        if not isinstance(self._lead, Count) or self._counted[-1][self._lead.site]:
            return False
        return self._returned_early or not self._lead.denominator(0)

    def total(self) -> float:
        return sum(_counted(self._lead, counted) for counted in self._counted)

    def weigh(self, total: float | None) -> tuple[float, float]:
        """The latest micro-batch's weight, and the factor for the gradients so far.

        `total` is the count over the whole batch, once that is known.
        """
        if not isinstance(self._lead, Count):
            if self._lead == "nothing":
                return 1.0, 1.0
            reference = total or self._total_rows
            own = self._counted[-1]["rows"]
        else:
            own = 0.0 if self.is_empty() else self._lead.denominator(self._counted[-1][self._lead.site])
            if total is not None:
                reference = self._lead.denominator(total)
            elif own > self._reference:  # a weight above 1 could overflow in fp16
                reference = own * self._total_rows / self._counted[-1]["rows"]
            else:
                reference = self._reference
        correction = self._reference / reference if self._reference and reference else 1.0
        self._reference = reference
        return (own / reference if reference else 0.0), correction

    def check_weights(self) -> None:
        """One weight per micro-batch is right only if every term of the loss agrees on it."""
        if self.split.inexact:
            return
        lead = self._shares(self._lead)
        agree = all(
            abs(a - b) < 1e-6 for d in self.split.divisors for a, b in zip(lead, self._shares(d), strict=True)
        )
        if not agree or (self.split.has_constant and abs(sum(lead) - 1) > 1e-5):
            raise PlanViolation(_STRATEGY, "the loss has terms that divide by different counts")

    def _shares(self, divisor: Divisor, total: float | None = None) -> list[float]:
        if divisor == "nothing":
            return [1.0] * len(self._counted)
        counts = [_counted(divisor, counted) for counted in self._counted]
        total = total or sum(counts)
        if isinstance(divisor, Count):
            counts, total = [divisor.denominator(count) for count in counts], divisor.denominator(total)
        return [count / total for count in counts] if total else [0.0] * (len(counts) - 1) + [1.0]

    def loss(self, total: float) -> Tensor:
        return weighted(self._losses, self._shares(self._lead, total))

    def outputs(self) -> Any:
        return joined(self._outputs, self.split.outputs, self._shares)


def _counted(divisor: Divisor, counted: dict[Any, float]) -> float:
    return counted[divisor.site if isinstance(divisor, Count) else "rows"]
