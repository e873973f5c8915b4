"""Try the GPU that is present: which kernels it has, how much can be pinned, and how fast it is."""

import logging
import math
import timeit
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from leanstep.backends.backend import Backend
from leanstep.core.faults import is_out_of_memory
from leanstep.core.hardware import Feature, Hardware
from leanstep.units import MIB

logger = logging.getLogger("leanstep")
_DEAD_BAND = 1.6  # nearer than this the table stands, so that plans repeat from run to run
_SIDE, _BYTES = 2048, 8 * MIB
_SMALL_PRODUCT_SHARE = 0.75  # of the rate that large products reach
_LAUNCHES_PER_OPERATOR = 4.5  # an operator in a real step, with autograd and Python, against a bare one
_QUEUED = 4  # calls that are timed together, so that waiting for the device counts for little


@cache
def calibrated(kind: type[Backend], hardware: Hardware, where: torch.device) -> Hardware:
    """The hardware as it was found to be. A narrow link or a slow host changes which plan is fastest."""
    backend = kind(hardware, where)
    try:
        with torch.autocast(where.type, enabled=False), torch.no_grad():
            lacks = (*_failing_kernels(hardware, where), *backend.missing_features())
            hardware = replace(hardware, lacks=lacks, pin_limit_bytes=backend.find_pin_limit())
            measured = _rates(hardware, backend)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return hardware
    backend.empty_cache()
    far: dict[str, Any] = {
        name: float(f"{rate:.2g}")
        for name, rate in measured.items()
        if abs(math.log(rate / getattr(hardware, name))) > math.log(_DEAD_BAND)
    }
    return replace(hardware, **far)


def _failing_kernels(hardware: Hardware, where: torch.device) -> Iterator[Feature]:
    trials: dict[Feature, tuple[torch.dtype, dict[str, Any]]] = {
        "float64": (torch.float64, {}),
        "bf16": (torch.bfloat16, {}),
    }
    if hardware.device_type == "cuda":
        wide = {"out_dtype": torch.float32}
        trials |= {"wide_products": (torch.float16, wide), "wide_bf16_products": (torch.bfloat16, wide)}
    for feature, (dtype, options) in trials.items():
        try:
            matrix = torch.ones(16, 16, dtype=dtype, device=where)
            torch.mm(matrix, matrix, **options).cpu()
        except (RuntimeError, TypeError) as error:
            if is_out_of_memory(error):
                raise
            logger.debug("%s lacks %s: %s", hardware.name, feature, error)
            yield feature


def _rates(hardware: Hardware, backend: Backend) -> dict[str, float]:
    where = backend.device
    tiny, buffer = torch.ones(1, device=where), torch.empty(_BYTES, dtype=torch.uint8, device=where)
    launch = min(timeit.repeat(lambda: tiny + tiny, number=20, repeat=20)) / 20
    rates = {"seconds_per_operator": launch * _LAUNCHES_PER_OPERATOR}

    def seconds(work: Callable[[], object]) -> float:
        return min(backend.device_seconds(work, _QUEUED) for _ in range(8))

    def product_rate(dtype: torch.dtype) -> float:
        matrix = torch.ones(_SIDE, _SIDE, dtype=dtype, device=where)
        return 2 * _SIDE**3 / seconds(lambda: matrix @ matrix) / _SMALL_PRODUCT_SHARE

    if hardware.has_own_memory and hardware.pin_limit_bytes != 0:
        host = backend.host_bytes(_BYTES)
        rates["link_bandwidth"] = _BYTES / seconds(lambda: buffer.copy_(host, non_blocking=True))
    if not hardware.checked:
        rates["half_flops"] = product_rate(torch.float16)
    if not hardware.is_cuda:
        rates["fp32_flops"] = product_rate(torch.float32)
    return rates
