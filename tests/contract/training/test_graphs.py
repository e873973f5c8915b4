"""The guards of `cuda_graphs`, against the plain loop, with a stand-in that replays operators on the CPU."""

import os

import pytest
import torch

from leanstep import LeanTrainer, UsageError
from leanstep.backends.backend import Backend
from tests import graph_cases as cases
from tests.contract.training.replaying import Pool
from tests.graph_cases import GRAPHS, SPLIT, STEPS, name
from tests.plain import adamw, lean, plain, sgd


@pytest.fixture(autouse=True)
def pool(monkeypatch):
    pool, create = Pool(), Backend.__init__

    def with_pool(self, *args):
        create(self, *args)
        self.graph_pool = pool

    monkeypatch.setattr(Backend, "__init__", with_pool)
    monkeypatch.setenv("STEP", "0")
    return pool


@pytest.mark.parametrize(("case", "plan"), cases.STEADY, ids=name)
def test_a_steady_step_is_replayed(case, plan, pool):
    run, truth = lean(case, steps=6, plan=plan), plain(case, steps=6)
    assert truth.error(run) < 1e-4 and run.losses == pytest.approx(truth.losses, rel=1e-4)
    assert pool.replays >= 4 and pool.graphs == pool.captured


@pytest.mark.parametrize("plan", [GRAPHS, SPLIT], ids=name)
@pytest.mark.parametrize("case", cases.CHANGING, ids=name)
def test_a_step_that_changes_gives_the_plain_result(case, plan, pool):
    run = lean(case, steps=STEPS, plan=plan, optimizer=adamw)
    assert plain(case, steps=STEPS, optimizer=adamw).error(run) < 1e-3
    assert pool.replays


@pytest.mark.parametrize(("case", "reason"), [(cases.counter, "changes"), (cases.python_draws, "Python's")])
def test_code_that_counts_or_draws_is_not_graphed(case, reason):
    with pytest.raises(UsageError, match=reason):
        lean(case, plan=GRAPHS)


def test_dropout_draws_afresh(pool):
    case = cases.models.classifier(extra=lambda: (torch.nn.Dropout(0.5),))
    assert plain(case, steps=5).error(lean(case, steps=5, plan=GRAPHS)) < 1e-4 and pool.replays == 4


def test_results_and_gradients_that_the_user_keeps_stay_as_they_were(pool):
    model, make_batch, loss_fn = cases.with_outputs()
    kept = []

    def keep(model):
        kept.append((model[0].weight.grad, model[0].weight.grad.clone()))

    trainer = LeanTrainer(model, sgd(model), loss_fn, device="cpu", plan=GRAPHS, on_gradients=keep)
    for step in range(4):
        logits = trainer.step(make_batch(step)).outputs["logits"]
        kept.append((logits, logits.clone()))
    assert pool.replays and all(torch.equal(now, then) for now, then in kept)


def test_graphs_are_given_up_where_no_shape_recurs(caplog):
    case = cases.models.language(depth=1, length=lambda step: 60 - step)
    run = lean(case, steps=30, plan=GRAPHS)
    assert plain(case, steps=30).error(run) < 1e-4 and "shapes do not recur" in caplog.text


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("out of memory"), RuntimeError("no such stream")])
def test_a_capture_that_fails_leaves_the_plain_result_and_the_reason(error, pool, caplog):
    def fail(run):
        raise error

    pool.capture = fail
    assert plain(cases.steady).error(lean(cases.steady, plan=SPLIT)) < 1e-4
    assert "captur" in caplog.text


def test_a_graph_from_before_a_change_is_not_replayed_behind_a_new_one(monkeypatch):
    def case():
        model = cases.models.tower()

        def loss_fn(model, batch):
            return cases.models.classify(model, batch) * (2.0 + (int(os.environ["STEP"]) >= cases.CHANGE))

        def make_batch(step):  # in two parts: of 4 and 4 rows, and then of 5 and 4
            monkeypatch.setenv("STEP", str(step))
            return cases.models.labelled(9 if step == 0 or step >= cases.CHANGE else 8)(step)

        return model, make_batch, loss_fn

    plan = GRAPHS | {"gradient_accumulation": {"micro_batch_size": 5}}
    assert plain(case, steps=STEPS).error(lean(case, steps=STEPS, plan=plan)) < 1e-4
