"""Replays a trace through a model of torch's CUDA caching allocator."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import NamedTuple

from leanstep.hardware import Hardware
from leanstep.trace import Allocation, Note, Release, Trace
from leanstep.units import MIB, TIB

_GRAIN = 512
_LARGEST_SMALL = MIB
_SMALL_SEGMENT = 2 * MIB
_LARGE_SEGMENT = 20 * MIB
_SMALLEST_OWN_SEGMENT = 10 * MIB


def rounded(size: int, grain: int = _GRAIN) -> int:
    return -(-size // grain) * grain


def _segment_for(size: int) -> int:
    if size <= _LARGEST_SMALL:
        return _SMALL_SEGMENT
    return _LARGE_SEGMENT if size < _SMALLEST_OWN_SEGMENT else rounded(size, _SMALL_SEGMENT)


class _Pool:
    """Free blocks, which merge with their neighbours. Segments never touch."""

    def __init__(self) -> None:
        self.by_size: list[tuple[int, int]] = []
        self.size_at: dict[int, int] = {}
        self.start_before: dict[int, int] = {}

    def add(self, start: int, size: int) -> int:
        if start + size in self.size_at:
            size += self.take(start + size)
        if start in self.start_before:
            start = self.start_before[start]
            size += self.take(start)
        insort(self.by_size, (size, start))
        self.size_at[start], self.start_before[start + size] = size, start
        return start

    def take(self, start: int) -> int:
        size = self.size_at.pop(start)
        del self.start_before[start + size], self.by_size[bisect_left(self.by_size, (size, start))]
        return size


class _FixedPool(_Pool):
    """Segments from cudaMalloc, which go back only when wholly free."""

    def __init__(self, is_small: bool) -> None:
        super().__init__()
        self.smallest_remainder = _GRAIN if is_small else _LARGEST_SMALL + 1
        self.reserved = 0
        self._segments: dict[int, int] = {}
        self._lowest = 0

    def best_fit(self, size: int) -> int | None:
        position = bisect_left(self.by_size, (size, -(2**63)))
        return self.by_size[position][1] if position < len(self.by_size) else None

    def grow(self, size: int) -> int:
        segment = _segment_for(size)
        self._lowest -= segment + _GRAIN  # the driver mostly hands out falling addresses
        self._segments[self._lowest] = segment
        self.reserved += segment
        return self.add(self._lowest, segment)

    def release_cached(self) -> None:
        for size, start in list(self.by_size):
            if self._segments.get(start) == size:
                self.reserved -= self.take(start)
                del self._segments[start]


class _ExpandablePool(_Pool):
    """One range of addresses, whose pages are mapped on demand and can go back one by one."""

    smallest_remainder = _GRAIN

    def __init__(self, is_small: bool) -> None:
        super().__init__()
        self.reserved = 0
        self._page = _SMALL_SEGMENT if is_small else _LARGE_SEGMENT
        self._unmapped = _Pool()
        self._unmapped.add(0, rounded(1024 * TIB, self._page))

    def _room(self, position: int) -> int:
        size, start = self.by_size[position]
        return size + self._unmapped.size_at.get(start + size, 0)

    def best_fit(self, size: int) -> int | None:
        position = bisect_left(self.by_size, (size, -1))
        if position == len(self.by_size):
            return None
        # A block that could grow counts as large as it could become.
        while position + 1 < len(self.by_size) and self._room(position + 1) < self._room(position):
            position += 1
        return self.by_size[position][1]

    def _reaches(self, start: int, size: int) -> bool:
        end = start
        while end - start < size and (step := self.size_at.get(end) or self._unmapped.size_at.get(end)):
            end += step
        return end - start >= size

    def grow(self, size: int) -> int:
        starts = (self.start_before.get(gap, gap) for gap in sorted(self._unmapped.size_at))
        start = next(start for start in starts if self._reaches(start, size))
        while (mapped := self.size_at.get(start, 0)) < size:
            gap = self._unmapped.take(start + mapped)
            pages = min(gap, rounded(size - mapped, self._page))
            if pages < gap:
                self._unmapped.add(start + mapped + pages, gap - pages)
            self.add(start + mapped, pages)
            self.reserved += pages
        return start

    def release_cached(self) -> None:
        for size, start in list(self.by_size):
            first, last = rounded(start, self._page), (start + size) // self._page * self._page
            if first < last:
                self.take(start)
                self._unmapped.add(first, last - first)
                self.reserved -= last - first
                if start < first:
                    self.add(start, first - start)
                if last < start + size:
                    self.add(last, start + size - last)


class Block(NamedTuple):
    is_small: bool
    start: int
    size: int


class CachingAllocator:
    def __init__(self, cap: int | None = None, *, expandable: bool = False) -> None:
        kind = _ExpandablePool if expandable else _FixedPool
        self._pools = (kind(is_small=False), kind(is_small=True))
        self._cap = cap
        self.peak_reserved = 0
        self.given_back = 0  # bytes returned to the driver to make room

    @property
    def reserved(self) -> int:
        return self._pools[0].reserved + self._pools[1].reserved

    def allocate(self, size: int) -> Block | None:
        """None where torch would raise OutOfMemoryError."""
        size = rounded(size)
        is_small = size <= _LARGEST_SMALL
        pool = self._pools[is_small]
        start = pool.best_fit(size)
        if start is None:
            if self._would_pass_cap(size):
                self.release_cached()
                if self._would_pass_cap(size):
                    return None
            start = pool.grow(size)
            self.peak_reserved = max(self.peak_reserved, self.reserved)
        found = pool.take(start)
        if found - size < pool.smallest_remainder:
            return Block(is_small, start, found)
        pool.add(start + size, found - size)
        return Block(is_small, start, size)

    def free(self, block: Block) -> None:
        self._pools[block.is_small].add(block.start, block.size)

    def release_cached(self) -> None:
        before = self.reserved
        for pool in self._pools:
            pool.release_cached()
        self.given_back += before - self.reserved

    def _would_pass_cap(self, size: int) -> bool:
        return self._cap is not None and self.reserved + _segment_for(size) > self._cap


class Replay(NamedTuple):
    sizes: dict[Allocation, int]  # as the allocator counts them; scratch that was refused is absent
    peak_reserved: int
    releases: int  # bytes returned to the driver during the last step, which is slow


def device_events(trace: Trace) -> Iterator[tuple[Allocation, bool]]:
    """Each allocation of device memory with True, and its release with False."""
    for event in trace.events:
        if type(event) is Allocation:
            if event.bytes and not event.on_host:
                yield event, True
        elif type(event) is Release and event.allocation.bytes and not event.allocation.on_host:
            yield event.allocation, False


def live_peak(trace: Trace, *, grain: int, optional: bool = True) -> int:
    """The most bytes alive at once, each allocation rounded up to `grain`."""
    live = peak = 0
    for allocation, is_new in device_events(trace):
        if optional or not allocation.optional:
            size = -(-allocation.bytes // grain) * grain
            live += size if is_new else -size
            if live > peak:
                peak = live
    return peak


def grain_of(hardware: Hardware) -> int:
    return _GRAIN if hardware.is_cuda else 1


def replay(trace: Trace, cap: int | None = None, *, expandable: bool = False) -> Replay | None:
    """None if the trace runs out of memory under the cap."""
    allocator = CachingAllocator(cap, expandable=expandable)
    blocks: dict[Allocation, Block] = {}
    sizes: dict[Allocation, int] = {}
    refused: set[tuple[str, int]] = set()  # cuDNN keeps the plan that it fell back to
    for event in trace.events:
        if type(event) is Release:
            if event.allocation in blocks:
                allocator.free(blocks.pop(event.allocation))
        elif type(event) is Allocation and event.bytes and not event.on_host:
            if event.optional and (event.op, event.bytes) in refused:
                continue
            block = allocator.allocate(event.bytes)
            if block is not None:
                blocks[event], sizes[event] = block, block.size
            elif event.optional:
                refused.add((event.op, event.bytes))
            else:
                return None
        elif type(event) is Note and event.kind == "step":
            allocator.given_back = 0
    return Replay(sizes, allocator.peak_reserved, allocator.given_back)


def runs_under(trace: Trace, hardware: Hardware, cap: int, *, expandable: bool) -> bool:
    if not hardware.is_cuda:
        return live_peak(trace, grain=1) <= cap
    return replay(trace, cap, expandable=expandable) is not None


def smallest_cap(trace: Trace, hardware: Hardware, *, expandable: bool) -> int:
    """A cap under which the trace runs, within 0.2% of one under which it does not."""
    if not hardware.is_cuda:
        return live_peak(trace, grain=1)
    low = live_peak(trace, grain=_GRAIN, optional=False) - 1
    step = max(low // 64, _LARGE_SEGMENT)
    while not runs_under(trace, hardware, low + step, expandable=expandable):
        low, step = low + step, 2 * step
    high = low + step
    while high - low > max(high // 500, MIB):
        middle = (low + high) // 2
        low, high = (
            (low, middle) if runs_under(trace, hardware, middle, expandable=expandable) else (middle, high)
        )
    return high
