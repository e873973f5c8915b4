import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest
import torch
from torch import nn

import leanstep
from leanstep.backends import nvml
from leanstep.core.figures import Footprint
from leanstep.units import GIB, MIB
from leanstep.watcher.out_of_memory import explain
from leanstep.watcher.report import WatchReport

CUDA = torch.device("cuda", 0)


class Machine:
    """CUDA's device 0 is NVML's second card. On it torch reserves 3000 MiB, with a context of 600."""

    def __init__(self, monkeypatch):
        self.processes = [[os.getpid(), 3600 * MIB], [77, 2000 * MIB]]
        self.uuid, self.sessions, self.patch = "GPU-second", 0, monkeypatch.setattr
        sizes = {"allocated": 2000, "inactive_split": 300, "reserved": 3000}
        stats = {f"{name}_bytes.all.current": size * MIB for name, size in sizes.items()}
        self.patch(torch.cuda, "memory_stats", lambda device: stats)
        self.patch(torch.cuda, "mem_get_info", lambda device: (9900 * MIB, 15500 * MIB))
        self.patch(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="second"))
        self.patch(nvml, "_probe", self.probe)
        self.patch(pynvml, "nvmlInit", lambda: self.count(1))
        self.patch(pynvml, "nvmlShutdown", lambda: self.count(-1))
        self.patch(pynvml, "nvmlDeviceGetHandleByUUID", self.handle)
        self.patch(pynvml, "nvmlDeviceGetMemoryInfo", self.memory)
        self.patch(pynvml, "nvmlDeviceGetGraphicsRunningProcesses", lambda handle: [])
        self.patch(pynvml, "nvmlDeviceGetComputeRunningProcesses", self.listed)

    def count(self, change):
        self.sessions += change

    def handle(self, uuid):
        return uuid if uuid == self.uuid else unsupported()

    def memory(self, handle, version=None):
        return SimpleNamespace(total=16000 * MIB, free=9890 * MIB, reserved=500 * MIB)

    def listed(self, handle):
        return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in self.processes]

    @contextlib.contextmanager
    def probe(self, device):
        self.processes[0][1] += nvml._PROBE_BYTES
        yield
        self.processes[0][1] -= nvml._PROBE_BYTES


def unsupported(*_, **__):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.fixture
def machine(monkeypatch):
    yield (machine := Machine(monkeypatch))
    assert machine.sessions == 0


def parts(card):
    names = ("live_tensor", "fragmented", "cached", "context", "other_process", "driver", "unexplained")
    sizes = [getattr(card, f"{name}_bytes") for name in names]
    assert sum(size or 0 for size in sizes) == card.used_bytes
    return [size and size // MIB for size in sizes]


def shown(card):
    return " ".join(str(WatchReport("card", 0, Footprint("measured", 0, 0), {}, card=card)).split())


@pytest.mark.parametrize("case", ["host", "container", "mig", "pid reused"])
def test_every_part_of_the_cards_figure_is_named(machine, case):
    if case in ("container", "pid reused"):
        machine.processes[0][0] = 4_000_000
    if case == "pid reused":
        machine.processes[1][0] = os.getpid()
    if case == "mig":
        machine.uuid = "MIG-second"
    card = nvml.read_card(CUDA)
    assert (parts(card), card.notes) == ([2000, 300, 700, 600, 2000, 500, 10], [])
    assert "in use 5.97 GiB of 15.6 GiB; nvidia-smi omits the driver: 5.48 GiB" in shown(card)


@pytest.mark.parametrize("processes", [[], [[1, None], [2, None]], [[1, 5600 * MIB], [1, 5600 * MIB]], None])
def test_missing_figures_are_unknown_and_not_zero(machine, processes):
    machine.processes = processes
    if processes is None:
        machine.patch(pynvml, "nvmlDeviceGetComputeRunningProcesses", unsupported)
    card = nvml.read_card(CUDA)
    assert parts(card) == [2000, 300, 700, None, None, 500, 2610]
    assert "other processes unknown" in shown(card)
    assert "context and other processes are unexplained" in shown(card)


def test_a_hidden_process_is_left_unexplained(machine):
    del machine.processes[1]
    card = nvml.read_card(CUDA)
    assert parts(card)[3:] == [600, 0, 500, 2010]
    assert "another container" in shown(card)


@pytest.mark.parametrize(
    "broken", ["nvmlInit", "nvmlDeviceGetHandleByUUID", "nvmlDeviceGetMemoryInfo", "import"]
)
def test_without_nvml_the_total_comes_from_cuda(machine, monkeypatch, broken):
    if broken == "import":
        monkeypatch.setitem(sys.modules, "pynvml", None)
    else:
        machine.patch(pynvml, broken, unsupported)
    card = nvml.read_card(CUDA)
    assert parts(card) == [2000, 300, 700, None, None, None, 2600]
    assert "measured through CUDA" in shown(card)


@pytest.mark.parametrize(
    ("request_size", "limit", "cause"),
    [
        ("20.00 GiB", None, ": one tensor is too large"),
        ("10.00 GiB", None, ": the memory is fragmented"),
        ("11.00 GiB", None, ": other processes hold the card"),
        ("14.00 GiB", None, ""),
        ("512.00 MiB", 3100 * MIB, ": the memory is fragmented"),
        ("2.00 GiB", 3100 * MIB, ""),
    ],
)
def test_the_cause_of_running_out_is_told_apart(machine, request_size, limit, cause):
    message = f"CUDA out of memory. Tried to allocate {request_size}. GPU 0 has a total capacity of 15 GiB"
    finding = explain(message, " in backward", {"activations": 2000 * MIB}, nvml.read_card(CUDA), limit)
    assert finding.title == f"Out of memory in backward{cause}"


def test_a_card_full_of_tensors_is_not_called_fragmented():
    card = nvml.CardMemory("NVML", 2 * GIB, 2 * GIB - 32 * MIB, GIB, 33 * MIB, 0)
    finding = explain("Tried to allocate 64.00 MiB.", "", {"activations": GIB}, card, None)
    assert finding.title == "Out of memory"
    assert "Activations" in finding.remedy


NEIGHBOUR = "import torch; x = torch.ones(2**29, device='cuda'); x[0].item(); print(flush=True); input()"


@pytest.mark.gpu
def test_beside_a_second_process_under_one_percent_is_unexplained(monkeypatch, capsys):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], **pipes) as neighbour:
        try:
            assert neighbour.stdout.readline()
            torch.cuda.reset_peak_memory_stats()
            with leanstep.watch() as watcher:
                model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(8))).cuda()
                optimizer = torch.optim.AdamW(model.parameters())
                for _ in range(3):
                    optimizer.zero_grad()
                    model(torch.randn(8192, 4096, device="cuda")).square().mean().backward()
                    optimizer.step()
            with monkeypatch.context() as patch:
                patch.setattr(nvml, "os", SimpleNamespace(getpid=lambda: -1))
                as_in_a_container = nvml.read_card(CUDA)
        finally:
            neighbour.kill()
    report, card = watcher.report(), watcher.report().card
    with capsys.disabled():
        print(f"\n{report}\n{card}")
    assert abs(card.unexplained_bytes) < 0.01 * card.used_bytes
    assert card.other_process_bytes > 2 * GIB
    assert 100 * MIB < card.context_bytes < 2 * GIB
    assert card.live_tensor_bytes == torch.cuda.memory_allocated()
    assert report.peak.peak_allocated_bytes == torch.cuda.max_memory_allocated()
    assert report.peak.by_category["optimizer_state"] == pytest.approx(2 * 8 * 4097 * 4096 * 4, rel=0.01)
    assert as_in_a_container.context_bytes == pytest.approx(card.context_bytes, abs=4 * MIB)


@pytest.mark.gpu
def test_running_out_under_a_cap_is_explained(capsys):
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(CUDA).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + GIB) / total)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.Tanh()) for _ in range(32))).cuda()
    try:
        with pytest.raises(torch.OutOfMemoryError) as raised, leanstep.watch():
            model(torch.randn(32768, 512, device="cuda"))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    note = raised.value.__notes__[0]
    with capsys.disabled():
        print(f"\n{note}")
    assert "Out of memory in forward at test_card.py:" in note
    assert "request was for 64.0 MiB" in note and "saved activations" in note and "cap of" in note
