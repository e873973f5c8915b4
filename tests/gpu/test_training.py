"""What only a real card can show: streams, pinned memory, and real out-of-memory errors."""

import gc
import itertools
import logging

import pytest
import torch
from torch import nn

from leanstep import DoesNotFitError, LeanTrainer, UpdateInterruptedError
from leanstep.backends.pinned import Pinner
from leanstep.control.controller import Controller
from leanstep.control.pace import Pace
from leanstep.core.plans import Plan
from leanstep.planner import fingerprint
from tests import models
from tests.plain import adamw, lean, plain, sgd

pytestmark = pytest.mark.gpu
MIB = 2**20
CASE = models.language(vocabulary=4099, width=256, depth=6, rows=16, length=256)
FUSED = {"lean_update": {"fused": True}}
SINGLE = {
    "lean_update": {"fused": True},
    "sliced_loss": {},
    "gradient_accumulation": {"micro_batch_size": 6},
    "activation_checkpointing": {},
    "update_in_backward": {},
    "optimizer_offload": {},
    "activation_offload": {},
    "weight_streaming": {},
}
PLANS = [
    *({name: settings} for name, settings in SINGLE.items()),
    *({a: SINGLE[a], b: SINGLE[b]} for a, b in itertools.combinations(SINGLE, 2)),
]
RACY = {
    "offload": FUSED | {"optimizer_offload": {}, "update_in_backward": {}},
    "streaming": FUSED | {"weight_streaming": {}, "update_in_backward": {}, "sliced_loss": {}},
    "part of a table": FUSED | {"optimizer_offload": {"share": 0.85}, "sliced_loss": {}},
    "activations": FUSED | {"activation_offload": {}},
    "selective": FUSED | {"activation_checkpointing": {"keep_products": True}},
    "segments": FUSED | {"activation_checkpointing": {"segment_ratio": 5}, "update_in_backward": {}},
    "everything": SINGLE,
}


@pytest.fixture(autouse=True)
def clean_device():
    gc.collect()
    torch.cuda.empty_cache()
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def on_gpu(run, *args, **options):
    return run(*args, device="cuda", **{"optimizer": adamw, **options})


@pytest.fixture(scope="module")
def reference():
    run = on_gpu(plain, CASE, measure=True)
    run.model.cpu()
    run.optimizer = None
    return run


@pytest.mark.parametrize("plan", PLANS, ids="+".join)
def test_weights_and_peak_under_each_strategy_and_pair(plan, reference):
    run = on_gpu(lean, CASE, plan=plan, measure=True)
    assert reference.error(run) < 1e-3
    predicted = run.trainer._controller.record.prediction().peak_allocated_bytes
    # cuBLAS's workspaces were there before the step.
    assert run.peak == pytest.approx(predicted - 65 * MIB, rel=0.05, abs=6 * MIB)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_runs_of_operators_replay_dropout_at_the_predicted_peak(autocast):
    case = models.language(vocabulary=301, width=256, depth=6, rows=16, length=256, dropout=0.1)
    plan = {"activation_checkpointing": {"segment_ratio": 5}}
    run = on_gpu(lean, case, plan=plan, mixed_precision="bf16" if autocast else "no", measure=True)
    assert on_gpu(plain, case, autocast=autocast).error(run) < (0.05 if autocast else 1e-3)
    predicted = run.trainer._controller.record.prediction().peak_allocated_bytes
    assert run.peak == pytest.approx(predicted - 65 * MIB, rel=0.05, abs=6 * MIB)


@pytest.mark.parametrize("name", RACY)
def test_twenty_steps_match_again_and_again(name):
    reference = on_gpu(plain, CASE, steps=20)
    for _ in range(3):
        assert reference.error(on_gpu(lean, CASE, steps=20, plan=RACY[name], verify=False)) < 2e-3


@pytest.mark.parametrize("plan", [{}, {"keep_products": True}], ids=["whole", "selective"])
def test_recomputation_replays_dropout(plan):
    case = models.language(width=64, length=64, dropout=0.2)
    run = on_gpu(lean, case, plan={"activation_checkpointing": plan})
    assert on_gpu(plain, case).error(run) < 1e-3


@pytest.mark.parametrize(
    "name", ["SGD", "RMSprop", "Adagrad", "NAdam", "Adamax", "RAdam", "ASGD", "Adadelta"]
)
def test_offloading_any_elementwise_optimizer_with_clipping(name):
    extra = {"SGD": {"momentum": 0.9}, "RMSprop": {"eps": 1e-3}, "Adagrad": {"eps": 1e-3}}.get(name, {})

    def optimizer(model):
        rate = 1.0 if name == "Adadelta" else 1e-2
        return getattr(torch.optim, name)(model.parameters(), lr=rate, **extra)

    case = models.classifier(width=256, depth=2)
    run = on_gpu(lean, case, optimizer=optimizer, max_grad_norm=0.5, plan={"optimizer_offload": {"share": 1}})
    assert on_gpu(plain, case, optimizer=optimizer, clip=0.5).error(run) < 1e-3
    state = run.optimizer.state[run.model[1].body[0].weight].values()
    assert all(value.is_cpu for value in state if value.dim())


def test_streaming_with_clipping_and_frozen_weights():
    def case():
        model, make_batch, loss_fn = CASE()
        for layer in model.layers[:3]:
            layer.mlp.requires_grad_(False)
        return model, make_batch, loss_fn

    run = on_gpu(lean, case, max_grad_norm=0.1, plan=FUSED | {"weight_streaming": {}})
    assert on_gpu(plain, case, clip=0.1).error(run) < 1e-3
    assert run.model.layers[0].mlp[0].weight.is_cpu
    run.trainer.close()
    assert all(parameter.is_cuda for parameter in run.model.parameters())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_lower_precision_stays_close(precision):
    reference = on_gpu(plain, CASE, optimizer=sgd)
    plan = {"sliced_loss": {}, "gradient_accumulation": {"pieces": 2}, "activation_checkpointing": {}}
    run = on_gpu(lean, CASE, optimizer=sgd, plan=plan, mixed_precision=precision)
    assert reference.error(run) < 0.03
    assert 0 < run.trainer._controller.chooser.verification.precision_difference < 0.03


def test_resuming_under_another_plan(tmp_path):
    first = on_gpu(lean, CASE, steps=2, plan=SINGLE)
    first.trainer.save_state(tmp_path)
    for plan in ({}, {"optimizer_offload": {}}):
        second = on_gpu(lean, CASE, steps=0, plan=plan)
        second.trainer.load_state(tmp_path)
        second.trainer.step(CASE()[1](2))
        assert on_gpu(plain, CASE).error(second) < 1e-3


def test_offloading_when_pinning_fails(monkeypatch, reference):
    real = Pinner._lock
    monkeypatch.setattr(Pinner, "_lock", lambda self, address, size: real(self, 0, size))
    assert reference.error(on_gpu(lean, CASE, plan=RACY["streaming"])) < 1e-3


class Hog:
    """Takes all the memory under the cap once, so that the step's next allocation really fails."""

    def __init__(self):
        self.armed, self.held, self.failures = False, [], 0

    def __call__(self, *_):
        if self.armed:
            self.armed, size = False, 256 * MIB
            while size >= MIB:
                try:
                    self.held.append(torch.empty(size + 512, dtype=torch.uint8, device="cuda"))
                except torch.OutOfMemoryError:
                    size //= 2


@pytest.mark.parametrize("phase", ["forward", "backward", "update"])
def test_a_real_failure_in_each_phase_ends_in_the_right_weights(phase, caplog, monkeypatch):
    def optimizer(model):
        return torch.optim.RMSprop(model.parameters(), lr=1e-4, eps=1e-4)

    case = models.classifier(
        rows=8192, width=1024, extra=lambda: [torch.nn.BatchNorm1d(4096), torch.nn.Dropout()]
    )
    reference, hog = on_gpu(plain, case, optimizer=optimizer, steps=4), Hog()
    reference.model.cpu()
    reference.optimizer = None
    run = on_gpu(lean, case, optimizer=optimizer, steps=2, budget="3GiB", plan={})
    make_batch = models.labelled(8192, 1024)
    hooks = {
        "forward": lambda: run.model[3].register_forward_pre_hook(hog),
        "backward": lambda: run.model[4].body[0].weight.register_hook(hog),
        "update": lambda: run.optimizer.register_step_pre_hook(hog),
    }
    hook, recover = hooks[phase](), run.trainer._controller.recover

    def let_go(*arguments):
        hog.held.clear()
        hook.remove()
        recover(*arguments)

    monkeypatch.setattr(run.trainer._controller, "recover", let_go)
    hog.armed = True
    with caplog.at_level(logging.WARNING, "leanstep"):
        for step in (2, 3):
            run.trainer.step(make_batch(step))
    assert [("out of memory" in record.message) for record in caplog.records] == [True]
    assert reference.error(run) < 1e-3


def test_memory_that_stays_taken_leads_to_a_tighter_plan(reference):
    run = on_gpu(lean, CASE, steps=1, budget="1GiB")
    torch.cuda.empty_cache()
    taken = torch.empty(700 * MIB, dtype=torch.uint8, device="cuda")
    for step in (1, 2):
        run.trainer.step(CASE()[1](step))
    del taken
    assert reference.error(run) < 1e-3
    assert run.trainer._controller.record.decision.need < 400 * MIB


def test_garbage_takes_none_of_the_budget_and_live_tensors_are_named():
    cycle = [torch.empty(1000 * MIB, dtype=torch.uint8, device="cuda")]
    cycle.append(cycle)
    with pytest.raises(DoesNotFitError, match=r"Your plan peaks.* of the budget cannot be used"):
        on_gpu(lean, CASE, steps=1, budget="1GiB", plan=FUSED)
    del cycle
    run = on_gpu(lean, CASE, steps=1, budget="1GiB", plan=FUSED)
    assert run.trainer._controller.record.decision.limits.taken < 100 * MIB


def test_a_half_applied_update_stops_training():
    run, hog = on_gpu(lean, CASE, steps=1, budget="1GiB", plan=FUSED | {"update_in_backward": {}}), Hog()
    calls = itertools.count()

    class InTheFourthBlock(torch.utils._python_dispatch.TorchDispatchMode):  # a hook would change the plan
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            hog.armed = "gelu_backward" in op.__name__ and next(calls) == 3
            hog()
            return op(*args, **(kwargs or {}))

    with pytest.raises(UpdateInterruptedError, match="last saved state"), InTheFourthBlock():
        run.trainer.step(CASE()[1](1))
    hog.held.clear()


def test_varying_lengths_leave_memory_flat():
    lengths = torch.randint(32, 513, (300,), generator=torch.Generator().manual_seed(0)).tolist()
    model, make_batch, loss_fn = models.language(4099, 256, 4, rows=16, length=lengths.__getitem__)()
    budget, at_rest = torch.cuda.memory_allocated() + 400 * MIB, []
    with LeanTrainer(model, adamw(model), loss_fn, budget=budget, mixed_precision="no") as trainer:
        for step in range(300):
            trainer.step(make_batch(step))
            at_rest.append(torch.cuda.memory_allocated())
            assert torch.cuda.memory_reserved() <= budget
    assert max(at_rest[150:]) <= max(at_rest[:50]) + 2 * MIB


def test_nothing_fits_and_nothing_is_held(tmp_path):
    model, make_batch, loss_fn = CASE()
    trainer, before = LeanTrainer(model, adamw(model), loss_fn, budget="20MiB"), torch.cuda.memory_allocated()
    with pytest.raises(DoesNotFitError):
        trainer.step(make_batch(0))
    assert torch.cuda.memory_allocated() <= before + 65 * MIB
    trainer.save_state(tmp_path)


@pytest.mark.parametrize("wrapped", [False, True], ids=["needs values", "DataParallel"])
def test_a_step_that_must_be_measured_is_planned_under_the_cap(wrapped):
    def case():
        loss_fn = models.classify if wrapped else models.classify_with_values
        model, make_batch, _ = models.classifier(rows=16384, width=256, depth=8)()
        return torch.nn.DataParallel(model, [0]) if wrapped else model, make_batch, loss_fn

    reference = on_gpu(plain, case, measure=True)
    reference.model.cpu()
    reference.optimizer = None
    run = on_gpu(lean, case, budget=reference.peak // 2 + 90 * MIB)
    assert run.trainer._controller.chooser.needs_values
    assert reference.error(run) < 1e-3
    with pytest.raises(DoesNotFitError):
        on_gpu(lean, case, budget="80MiB")


def test_sparse_products_match():
    from tests.contract.training.test_sparse import graph

    assert on_gpu(plain, graph).error(on_gpu(lean, graph, plan={"sparse_products": {}})) < 1e-3


@pytest.mark.parametrize("slow", [0, 1])
def test_a_close_rival_is_timed_on_real_batches_and_the_faster_stays(monkeypatch, slow):
    """One of the two plans seems to take a minute, which no prediction could know."""
    rival = Plan({"gradient_accumulation": {"micro_batch_size": 3000}})
    monkeypatch.setattr("leanstep.planner.selection.Selection._rival", lambda *_: rival)
    monkeypatch.setattr("leanstep.control.pace._SLOW", float("inf"))
    monkeypatch.setattr("leanstep.control.pace._FAR", float("inf"))
    step, add, plans = Controller._step, Pace.add, []

    def held_up(pace, seconds, *args):
        return add(pace, seconds + 60 * (len(set(plans)) - 1 == slow), *args)

    monkeypatch.setattr(Controller, "_step", lambda *args: (plans.append(args[-1].plan), step(*args))[1])
    monkeypatch.setattr(Pace, "add", held_up)
    case, options = models.classifier(rows=2**15, width=256), {"steps": 52, "device": "cuda"}
    found = lean(case, budget="800MiB", **options)
    assert plans[0] == plans[24] != plans[25] == plans[49] and plans[-1] == plans[25 * (1 - slow)]
    assert plain(case, **options).error(found) < 1e-2


@pytest.mark.parametrize(("norm", "is_on"), [(nn.Identity, False), (nn.BatchNorm2d, True)])
def test_grouped_convolutions_are_verified_without_cudnn_unless_it_runs_more(monkeypatch, norm, is_on):
    def case():
        layers = [
            nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), norm(8), nn.Conv2d(8, 8, 1), nn.Tanh())
            for _ in range(4)
        ]
        images = torch.randn(3, 16, 8, 16, 16)
        return nn.Sequential(*layers), images.__getitem__, lambda model, x: (model(x) - x).square().mean()

    seen, fold = set(), fingerprint._fold
    monkeypatch.setattr(fingerprint, "_fold", lambda t: seen.add(torch.backends.cudnn.enabled) or fold(t))
    run = on_gpu(lean, case, optimizer=sgd, plan={"activation_checkpointing": {}})
    assert seen == {is_on} and torch.backends.cudnn.enabled
    assert run.trainer._controller.record.verification.status == "verified"
    assert on_gpu(plain, case, optimizer=sgd).error(run) < 1e-2
