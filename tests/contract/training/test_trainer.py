"""The trainer as a user meets it."""

import copy
import json
import random

import numpy
import pytest
import torch
from torch import nn

import leanstep
from leanstep import LeanTrainer, Report, UsageError
from tests import models
from tests.plain import adamw, lean, plain, row, sgd

CASE = models.classifier(rows=512)


def test_a_loop_that_fits_is_left_exactly_as_it_is():
    case = models.classifier(extra=lambda: [nn.Dropout()])
    run = lean(case, optimizer=adamw, mixed_precision="auto")
    assert plain(case, optimizer=adamw).error(run) == 0
    report = run.trainer.report()
    assert report.plan["strategies"] == {}
    assert not row(report, "set_to_none").in_total


@pytest.mark.parametrize(
    "plan", [{}, {"lean_update": {"slice_bytes": 999}, "gradient_accumulation": {"pieces": 3}}]
)
def test_clipping_schedulers_groups_and_edits_by_hand(plan, recwarn):
    def set_up():
        torch.manual_seed(0)
        model = models.tower()
        groups = [{"params": model[:2].parameters(), "lr": 0.01}, {"params": model[2:4].parameters()}]
        optimizer = torch.optim.AdamW(groups, lr=0.002, eps=1e-4)
        model[4:].requires_grad_(False)
        return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    def edit(step, model, optimizer):
        if step == 2:
            optimizer.param_groups[1]["lr"] = 0.03
            optimizer.add_param_group({"params": model[4:].requires_grad_().parameters()})

    model, optimizer, scheduler = set_up()
    twin, other, schedule = set_up()
    trainer = LeanTrainer(
        twin, other, models.classify, device="cpu", max_grad_norm=0.3, scheduler=schedule, plan=plan
    )
    for step in range(5):
        batch = models.labelled()(step)
        edit(step, model, optimizer)
        edit(step, twin, other)
        models.classify(model, batch).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        torch.testing.assert_close(trainer.step(batch).grad_norm, norm)
    torch.testing.assert_close(twin.state_dict(), model.state_dict())
    torch.testing.assert_close(other.state_dict()["state"], optimizer.state_dict()["state"])
    assert not [warning for warning in recwarn if "lr_scheduler" in str(warning.message)]


class Lion(torch.optim.Optimizer):
    elementwise = True

    def __init__(self, parameters, lr=1e-3):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                state["average"] = 0.9 * state.get("average", torch.zeros_like(p)) + 0.1 * p.grad
                p.sub_((100 * state["average"]).tanh(), alpha=group["lr"] * getattr(p, "lr_scale", 1))


ELEMENTWISE = ["Adam", "Adamax", "NAdam", "RAdam", "Adagrad", "Adadelta", "RMSprop", "Rprop", "ASGD"]


@pytest.mark.parametrize("kind", [*(getattr(torch.optim, name) for name in ELEMENTWISE), Lion])
def test_any_elementwise_optimizer_updates_in_slices(kind):
    def case():
        model = nn.Sequential(nn.Conv2d(4, 24, 3), nn.Flatten(), nn.Linear(96, 5))
        model[0].weight.lr_scale = 5
        batch = torch.randn(8, 4, 4, 4), torch.randint(5, (8,))
        return model.to(memory_format=torch.channels_last), lambda step: batch, models.classify

    def optimizer(model):
        return kind(model.parameters())

    run = lean(case, optimizer=optimizer, plan={"lean_update": {"slice_bytes": 700}})
    reference = plain(case, optimizer=optimizer)
    assert reference.error(run) < 1e-4
    torch.testing.assert_close(run.optimizer.state_dict()["state"], reference.optimizer.state_dict()["state"])


def test_an_optimizer_that_is_not_elementwise_is_left_whole():
    class Factored(torch.optim.Adafactor):
        """Only torch's own class is known to treat each parameter on its own."""

    report = lean(CASE, steps=1, optimizer=lambda m: Factored(m.parameters())).trainer.report()
    for name in ("lean_update", "update_in_backward"):
        assert row(report, name).status == "rejected"


def test_hooks_fire_once_for_each_real_update():
    seen = []
    run = lean(
        CASE, steps=0, budget="700KiB", on_gradients=lambda m: seen.append(m[0].weight.grad.norm() > 0)
    )
    run.optimizer.register_step_post_hook(lambda *_: seen.append("stepped"))
    run.trainer.step(models.labelled(512)(0))
    assert row(run.trainer.report(), "update_in_backward").status == "rejected"
    assert seen == [True, "stepped"]


def test_planning_and_verifying_touch_nothing():
    case = models.classifier(rows=512, extra=lambda: [nn.BatchNorm1d(64), nn.Dropout()])
    run, batch = plain(case, optimizer=adamw), models.labelled(512)(9)

    def state():
        generators = [
            torch.get_rng_state(),
            torch.tensor(random.getstate()[1]),
            torch.tensor(numpy.random.get_state()[1]),
        ]
        return copy.deepcopy([run.model.state_dict(), run.optimizer.state_dict()["state"], generators, batch])

    before = state()
    report = leanstep.plan(run.model, run.optimizer, models.classify, batch, budget="1.4MiB", device="cpu")
    assert report.fits and "activation_checkpointing" in report.plan["strategies"]
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


def test_a_saved_plan_and_report_come_back(tmp_path):
    first = lean(CASE, budget="600KiB")
    report = first.trainer.report()
    (tmp_path / "report.json").write_text(report.to_json())
    assert Report.load(tmp_path / "report.json") == report
    assert json.loads(report.to_json())["measured"]["source"] == "measured"
    assert report.measured.peak_allocated_bytes == pytest.approx(report.chosen.peak_allocated_bytes, rel=0.05)
    assert first.error(lean(CASE, plan=tmp_path / "report.json")) == 0


def test_auto_lowers_the_precision_only_when_it_must_and_says_so(caplog, tmp_path):
    case = models.classifier(rows=4096, depth=1, loss_fn=lambda m, b: m(b[0]).float().mean(0).square().sum())
    smallest = leanstep.plan(
        (built := case())[0],
        sgd(built[0]),
        built[2],
        built[1](0),
        budget=1024,
        mixed_precision="no",
        device="cpu",
    )
    budget = int(0.9 * smallest.chosen.peak_allocated_bytes)
    run = lean(case, budget=budget, mixed_precision="auto")
    assert "runs in bf16" in caplog.text
    assert run.trainer.report().verification.precision_difference > 0
    run.trainer.save_state(tmp_path)
    resumed = lean(case, steps=0, mixed_precision="auto").trainer
    resumed.load_state(tmp_path)
    resumed.step(built[1](0))
    assert resumed.report().plan["strategies"] == {"mixed_precision": {"dtype": "bf16"}}


def test_a_step_that_needs_values_is_measured_and_undone():
    def loss_fn(model, batch):
        logits = model(batch[0])
        assert numpy.abs(logits.detach().numpy()).sum() > 0
        return nn.functional.cross_entropy(logits, batch[1])

    case = models.classifier(rows=1024, loss_fn=loss_fn, extra=lambda: [nn.BatchNorm1d(64), nn.Dropout()])
    reference = plain(case, optimizer=adamw, measure=True)
    run = lean(case, optimizer=adamw, budget=int(0.7 * reference.peak), measure=True)
    report = run.trainer.report()
    assert report.baseline.source == "measured" and "measured and undone" in report.assumptions[0]
    assert reference.error(run) < 1e-4
    assert run.peak <= 0.7 * reference.peak


def test_a_model_that_the_user_compiled():
    def compiled():
        model, make_batch, loss_fn = CASE()
        return torch.compile(model, backend="aot_eager"), make_batch, loss_fn

    run = lean(compiled, plan={"activation_checkpointing": {}})
    run.model = run.model._orig_mod
    assert plain(CASE).error(run) < 1e-5


def other_optimizer(model):
    return sgd(models.tower())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": "lots"}, "not a size"),
        ({"budget": -1}, "positive size"),
        ({"mixed_precision": "fp8"}, "'bf16'"),
        ({"optimizer": other_optimizer}, "none of this model's parameters"),
        ({"max_grad_norm": 0}, "positive number"),
        ({"device": "gpu"}, "not a device"),
        ({"plan": {"magic": {}}}, "unknown strategy"),
        ({"plan": {"gradient_accumulation": {"steps": 2}}}, "micro_batch_size"),
        ({"plan": {"activation_checkpointing": {"blocks": ["nope"]}}}, "does not have"),
        ({"plan": {"mixed_precision": {"dtype": "bf16"}}, "mixed_precision": "no"}, "Change one"),
    ],
)
def test_bad_arguments_name_the_cause(options, message):
    with pytest.raises(UsageError, match=message):
        lean(models.classifier(), **options)


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda m, b: m(b[0]), r"shape \(24, 5\), not a scalar"),
        (lambda m, b: m(b[0]).sum().item(), "without `.item"),
        (lambda m, b: m(b[0]).sum().detach(), "does not depend"),
        (nn.MSELoss(), "Wrap it"),
        (None, "Pass loss_fn"),
    ],
)
def test_bad_losses_name_the_cause(loss_fn, message):
    with pytest.raises(UsageError, match=message):
        lean(models.classifier(loss_fn=loss_fn))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_cuda_asked_for_and_absent():
    with pytest.raises(UsageError, match="CUDA was asked for"):
        lean(CASE, device="cuda")


def test_a_fused_update_is_used_only_where_layouts_agree():
    def case():
        model = nn.Sequential(nn.Conv2d(4, 24, 3), nn.Flatten(), nn.Linear(96, 5))
        model[2].weight = nn.Parameter(torch.randn(5, 192).chunk(2, 1)[0])
        batch = torch.randn(8, 4, 4, 4), torch.randint(5, (8,))
        return model, lambda step: batch, models.classify

    run = lean(case, steps=1, optimizer=adamw, plan={"lean_update": {"fused": True}})
    run.model.to(memory_format=torch.channels_last)
    torch.manual_seed(0)
    batch = case()[1](0)
    for _ in range(2):
        run.trainer.step(batch)
    assert plain(case, optimizer=adamw).error(run) < 1e-4


def test_an_optimizer_that_clips_inside_is_not_elementwise():
    class Clipping(torch.optim.AdamW):
        def step(self):
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1e6)
            super().step()

    with pytest.raises(UsageError, match="not element-wise"):
        lean(CASE, optimizer=lambda model: Clipping(model.parameters()), plan={"lean_update": {}})


def test_the_measured_peak_is_not_lowered_by_what_an_earlier_profile_saw():
    with torch.autograd.profiler.profile(profile_memory=True):
        stale = [torch.empty(2**22)]

    def loss_fn(model, batch):
        stale.clear()
        return models.classify(model, batch)

    peaks = [
        lean(models.classifier(500, loss_fn=f), steps=1).trainer.peak_bytes
        for f in (loss_fn, models.classify)
    ]
    assert not stale
    assert peaks[0] == peaks[1]


@pytest.mark.parametrize("arrays", [(0, 1), (1,)])
def test_a_numpy_array_is_named_as_why_the_batch_stays_whole(arrays):
    model = models.tower()
    batch = tuple(part.numpy() if i in arrays else part for i, part in enumerate(models.labelled()(0)))
    report = leanstep.plan(
        model, sgd(model), lambda m, b: models.classify(m, [*map(torch.as_tensor, b)]), batch, device="cpu"
    )
    reason = next(found.reason for found in report.strategies if found.name == "gradient_accumulation")
    assert f"batch[{arrays[0]}] is a NumPy array" in reason
