"""How a batch is run: whole, or in weighted micro-batches. This is the only part that needs a closure."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from leanstep.core import tracer
from leanstep.core.faults import PlanViolation
from leanstep.core.resources import Resource
from leanstep.runtime.normalisers import Count
from leanstep.runtime.passes import Passes
from leanstep.runtime.split_guard import SplitGuard
from leanstep.runtime.splitting import LossWeights, Split
from leanstep.runtime.statistics import inputs_of


class Schedule(Protocol):
    def run(self, passes: Passes, batch: Any, *, train: bool) -> tuple[Tensor, Any]:
        """Leave the batch's gradients on the parameters, and return its loss and outputs."""


class WholeBatch:
    def run(self, passes: Passes, batch: Any, *, train: bool) -> tuple[Tensor, Any]:
        share = passes.hooks.reducer.share(weighted=False)
        with passes.paired():
            loss, outputs = passes.forward(batch)
            if train:
                passes.backward(loss, share, last=True)
        return _scaled(loss.detach(), share), outputs


class MicroBatches:
    """Weights each micro-batch, on every rank, so that the gradients add up to the joined batch's."""

    def __init__(
        self, split: Split, count: Callable[[Any], int] = lambda batch: 1, guard: SplitGuard | None = None
    ) -> None:
        self.split, self.count, self.guard = split, count, guard
        self.last_count = 0.0  # what the latest step's loss divided by
        self._loss_tail: tuple[str, ...] | None = None
        self._reference = 0.0  # what the ranks' mixed gradients so far have been divided by

    def run(self, passes: Passes, batch: Any, *, train: bool) -> tuple[Tensor, Any]:
        split, count, reducer = self.split, self.count(batch), passes.hooks.reducer
        guard = None if tracer.simulated() else self.guard
        if count == 1 and reducer.count == 1:
            if guard is not None:
                guard.skip()
            return WholeBatch().run(passes, batch, train=train)
        parts, share, total = split.parts(batch, count), reducer.share(weighted=True), None
        self._keep_pace(passes, batch, parts, train)
        weights = LossWeights(split, split.rows(batch) if split.axes else len(parts))
        order = _order(len(parts), passes)
        if guard is not None:
            if objection := split.objection_to(batch):
                raise PlanViolation(Resource.BATCH, objection)
            guard.begin(passes)
        for index, repeats in order:
            last = index == order[-1][0]
            tracer.note("repeat", repeats)
            with passes.paired():
                micro_batch = split.micro_batch(batch, parts[index])
                path = None if guard is None else guard.path(index, micro_batch)
                rows = split.rows(micro_batch)
                if weights.values is not None:
                    weights.values.begin(inputs_of(micro_batch, batch, split.axes))
                loss, outputs = passes.forward(micro_batch, watcher := weights.watcher(path))
                if weights.values is not None:
                    weights.values.end()
                if guard is not None:
                    guard.after_forward(index, path, loss, rows, last=last)
                weights.add(loss, outputs, rows, watcher, repeats)
                if last:
                    self._check(weights, train)
                    total = _counted(passes, weights.total())
                if train:
                    passes.backward(loss, self._weigh(passes, weights, total) * share, last=last)
            del micro_batch, loss, outputs
        tracer.note("repeat", 1)
        self.last_count = weights.count.denominator(total or 0.0) if weights.count else 0.0
        return _scaled(weights.loss(total or 0.0), share), weights.outputs()

    def _weigh(self, passes: Passes, weights: LossWeights, total: float | None) -> float:
        """Return the latest micro-batch's weight, and correct the gradients so far to go with it."""
        reducer = passes.hooks.reducer
        if reducer.reduces_each_pass:  # mixed gradients must share one estimate: the count so far, over all
            so_far = _counted(passes, weights.total()) if total is None else total
            self._rescale(passes, so_far)
            weight = weights.weigh(so_far)[0]
        else:
            weight, correction = weights.weigh(total)
            if correction != 1:
                passes.hooks.scale_gradients(correction)
        return 1 / reducer.count if total == 0 else weight  # with nothing to count, do as the plain loop does

    def _keep_pace(self, passes: Passes, batch: Any, parts: list[Any], train: bool) -> None:
        """Where each pass needs every rank, one with fewer micro-batches adds some that do not count."""
        reducer, self._reference = passes.hooks.reducer, 0.0
        if not reducer.reduces_each_pass:
            return
        for _ in range(max(reducer.gather("the number of micro-batches", len(parts))) - len(parts)):
            with passes.paired():
                loss, _ = passes.forward(self.split.micro_batch(batch, parts[-1]))
                if train:
                    self._rescale(passes, _counted(passes, 0.0))
                    passes.backward(loss, 0.0, last=False)

    def _rescale(self, passes: Passes, counted: float) -> None:
        lead = next((divisor for divisor in self.split.divisors if isinstance(divisor, Count)), None)
        reference = lead.denominator(counted) if lead else counted
        if self._reference not in (0, reference) and "nothing" not in self.split.divisors:
            passes.hooks.scale_gradients(self._reference / reference)
        self._reference = reference

    def _check(self, weights: LossWeights, train: bool) -> None:
        weights.check_weights()
        if train and weights.tail is not None:
            if self._loss_tail not in (None, weights.tail):
                raise PlanViolation(Resource.BATCH, "the loss has other terms than when it was traced")
            self._loss_tail = weights.tail


def _order(micro_batches: int, passes: Passes) -> list[tuple[int, int]]:
    """Which micro-batches to run, and how many each stands for. A simulation skips the repeats."""
    if tracer.simulated() and passes.hooks.keeps_graphs:  # even the first adds to gradients that are there
        return [(0, micro_batches)]
    if not tracer.simulated() or micro_batches < 3:
        return [(index, 1) for index in range(micro_batches)]
    reducer = passes.hooks.reducer
    if (passes.hooks.update.early or reducer.count > 1) and not reducer.reduces_each_pass:
        return [(0, 1), (1, micro_batches - 2), (micro_batches - 1, 1)]  # the last differs
    return [(0, 1), (1, micro_batches - 1)]


def _counted(passes: Passes, own: float) -> float:
    """The loss's denominator over all ranks."""
    reducer = passes.hooks.reducer
    return sum(reducer.gather("the loss's count", own * reducer.share(weighted=True)))


def _scaled(loss: Tensor, share: float) -> Tensor:
    return loss if share == 1 else loss * share if share else torch.zeros_like(loss)
