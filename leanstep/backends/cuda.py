"""An NVIDIA card that is present."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from leanstep import _torch
from leanstep.backends.backend import Backend, Event, bytes_on
from leanstep.backends.pinned import Pinner
from leanstep.core.figures import Footprint
from leanstep.core.hardware import Hardware
from leanstep.units import MIB

_LIBRARIES = 192 * MIB  # what cuBLAS and cuDNN take outside the allocator when they load
_BLAS_WORKSPACES = 66 * MIB  # a trace counts them, and the allocator may hold them already


class CudaBackend(Backend):
    is_accelerator = True
    _expanding = False  # the switch is the process's

    def __init__(self, hardware: Hardware, device: torch.device) -> None:
        super().__init__(hardware, device)
        self._pinner = Pinner(device)
        self._streams: dict[str, torch.cuda.Stream] = {}

    @cached_property
    def _total_bytes(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory

    def free_bytes(self, held: int = 0) -> int:
        free, total = torch.cuda.mem_get_info(self.device)
        capped = int(torch.cuda.get_per_process_memory_fraction(self.device) * total)
        return max(1, min(free + torch.cuda.memory_reserved(self.device) - _LIBRARIES, capped))

    def allocated_bytes(self) -> int:
        return torch.cuda.memory_allocated(self.device) - _BLAS_WORKSPACES

    @contextmanager
    def capped(self, budget: int | None) -> Iterator[None]:
        """Cap the allocator, which otherwise keeps its cache and reserves more than it needs."""
        before = 1.0 if budget is None else torch.cuda.get_per_process_memory_fraction(self.device)
        if budget is None or budget / self._total_bytes >= before:
            yield
            return
        torch.cuda.set_per_process_memory_fraction(budget / self._total_bytes, self.device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(before, self.device)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def use_expandable_segments(self, wanted: bool) -> None:
        if wanted != CudaBackend._expanding and not _torch.user_expands_segments():
            _torch.set_expandable_segments(wanted)
            CudaBackend._expanding = wanted
            self.empty_cache()  # segments of the other kind would stay in the way

    @contextmanager
    def metered(self, held: Callable[[], list[torch.Tensor]], found: list[Footprint]) -> Iterator[None]:
        """Measure the step by the allocator's counters, whose peaks this resets."""
        torch.cuda.synchronize(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        start = time.perf_counter()
        yield
        torch.cuda.synchronize(self.device)
        seconds = time.perf_counter() - start
        peaks = torch.cuda.max_memory_allocated(self.device), torch.cuda.max_memory_reserved(self.device)
        found.append(Footprint("measured", *peaks, bytes_on(held(), "cpu"), step_seconds=seconds))

    def on_host(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu

    def host_bytes(self, size: int) -> torch.Tensor:
        return self._pinner.empty(size)

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu and (self._pinner.failed or tensor.is_pinned()):
            return tensor
        return self.host_like(tensor).copy_(tensor)

    def record_event(self) -> Event:
        return torch.cuda.current_stream(self.device).record_event()

    def _on_stream(self, name: str) -> Any:
        if name not in self._streams:
            self._streams[name] = torch.cuda.Stream(self.device)
        return torch.cuda.stream(self._streams[name])

    def _wait(self, event: Event) -> None:
        torch.cuda.current_stream(self.device).wait_event(event)

    def _block_on(self, event: Event) -> None:
        event.synchronize()
