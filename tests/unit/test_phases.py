import threading

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

from leanstep.tracing.phases import PhaseDetector


class Log(PhaseDetector):
    def __init__(self):
        super().__init__()
        self.phases = []

    def enter(self, phase):
        super().enter(phase)
        self.phases.append(phase)


def test_phases_follow_a_loop_that_accumulates_and_recomputes():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer, log = torch.optim.SGD(model.parameters()), Log()
    with log.following():
        for _ in range(2):
            outputs = checkpoint(model, torch.ones(2, requires_grad=True), use_reentrant=True)
            nn.MSELoss()(outputs, torch.ones(2)).backward()
        optimizer.step()
    model(torch.ones(2))
    assert log.phases == ["forward", "backward", "forward", "backward", "optimizer"]


def test_grad_counts_however_it_was_imported_and_other_threads_do_not():
    model, log = nn.Linear(2, 1), Log()
    with log.following():
        other = threading.Thread(target=lambda: model(torch.ones(2)).backward())
        other.start()
        other.join()
        assert log.phases == []
        grad(model(input=torch.ones(2)), model.weight)
    assert log.phases == ["forward", "backward"]


def test_a_failed_call_leaves_it_ready_for_the_next():
    model, log = nn.Linear(2, 1), Log()
    with log.following(), pytest.raises(RuntimeError):
        model(torch.ones(3))
    assert log.depth == 0
