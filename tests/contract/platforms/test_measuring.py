"""GPUs whose memory is not predicted. The CPU stands in for them, and refuses what they refuse."""

import dataclasses
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import leanstep
from leanstep.backends.backend import PREDICT_VARIABLE
from leanstep.backends.calibration import _failing_kernels
from leanstep.backends.gpu import XpuBackend
from leanstep.backends.mps import MpsBackend
from leanstep.backends.present import detect
from leanstep.backends.select import resolve_device
from leanstep.core.trace import Allocation, Trace
from leanstep.tracing.context import MeasuringContext
from leanstep.tracing.footprint import peak_bytes
from leanstep.units import GIB, MIB
from tests.hazards import CASES
from tests.models import language
from tests.plain import lean, plain, row

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", list(CASES)[1::6])
def test_the_hazards_train_with_prediction_turned_off(monkeypatch, name):
    reference = plain(CASES[name], steps=2, measure=True)
    monkeypatch.setenv(PREDICT_VARIABLE, "0")
    monkeypatch.setattr("leanstep.tracing.context.simulate", None)
    run = lean(CASES[name], steps=2, budget=int(0.7 * reference.peak), measure=True)
    assert reference.error(run) < 1e-3 and run.peak <= 0.7 * reference.peak


class NoDoubles(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if any(getattr(leaf, "dtype", None) is torch.float64 for leaf in tree_leaves(result)):
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return result


@pytest.fixture
def mac(monkeypatch):
    """Returns the caps that were set."""
    caps = []
    answers = {"recommended_max_memory": 8 * GIB, "device_count": 1, "synchronize": None, "empty_cache": None}
    for name, answer in (answers | {"current_allocated_memory": 0, "driver_allocated_memory": 1}).items():
        monkeypatch.setattr(torch.mps, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.mps, "set_per_process_memory_fraction", caps.append)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return caps


@pytest.fixture
def intel(monkeypatch):
    def no_free_memory(device):
        raise RuntimeError("The device doesn't support querying the available free memory.")

    caps = []
    found = SimpleNamespace(name="Intel(R) Graphics", total_memory=8 * GIB, is_integrated_gpu=True)
    answers = {"get_device_properties": found, "get_per_process_memory_fraction": 1.0, "current_device": 0}
    answers |= dict.fromkeys(
        ("memory_reserved", "memory_allocated", "max_memory_allocated", "max_memory_reserved"), 0
    )
    for name, answer in (
        answers | dict.fromkeys(("synchronize", "empty_cache", "reset_peak_memory_stats"))
    ).items():
        monkeypatch.setattr(torch.xpu, name, lambda *args, answer=answer: answer)
    stream = Mock(spec=torch.xpu.Stream)
    monkeypatch.setattr(torch.xpu, "Stream", lambda device: stream)
    monkeypatch.setattr(torch.xpu, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.xpu, "stream", nullcontext)
    monkeypatch.setattr(torch.xpu, "mem_get_info", no_free_memory)
    monkeypatch.setattr(
        torch.xpu, "set_per_process_memory_fraction", lambda share, device: caps.append(share)
    )
    return caps


@pytest.mark.parametrize(
    ("machine", "kind", "backend"), [("mac", "mps", MpsBackend), ("intel", "xpu", XpuBackend)]
)
def test_they_train_under_a_cap_with_the_strategies_that_suit_them(
    request, monkeypatch, machine, kind, backend
):
    caps, case = request.getfixturevalue(machine), language(vocabulary=512, depth=1, rows=4)
    reference, hardware = plain(case, steps=2, measure=True), detect(torch.device(kind))
    budget, refusals = int(0.7 * reference.peak), NoDoubles() if kind == "mps" else nullcontext()
    with refusals:
        hardware = dataclasses.replace(hardware, lacks=tuple(_failing_kernels(hardware, CPU)))
        monkeypatch.setattr("leanstep.trainer.backend_for", lambda *args: backend(hardware, CPU))
        run = lean(case, steps=2, budget=budget, verify=False)
        assert run.trainer.evaluate([case()[1](0)]) > 0
        report = run.trainer.report()
    assert reference.error(run) < 1e-3
    assert caps[:2] == [budget / (8 * GIB), 1.7 if kind == "mps" else 1.0]
    assert (report.device_kind, report.chosen.source) == (kind, "measured")
    assert "host's memory" in row(report, "optimizer_offload").reason
    assert ("float64" in row(report, "sliced_loss").reason) == (kind == "mps")
    assert hardware.name in str(leanstep.Report.from_dict(report.to_dict()))


def test_what_kernels_take_inside_comes_from_the_allocators_peak(intel):
    context = MeasuringContext(XpuBackend(detect(torch.device("xpu")), CPU))
    assert peak_bytes(context._with_scratch(Trace([Allocation(MIB)]), 3 * MIB), context.hardware) == 3 * MIB


def test_a_model_stays_on_its_gpu_or_is_refused(mac):
    def model_on(device):
        model = nn.Linear(1, 1)
        model.parameters = lambda: [SimpleNamespace(device=torch.device(device))]
        return model

    assert resolve_device(None, model_on("mps")) == resolve_device(None) == torch.device("mps", 0)
    assert resolve_device(None, nn.Linear(1, 1).double()) == resolve_device("cpu", model_on("mps")) == CPU
    with pytest.raises(leanstep.UsageError, match="not on 'xla'"):
        detect(resolve_device(None, model_on("xla")))
