"""The step of one rank among several."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.analysis.analysis import Analysis
from leanstep.analysis.splits import Unsplittable, find_split, guess_axes
from leanstep.backends.backend import Backend
from leanstep.core import tracer
from leanstep.distributed.group import Group
from leanstep.distributed.replicas import Replicas
from leanstep.runtime.normalisers import Count
from leanstep.runtime.splitting import LossWeights, Split
from leanstep.runtime.step import Step, StepResult, _entered
from leanstep.runtime.workload import Workload


class SharedStep(Step):
    ranks: Replicas

    def __init__(self, workload: Workload, backend: Backend, analysis: Analysis) -> None:
        super().__init__(workload, backend, analysis.traits)
        self.ranks = Replicas(self, Group(analysis.ranks, analysis.hardware))
        self.ranks.shares_buffers = bool(analysis.profile.buffers_changed)
        found = analysis.fact(split_between_ranks)
        self.split = found if isinstance(found, Split) else found.guess
        self._reference = 0.0  # what the gradients so far have been divided by

    def use(self, ranks: Replicas) -> None:
        ranks.shares_buffers, self.ranks = self.ranks.shares_buffers, ranks

    def run(self, batch: Any) -> StepResult:
        try:
            return super().run(batch)
        finally:
            self.ranks.end_step()

    def evaluate(self, batch: Any) -> StepResult:
        try:
            result = super().evaluate(batch)
        finally:
            self.ranks.end_step()
        return replace(result, loss=self.ranks.reduce([], result.loss))

    def forward(self, batch: Any, watcher: Any = None) -> tuple[Tensor, Any]:
        return self.ranks.around(partial(super().forward, batch, watcher))

    def _accumulate(self, batch: Any, *, train: bool) -> tuple[Tensor, Any]:
        self._keep_pace(batch, train)
        loss, outputs = super()._accumulate(batch, train=train)
        return loss * self._share() if self._share() else torch.zeros_like(loss), outputs

    def _keep_pace(self, batch: Any, train: bool) -> None:
        """Where each pass needs every rank, one with fewer micro-batches first runs some that do not count."""
        self._reference = 0.0
        if self.split is None or not self.ranks.reduces_each_micro_batch:
            return
        parts = self.split.parts(batch, self.micro_batch_count(batch))
        for _ in range(max(self.ranks.group.gather("the number of pieces", len(parts))) - len(parts)):
            with self.ranks.micro_batch(last=False), _entered(self.around_micro_batch):
                loss, _ = self.forward(self.split.micro_batch(batch, parts[-1]))
                if train:
                    self._rescale(self.ranks.total(0.0))
                    self._backward(loss, 0.0, last=False)

    def _schedule(self, micro_batches: int) -> list[tuple[int, int]]:
        if tracer.simulated() and self.ranks.reduces_each_micro_batch and micro_batches > 2:
            return [(0, 1), (1, micro_batches - 1)]  # the last is like the rest
        return super()._schedule(micro_batches)

    def _backward_micro_batch(self, loss: Tensor, weights: LossWeights, *, last: bool) -> None:
        """Once the ranks' gradients are mixed they must share one estimate: the count so far, over all."""
        if not self.ranks.reduces_each_micro_batch:
            super()._backward_micro_batch(loss, weights, last=last)
            return
        counted = self._counted if last else self.ranks.total(weights.total())
        self._rescale(counted)
        weight = weights.weigh(counted)[0] if counted or not last else 1 / self.ranks.count
        self._backward(loss, weight, last=last)

    def _rescale(self, counted: float) -> None:
        assert self.split is not None
        lead = next((divisor for divisor in self.split.divisors if isinstance(divisor, Count)), None)
        reference = lead.denominator(counted) if lead else counted
        if self._reference not in (0, reference) and "nothing" not in self.split.divisors:
            _torch.scale_all(self._gradients(), self._reference / reference)
        self._reference = reference

    def _backward(self, loss: Tensor, weight: float, *, last: bool) -> None:
        super()._backward(loss, weight * self._share(), last=last)

    def _share(self) -> float:
        group = self.ranks.group
        if group.idle:
            return 0.0
        return group.count / group.working if self.split is None else 1.0


def split_between_ranks(analysis: Analysis) -> Split | Unsplittable:
    """The weights that make the ranks' losses add up to the joined batch's.

    Otherwise why there are none. A guess is then given only if it beats equal weights.
    """
    found, workload = analysis.split, analysis.workload
    if isinstance(found, Unsplittable) and not workload.split_batch and not any(guess_axes(workload.batch)):
        for axes in guess_axes(workload.batch, single_row=True):  # the other ranks have the other rows
            with analysis.world(workload.batch) as run:
                doubled = Split(axes).take(run.batch, [0, 0])
            found = find_split(replace(workload, batch=doubled), analysis.world, analysis.profile)
    if isinstance(found, Split):
        return found
    guess = found.guess
    counts = guess is not None and any(isinstance(d, Count) or d == "nothing" for d in guess.divisors)
    trusted = guess is not None and counts and not guess.doubt and not analysis.profile.has_own_backward
    return Unsplittable(found.reason, replace(guess, inexact=found.reason) if guess and trusted else None)
