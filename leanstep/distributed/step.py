"""The step of one rank among several."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from leanstep import marks
from leanstep.distributed.group import Group
from leanstep.distributed.replicas import Replicas
from leanstep.engine import internals
from leanstep.engine.cutting import Cut, Tally
from leanstep.engine.denominators import Count
from leanstep.engine.device import Device
from leanstep.engine.step import Step, StepResult, _entered
from leanstep.survey.cuts import Uncut, find_cut, guess_axes
from leanstep.survey.survey import Survey
from leanstep.workload import Workload


class SharedStep(Step):
    ranks: Replicas

    def __init__(self, workload: Workload, device: Device, survey: Survey) -> None:
        super().__init__(workload, device, survey.traits)
        self.ranks = Replicas(self, Group(survey.ranks, survey.hardware))
        self.ranks.shares_buffers = bool(survey.seen.buffers_changed)
        found = survey.fact(cut_between_ranks)
        self.cut = found if isinstance(found, Cut) else found.guess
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
        """Where each pass needs every rank, one with fewer pieces first runs some that do not count."""
        self._reference = 0.0
        if self.cut is None or not self.ranks.reduces_each_piece:
            return
        parts = self.cut.split(batch, self.piece_count(batch))
        for _ in range(max(self.ranks.group.gather("the number of pieces", len(parts))) - len(parts)):
            with self.ranks.piece(last=False), _entered(self.around_piece):
                loss, _ = self.forward(self.cut.piece(batch, parts[-1]))
                if train:
                    self._rescale(self.ranks.total(0.0))
                    self._backward(loss, 0.0, last=False)

    def _schedule(self, pieces: int) -> list[tuple[int, int]]:
        if marks.simulated() and self.ranks.reduces_each_piece and pieces > 2:
            return [(0, 1), (1, pieces - 1)]  # the last is like the rest
        return super()._schedule(pieces)

    def _backward_piece(self, loss: Tensor, tally: Tally, *, last: bool) -> None:
        """Once the ranks' gradients are mixed they must share one estimate: the count so far, over all."""
        if not self.ranks.reduces_each_piece:
            super()._backward_piece(loss, tally, last=last)
            return
        counted = self._counted if last else self.ranks.total(tally.total())
        self._rescale(counted)
        weight = tally.weigh(counted)[0] if counted or not last else 1 / self.ranks.count
        self._backward(loss, weight, last=last)

    def _rescale(self, counted: float) -> None:
        assert self.cut is not None
        lead = next((divisor for divisor in self.cut.divisors if isinstance(divisor, Count)), None)
        reference = lead.denominator(counted) if lead else counted
        if self._reference not in (0, reference) and "nothing" not in self.cut.divisors:
            internals.scale_all(self._gradients(), self._reference / reference)
        self._reference = reference

    def _backward(self, loss: Tensor, weight: float, *, last: bool) -> None:
        super()._backward(loss, weight * self._share(), last=last)

    def _share(self) -> float:
        group = self.ranks.group
        if group.idle:
            return 0.0
        return group.count / group.working if self.cut is None else 1.0


def cut_between_ranks(survey: Survey) -> Cut | Uncut:
    """The weights that make the ranks' losses add up to the joined batch's.

    Otherwise why there are none. A guess is then given only if it beats equal weights.
    """
    found, workload = survey.cut, survey.workload
    if isinstance(found, Uncut) and not workload.split_batch and not any(guess_axes(workload.batch)):
        for axes in guess_axes(workload.batch, single_row=True):  # the other ranks have the other rows
            with survey.world(workload.batch) as run:
                doubled = Cut(axes).take(run.batch, [0, 0])
            found = find_cut(replace(workload, batch=doubled), survey.world, survey.seen)
    if isinstance(found, Cut):
        return found
    guess = found.guess
    counts = guess is not None and any(isinstance(d, Count) or d == "nothing" for d in guess.divisors)
    trusted = guess is not None and counts and not guess.doubt and not survey.seen.has_own_backward
    return Uncut(found.reason, replace(guess, inexact=found.reason) if guess and trusted else None)
