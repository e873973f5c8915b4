"""A bug in leanstep is named as one, and never passes for a property of the user's model."""

import logging

import pytest
import torch

from leanstep.backends.select import backend_for, resolve_hardware
from leanstep.core.faults import STRICT_VARIABLE
from leanstep.core.options import Options
from leanstep.core.plans import Plan
from leanstep.planner.planner import Planner
from leanstep.runtime.workload import Workload
from leanstep.strategies.recomputation import strategy
from tests import models
from tests.plain import sgd


def failure(strategy, settings, loss_fn=models.classify):
    model, backend = models.tower(16, 3), backend_for(resolve_hardware("cpu", None, None))
    workload = Workload(model, sgd(model), loss_fn, models.labelled(256, 16)(0))
    return Planner(workload, backend, Options("no")).predictor.outcome(Plan({strategy: settings})).error


@pytest.fixture
def broken(monkeypatch):
    monkeypatch.setattr(strategy, "Recomputation", lambda *_: None)  # so `apply` meets an AttributeError


def test_in_strict_mode_it_raises(broken):
    with pytest.raises(AttributeError, match="add"):
        failure("activation_checkpointing", {})


def test_otherwise_the_reason_says_whose_bug_it_is_and_the_log_has_the_traceback(broken, monkeypatch, caplog):
    monkeypatch.delenv(STRICT_VARIABLE)
    with caplog.at_level(logging.DEBUG, "leanstep"):
        reason = failure("activation_checkpointing", {})
    assert "a bug in leanstep (AttributeError" in reason and "The step fails" not in reason
    assert any(record.exc_info and record.exc_info[0] is AttributeError for record in caplog.records)


@pytest.mark.parametrize("slip", [lambda x: x[100], lambda x: x.missing, lambda x: torch.cat([x, None])])
def test_the_users_own_error_under_a_strategy_is_the_steps(slip):
    def loss_fn(model, batch):
        if len(batch[0]) == 64:
            slip(batch[0])
        return models.classify(model, batch)

    reason = failure("gradient_accumulation", {"micro_batch_size": 64}, loss_fn)
    assert reason.startswith("The step fails with it")
