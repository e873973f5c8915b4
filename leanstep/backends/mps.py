"""An Apple GPU. It shares the host's memory, and has one stream."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from leanstep.backends.backend import Backend, Event
from leanstep.backends.host import usable_host_bytes
from leanstep.core import trees
from leanstep.core.figures import Footprint

_DEFAULT_CAP = "1.7"  # torch's own, in multiples of what Metal recommends


class MpsBackend(Backend):
    is_accelerator = True

    def free_bytes(self, held: int = 0) -> int:
        reserved = torch.mps.driver_allocated_memory()
        return min(self.hardware.capacity_bytes, usable_host_bytes() + held + reserved)

    def allocated_bytes(self) -> int:
        return torch.mps.current_allocated_memory()

    @contextmanager
    def capped(self, budget: int | None) -> Iterator[None]:
        """Cap the allocator, which otherwise lets macOS swap. torch cannot say what the cap was before."""
        usual = float(os.environ.get("PYTORCH_MPS_HIGH_WATERMARK_RATIO", _DEFAULT_CAP))  # 0 is no cap
        if budget is None or (share := budget / self.hardware.capacity_bytes) >= (usual or 2):
            yield
            return
        torch.mps.set_per_process_memory_fraction(share)
        try:
            yield
        finally:
            torch.mps.set_per_process_memory_fraction(usual)

    def empty_cache(self) -> None:
        torch.mps.empty_cache()

    def synchronize(self) -> None:
        torch.mps.synchronize()

    @contextmanager
    def metered(self, held: Callable[[], list[torch.Tensor]], found: list[Footprint]) -> Iterator[None]:
        """Measure how far an emptied cache grows, since `torch.mps` keeps no peak."""
        self.synchronize()
        self.empty_cache()
        start = time.perf_counter()
        yield
        self.synchronize()
        peak = torch.mps.driver_allocated_memory()
        found.append(Footprint("measured", peak, peak, step_seconds=time.perf_counter() - start))

    def place(self, batch: Any) -> Any:
        # A copy that does not block would read the batch after the loader has let it go.
        return trees.map_tensors(lambda tensor: tensor.to(self.device), batch)

    def on_host(self, tensor: torch.Tensor) -> bool:
        return tensor.device != self.device

    def _block_on(self, event: Event) -> None:
        self.synchronize()
