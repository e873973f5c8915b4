"""A card that `torch.cuda` drives: NVIDIA's, or AMD's under ROCm."""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from leanstep import _torch
from leanstep.backends.gpu import GpuBackend
from leanstep.backends.graph_pool import GraphPool
from leanstep.backends.host import available_host_bytes
from leanstep.backends.pinned import Pinner
from leanstep.backends.segments import why_fixed_segments
from leanstep.core.faults import is_out_of_memory
from leanstep.core.hardware import Feature, Hardware
from leanstep.units import GIB, MIB, format_size

logger = logging.getLogger("leanstep")
_BLAS_WORKSPACES = 66 * MIB  # a trace counts them, and the allocator may hold them already
_PIN_TRIAL, _LONG_PIN_TRIAL, _PIN_STEP = MIB, 2 * GIB, 128 * MIB


class CudaBackend(GpuBackend):
    _expanding = False  # the switch is the process's

    def __init__(self, hardware: Hardware, device: torch.device) -> None:
        super().__init__(hardware, device)
        self._pinner = Pinner(device)
        self.graph_pool = GraphPool(device) if hardware.is_cuda else None

    def missing_features(self) -> list[Feature]:
        return [] if why_fixed_segments(self.hardware) or self._segments_expand() else ["virtual_memory"]

    def _segments_expand(self) -> bool:
        """Make one. A virtual GPU refuses to, and a build without the driver's API makes a fixed one."""
        stream = torch.cuda.Stream(self.device)  # which seldom has a cached block to serve the request from
        reserved = torch.cuda.memory_reserved(self.device)
        _torch.set_expandable_segments(True)
        try:
            with torch.cuda.stream(stream):
                address = torch.empty(1, device=self.device).data_ptr()
            if torch.cuda.memory_reserved(self.device) == reserved:
                return True  # no segment was made, so nothing speaks against them
            segments = torch.cuda.memory_snapshot()
            return any(s["is_expandable"] and 0 <= address - s["address"] < s["total_size"] for s in segments)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            logger.debug("An expandable segment could not be made: %s", error)
            return False
        finally:
            _torch.set_expandable_segments(CudaBackend._expanding)

    def find_pin_limit(self) -> int | None:
        """Pin a little; under WSL, whose limit is low, enough to meet it."""
        most = (
            min(_LONG_PIN_TRIAL, available_host_bytes() // 4)
            if self.hardware.operating_system == "wsl"
            else 0
        )
        pinner = Pinner(self.device)
        held = [pinner.empty(_PIN_TRIAL)]
        while not pinner.failed and len(held) * _PIN_STEP <= most:
            held.append(pinner.empty(_PIN_STEP))
        return pinner.pinned_bytes if pinner.failed else None

    def device_seconds(self, work: Callable[[], object], calls: int) -> float:
        """By the card's own clock, which leaves out the wait for a turn on a card that is shared."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        stream = torch.cuda.current_stream(self.device)
        work()
        start.record(stream)
        for _ in range(calls):
            work()
        end.record(stream)
        end.synchronize()
        return max(1e-6, start.elapsed_time(end) / 1000) / calls

    def allocated_bytes(self) -> int:
        return super().allocated_bytes() - _BLAS_WORKSPACES

    def use_expandable_segments(self, wanted: bool) -> None:
        if wanted != CudaBackend._expanding:
            _torch.set_expandable_segments(wanted)
            CudaBackend._expanding = wanted
            self.empty_cache()  # segments of the other kind would stay in the way

    def host_bytes(self, size: int) -> torch.Tensor:
        had_failed, memory = self._pinner.failed, self._pinner.empty(size)
        if self._pinner.failed and not had_failed:
            pinned = self._pinner.pinned_bytes
            self.hardware = replace(self.hardware, pin_limit_bytes=pinned)  # for the plans that follow
            logger.warning(
                "leanstep: only %s of host memory could be pinned, so offloading will be slower.",
                format_size(pinned),
            )
        return memory

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.is_cpu and self._pinner.failed else super().to_host(tensor)
