"""Measure real steps with the allocator's own counters, or on the CPU with the profiler's."""

import statistics
import time
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from leanstep.backends.present import detect
from leanstep.backends.select import backend_for
from leanstep.core import trees
from leanstep.core.figures import Footprint
from leanstep.core.options import Options
from leanstep.core.plans import Plan
from leanstep.planner.planner import Planner
from leanstep.runtime.attempt import Attempts
from leanstep.runtime.optimizer_state import state_holders
from leanstep.runtime.quantized import plain_tensors
from leanstep.runtime.workload import Workload
from leanstep.strategies.build import build_step
from leanstep.strategies.registry import precision_of


def held_tensors(workload: Workload, batch: Any = None) -> list[Tensor]:
    parameters = workload.parameters()
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    state = trees.tensors_in([list(holder.state.values()) for holder in state_holders(workload.optimizer)])
    weights = plain_tensors(workload.model, parameters)
    return [*weights, *gradients, *workload.model.buffers(), *state, *trees.tensors_in(batch)]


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
    backend = backend_for(detect(device), device)
    planner = Planner(workload, backend, Options(precision_of(plan), verify=True))
    step = build_step(workload, plan, planner.predictor.analysis, backend)
    run = Attempts(step, planner.predictor.analysis.step_effects).run
    found: list[Footprint] = []
    times = []
    try:
        with backend.capped(cap):
            step.hooks.arrange()
            batch = backend.place(workload.batch)
            for index in range(steps):
                start = time.perf_counter()
                if backend.is_accelerator or index < 2:
                    with backend.metered(lambda: held_tensors(workload, batch), found):
                        run(batch)
                else:  # the profiler would slow it
                    run(batch)
                times.append(time.perf_counter() - start)
    finally:
        backend.drop_graphs()
        backend.use_expandable_segments(False)
    return replace(highest(found), step_seconds=statistics.median(times[2:] or times))
