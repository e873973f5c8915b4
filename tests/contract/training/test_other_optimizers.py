"""Optimizers that keep state outside their `state`. Planning must leave no trace in it."""

from collections import defaultdict

import pytest
import torch
from torch.optim import Optimizer

import leanstep
from tests import models
from tests.plain import adamw, lean, plain, row


class Lookahead(Optimizer):
    """Like many wrappers, it skips `Optimizer.__init__`."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults
        self.state, self.count = defaultdict(dict), 0

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        for weight in self.param_groups[0]["params"]:
            slow = self.state[weight].setdefault("slow", weight.clone())
            if self.count % 2 == 0:
                weight.copy_(slow.lerp_(weight, 0.5))

    def zero_grad(self):
        self.inner.zero_grad()


class OwnTable(Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})
        self.momenta, self.count = {}, 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for weight in self.param_groups[0]["params"]:
            momentum = self.momenta.setdefault(weight, torch.zeros_like(weight))
            weight.sub_(momentum.mul_(0.9).add_(weight.grad), alpha=0.01 / self.count)


OPTIMIZERS = {
    "wrapper": lambda model: Lookahead(adamw(model)),
    "own table": lambda model: OwnTable(model.parameters()),
}


@pytest.mark.parametrize("loss_fn", [models.classify, models.classify_with_values], ids=["traced", "real"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_same_weights_when_planned_first_and_midway(name, loss_fn):
    def case():
        model, _, _ = models.classifier()()
        return model, lambda step: models.labelled(256 if step < 2 else 1024)(step), loss_fn

    reference = plain(case, optimizer=OPTIMIZERS[name], steps=4)
    run = lean(case, optimizer=OPTIMIZERS[name], steps=4, budget="1GiB")
    assert reference.error(run) == 0
    report = run.trainer.report()
    assert report.chosen.source == ("predicted" if loss_fn is models.classify else "measured")
    assert row(report, "lean_update").status == "rejected"


def test_a_wrapped_optimizers_state_is_counted_and_left_empty():
    model, make_batch, loss_fn = models.classifier()()
    optimizer = OPTIMIZERS["wrapper"](model)
    report = leanstep.plan(model, optimizer, loss_fn, make_batch(0), device="cpu")
    weights = sum(weight.nbytes for weight in model.parameters())
    assert report.baseline.by_category["optimizer_state"] == pytest.approx(3 * weights, rel=0.01)
    assert not optimizer.inner.state and not optimizer.state and not optimizer.count
