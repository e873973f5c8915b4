"""Older cards, Windows and WSL, against stand-ins that refuse what those refuse."""

import dataclasses
import mmap
import platform
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import leanstep
from leanstep import _torch
from leanstep.backends import cuda, pinned
from leanstep.backends.backend import Backend
from leanstep.backends.calibration import _failing_kernels, calibrated
from leanstep.backends.cards import find_card
from leanstep.backends.present import detect
from leanstep.backends.segments import why_fixed_segments
from leanstep.core.errors import TraceError
from leanstep.core.trace import Allocation, Operator, Trace
from leanstep.planner.budget import resolve_limits
from leanstep.reporting.platform import fragmentation_remedy, platform_assumptions
from leanstep.runtime.placement import move_state
from leanstep.runtime.trials import preserved
from leanstep.tracing import fakes
from leanstep.tracing.footprint import peak_bytes, safety_margin
from leanstep.tracing.simulation import simulate, simulate_script
from leanstep.tracing.timing import step_seconds
from leanstep.units import GIB, MIB
from tests.contract.tracing.support import H100, allocations, workload_of
from tests.models import language
from tests.plain import row

T4, CPU = find_card("T4"), torch.device("cpu")


@pytest.fixture(autouse=True)
def no_allocator_settings(monkeypatch):
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)


def traced(hardware, function):
    with simulate_script(hardware) as simulation:
        function()
    return simulation.trace()


def trained(workload, hardware):
    with simulate(workload, hardware) as simulation:
        for _ in range(2):
            workload.loss_fn(workload.model, simulation.batch).backward()
            simulation.note("phase", "optimizer")
            workload.optimizer.step()
        return simulation.trace()


def test_the_sliced_loss_runs_on_bf16_weights_before_ampere():
    def wide_product():
        torch.mm(*[torch.empty(1024, 1024, dtype=torch.bfloat16)] * 2, out_dtype=torch.float32)

    traced(H100, wide_product)
    with pytest.raises(RuntimeError, match="compute capability 8"):
        traced(T4, wide_product)
    model, make_batch, loss_fn = language(vocabulary=8192, depth=1, length=128)()
    optimizer = torch.optim.AdamW(model.bfloat16().parameters())
    report = leanstep.plan(model, optimizer, loss_fn, make_batch(0), gpu="t4")
    assert row(report, "sliced_loss").after_bytes < report.baseline.peak_allocated_bytes / 2
    assert report.findings[0].kind == "emulated_bf16"


def test_a_kernel_that_the_device_refuses_is_found_by_trying_it():
    class Turing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.mm.dtype:
                if args[0].dtype is torch.bfloat16:
                    raise RuntimeError(
                        "only supported for CUDA devices with compute capability 8.0 or higher"
                    )
                return args[0].float() @ args[1].float()
            return op(*args, **(kwargs or {}))

    with Turing():
        found = dataclasses.replace(H100, lacks=tuple(_failing_kernels(H100, CPU)))
    assert found.has_wide_products(bf16=False) and not found.has_wide_products(bf16=True)


@pytest.mark.parametrize(
    ("system", "setting", "obstacle"),
    [
        ("linux", "", ""),
        ("linux", "max_split_size_mb:64, expandable_segments:False", "Your allocator settings"),
        ("linux", "backend:cudaMallocAsync", "native"),
        ("wsl", "", "WSL"),
        ("wsl", "expandable_segments:True", ""),
        ("win32", "expandable_segments:True", "Windows"),
    ],
)
def test_segments_expand_only_where_they_work_and_are_wanted(monkeypatch, system, setting, obstacle):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", setting)
    monkeypatch.setattr(sys, "platform", "linux" if system == "wsl" else system)
    monkeypatch.setattr(platform, "release", lambda: "6.6.87-microsoft-standard-WSL2" * (system == "wsl"))
    for hardware in (T4, dataclasses.replace(T4, present=True)):
        why = why_fixed_segments(hardware)
        assert obstacle in why and bool(why) == bool(obstacle)
        assert fragmentation_remedy(hardware).startswith("PYTORCH") == (not obstacle)


def test_a_plan_for_windows_does_not_count_on_expandable_segments():
    work = workload_of()
    report = leanstep.plan(work.model, work.optimizer, work.loss_fn, work.batch, gpu="rtx 3060 on Windows")
    assert row(report, "expandable_segments").status == "unavailable"
    assert any("no flash attention" in text for text in report.assumptions)


def test_a_setting_made_too_late_for_torch_still_lets_the_segments_expand(monkeypatch):
    given = []
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", given.append)
    monkeypatch.setattr(torch._C, "_accelerator_getAllocatorSettings", lambda: given[-1], raising=False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(cuda.CudaBackend, "empty_cache", lambda self: None)
    given.append("roundup_power2_divisions:[256:1,>:4]")  # what torch read as it started
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    backend = cuda.CudaBackend(H100, CPU)
    backend.use_expandable_segments(True)
    backend.use_expandable_segments(False)
    assert [text.replace(" ", "") for text in given[1:]] == [
        f"{given[0]},expandable_segments:{state}" for state in (True, False)
    ]
    assert _torch.expandable_segments_wish() is True


def test_another_allocator_widens_the_margin(monkeypatch):
    native = safety_margin(Trace(), H100, GIB)
    monkeypatch.setenv("PYTORCH_HIP_ALLOC_CONF", "backend:cudaMallocAsync")
    assert safety_margin(Trace(), H100, GIB) > 2 * native
    assert "native" in " ".join(platform_assumptions(H100))


@pytest.mark.parametrize(
    ("card", "version", "key_heads", "kernel"),
    [
        ("rtx 3060 on linux", "2.13.0", 2, "flash"),
        ("rtx 3060 on windows", "2.13.0", 2, "math"),
        ("rtx 3060 on windows", "2.14.0a0", 2, "efficient"),
        ("t4", "2.13.0", 2, "math"),
        ("t4", "2.14.1+cu130", 2, "efficient"),
        ("t4", "2.13.0", 1, "math"),
        ("t4", "2.14.1", 1, "efficient"),
    ],
)
def test_grouped_queries_get_the_kernel_of_that_system_and_torch(
    monkeypatch, card, version, key_heads, kernel
):
    def attend():
        query, key, value = (
            torch.empty(2, heads, 2048, 64, dtype=torch.float16, requires_grad=True)
            for heads in (8, key_heads, key_heads)
        )
        F.scaled_dot_product_attention(query, key, value, enable_gqa=key_heads > 1).sum().backward()

    monkeypatch.setattr("leanstep.tracing.cuda.attention.torch_release", lambda: version)
    trace = traced(find_card(card), attend)
    names = " ".join(event.name for event in trace.events if isinstance(event, Operator))
    assert next((fused for fused in ("flash", "efficient") if fused in names), "math") == kernel
    assert (peak_bytes(trace, T4) > 2 * 8 * 2048**2 * 4) == (kernel == "math")


def test_torch_itself_says_which_attention_kernel_a_present_device_takes():
    query = torch.empty(2, 2, 64, 32)
    assert _torch.attention_kernel(CPU, query, query, query, None, 0.0, False, enable_gqa=False) == "flash"
    assert _torch.attention_kernel(CPU, query, query, query, None, 0.5, False, enable_gqa=False) == "math"


def test_windows_is_asked_to_commit_little_and_reads_stay_inside_it(monkeypatch):
    asked, real = [], mmap.mmap
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        windows.setattr(mmap, "mmap", lambda file, size: asked.append(size) or real(file, size))
        space = fakes._address_space.__wrapped__()
    assert asked == [256 * MIB]
    monkeypatch.setattr(fakes, "_address_space", lambda: space)
    traced(T4, lambda: torch.empty(4 * MIB).numpy())
    with pytest.raises(TraceError, match=r"reads 1\.00 GiB"):
        traced(T4, lambda: torch.empty(256 * MIB).numpy().sum())


@pytest.mark.parametrize(("system", "capped"), [("linux", False), ("windows", True), ("wsl", True)])
def test_auto_is_capped_where_the_driver_would_spill(system, capped):
    assert resolve_limits("auto", None, Backend(find_card(f"t4 on {system}"))).is_all_free != capped


def test_bf16_before_ampere_is_as_slow_as_fp32():
    def seconds(dtype):
        return step_seconds(traced(T4, lambda: torch.mm(*[torch.empty(8192, 8192, dtype=dtype)] * 2)), T4)

    assert seconds(torch.bfloat16) == pytest.approx(seconds(torch.float32), rel=0.01)
    assert seconds(torch.float16) < seconds(torch.float32) / 4


@pytest.mark.parametrize(("eps", "turns_nan"), [(1e-8, True), (1e-3, False)])
def test_fp16_weights_are_warned_of_just_if_they_turn_to_nan(caplog, eps, turns_nan):
    model = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 100)).half()
    optimizer, batch = torch.optim.AdamW(model.parameters(), eps=eps), torch.randint(50, (8,))
    trainer = leanstep.LeanTrainer(model, optimizer, lambda m, x: F.cross_entropy(m(x), x), device="cpu")
    trainer.step(batch)
    assert model[0].weight.isnan().any() == turns_nan == ("turn to NaN" in caplog.text)
    assert ("fp16_weights" in [finding.kind for finding in trainer.report().findings]) == turns_nan


def test_a_desktop_gets_its_share_of_a_geforce_card():
    seen_under_windows = (11_013 - 192) * MIB  # what was free on an RTX 5070, less the libraries
    shared, headless = (Backend(find_card(name)).free_bytes() for name in ("rtx 5070", "rtx 5070 headless"))
    assert 0.99 * seen_under_windows < shared <= seen_under_windows < headless
    assert T4.desktop_bytes == 0


def present_card(monkeypatch, name, capability, mib, built="sm_75 sm_80 sm_90a compute_120", hip=None):
    found = SimpleNamespace(name=name, major=capability[0], minor=capability[1], total_memory=mib * MIB)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
    monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
    monkeypatch.setattr(torch.version, "hip", hip)
    return detect(torch.device("cuda", 0))


def test_a_card_that_this_torch_has_no_kernels_for_is_refused_with_the_way_out(monkeypatch):
    with pytest.raises(leanstep.UsageError, match=r"sm_61.*CUDA 12\.6"):
        present_card(monkeypatch, "NVIDIA GeForce GTX 1080", (6, 1), 8100)
    assert present_card(monkeypatch, "NVIDIA GeForce GTX 1080", (6, 1), 8100, "sm_60 sm_70").present
    assert present_card(monkeypatch, "NVIDIA GeForce RTX 4060", (8, 9), 7800).present
    assert "CUDA 12.6" in " ".join(platform_assumptions(find_card("P100")))


def test_a_present_card_is_the_variant_of_its_size(monkeypatch):
    small = present_card(monkeypatch, "NVIDIA GeForce RTX 3060", (8, 6), 7840)
    assert small.memory_bandwidth == find_card("3060 8gb").memory_bandwidth and not small.desktop_bytes


def test_rocm_gets_none_of_nvidias_rules(monkeypatch):
    amd = present_card(monkeypatch, "AMD Radeon RX 6700 XT", (10, 3), 12_272, "gfx1030", hip="7.1")
    assert (amd.kind, amd.capability, amd.device_type) == ("rocm", (0, 0), "cuda")
    assert amd.memory_bandwidth < 1e12 and amd.has_own_memory and why_fixed_segments(amd)


def test_paged_optimizer_state_is_never_moved_or_replaced():
    work = workload_of(nn.Linear(4, 4))
    state, paged = work.optimizer.state[work.model.weight], torch.ones(4, 4)
    paged.is_paged = True
    state.update(paged=paged, plain=torch.ones(4, 4))
    with preserved(work, CPU, updates=True):
        paged.zero_()
    move_state(work.optimizer, torch.device("meta"))
    state = work.optimizer.state[work.model.weight]
    assert state["paged"] is paged and paged.all() and state["plain"].is_meta


def test_a_capturable_optimizer_is_planned_for_a_card():
    plain, capturable = (trained(workload_of(capturable=flag), T4) for flag in (False, True))
    assert peak_bytes(capturable, T4) == pytest.approx(peak_bytes(plain, T4), rel=0.1)
    assert "cpu" not in sys.modules["torch.optim.adam"]._get_capturable_supported_devices()


def test_an_update_that_compiles_itself_is_traced_without_temporaries():
    def update(weight, gradient):
        weight.sub_((gradient * gradient).sqrt().sign() * 0.1)

    class Compiling(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                torch.compile(update)(weight, weight.grad)

    work = workload_of(nn.Linear(2048, 2048, bias=False), torch.randn(1, 2048), optimizer=Compiling)
    assert not any(a.bytes for a in allocations(trained(work, T4), op="sqrt"))
    assert traced(T4, lambda: torch.compile(update)(*torch.empty(2, 1024, 1024))).events


def test_blas_workspaces_follow_the_environment(monkeypatch):
    def workspaces():
        return [
            a.bytes for a in allocations(trained(workload_of(), T4), category="workspaces") if "cuB" in a.op
        ]

    assert sum(workspaces()) == 2 * (8 * MIB + MIB // 8) + MIB
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    monkeypatch.setenv("TORCH_CUBLASLT_UNIFIED_WORKSPACE", "1")
    assert sum(workspaces()) == 2 * 32 * MIB


def test_what_cannot_be_pinned_is_timed_as_slower():
    upload = Operator("copy_", upload_bytes=4 * GIB)
    trace = Trace([Allocation(4 * GIB, on_host=True), upload])
    linux, wsl = (step_seconds(trace, find_card(f"rtx 4090 on {system}")) for system in ("linux", "wsl"))
    assert 1.7 * linux < wsl < 2.5 * linux


def test_the_limit_on_pinning_is_found_and_is_kept_once_met(monkeypatch, caplog):
    monkeypatch.setattr(pinned.Pinner, "_lock", lambda self, _, size: self.pinned_bytes + size <= 9 * MIB)
    monkeypatch.setattr(pinned._Pages, "__del__", lambda self: None)
    monkeypatch.setattr(cuda, "_PIN_STEP", 4 * MIB)
    assert cuda.CudaBackend(find_card("t4 on wsl"), CPU).find_pin_limit() == 9 * MIB
    backend = cuda.CudaBackend(find_card("t4 on linux"), CPU)
    assert backend.find_pin_limit() is None
    buffers = [backend.host_bytes(6 * MIB) for _ in range(3)]
    assert [len(buffer) for buffer in buffers] == [6 * MIB] * 3
    assert backend.hardware.pinnable_bytes == 6 * MIB and caplog.text.count("could be pinned") == 1


@pytest.mark.parametrize("driver", ["expands", "makes a fixed segment", "fails"])
def test_segments_are_tried_on_the_card_and_switched_off_again(monkeypatch, driver):
    switched, reserved = [], iter([0, 2 * MIB])

    def stream(_):
        if driver == "fails":
            raise RuntimeError("CUDA driver error: operation not supported")
        return nullcontext()

    segment = {"address": 0, "total_size": 2**63, "is_expandable": driver == "expands"}
    monkeypatch.setattr(_torch, "set_expandable_segments", switched.append)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "stream", stream)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: next(reserved))
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: [segment])
    card = find_card("t4 on linux")
    found = dataclasses.replace(card, lacks=tuple(cuda.CudaBackend(card, CPU).missing_features()))
    assert bool(why_fixed_segments(found)) == (driver != "expands") and switched == [True, False]


def test_calibration_measures_a_gpu_that_no_table_lists():
    unlisted = dataclasses.replace(T4, kind="rocm", present=True, fp32_flops=1e30, half_flops=1e30)
    with mock.patch("leanstep.backends.calibration._SIDE", 32):
        found = calibrated(Backend, unlisted, CPU)
    assert max(found.fp32_flops, found.half_flops) < 1e14 and "wide_products" in found.lacks
