"""Categories, modules, source lines and operator costs."""

import inspect
import weakref

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.predicted import plain_steps, trace_of
from leanstep.backends.cards import find_card
from leanstep.core import tracer
from leanstep.core.trace import Operator, Trace
from leanstep.tracing.footprint import footprint, largest_tensors, peak_bytes, safety_margin
from leanstep.tracing.recorder import record
from leanstep.tracing.simulation import simulate, simulate_script
from leanstep.units import GIB
from tests.contract.tracing.support import CPU, H100, allocations, mean_square, operators, workload_of


def line_of(owner, text):
    lines, first = inspect.getsourcelines(owner)
    return f"test_accounting.py:{first + next(i for i, line in enumerate(lines) if text in line)}"


class EveryPair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        pairs = grad @ grad.t()
        return grad * pairs[:, :1]


class Pairs(nn.Module):
    def forward(self, x):
        return EveryPair.apply(x)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(2000, 1))

    def forward(self, x):
        return x + self.table.expand(-1, 4000)[3, 3]


def test_categories_at_the_peak_are_what_the_objects_hold():
    workload = workload_of(batch=torch.randn(8, 256))
    weights = sum(p.nbytes for p in workload.model.parameters())
    result = footprint(trace_of(workload, CPU, attribute=True), CPU)
    held = result.by_category
    assert result.peak_phase == "optimizer" and held["parameters"] == held["gradients"] == weights
    assert held["optimizer_state"] == pytest.approx(2 * weights, abs=100)
    assert held["buffers"] == sum(b.nbytes for b in workload.model.buffers())
    assert held["inputs"] == workload.batch.nbytes
    assert sum(held.values()) == sum(result.by_module.values()) == result.peak_allocated_bytes
    assert result.by_module["0"] == pytest.approx(4 * 257 * 512 * 4, abs=100)
    assert result.at_rest_bytes[1] - result.at_rest_bytes[0] == pytest.approx(2 * weights, abs=100)
    assert max(sum(point.by_category.values()) for point in result.timeline) == result.peak_allocated_bytes


def test_activations_are_what_autograd_saves():
    workload, saved = workload_of(), {}
    known = {t.data_ptr() for t in (*workload.model.state_dict().values(), workload.batch)}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = mean_square(workload.model, workload.batch)
    found = allocations(trace_of(workload, CPU, steps=1), category="activations")
    expected = loss.nbytes + sum(size for address, size in saved.items() if address not in known)
    assert sum(allocation.bytes for allocation in found) == pytest.approx(expected, abs=8)


def test_autocast_copies_of_weights_are_told_apart():
    copies = allocations(trace_of(workload_of(), H100, "bf16", steps=1), category="autocast_copies")
    assert sorted(a.shape for a in copies) == [(256,), (256, 512), (512,), (512, 256)]


def test_a_gradient_is_labelled_though_it_is_gone_before_backward_ends():
    with simulate(workload := workload_of(), H100) as simulation:
        weight = workload.model[3].weight
        handle = weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
        mean_square(workload.model, simulation.batch).backward()
        handle.remove()
    assert allocations(simulation.trace(), category="gradients", module="3", bytes=weight.nbytes)


def test_a_tensor_made_in_a_custom_backward_names_its_own_line():
    workload = workload_of(nn.Sequential(nn.Linear(8, 8), Pairs()), torch.randn(40_000, 8))
    top = largest_tensors(trace_of(workload, H100, attribute=True), 1)[0]
    assert (top.shape, top.op, top.module) == ([40_000, 40_000], "mm", "1")
    assert top.source == line_of(EveryPair, "grad @ grad.t()")


@pytest.mark.parametrize("real", [False, True])
def test_a_tensor_made_in_backward_names_the_forward_line(real):
    workload = workload_of(nn.Sequential(nn.Identity(), Lookup()), torch.randn(8))
    if real:
        with record("cpu") as recorder:  # it finds the model by itself
            plain_steps(workload, workload.batch, "cpu", steps=1)
    top = largest_tensors(recorder.trace() if real else trace_of(workload, CPU, attribute=True), 1)[0]
    assert (top.shape, top.module, top.source) == ([2000, 4000], "1", line_of(Lookup, "expand"))


def test_a_recorder_keeps_nothing_alive_and_can_forget_its_history():
    model = nn.Linear(64, 64)
    gone = weakref.ref(model.weight)
    with record("cpu", model=model) as recorder:
        kept = [model(torch.ones(100, 64)).detach() for _ in range(3)]
        with recorder.paused():
            kept.append(torch.ones(1000))
        del model
        recorder.restart()
        assert gone() is None and [a.bytes for a in recorder.live()] == [kept[0].nbytes] * 3
    assert len(recorder.trace().events) == 3


def test_recording_does_not_change_training():
    weights = []
    for watched in (False, True):
        torch.manual_seed(0)
        workload = workload_of()
        with record("cpu") if watched else tracer.observed_by(None):
            plain_steps(workload, workload.batch, "cpu")
        weights.append(workload.model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_arithmetic_agrees_with_torchs_counter():
    layers = [nn.Conv2d(4, 8, 3), nn.ConvTranspose2d(8, 4, 2, 2), nn.Flatten(), nn.Linear(4 * 12 * 12, 16)]
    workload = workload_of(nn.Sequential(*layers), torch.randn(2, 4, 8, 8))
    with FlopCounterMode(display=False) as counter:
        mean_square(workload.model, workload.batch).backward()
    trace = trace_of(workload, H100, steps=1)
    assert sum(e.flops for e in trace.events if isinstance(e, Operator)) == counter.get_total_flops()


@pytest.mark.parametrize(
    ("card", "precision", "convolution", "product"),
    [("H100", "fp32", "tf32", "fp32"), ("T4", "fp32", "fp32", "fp32"), ("T4", "fp16", "half", "half")],
)
def test_the_arithmetic_unit_follows_card_and_precision(card, precision, convolution, product):
    workload = workload_of(nn.Sequential(nn.Conv1d(8, 8, 1), nn.Linear(8, 8)), torch.randn(2, 8, 8))
    trace = trace_of(workload, find_card(card), precision, steps=1)
    assert (operators(trace, "convolution")[0].unit, operators(trace, "addmm")[0].unit) == (
        convolution,
        product,
    )


def test_traffic_and_waiting():
    with simulate_script(H100) as simulation:
        matrix = torch.empty(1024, 1024)
        (matrix + matrix[0].expand(1024, -1)).t().mul_(2).sum().item()
    trace = simulation.trace()
    # A broadcast row is read once, but keeps the kernel from loading several elements at a time.
    assert operators(trace, "add")[0].bytes_moved == int(1.3 * (2 * matrix.nbytes + 4096))
    assert operators(trace, "mul_")[0].bytes_moved == 2 * matrix.nbytes
    assert operators(trace, "t")[0].kernels == 0 and operators(trace, "_local_scalar_dense")[0].syncs
    assert not any(getattr(event, "syncs", False) for event in trace_of(workload_of(), H100).events)


def test_guesses_and_unchecked_cards_widen_the_margin():
    margin = safety_margin(Trace(), H100, 4 * GIB)
    assert 0 < margin < 0.02 * 4 * GIB
    assert safety_margin(Trace(assumptions=["a guess"]), H100, 4 * GIB) > margin
    assert safety_margin(Trace(uncertain_bytes=1000), H100, 4 * GIB) == margin + 1000
    assert safety_margin(Trace(), find_card("T4"), 4 * GIB) > margin


@pytest.mark.parametrize("hardware", [H100, CPU])
def test_an_empty_trace_holds_nothing(hardware):
    assert peak_bytes(Trace(), hardware) == footprint(Trace(), hardware).peak_reserved_bytes == 0
    assert largest_tensors(Trace()) == []
