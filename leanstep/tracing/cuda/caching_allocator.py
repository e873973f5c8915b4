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
_ADDRESS_BITS = 60
_ADDRESS_MASK = 2**_ADDRESS_BITS - 1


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


class _Ranges:
    """Free blocks, which merge with their neighbours. Segments never touch."""

    def __init__(self) -> None:
        self.by_size: list[int] = []  # each block's size and start as one number, which sorts quickly
        self.size_at: dict[int, int] = {}
        self.start_before: dict[int, int] = {}

    def add(self, start: int, size: int) -> int:
        by_size, size_at, end = self.by_size, self.size_at, start + size
        if end in size_at:
            size = size_at.pop(end)
            del by_size[bisect_left(by_size, size << _ADDRESS_BITS | end)]
            end += size
        if start in self.start_before:
            start = self.start_before.pop(start)
            del by_size[bisect_left(by_size, size_at[start] << _ADDRESS_BITS | start)]
        size = size_at[start] = end - start
        self.start_before[end] = start
        insort(by_size, size << _ADDRESS_BITS | start)
        return start

    def take(self, start: int) -> int:
        size = self.size_at.pop(start)
        del self.start_before[start + size], self.by_size[self.position_of(start, size)]
        return size

    def position_of(self, start: int, size: int) -> int:
        return bisect_left(self.by_size, size << _ADDRESS_BITS | start)


class _FixedPool(_Ranges):
    """Segments from cudaMalloc, which go back only when wholly free."""

    def __init__(self, settings: AllocatorSettings, is_small: bool) -> None:
        super().__init__()
        self._settings = settings
        self.smallest_remainder = GRAIN if is_small else _LARGEST_SMALL + 1
        self.largest_split = settings.max_split
        self.reserved = 0
        self._segments: dict[int, int] = {}
        self._lowest = _ADDRESS_MASK

    def best_fit(self, size: int) -> int | None:
        """A position in `by_size`."""
        position = bisect_left(self.by_size, size << _ADDRESS_BITS)
        if position == len(self.by_size):
            return None
        limit = self.largest_split if size < self.largest_split else size + self._settings.max_oversize
        return position if self.by_size[position] >> _ADDRESS_BITS < limit else None

    def grow(self, size: int) -> int:
        segment = self._settings.segment_for(size)
        self._lowest -= segment + GRAIN  # the driver mostly hands out falling addresses
        self._segments[self._lowest] = segment
        self.reserved += segment
        return self.add(self._lowest, segment)

    def release_cached(self) -> None:
        for start, size in list(self.size_at.items()):
            if self._segments.get(start) == size:
                self.reserved -= self.take(start)
                del self._segments[start]


class _ExpandablePool(_Ranges):
    """One range of addresses, whose pages are mapped on demand and can go back one by one."""

    smallest_remainder, largest_split = GRAIN, math.inf

    def __init__(self, settings: AllocatorSettings, is_small: bool) -> None:
        super().__init__()
        self.reserved = 0
        self._page = _SMALL_SEGMENT if is_small else settings.large_segment
        self._unmapped = _Ranges()
        self._unmapped.add(0, rounded(1024 * TIB, self._page))

    def best_fit(self, size: int) -> int | None:
        by_size, unmapped = self.by_size, self._unmapped.size_at
        best, least = None, 0
        for position in range(bisect_left(by_size, size << _ADDRESS_BITS), len(by_size)):
            # A block that could grow counts as large as it could become.
            room = by_size[position] >> _ADDRESS_BITS
            growth = unmapped.get((by_size[position] & _ADDRESS_MASK) + room, 0)
            if best is not None and room + growth >= least:
                break
            if not growth:
                return position
            best, least = position, room + growth
        return best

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
        for start, size in list(self.size_at.items()):
            first, last = rounded(start, self._page), (start + size) // self._page * self._page
            if first < last:
                self.take(start)
                self._unmapped.add(first, last - first)
                self.reserved -= last - first
                if start < first:
                    self.add(start, first - start)
                if last < start + size:
                    self.add(last, start + size - last)


MemoryBlock = tuple[_Ranges, int, int]  # its pool, start and size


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

    def allocate(self, size: int, for_graph: bool = False) -> MemoryBlock | None:
        """Take a block; None where torch would raise OutOfMemoryError."""
        size = self._settings.block_for(size) if self._settings.divisions else -(-size // GRAIN) * GRAIN
        pool = self._pools[(size <= _LARGEST_SMALL) + 2 * for_graph]
        position = pool.best_fit(size)
        if position is None:
            if self._would_pass_cap(size):
                self.was_short = True
                self.release_cached()
                if self._would_pass_cap(size):
                    return None
            start = pool.grow(size)
            position = pool.position_of(start, pool.size_at[start])
            self.peak_reserved = max(self.peak_reserved, self.reserved)
        start = pool.by_size.pop(position) & _ADDRESS_MASK
        found = pool.size_at.pop(start)
        if found - size < pool.smallest_remainder or size >= pool.largest_split:
            del pool.start_before[start + found]
            return pool, start, found
        rest = pool.start_before[start + found] = start + size  # which has no free neighbour
        pool.size_at[rest] = found - size
        insort(pool.by_size, (found - size) << _ADDRESS_BITS | rest)
        return pool, start, size

    @staticmethod
    def free(block: MemoryBlock) -> None:
        pool, start, size = block
        pool.add(start, size)

    def release_cached(self) -> None:
        before = self.reserved
        for pool in self._pools[:2]:
            pool.release_cached()
        self.given_back += before - self.reserved

    def _would_pass_cap(self, size: int) -> bool:
        return self._cap is not None and self.reserved + self._settings.segment_for(size) > self._cap
