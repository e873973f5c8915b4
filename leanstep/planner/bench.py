"""Measure one row of a benchmark. Call it in a fresh process: the allocator remembers."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from leanstep.backends.host import available_host_bytes
from leanstep.core.faults import is_out_of_memory
from leanstep.core.figures import BenchRow, Footprint
from leanstep.core.hardware import Hardware
from leanstep.core.plans import Plan
from leanstep.planner.measure import measure
from leanstep.runtime.workload import Workload
from leanstep.units import format_size


def measure_row(
    row: BenchRow,
    load: Callable[[], Workload | None],
    hardware: Hardware,
    device: torch.device,
    cap: int | None,
) -> BenchRow:
    def train() -> Footprint:
        workload = load()
        assert workload is not None
        return measure(workload, Plan.load(row.plan), device, cap=cap)

    return run_row(row, hardware, train)


def run_row(row: BenchRow, hardware: Hardware, train: Callable[[], Footprint]) -> BenchRow:
    """Running out of memory is an outcome. Other errors pass through."""
    if row.predicted is not None:
        need = row.predicted.host_bytes + (
            0 if hardware.has_own_memory else row.predicted.peak_allocated_bytes
        )
        if need > (free := available_host_bytes()):
            detail = f"Not run: it needs {format_size(need)} of host memory, and {format_size(free)} is free."
            return replace(row, outcome="out_of_memory", detail=detail)
    with contextlib.suppress(OSError):  # if the system must kill something, let it be this process
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        return replace(row, outcome="ran", measured=train())
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return replace(row, outcome="out_of_memory", detail=". ".join(str(error).split(". ")[:2]))
