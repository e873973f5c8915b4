"""Keep the one stretch of a long recording that has the highest peak."""

from collections import Counter

import torch

from leanstep.backends.present import detect
from leanstep.core.figures import Footprint
from leanstep.core.hardware import Hardware
from leanstep.core.trace import Allocation, Trace
from leanstep.tracing.footprint import footprint, peak_bytes

UNATTRIBUTED = "unattributed"


def _reconciled(by_category: dict[str, int], total: int) -> dict[str, int]:
    """Make the categories add up to what the allocator counted. Workspaces are estimates, so they yield."""
    sizes, difference = Counter(by_category), total - sum(by_category.values())
    sizes[UNATTRIBUTED if difference > 0 else "workspaces"] += difference
    return dict((+sizes).most_common())


class Peaks:
    def __init__(self, device: torch.device) -> None:
        self._device, self._is_cuda = device, device.type == "cuda"
        self.hardware = Hardware("cpu", "CPU", 0, 0, 0, 0) if device.type == "cpu" else detect(device)
        self.trace, self._peak, self._reserved = Trace(), 0, 0
        # The user's peak counters are never reset. They give the exact figure whenever they rise.
        self._counter = torch.cuda.max_memory_allocated(device) if self._is_cuda else 0

    def offer(self, trace: Trace, live: list[Allocation]) -> None:
        peak = peak_bytes(trace, self.hardware)
        if self._is_cuda:
            before, self._counter = self._counter, torch.cuda.max_memory_allocated(self._device)
            unseen = self.held(live).get(UNATTRIBUTED, 0)
            peak = self._counter if self._counter != before else min(peak + unseen, self._counter)
            self._reserved = max(self._reserved, torch.cuda.memory_reserved(self._device))
        if peak >= self._peak and (peak > self._peak or 2 * len(trace.events) > len(self.trace.events)):
            self.trace, self._peak = trace, peak

    def held(self, live: list[Allocation]) -> dict[str, int]:
        sizes: Counter[str] = Counter()
        for allocation in live:
            sizes[allocation.category] += allocation.bytes
        total = torch.cuda.memory_allocated(self._device) if self._is_cuda else sizes.total()
        return _reconciled(sizes, total)

    def footprint(self) -> Footprint:
        result = footprint(self.trace, self.hardware, source="measured")
        result.by_category = _reconciled(result.by_category, self._peak)
        result.peak_allocated_bytes, result.peak_reserved_bytes = self._peak, max(self._peak, self._reserved)
        result.host_bytes = 0  # only the host tensors that operators touched were seen
        return result
