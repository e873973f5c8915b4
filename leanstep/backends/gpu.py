"""A GPU with streams and a caching allocator, which `torch.cuda` and `torch.xpu` drive alike."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from leanstep.backends.backend import Backend, Event, bytes_on
from leanstep.core.figures import Footprint
from leanstep.core.hardware import Hardware
from leanstep.units import MIB

_LIBRARIES = 192 * MIB  # what BLAS and convolution libraries take outside the allocator when they load


class GpuBackend(Backend):
    is_accelerator = True

    def __init__(self, hardware: Hardware, device: torch.device) -> None:
        super().__init__(hardware, device)
        self._streams: dict[str, Any] = {}

    @property
    def _module(self) -> Any:
        return getattr(torch, self.hardware.device_type)

    @cached_property
    def _total_bytes(self) -> int:
        return int(self._module.get_device_properties(self.device).total_memory)

    def free_bytes(self, held: int = 0) -> int:
        capped = int(self._module.get_per_process_memory_fraction(self.device) * self._total_bytes)
        return max(
            1, min(self._unreserved_bytes() + self._module.memory_reserved(self.device) - _LIBRARIES, capped)
        )

    def _unreserved_bytes(self) -> int:
        return int(self._module.mem_get_info(self.device)[0])

    def allocated_bytes(self) -> int:
        return int(self._module.memory_allocated(self.device))

    @contextmanager
    def capped(self, budget: int | None) -> Iterator[None]:
        """Cap the allocator, which otherwise keeps its cache and reserves more than it needs."""
        before = 1.0 if budget is None else self._module.get_per_process_memory_fraction(self.device)
        if budget is None or budget / self._total_bytes >= before:
            yield
            return
        self._module.set_per_process_memory_fraction(budget / self._total_bytes, self.device)
        try:
            yield
        finally:
            self._module.set_per_process_memory_fraction(before, self.device)

    def empty_cache(self) -> None:
        self._module.empty_cache()

    def cache_flushes(self) -> int:
        return int(self._module.memory_stats(self.device).get("num_alloc_retries", 0))

    def synchronize(self) -> None:
        self._module.synchronize(self.device)

    def count_from_here(self) -> Callable[[], int]:
        self._module.reset_peak_memory_stats(self.device)
        before = self._module.memory_allocated(self.device)
        return lambda: self._module.max_memory_allocated(self.device) - before

    @contextmanager
    def metered(self, held: Callable[[], list[torch.Tensor]], found: list[Footprint]) -> Iterator[None]:
        """Measure the step by the allocator's counters, whose peaks this resets."""
        self.synchronize()
        self._module.reset_peak_memory_stats(self.device)
        start = time.perf_counter()
        yield
        self.synchronize()
        seconds = time.perf_counter() - start
        peaks = self._module.max_memory_allocated(self.device), self._module.max_memory_reserved(self.device)
        found.append(Footprint("measured", *peaks, bytes_on(held(), "cpu"), step_seconds=seconds))

    def on_host(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu

    def host_bytes(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.is_cpu and tensor.is_pinned() else self.host_like(tensor).copy_(tensor)

    def record_event(self) -> Event:
        return self._module.current_stream(self.device).record_event()

    def _on_stream(self, name: str) -> Any:
        if name not in self._streams:
            self._streams[name] = self._module.Stream(self.device)
        return self._module.stream(self._streams[name])

    def _wait(self, event: Event) -> None:
        self._module.current_stream(self.device).wait_event(event)

    def _block_on(self, event: Event) -> None:
        event.synchronize()


class XpuBackend(GpuBackend):
    """An Intel GPU."""

    def _unreserved_bytes(self) -> int:
        try:
            return super()._unreserved_bytes()
        except RuntimeError:  # an integrated GPU's driver does not say
            return int(self._total_bytes - self._module.memory_reserved(self.device))
