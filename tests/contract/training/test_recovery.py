"""Running out of memory, and changing shapes, in the middle of a run."""

import copy
import gc
import logging
import pickle
import random

import pytest
import torch
from torch import nn

from leanstep import DoesNotFitError, LeanTrainer, UpdateInterruptedError
from leanstep.planner.planner import Planner
from leanstep.planner.predictor import Predictor
from tests import models
from tests.plain import adamw, lean, plain, resident, sgd
from tests.profiled import profiled_peak

NOISY = models.classifier(rows=512, depth=3, extra=lambda: [nn.BatchNorm1d(64), nn.Dropout(0.3)])
CUBLAS = RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")


class FailOnce(torch.utils._python_dispatch.TorchDispatchMode):
    """Fails one real operator, as the allocator would."""

    def __init__(self, name, skip=0, error=None):
        super().__init__()
        self.name, self.skip, self.error = name, skip, error or torch.OutOfMemoryError("CUDA out of memory.")

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if self.name in op.__name__:
            self.skip -= 1
            if self.skip == -1:
                raise self.error
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "failure",
    [("gelu.", 2), ("gelu_backward", 2), ("addmm", 5, CUBLAS)],
    ids=["forward", "backward", "cublas"],
)
def test_the_same_batch_is_retried_with_everything_rolled_back(failure, caplog):
    run, make_batch = lean(NOISY, steps=1, optimizer=adamw), models.labelled(512)
    with caplog.at_level(logging.WARNING, "leanstep"), FailOnce(*failure):
        run.trainer.step(make_batch(1))
    run.trainer.step(make_batch(2))
    assert len(caplog.records) == 1 and "out of memory" in caplog.text
    assert "activation_checkpointing" in run.trainer.report().plan["strategies"]
    assert plain(NOISY, optimizer=adamw).error(run) < 1e-4


def test_a_first_update_that_fails_while_making_its_state_is_retried():
    class Failing(torch.optim.Adam):
        failures = 1

        def _init_group(self, group, *lists):
            if self.failures and self is run.optimizer and not lean_marks.simulated():
                self.failures, self.state[group["params"][0]]["step"] = 0, torch.tensor(0.0)
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super()._init_group(group, *lists)

    from leanstep.core import tracer as lean_marks

    run = lean(NOISY, steps=0, optimizer=lambda model: Failing(model.parameters(), eps=1e-4))
    for step in range(3):
        run.trainer.step(models.labelled(512)(step))
    assert not run.optimizer.failures
    assert (
        plain(NOISY, optimizer=lambda model: torch.optim.Adam(model.parameters(), eps=1e-4)).error(run) < 1e-4
    )


def test_a_sliced_update_resumes_where_it_stopped():
    case = models.classifier(width=128, depth=2)
    run = lean(case, steps=2, optimizer=adamw, plan={"lean_update": {"slice_bytes": 70_000}})
    failure = FailOnce("clone", skip=2)  # the third slice's copy of its step counter
    with failure:
        run.trainer.step(models.labelled(24, 128)(2))
    assert failure.skip < 0
    assert plain(case, optimizer=adamw).error(run) < 1e-5


@pytest.mark.parametrize(("plan", "operator"), [({}, "sqrt"), ({"update_in_backward": {}}, "gelu_backward")])
def test_a_half_applied_update_stops_training(plan, operator):
    run = lean(models.classifier(width=128), steps=1, optimizer=adamw, plan=plan)
    with pytest.raises(UpdateInterruptedError, match="last saved state"), FailOnce(operator, skip=2):
        run.trainer.step(models.labelled(24, 128)(1))


def test_the_users_own_error_rolls_the_step_back():
    run, make_batch = lean(NOISY, steps=1), models.labelled(512)
    with pytest.raises(KeyError), FailOnce("gelu_backward", error=KeyError("mine")):
        run.trainer.step(make_batch(1))
    for step in (1, 2):
        run.trainer.step(make_batch(step))
    assert plain(NOISY).error(run) == 0


def test_varying_lengths_share_plans_and_short_batches_stay_plain(monkeypatch):
    lengths = [96, *random.Random(0).choices(range(8, 129), k=39)]
    case = models.language(depth=2, length=lengths.__getitem__)
    budget = plain(models.language(depth=2, length=48), measure=True).peak
    decisions, decide = [], Planner.decide
    monkeypatch.setattr(Planner, "decide", lambda *args: decisions.append(decide(*args)) or decisions[-1])
    run = lean(case, steps=40, budget=budget)
    assert plain(case, steps=40).error(run) < 1e-3
    assert len(decisions) <= 12
    assert any(decision.plan.strategies.keys() <= {"lean_update", "sliced_loss"} for decision in decisions)
    longest = case()[1](lengths.index(max(lengths)))
    assert resident(run.model, run.optimizer) + profiled_peak(lambda: run.trainer.step(longest)) <= budget


def test_evaluation_fits_the_budget_too():
    run = lean(models.classifier(rows=64, extra=lambda: [nn.BatchNorm1d(64)]), budget="1MiB")
    loader, losses = [models.labelled(4096)(7)], []
    run.trainer.evaluate(loader)
    assert profiled_peak(lambda: losses.append(run.trainer.evaluate(loader))) < 2**20
    assert run.model.training
    assert losses[0] == pytest.approx(models.classify(run.model.eval(), loader[0]).item(), rel=1e-5)


def test_when_nothing_fits_nothing_is_lost(tmp_path):
    model, make_batch, loss_fn = NOISY()
    before, trainer = (
        copy.deepcopy(model.state_dict()),
        LeanTrainer(model, sgd(model), loss_fn, "100KiB", device="cpu"),
    )
    with pytest.raises(DoesNotFitError, match="short") as caught:
        trainer.step(make_batch(0))
    report = pickle.loads(pickle.dumps(caught.value)).report
    assert not report.fits
    assert report.shortfall_bytes >= report.chosen.peak_allocated_bytes - 100 * 1024 > 0
    assert not any(isinstance(item, torch.Tensor) for item in gc.get_referents(vars(caught.value)))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    trainer.save_state(tmp_path)


@pytest.fixture
def capped_measurements(monkeypatch):
    """As on a GPU, a step that is measured fails when it passes the budget."""

    def cap(budget):
        def trace(self, plan, **options):
            found = uncapped(self, plan, **options)
            if self.context.source == "measured" and self.read(found).peak > budget:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return found

        monkeypatch.setattr(Predictor, "trace", trace)
        return budget

    uncapped = Predictor.trace
    return cap


def test_measuring_combines_strategies_that_each_run_out_alone(capped_measurements):
    case = models.classifier(
        128, 64, loss_fn=models.classify_with_values, extra=lambda: [nn.BatchNorm1d(256)]
    )
    reference = plain(case, optimizer=adamw, measure=True)
    smallest = lean(case, optimizer=adamw, plan={"activation_checkpointing": {}}, measure=True).peak
    run = lean(case, optimizer=adamw, budget=capped_measurements(int(0.97 * smallest)), measure=True)
    assert reference.error(run) < 1e-4
    assert run.peak <= 0.97 * smallest


def test_when_every_measurement_runs_out_the_step_does_not_fit(capped_measurements):
    case = models.classifier(rows=4, depth=1, loss_fn=models.classify_with_values)
    with pytest.raises(DoesNotFitError, match="every try ran out") as caught:
        lean(case, budget=capped_measurements(10_000))
    assert caught.value.report is None and caught.value.__context__ is None


def test_the_refusal_says_whose_plan_it_is():
    for plan, whose in (({}, "Your plan"), (None, "The smallest plan")):
        with pytest.raises(DoesNotFitError, match=whose):
            lean(NOISY, budget="100KiB", plan=plan, mixed_precision="bf16")


def test_a_teacher_that_the_loss_updates_moves_once_a_step():
    def case():
        model, centre = nn.ModuleList([models.tower(), models.tower().requires_grad_(False)]), torch.zeros(5)

        def loss_fn(model, batch):
            with torch.no_grad():
                for student, teacher in zip(model[0].parameters(), model[1].parameters(), strict=True):
                    teacher.data = 0.9 * teacher.data + 0.1 * student.data
                target = model[1](batch[0])
                centre.lerp_(target.mean(0), 0.5)
            return (model[0](batch[0]) - target + centre).square().mean()

        return model, models.labelled(2048), loss_fn

    run = lean(case, steps=2, budget="3MiB")
    with FailOnce("gelu_backward"):
        run.trainer.step(models.labelled(2048)(2))
    assert plain(case).error(run) < 1e-5
