"""Simulating and recording where a card is present, with the allocator's counters as the truth."""

import copy

import pytest
import torch
from torch import nn

from benchmarks.predicted import plain_steps, trace_of
from leanstep.backends.present import detect
from leanstep.runtime.workload import Workload
from leanstep.tracing.fakes import is_fake
from leanstep.tracing.footprint import peak_bytes
from leanstep.tracing.recorder import record
from leanstep.tracing.simulation import without_data

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")


def workload_on_cuda(loss_fn=lambda model, batch: model(batch).square().mean()):
    encoder = nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
    model = nn.Sequential(nn.Embedding(5000, 512), encoder, nn.BatchNorm1d(256), nn.Linear(512, 5000)).cuda()
    batch = torch.randint(5000, (32, 256), device=CUDA)
    return Workload(model, torch.optim.AdamW(model.parameters()), loss_fn, batch)


def without_blas_workspaces(trace, hardware):
    opened = sum(event.bytes for event in trace.events if "cuBLAS" in getattr(event, "op", ""))
    return peak_bytes(trace, hardware) - opened


def measured_peak(precision):
    plain_steps(warm := workload_on_cuda(), warm.batch, "cuda", precision, steps=1)
    del warm
    before = torch.cuda.memory_allocated()
    workload = workload_on_cuda()
    torch.cuda.reset_peak_memory_stats()
    plain_steps(workload, workload.batch, "cuda", precision)
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_model_on_the_card_is_predicted_without_allocating(precision):
    measured, hardware, workload = measured_peak(precision), detect(CUDA), workload_on_cuda()
    torch.cuda.reset_peak_memory_stats()
    trace = trace_of(workload, hardware, precision, attribute=True)
    assert torch.cuda.max_memory_allocated() <= torch.cuda.memory_allocated() + 512  # to ask for a kernel
    assert without_blas_workspaces(trace, hardware) == pytest.approx(measured, rel=0.02)


def test_a_recording_matches_the_counters():
    measured, workload = measured_peak("bf16"), workload_on_cuda()
    with record(CUDA, model=workload.model, optimizer=workload.optimizer, batch=workload.batch) as recorder:
        plain_steps(workload, workload.batch, "cuda", "bf16")
    assert without_blas_workspaces(recorder.trace(), detect(CUDA)) == pytest.approx(measured, rel=0.02)
    gradients = [a for a in recorder.trace().events if getattr(a, "category", "") == "gradients"]
    assert {"0", "3"} <= {allocation.module for allocation in gradients}


def test_training_goes_on_as_if_nothing_had_happened():
    workload = workload_on_cuda()
    plain_steps(workload, workload.batch, "cuda", steps=1)
    before = copy.deepcopy((workload.model.state_dict(), workload.optimizer.state_dict()["state"]))
    random_state = torch.cuda.get_rng_state()
    trace_of(workload, detect(CUDA), "bf16")
    after = (workload.model.state_dict(), workload.optimizer.state_dict()["state"])
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
    plain_steps(workload, workload.batch, "cuda", steps=1)


def test_tensors_on_the_card_outside_the_model_are_read_and_left_alone():
    teacher = nn.Sequential(nn.Embedding(5000, 64), nn.BatchNorm1d(256), nn.Linear(64, 5000)).cuda()
    scale, total = torch.ones(5000, device=CUDA), torch.zeros((), device=CUDA)
    before = copy.deepcopy(teacher.state_dict())

    def loss_fn(model, batch):
        noise = torch.randn(5000, device="cuda") + torch.tensor([1.0], device=scale.device).cuda()
        loss = ((model(batch.to("cuda")) - teacher(batch)) * scale + noise).square().mean()
        total.add_(loss.detach())
        return loss

    trace_of(workload_on_cuda(loss_fn), detect(CUDA), "bf16")
    torch.testing.assert_close(teacher.state_dict(), before, rtol=0, atol=0)
    assert all(p.is_cuda and p.grad is None for p in teacher.parameters())
    assert total.is_cuda and total.item() == 0


def test_a_recurrent_layer_keeps_its_flat_weights():
    model = nn.LSTM(128, 256, 2).cuda()
    batch = torch.randn(50, 16, 128, device=CUDA)
    workload = Workload(model, torch.optim.SGD(model.parameters()), lambda m, x: m(x)[0].mean(), batch)
    addresses = [p.data_ptr() for p in model.parameters()]
    trace_of(workload, detect(CUDA))
    plain_steps(workload, batch, "cuda")
    assert [p.data_ptr() for p in model.parameters()] == addresses


def test_building_for_a_present_card_takes_none_of_its_memory():
    before = torch.cuda.memory_allocated()
    with without_data(detect(CUDA)), torch.device("cuda"):
        layer = nn.Linear(4096, 4096).cuda()
    assert is_fake(layer.weight) and torch.cuda.memory_allocated() == before


def test_the_card_is_detected():
    hardware = detect(CUDA)
    assert hardware.present and hardware.capacity_bytes == torch.cuda.mem_get_info()[1]
    assert hardware.capability == torch.cuda.get_device_capability()
