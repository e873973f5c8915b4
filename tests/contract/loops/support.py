"""Run the same training with and without leanstep, and compare all that can be seen of it."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from leanstep.control.chooser import Chooser
from tests import plain
from tests.profiled import peak_of, started


@dataclass
class Seen:
    log: list = field(default_factory=list)
    start: dict = field(default_factory=dict)
    end: dict = field(default_factory=dict)
    peak: int = 0
    lean: Any = None

    def watch(self, model, train):
        """Train, and note the weights and the peak: of verifying and of every step, but of no trace."""
        resident = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        choose = torch.profiler.record_function("tracing")(Chooser.choose)
        with self.weights_of(model), patch.object(Chooser, "choose", choose), started() as profile:
            train()
        self.peak = resident + peak_of(profile, but="tracing")
        return self

    @contextmanager
    def weights_of(self, model):
        self.start = {name: value.detach().cpu().clone() for name, value in model.state_dict().items()}
        yield
        self.end = {name: value.detach().cpu().clone() for name, value in model.state_dict().items()}

    def begin_measuring(self, model, optimizer):
        self.peak, self._profile = plain.resident(model, optimizer), started().__enter__()

    def end_measuring(self):
        self._profile.__exit__(None, None, None)
        self.peak += peak_of(vars(self).pop("_profile"))

    def strategies(self):
        return set(self.lean.report().plan["strategies"])

    def assert_same(self, other, tolerance=1e-3):
        def distance(a, b):
            return sum(float((a[name].double() - b[name].double()).square().sum()) for name in a) ** 0.5

        assert list(self.end) == list(other.end)
        assert distance(self.end, other.end) < tolerance * distance(self.end, self.start)
        assert self.log
        torch.testing.assert_close(_numbers(other.log), _numbers(self.log), rtol=tolerance, atol=1e-6)


def _numbers(log):
    return torch.utils._pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().cpu().double(), log)


def in_half(train, tolerance=1e-3):
    """`train(budget)` returns what was seen, and a budget of None means without leanstep."""
    torch.manual_seed(0)
    stock = train(None)
    torch.manual_seed(0)
    lean = train(stock.peak // 2)
    stock.assert_same(lean, tolerance)
    assert 0 < lean.peak <= stock.peak // 2, f"{lean.peak} bytes against {stock.peak}"
    return lean
