"""Quantized weights and optimizers that cannot be sliced, against a plain loop and the profiler."""

import dataclasses
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import leanstep
from leanstep.backends.backend import PREDICT_VARIABLE, Backend
from leanstep.backends.present import detect
from leanstep.core import tracer
from leanstep.runtime.python_state import Follower
from tests import models
from tests.plain import adamw, lean, plain, row
from tests.profiled import profiled_peak
from tests.quantized import KINDS, OPTIMIZERS, adapted, trained_weights

CPU = torch.device("cpu")
SMALL = {"vocabulary": 128, "width": 128, "depth": 2, "rows": 4, "length": 16}


def is_marked(tensor):
    return any(hasattr(part.untyped_storage(), "on_host") for part in leanstep._torch.dense_parts(tensor))


class WithAHost(Backend):
    """The CPU, with some of its memory set apart as a host's."""

    def to_host(self, tensor):
        if tracer.simulated():
            return tracer.put_on_host(tensor)
        copy = tensor if is_marked(tensor) else tensor.clone()
        copy.untyped_storage().on_host = True
        return copy

    def on_host(self, tensor):
        return super().on_host(tensor) or is_marked(tensor)


class NoArithmeticOnTheHost(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and not op.__name__.startswith(("copy_", "empty_like", "clone", "_foreach_copy")):
            tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            assert not any(map(is_marked, tensors)), f"{op} was given a tensor on the host"
        return op(*args, **(kwargs or {}))


@pytest.fixture
def host(monkeypatch):
    hardware = dataclasses.replace(detect(CPU), link_bandwidth=1e10)
    monkeypatch.setattr("leanstep.trainer.backend_for", lambda *args: WithAHost(hardware, CPU))


@pytest.fixture(autouse=True)
def uncompiled():
    """torchao compiles its update, which takes seconds for each shape."""
    with torch.compiler.set_stance("force_eager"):
        yield


def one_more_step(run, case):
    with NoArithmeticOnTheHost():
        run.trainer.step(case()[1](2))


@pytest.mark.parametrize("kind", KINDS)
def test_quantized_weights_are_streamed(host, kind):
    case = adapted(kind, **SMALL)
    run = lean(case, steps=2, optimizer=adamw, plan={"weight_streaming": {}})
    one_more_step(run, case)
    assert torch.equal(trained_weights(run), trained_weights(plain(case, optimizer=adamw)))
    assert all(is_marked(layer.mlp[0].base.weight) for layer in run.model.layers)


@pytest.mark.parametrize("kind", KINDS)
def test_their_peak_is_predicted_and_planning_leaves_them_as_they_were(kind):
    case = adapted(kind, vocabulary=64, width=256, depth=2, rows=2, length=32)
    reference = plain(case, steps=2, optimizer=adamw)
    torch.manual_seed(0)
    model, make_batch, loss_fn = case()
    optimizer = adamw(model)
    report = leanstep.plan(model, optimizer, loss_fn, make_batch(0), gpu="t4", mixed_precision="no")
    assert row(report, "weight_streaming").after_bytes is not None
    predicted = leanstep.plan(model, optimizer, loss_fn, make_batch(0), device="cpu").baseline

    def step(index):
        loss_fn(model, make_batch(index)).backward()
        optimizer.step()
        optimizer.zero_grad()

    step(0)
    rise = profiled_peak(lambda: step(1))
    trained = [[w for w in each.parameters() if w.requires_grad] for each in (model, reference.model)]
    assert all(map(torch.equal, *trained))
    assert predicted.peak_allocated_bytes - predicted.at_rest_bytes[1] == pytest.approx(rise, rel=0.05)
    bits, frozen = 4 if "4" in kind else 8, 2 * 12 * 256**2
    others = 4 * sum(w.numel() for w in model.parameters() if type(w) is nn.Parameter)
    assert 1 <= (predicted.by_category["parameters"] - others) / (frozen * bits / 8) < 1.1


@pytest.mark.parametrize("kind", ["int8", "torchao nf4"])
def test_real_steps_that_are_tried_for_a_plan_leave_them_as_they_were(monkeypatch, kind):
    case = adapted(kind, **SMALL)
    monkeypatch.setenv(PREDICT_VARIABLE, "0")
    run = lean(case, steps=2, optimizer=adamw, plan={"activation_checkpointing": {}})
    assert torch.equal(trained_weights(run), trained_weights(plain(case, steps=2, optimizer=adamw)))
    assert run.trainer._controller.record.prediction().source == "measured"


def test_a_layer_that_was_never_quantized_is_refused_with_the_way_out():
    model = nn.Sequential(pytest.importorskip("bitsandbytes").nn.Linear4bit(64, 64), nn.Linear(64, 1))
    with pytest.raises(leanstep.UsageError, match=r"model\.to\("):
        leanstep.LeanTrainer(model, adamw(model), models.classify)


@pytest.mark.parametrize("placement", ["optimizer_offload", "weight_streaming"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_that_take_whole_parameters_run_in_backward_and_from_the_host(host, name, placement):
    case, optimizer = models.language(**SMALL), OPTIMIZERS[name]
    reference = plain(case, optimizer=optimizer)
    run = lean(case, steps=2, optimizer=optimizer, plan={placement: {}, "update_in_backward": {}})
    one_more_step(run, case)
    assert reference.error(run) == 0
    state = run.optimizer.state[run.model.layers[0].mlp[0].weight].values()
    assert any(isinstance(value, torch.Tensor) and is_marked(value) for value in state)


@pytest.mark.parametrize("name", ["bitsandbytes", "torchao"])
def test_eight_bit_state_is_predicted_at_its_size_and_can_be_offloaded(name):
    model, make_batch, loss_fn = models.language(vocabulary=8, width=256, depth=2, rows=1, length=8)()
    optimizer = OPTIMIZERS[name](model)
    report = leanstep.plan(model, optimizer, loss_fn, make_batch(0), gpu="t4")
    weights = sum(weight.numel() for weight in model.parameters())
    assert report.baseline.by_category["optimizer_state"] == pytest.approx(2.1 * weights, rel=0.05)
    offload = row(report, "optimizer_offload")
    assert offload.after_bytes < offload.before_bytes and not optimizer.state


@pytest.mark.parametrize(("rate", "is_lost"), [(1e-5, True), (1e-2, False)])
def test_bf16_weights_are_warned_of_just_if_they_lose_updates(rate, is_lost):
    model, make_batch, _ = models.classifier()()
    model, (rows, labels) = model.bfloat16(), make_batch(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    before = torch.nn.utils.parameters_to_vector(model.parameters())
    report = leanstep.plan(model, optimizer, models.classify, (rows.bfloat16(), labels), gpu="h100")
    models.classify(model, (rows.bfloat16(), labels)).backward()
    optimizer.step()
    stuck = float((torch.nn.utils.parameters_to_vector(model.parameters()) == before).float().mean())
    found = [finding.evidence for finding in report.findings if finding.kind == "bf16_weights"]
    assert bool(found) == is_lost == (stuck > 0.1)
    assert all(any(f"{stuck + off:.0%}" in text for off in (-0.01, 0, 0.01)) for text in found)


def test_torchaos_update_stays_compiled_during_backward_and_is_predicted_so(monkeypatch):
    compiled = []
    case, optimizer = (
        models.language(vocabulary=8, width=256, depth=2, rows=1, length=8),
        OPTIMIZERS["torchao"],
    )
    plan = {"activation_checkpointing": {}, "update_in_backward": {}}
    run = lean(case, steps=1, optimizer=optimizer, plan=plan)
    predicted, largest = run.trainer.report().chosen, max(w.nbytes for w in run.model.parameters())
    assert predicted.by_category.get("temporaries", 0) < 2.2 * largest  # the two new moments

    def update(value):
        compiled.append(torch.compiler.is_compiling())
        return value + 1

    fused = torch.compile(update, backend="eager")
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda *_: fused(torch.ones(1)))
    with torch.compiler.set_stance("default"):
        run.trainer.step(case()[1](1))
    assert compiled and all(compiled)


def test_an_8_bit_weight_that_was_moved_without_its_alias_is_predicted_as_one_tensor():
    def peak(apart):
        model, make_batch, loss_fn = adapted("int8", width=512, depth=2, rows=1, length=8)()
        for weight in model.parameters() if apart else ():
            if weight.dtype is torch.int8:
                weight.data = weight.data.clone()  # which is all that model.to does
        return leanstep.plan(model, adamw(model), loss_fn, make_batch(0), gpu="t4").baseline.by_category

    assert peak(apart=True) == peak(apart=False)


def test_a_settled_step_does_not_search_the_blocks_of_a_checkout_of_bitsandbytes_again(monkeypatch):
    monkeypatch.setattr("leanstep.runtime.reach.users_bases", lambda kind: kind.__mro__[:1])
    monkeypatch.setattr("leanstep.runtime.reach.is_users", lambda name: "bitsandbytes" in (name or ""))
    case = adapted("nf4", **SMALL)
    run = lean(case, steps=3, optimizer=adamw, plan={"activation_checkpointing": {}})
    with mock.patch.object(Follower, "refresh") as refresh:
        run.trainer.step(case()[1](3))
    refresh.assert_not_called()
