"""A model of torch's CUDA caching allocator, with fixed and with expandable segments."""

import math
import re
from bisect import bisect_left, insort
from collections.abc import Mapping
from typing import NamedTuple

from leanstep import _torch
from leanstep.units import MIB, TIB

GRAIN = 512
_LARGEST_SMALL = MIB
_SMALL_SEGMENT = 2 * MIB
_LARGE_SEGMENT = 20 * MIB
_SMALLEST_OWN_SEGMENT = 10 * MIB
_DOUBLINGS = 16


def rounded(size: int, grain: int = GRAIN) -> int:
    return -(-size // grain) * grain


class AllocatorSettings(NamedTuple):
    """What PYTORCH_ALLOC_CONF changes in the way that blocks are sized and chosen."""

    large_segment: int = _LARGE_SEGMENT
    max_split: float = math.inf  # blocks of this size are never split
    max_oversize: int = _LARGE_SEGMENT  # how much too large such a block may be for a request
    divisions: tuple[int, ...] = ()  # of each doubling from 1 MiB on, to which sizes are rounded up

    @classmethod
    def parse(cls, settings: Mapping[str, str]) -> "AllocatorSettings":
        sizes = {key: int(text) * MIB for key, text in settings.items() if text.isdigit()}
        large = sizes.get("large_segment_size_mb", _LARGE_SEGMENT)
        return cls(
            large,
            sizes.get("max_split_size_mb", math.inf),
            sizes.get("max_non_split_rounding_mb", large),
            _divisions(settings.get("roundup_power2_divisions", "")),
        )

    def block_for(self, size: int) -> int:
        if self.divisions:
            power = size.bit_length() - 1
            count = self.divisions[min(max(power - 20, 0), _DOUBLINGS - 1)]
            if count > 1 and size > GRAIN * count:
                return rounded(size, 2**power // count)
        return rounded(size)

    def segment_for(self, size: int) -> int:
        if size <= _LARGEST_SMALL:
            return _SMALL_SEGMENT
        return self.large_segment if size < _SMALLEST_OWN_SEGMENT else rounded(size, _SMALL_SEGMENT)


def _divisions(text: str) -> tuple[int, ...]:
    """From "4", or from a list by MiB such as "[256:1,512:2,>:8]"."""
    if not text.startswith("["):
        return (int(text),) * _DOUBLINGS if text.isdigit() else ()
    counts, last = [0] * _DOUBLINGS, -1
    for bound, count in re.findall(r"(\d+|>):(\d+)", text):
        if bound == ">":
            counts[max(last, 0) + 1 :] = [int(count)] * (_DOUBLINGS - max(last, 0) - 1)
        else:
            index = min(int(bound).bit_length() - 1, _DOUBLINGS - 1)
            start = 0 if last < 0 else index  # the first entry covers all that is smaller too
            counts[start : index + 1], last = [int(count)] * (index + 1 - start), index
    return tuple(counts)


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

    def __init__(self, settings: AllocatorSettings, is_small: bool) -> None:
        super().__init__()
        self._settings = settings
        self.smallest_remainder = GRAIN if is_small else _LARGEST_SMALL + 1
        self.largest_split = settings.max_split
        self.reserved = 0
        self._segments: dict[int, int] = {}
        self._lowest = 0

    def best_fit(self, size: int) -> int | None:
        position = bisect_left(self.by_size, (size, -(2**63)))
        if position == len(self.by_size):
            return None
        found, start = self.by_size[position]
        limit = self.largest_split if size < self.largest_split else size + self._settings.max_oversize
        return start if found < limit else None

    def grow(self, size: int) -> int:
        segment = self._settings.segment_for(size)
        self._lowest -= segment + GRAIN  # the driver mostly hands out falling addresses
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

    smallest_remainder, largest_split = GRAIN, math.inf

    def __init__(self, settings: AllocatorSettings, is_small: bool) -> None:
        super().__init__()
        self.reserved = 0
        self._page = _SMALL_SEGMENT if is_small else settings.large_segment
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


class MemoryBlock(NamedTuple):
    pool: int
    start: int
    size: int


class CachingAllocator:
    def __init__(self, cap: int | None = None, *, expandable: bool = False) -> None:
        kind = _ExpandablePool if expandable else _FixedPool
        self._settings = settings = AllocatorSettings.parse(_torch.allocator_settings())
        # For large and for small blocks, and the same again for CUDA graphs.
        self._pools = [kind(settings, is_small) for is_small in (False, True, False, True)]
        self._cap = cap
        self.peak_reserved = 0
        self.given_back = 0  # bytes returned to the driver to make room
        self.was_short = False

    @property
    def reserved(self) -> int:
        return sum(pool.reserved for pool in self._pools)

    def allocate(self, size: int, *, for_graph: bool = False) -> MemoryBlock | None:
        """Take a block; None where torch would raise OutOfMemoryError."""
        size = self._settings.block_for(size)
        number = (size <= _LARGEST_SMALL) + 2 * for_graph
        pool = self._pools[number]
        start = pool.best_fit(size)
        if start is None:
            if self._would_pass_cap(size):
                self.was_short = True
                self.release_cached()
                if self._would_pass_cap(size):
                    return None
            start = pool.grow(size)
            self.peak_reserved = max(self.peak_reserved, self.reserved)
        found = pool.take(start)
        if found - size < pool.smallest_remainder or size >= pool.largest_split:
            return MemoryBlock(number, start, found)
        pool.add(start + size, found - size)
        return MemoryBlock(number, start, size)

    def free(self, block: MemoryBlock) -> None:
        self._pools[block.pool].add(block.start, block.size)

    def release_cached(self) -> None:
        before = self.reserved
        for pool in self._pools[:2]:
            pool.release_cached()
        self.given_back += before - self.reserved

    def _would_pass_cap(self, size: int) -> bool:
        return self._cap is not None and self.reserved + self._settings.segment_for(size) > self._cap
