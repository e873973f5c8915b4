"""`leanstep check`: train a small model under each strategy, beside a plain loop and the prediction."""

import gc
import platform
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from leanstep import __version__, _torch
from leanstep.backends.backend import bytes_on, why_measured
from leanstep.backends.present import detect
from leanstep.backends.segments import why_fixed_segments
from leanstep.backends.select import backend_for, resolve_device
from leanstep.cli.check_result import CheckResult, CheckRow
from leanstep.cli.log import logger
from leanstep.core.faults import first_sentence
from leanstep.core.hardware import Hardware
from leanstep.core.options import Options
from leanstep.core.plans import Plan
from leanstep.planner.measure import measure
from leanstep.planner.planner import Planner
from leanstep.reporting.explain import alone, summary
from leanstep.runtime.workload import Workload
from leanstep.strategies.base import Declined
from leanstep.strategies.registry import STRATEGIES, precision_of
from leanstep.tracing.footprint import peak_bytes
from leanstep.tracing.target import has_flash_attention
from leanstep.trainer import LeanTrainer
from leanstep.units import format_size

_STEPS, _LAYERS, _HEADS, _ROWS = 3, 3, 4, 8
# Vocabulary, width and length. On a GPU, the tensors must outweigh the libraries' workspaces.
_ON_CPU, _ON_GPU = (2048, 32, 64), (16384, 256, 512)
_PEAK_TOLERANCE, _UNCOUNTED_TOLERANCE = 0.05, 0.5  # the second where only reserved bytes can be measured
_EXACT, _LOWER_PRECISION = 1e-3, 0.1
_TIGHT = 0.5  # of the plain loop's peak


class _Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + attended.transpose(1, 2).flatten(2)
        return x + self.mlp(x)


def _loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return functional.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def _workload(hardware: Hardware) -> Workload:
    """A small language model, the same each time."""
    torch.manual_seed(0)
    vocabulary, width, length = _ON_GPU if hardware.is_gpu else _ON_CPU
    layers = (_Layer(width) for _ in range(_LAYERS))
    model = nn.Sequential(nn.Embedding(vocabulary, width), *layers, nn.Linear(width, vocabulary))
    # With the usual eps, rounding in a gradient near zero would flip the sign of its update.
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-4)
    tokens, labels = (torch.randint(vocabulary, (_ROWS, length)) for _ in range(2))
    padding = torch.arange(length) >= torch.linspace(length, length // 2, _ROWS).unsqueeze(1)
    return Workload(model, optimizer, _loss, (tokens, labels.masked_fill(padding, -100)))


def _weights(workload: Workload) -> Tensor:
    return torch.cat([parameter.detach().cpu().flatten() for parameter in workload.model.parameters()])


class _Trials:
    def __init__(self, device: torch.device) -> None:
        self._device, self._backend = device, backend_for(detect(device), device)
        self.hardware = self._backend.hardware
        self._start, self._expected = self._plain_loop()
        self._planner = Planner(_workload(self.hardware), self._backend, Options())
        self._plain_peak = 0

    def _plain_loop(self) -> tuple[Tensor, Tensor]:
        workload = _workload(self.hardware)
        start, model = _weights(workload), workload.model.to(self._device)
        for _ in range(_STEPS):
            _loss(model, self._backend.place(workload.batch)).backward()
            workload.optimizer.step()
            workload.optimizer.zero_grad()
        return start, _weights(workload)

    def row(self, name: str, trial: Callable[[str], CheckRow]) -> CheckRow:
        """Run a trial. Whatever goes wrong is its result, since finding that is the point."""
        try:
            return trial(name)
        except Declined as declined:
            return CheckRow(name, "skipped", declined.reason)
        except Exception as error:
            logger.debug("The check of %s failed", name, exc_info=True)
            return CheckRow(name, "failed", f"{type(error).__name__}: {first_sentence(error)}")
        finally:
            gc.collect()
            self._backend.empty_cache()

    def plain(self, name: str) -> CheckRow:
        row = self._under(Plan(), name)
        self._plain_peak = row.predicted_bytes or 0
        return row

    def strategy(self, name: str) -> CheckRow:
        opposite = STRATEGIES[name].opposite()
        plan = Plan({name: opposite.settings()}) if opposite else alone(self._planner, name, Plan())
        if isinstance(plan, Declined):
            raise plan
        return self._under(plan, name)

    def _under(self, plan: Plan, name: str) -> CheckRow:
        predicted = peak_bytes(self._planner.predictor.trace(plan), self.hardware)
        gc.collect()
        others = self._held_by_planner()
        workload = _workload(self.hardware)
        measured = measure(workload, plan, self._device, cap=None, steps=_STEPS).peak_allocated_bytes - others
        return self._judged(CheckRow(name, "passed", "", predicted, measured), workload, plan)

    def _held_by_planner(self) -> int:
        """A planner that measures has moved its own model to the device."""
        return (
            bytes_on(self._planner.predictor.workload.parameters(), self._device.type) * self.hardware.is_gpu
        )

    def automatic(self, name: str, precision: str) -> CheckRow:
        if not self._plain_peak:
            raise Declined("The plain loop's peak is not known.")
        workload, budget = _workload(self.hardware), int(_TIGHT * self._plain_peak)
        options: dict[str, Any] = {"mixed_precision": precision, "device": self._device}
        with LeanTrainer(workload.model, workload.optimizer, _loss, budget, **options) as trainer:
            for _ in range(_STEPS):
                trainer.step(workload.batch)
            measured, report = (trainer.peak_bytes or 0) - self._held_by_planner(), trainer.report()
        plan = Plan.load(report.plan)
        detail = f"In {format_size(budget)}: {summary(plan)}."
        row = CheckRow(name, "passed", detail, report.chosen.peak_allocated_bytes, measured)
        if measured > budget:
            row.status, row.detail = "failed", f"It passed the budget. {detail}"
        return self._judged(row, workload, plan)

    def _judged(self, row: CheckRow, workload: Workload, plan: Plan) -> CheckRow:
        assert row.predicted_bytes and row.measured_bytes
        progress = (self._expected - self._start).norm()
        row.weights_error = float((_weights(workload) - self._expected).norm() / progress)
        tolerance = _UNCOUNTED_TOLERANCE if self.hardware.kind == "mps" else _PEAK_TOLERANCE
        if not row.weights_error <= (_EXACT if precision_of(plan) == "no" else _LOWER_PRECISION):
            row.status, row.detail = "failed", f"The weights differ from the plain loop's. {row.detail}"
        elif abs(off := row.measured_bytes / row.predicted_bytes - 1) > tolerance:
            row.status, row.detail = "failed", f"The peak is {off:+.0%} off. {row.detail}"
        return row


def _machine(hardware: Hardware) -> dict[str, str]:
    libraries = {
        "CUDA": torch.version.cuda,
        "ROCm": torch.version.hip,
        "cuDNN": torch.backends.cudnn.version(),
    }
    device = [hardware.name, hardware.kind, format_size(hardware.capacity_bytes)]
    facts = {
        "leanstep": __version__,
        "torch": ", ".join([torch.__version__, *(f"{k} {v}" for k, v in libraries.items() if v)]),
        "Python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "device": ", ".join(device + ["sm_{}{}".format(*hardware.capability)] * hardware.is_cuda),
        "plans": f"measured. {why}." if (why := why_measured(hardware)) else "predicted",
        "lacks": ", ".join(hardware.lacks),
        "pins": "" if hardware.pinnable_bytes is None else f"at most {format_size(hardware.pinnable_bytes)}",
    }
    if hardware.is_cuda:
        facts["attention"] = "flash is " + "not " * (not has_flash_attention(hardware)) + "built in"
        facts["segments"] = why_fixed_segments(hardware) or "can expand"
        facts["allocator"] = ",".join(f"{key}:{value}" for key, value in _torch.allocator_settings().items())
    return {name: value for name, value in facts.items() if value}


def run_check(device: str | None) -> CheckResult:
    start, trials = time.monotonic(), _Trials(resolve_device(device))
    hardware = trials.hardware
    rows = [trials.row("plain loop", trials.plain)]
    rows += [trials.row(name, trials.strategy) for name in STRATEGIES]
    rows.append(trials.row("half the memory", partial(trials.automatic, precision="no")))
    if hardware.is_gpu:
        precision = "bf16" if hardware.supports_bf16 else "fp16"
        rows.append(
            trials.row(f"half the memory, {precision}", partial(trials.automatic, precision=precision))
        )
    return CheckResult(_machine(hardware), rows, time.monotonic() - start)
