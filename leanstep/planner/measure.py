"""Measure real steps with the allocator's own counters, or on the CPU with the profiler's."""

import statistics
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from leanstep import trees
from leanstep.cards import detect
from leanstep.engine import internals
from leanstep.engine.device import Device
from leanstep.engine.placement import arrange, capped, use_expandable_segments
from leanstep.optimizer_state import state_holders
from leanstep.planner.planner import Options, Planner
from leanstep.plans import Plan
from leanstep.report import Footprint
from leanstep.strategies.registry import build_step
from leanstep.workload import Workload


def held_tensors(workload: Workload, batch: Any = None) -> list[Tensor]:
    parameters = workload.parameters()
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    state = trees.tensors_in([list(holder.state.values()) for holder in state_holders(workload.optimizer)])
    return [*parameters, *gradients, *workload.model.buffers(), *state, *trees.tensors_in(batch)]


def bytes_on(tensors: Iterable[Tensor], kind: str) -> int:
    return sum(_sizes_on(tensors, kind))


def _sizes_on(tensors: Iterable[Tensor], kind: str) -> list[int]:
    """A view counts by its own size: a batch may be a slice of a whole data set."""
    dense = (tensor for tensor in tensors if tensor.device.type == kind and tensor.layout == torch.strided)
    return list({t.data_ptr(): min(t.nbytes, t.untyped_storage().nbytes()) for t in dense}.values())


@contextmanager
def metered(workload: Workload, batch: Any, where: torch.device, found: list[Footprint]) -> Iterator[None]:
    """Appends the footprint of the step inside to `found`. On CUDA this resets the peak statistics."""
    if where.type == "cuda":
        torch.cuda.synchronize(where)
        torch.cuda.reset_peak_memory_stats(where)
        start = time.perf_counter()
        yield
        torch.cuda.synchronize(where)
        seconds = time.perf_counter() - start
        peaks = torch.cuda.max_memory_allocated(where), torch.cuda.max_memory_reserved(where)
        found.append(
            Footprint("measured", *peaks, bytes_on(held_tensors(workload), "cpu"), step_seconds=seconds)
        )
    elif internals.profiler_is_running():  # there can be only one, and it is the user's
        yield
    else:
        resident = _sizes_on(held_tensors(workload, batch), "cpu")
        with internals.cpu_allocations() as changes:
            yield
        peak = _peak(resident, changes)
        found.append(Footprint("measured", peak, peak))


def _peak(resident: list[int], changes: list[int]) -> int:
    """The profiler also reports releases of whatever an earlier profile saw, which was not counted here."""
    held = Counter(resident)
    live = peak = sum(resident)
    for change in changes:
        if change > 0 or held[-change]:
            held[abs(change)] += 1 if change > 0 else -1
            live += change
            peak = max(peak, live)
    return peak


def highest(footprints: list[Footprint]) -> Footprint:
    """The peaks over all the steps, and the median time of all but the first."""
    times = [found.step_seconds for found in footprints[1:] if found.step_seconds is not None]
    return replace(
        max(footprints, key=lambda found: found.peak_allocated_bytes),
        peak_reserved_bytes=max(found.peak_reserved_bytes for found in footprints),
        step_seconds=statistics.median(times) if times else None,
    )


def measure(
    workload: Workload, plan: Plan, device: torch.device, *, cap: int | None, steps: int = 5
) -> Footprint:
    """Trains the workload under the plan. Run it in a fresh process: the allocator remembers."""
    real = Device(detect(device), device)
    precision = plan.strategies.get("mixed_precision", {}).get("dtype", "no")
    planner = Planner(workload, real.hardware, Options(precision, can_probe=True), real)
    step = build_step(workload, plan, planner.predictor.survey, real)
    found: list[Footprint] = []
    times = []
    try:
        with capped(real.where, cap):
            arrange(step)
            batch = real.place(workload.batch)
            for index in range(steps):
                start = time.perf_counter()
                if real.is_real_cuda or index < 2:
                    with metered(workload, batch, real.where, found):
                        step.run(batch)
                else:  # the profiler would slow it
                    step.run(batch)
                times.append(time.perf_counter() - start)
    finally:
        if real.is_real_cuda:
            use_expandable_segments(False)
    return replace(highest(found), step_seconds=statistics.median(times[2:] or times))
