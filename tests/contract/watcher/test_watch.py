import collections
import gc
import inspect
import json
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import leanstep
from leanstep.core.trace import Allocation
from leanstep.watcher import watching
from tests.profiled import profiled_peak

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def here(offset=0):
    return f"test_watch.py:{inspect.currentframe().f_back.f_lineno + offset}"


def build(device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Dropout(0.1), nn.Linear(256, 64)).to(device)
    return model, torch.optim.AdamW(model.parameters())


def train_step(model, optimizer, rows=512):
    optimizer.zero_grad()
    output = model(torch.randn(rows, 64, device=model[0].weight.device))
    loss = output.square().mean()
    loss.backward()
    optimizer.step()
    return loss, output


def troubles(watcher):
    kinds = ("growth", "summed_graph", "evaluation_graph", "out_of_memory")
    return {f.kind: f"{f.title}. {f.evidence}" for f in watcher.report().findings if f.kind in kinds}


def test_the_peak_is_the_profilers_and_the_training_is_unchanged():
    trained = []

    def train():
        model, optimizer = build()
        for _ in range(3):
            train_step(model, optimizer)
        trained.append(model)

    truth, (plain,) = profiled_peak(train), trained

    model, optimizer = build()
    with leanstep.watch(device="cpu") as watcher:
        for _ in range(3):
            train_step(model, optimizer)
    report, weights = watcher.report(), sum(p.nbytes for p in model.parameters())
    assert report.steps == 3
    assert report.peak.peak_allocated_bytes == pytest.approx(truth, rel=0.01)
    assert (report.peak.source, report.peak.peak_phase) == ("measured", "backward")
    assert {point.phase for point in report.peak.timeline} == {"forward", "backward", "optimizer"}
    held = report.held_by_category
    assert (held["parameters"], held["gradients"]) == (weights, weights)
    assert held["optimizer_state"] == pytest.approx(2 * weights, abs=64)
    assert report.largest_tensors[0].source.startswith("test_watch.py:")
    assert not troubles(watcher)
    assert json.loads(report.to_json())["peak"]["by_category"] == report.peak.by_category
    assert "on the CPU over 3 steps (measured)" in str(report)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("every", [1, 3])
def test_kept_tensors_are_traced_to_their_line(device, every):
    model, optimizer = build(device)
    kept = []
    with leanstep.watch(device=device) as watcher:
        for step in range(14):
            output = train_step(model, optimizer, rows=24)[1]
            if step % every == 0:
                line = here(1)
                kept.append(output.detach().relu())
    assert list(troubles(watcher)) == ["growth"]
    assert f"grows by {6 / every:.2f} KiB a step" in troubles(watcher)["growth"]
    assert line in troubles(watcher)["growth"]


def test_a_tensor_that_is_extended_on_every_step_is_growth():
    model, optimizer = build()
    history = torch.zeros(0, 64)
    with leanstep.watch(device="cpu") as watcher:
        for _ in range(12):
            history = torch.cat([history, train_step(model, optimizer, rows=4)[1].detach()])
    assert here(-1) in troubles(watcher)["growth"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("in_place", [True, False])
def test_a_summed_loss_tensor_is_named(device, in_place):
    model, optimizer = build(device)
    total = 0
    with leanstep.watch(device=device) as watcher:
        for _ in range(5):
            loss = train_step(model, optimizer, rows=4)[0]
            if in_place:
                total += loss
            else:
                total = 0.9 * total + 0.1 * loss
    assert here(-3 if in_place else -1) in troubles(watcher)["summed_graph"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("trains_afterwards", [True, False])
def test_evaluation_that_records_a_graph_is_named(device, trains_afterwards):
    def evaluate():
        model.eval()
        total = 0
        for _ in range(8):
            output = model(torch.randn(32, 64, device=device))
            total += output.mean()
        return total.item(), here(-2), here(-1)

    model, optimizer = build(device)
    with leanstep.watch(device=device) as watcher:
        _, call, holder = evaluate()
        if trains_afterwards:
            train_step(model, optimizer)
    assert list(troubles(watcher)) == ["evaluation_graph"]
    assert f"Evaluation at {call}" in troubles(watcher)["evaluation_graph"]
    assert f"alive is {holder}" in troubles(watcher)["evaluation_graph"]


def test_healthy_habits_raise_no_alarm():
    """An unrolled cell, recomputation, two optimizers, longer batches, a bounded buffer and evaluation."""
    cell, head = nn.GRUCell(8, 8), nn.Linear(8, 1)
    optimizers = [torch.optim.Adam(module.parameters()) for module in (cell, head)]
    recent, total = collections.deque(maxlen=5), 0
    with leanstep.watch(device="cpu") as watcher:
        for step in range(12):
            state, loss = None, 0
            for x in torch.randn(6, 2 + step % 6, 8):
                state = cell(x, state)
                loss = loss + checkpoint(head, state, use_reentrant=False).mean()
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            total += (loss / 6).detach()
            recent.append(state.detach()[0].clone())
            with torch.no_grad():
                sum(head(cell(x)).sum() for x in torch.randn(6, 2, 8))
    assert (watcher.report().steps, troubles(watcher)) == (12, {})


def test_around_a_trainer_it_sees_the_steps_and_not_the_planning():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(4)))
    optimizer, options = torch.optim.AdamW(model.parameters()), {"mixed_precision": "no", "device": "cpu"}
    trainer = leanstep.LeanTrainer(model, optimizer, lambda m, x: m(x).square().mean(), "3MiB", **options)
    with leanstep.watch(device="cpu") as watcher:
        for _ in range(5):
            trainer.step(torch.randn(2048, 64))
    assert (watcher.report().steps, troubles(watcher)) == (5, {})
    assert watcher.report().peak.peak_allocated_bytes == pytest.approx(trainer.peak_bytes, rel=0.05)


def test_a_transformer_that_trains_and_generates_raises_no_alarm():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, eos_token_id=None)
    model = transformers.GPT2LMHeadModel(config)
    optimizer, ids = torch.optim.AdamW(model.parameters()), torch.randint(50, (2, 8))
    with leanstep.watch(device="cpu") as watcher:
        for _ in range(5):
            for _ in range(4):
                model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        model.generate(ids, max_new_tokens=16)
    assert (watcher.report().steps, troubles(watcher)) == (5, {})


def test_steps_can_be_marked_by_hand():
    kept = []
    with leanstep.watch(device="cpu") as watcher:
        for _ in range(5):
            kept.append(torch.ones(256))
            watcher.step()
        assert "1.00 KiB a step" in troubles(watcher)["growth"]
        kept.clear()
    assert watcher.report().peak.peak_allocated_bytes == 5 * 1024


@pytest.mark.parametrize("has_optimizer", [True, False])
def test_a_long_loop_does_not_pile_up_history(monkeypatch, has_optimizer):
    monkeypatch.setattr(watching, "OPERATORS_KEPT", 200)
    model, optimizer = build()
    counts = []
    with leanstep.watch(device="cpu"):
        for _ in range(2):
            for _ in range(100):
                train_step(model, optimizer, rows=2) if has_optimizer else model(torch.ones(2, 64))
            gc.collect()
            counts.append(sum(type(thing) is Allocation for thing in gc.get_objects()))
    assert counts[1] < counts[0] + 200


def test_it_keeps_nothing_alive_and_leaves_no_hook():
    call = nn.Module.__call__
    with leanstep.watch(device="cpu") as watcher:
        model, optimizer = build()
        train_step(model, optimizer)
        weight = weakref.ref(model[0].weight)
        del model, optimizer
        gc.collect()
    assert weight() is None
    assert watcher.report().held_by_category == {}
    assert not nn.modules.module._global_forward_pre_hooks and not nn.modules.module._global_forward_hooks
    assert nn.Module.__call__ is call


def test_a_loaders_workers_run_undisturbed(monkeypatch):
    monkeypatch.setattr(watching, "OPERATORS_KEPT", 5)
    with leanstep.watch(device="cpu"):
        batches = list(DataLoader(torch.arange(32.0), batch_size=8, num_workers=1))
    assert torch.cat(batches).tolist() == list(range(32))


def test_running_out_of_host_memory_is_explained_on_the_error():
    column = torch.ones(1, 1).expand(2**24, 1)
    with pytest.raises(RuntimeError, match="allocate") as raised, leanstep.watch(device="cpu") as watcher:
        column - column.t()
    assert f"Out of memory in forward at {here(-1)}: one tensor is too large" in raised.value.__notes__[0]
    assert "1024 TiB" in troubles(watcher)["out_of_memory"]


def test_other_errors_pass_through_untouched():
    with pytest.raises(RuntimeError, match="size") as raised, leanstep.watch(device="cpu"):
        torch.ones(2) + torch.ones(3)
    assert not hasattr(raised.value, "__notes__")


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta", 1.5])
def test_a_bad_device_is_refused(device):
    with pytest.raises(leanstep.UsageError, match="'cpu'"):
        leanstep.watch(device=device)


def test_a_watcher_that_never_ran_says_so():
    with pytest.raises(leanstep.UsageError, match=r"with leanstep\.watch"):
        leanstep.watch(device="cpu").report()
