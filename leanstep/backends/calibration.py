"""Check the table's rates against the device that is present."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch

from leanstep.core.faults import is_out_of_memory
from leanstep.core.hardware import Hardware
from leanstep.units import MIB

_DEAD_BAND = 1.6  # nearer than this the table stands, so that plans repeat from run to run
_SIDE, _BYTES = 2048, 8 * MIB
_SMALL_PRODUCT_SHARE = 0.75  # of the rate that large products reach
_LAUNCHES_PER_OPERATOR = 4.5  # an operator in a real step, with autograd and Python, against a bare one


@cache
def calibrated(hardware: Hardware, where: torch.device) -> Hardware:
    """The hardware with measured rates, since a narrow link or a slow host changes which plan is fastest."""
    if where.type != "cuda":
        return hardware
    try:
        with torch.cuda.device(where), torch.autocast("cuda", enabled=False), torch.no_grad():
            measured = _rates(hardware, where)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return hardware
    torch.cuda.empty_cache()
    far = {
        k: v for k, v in measured.items() if abs(math.log(v / getattr(hardware, k))) > math.log(_DEAD_BAND)
    }
    return replace(hardware, **{name: float(f"{rate:.2g}") for name, rate in far.items()})  # type: ignore[arg-type]


def _rates(hardware: Hardware, where: torch.device) -> dict[str, float]:
    host, tiny = torch.empty(_BYTES, dtype=torch.uint8, pin_memory=True), torch.ones(1, device=where)
    buffer = torch.empty_like(host, device=where)
    rates = {"link_bandwidth": _BYTES / _fastest(lambda: buffer.copy_(host, non_blocking=True))}
    launches = []
    for _ in range(20):
        start = time.perf_counter()
        for _ in range(20):
            tiny + tiny
        launches.append((time.perf_counter() - start) / 20)
    rates["seconds_per_operator"] = min(launches) * _LAUNCHES_PER_OPERATOR
    if not hardware.checked:
        matrix = torch.ones(_SIDE, _SIDE, dtype=torch.float16, device=where)
        rates["half_flops"] = 2 * _SIDE**3 / _fastest(lambda: matrix @ matrix) / _SMALL_PRODUCT_SHARE
    return rates


def _fastest(work: Callable[[], object]) -> float:
    times = []
    for _ in range(8):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        work()  # keeps the stream busy while the next is queued
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return min(times)
