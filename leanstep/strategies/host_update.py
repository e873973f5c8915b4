"""Whether the host may update the weights whose state it holds, and how fast it would."""

import math
import timeit
from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor
from torch.optim import Optimizer

from leanstep.analysis.analysis import Analysis
from leanstep.backends.backend import HOST, size_of
from leanstep.runtime.hooks import Hooks
from leanstep.runtime.host_update import HostUpdate
from leanstep.runtime.optimizer_set import parts_of
from leanstep.runtime.optimizer_traits import Group, Partial, State
from leanstep.runtime.placement import is_bulky
from leanstep.tracing.estimate import Estimate
from leanstep.units import MIB

_DESKTOP_RATE = 30e9  # two channels of memory, for a card that is absent
_BESIDE_COPIES = 0.75  # of the measured rate: the link reads and writes the same memory
_TIMED_BYTES = 48 * MIB  # each of four tensors, which together pass most caches
_TRIAL_SHAPE, _TRIAL_STEPS, _TRIAL_RATE = (37, 67), 3, 0.1


def may_update_on_host(analysis: Analysis) -> bool:
    """Only a fused kernel is fast enough there, and the cores must be this process's alone."""
    groups = analysis.workload.optimizer.param_groups
    return analysis.traits.fusable and analysis.ranks == 1 and not any(g.get("capturable") for g in groups)


def host_update_obstacle(analysis: Analysis) -> str:
    if not may_update_on_host(analysis):
        return "the host updates only with torch's Adam, AdamW or SGD, not capturable, and in one process"
    return analysis.fact(_fault)


def update_on_host(step: Hooks | Estimate, parameters: Iterable[Tensor], analysis: Analysis) -> None:
    step.placement.updated_on_host.update(p for p in parameters if p.requires_grad and is_bulky(p))
    step.update.on_host = step.update.on_host or HostUpdate(analysis.fact(_rate))


def _fault(analysis: Analysis) -> str:
    """torch's fused SGD for the CPU leaves 16-bit weights as they were, for one."""
    for optimizer in parts_of(analysis.workload.optimizer):
        for group in optimizer.param_groups:
            for dtype in {p.dtype for p in group["params"] if p.requires_grad}:
                if not _difference(optimizer, group, dtype) < max(1e-4, 30 * torch.finfo(dtype).eps):
                    name, kind = type(optimizer).__name__, str(dtype).removeprefix("torch.")
                    return f"on a trial, the host's fused {name} made another update of {kind} weights"
    return ""


def _difference(optimizer: Optimizer, group: Group, dtype: torch.dtype) -> float:
    """Between the host's kernel and the plain update in float64, as a share of how far the weights move."""
    generator, partial = torch.Generator().manual_seed(0), Partial(optimizer)
    group = {**group, "lr": _TRIAL_RATE, "fused": False, "foreach": False}
    start = (_TRIAL_RATE * torch.randn(_TRIAL_SHAPE, generator=generator, device=HOST)).to(dtype)
    fused, plain, states = start.clone(), start.to(torch.float64, copy=True), (State(), State())
    for _ in range(_TRIAL_STEPS):
        fused.grad = torch.randn(_TRIAL_SHAPE, generator=generator, device=HOST).to(dtype)
        plain.grad = fused.grad.to(torch.float64, copy=True)
        partial.step(group, {fused: states[0]}, fused=True)
        partial.step(group, {plain: states[1]})
    return float((fused - plain).norm() / (plain - start).norm())


def _rate(analysis: Analysis) -> float:
    if not analysis.hardware.present:
        return _DESKTOP_RATE
    largest = max(analysis.profile.gradient_order, key=size_of, default=torch.empty(0))
    return _measured_rate(largest.dtype, torch.get_num_threads())


@cache
def _measured_rate(dtype: torch.dtype, threads: int) -> float:
    """Rounded coarsely, so that plans repeat from run to run."""
    weight = torch.ones(_TIMED_BYTES // dtype.itemsize, dtype=dtype, device=HOST)
    weight.grad = torch.ones_like(weight)
    optimizer, state = torch.optim.AdamW([weight]), State()
    partial, group = Partial(optimizer), optimizer.param_groups[0]
    seconds = min(timeit.repeat(lambda: partial.step(group, {weight: state}, fused=True), number=1, repeat=3))
    rate = _BESIDE_COPIES * HostUpdate(1).seconds(_TIMED_BYTES, 2) / seconds
    return _DESKTOP_RATE * 2 ** round(math.log2(rate / _DESKTOP_RATE))
