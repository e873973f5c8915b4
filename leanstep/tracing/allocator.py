"""Whether a trace runs under a cap, fragmentation included."""

import dataclasses
import random
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from leanstep.core.hardware import Hardware
from leanstep.core.trace import Allocation, Event, Note, Release, Trace
from leanstep.tracing.cuda.caching_allocator import GRAIN, CachingAllocator, MemoryBlock, rounded
from leanstep.units import MIB

# Close to the cap, running is partly luck. A later step or another layout of the weights can fragment
# worse, and with fixed segments so can a slightly larger cap.
_FURTHER_STEPS = 3
_OTHER_LAYOUTS = {True: 4, False: 6}  # by whether segments expand
ROOMY = 0.8  # a trace that reserves less of the cap than this needs no luck
_NEARBY_CAPS = (1.0, 1.007, 1.015, 1.025, 1.04, 1.06)


class Replay(NamedTuple):
    sizes: dict[Allocation, int]  # as the allocator counts them; scratch that was refused is absent
    peak_reserved: int
    releases: int  # bytes returned to the driver during the last step, which is slow
    was_short: bool  # the cap was reached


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
            size = rounded(allocation.bytes, grain)
            live += size if is_new else -size
            if live > peak:
                peak = live
    return peak


def replay(trace: Trace, cap: int | None = None, *, expandable: bool = False) -> Replay | None:
    """Run a trace through the allocator. None if it runs out of memory under the cap."""
    allocator = CachingAllocator(cap, expandable=expandable)
    blocks: dict[Allocation, MemoryBlock] = {}
    sizes: dict[Allocation, int] = {}
    refused: set[tuple[str, int]] = set()  # cuDNN keeps the plan that it fell back to
    for event in trace.events:
        if type(event) is Release:
            if event.allocation in blocks:
                allocator.free(blocks.pop(event.allocation))
        elif type(event) is Allocation and event.bytes and not event.on_host:
            if event.optional and (event.op, event.bytes) in refused:
                continue
            block = allocator.allocate(event.bytes, for_graph=event.pooled)
            if block is not None:
                blocks[event], sizes[event] = block, block.size
            elif event.optional:
                refused.add((event.op, event.bytes))
            else:
                return None
        elif type(event) is Note and event.kind == "step":
            allocator.given_back = 0
    return Replay(sizes, allocator.peak_reserved, allocator.given_back, allocator.was_short)


def _continued(trace: Trace, steps: int) -> Trace:
    """The trace, with its last step run again and again."""
    starts = [i for i, event in enumerate(trace.events) if type(event) is Note and event.kind == "step"]
    if len(starts) < 2:
        return trace
    last = list(device_events(Trace(trace.events[starts[-1] :])))
    made = {allocation for allocation, is_new in last if is_new}
    released = {allocation for allocation, is_new in last if not is_new}
    # What a step leaves behind, such as its loss, stands where its like from the step before stood.
    left: defaultdict[tuple[int, str], deque[Allocation]] = defaultdict(deque)
    for allocation, _ in last:
        if allocation not in released:
            left[allocation.bytes, allocation.op].append(allocation)
    heirs = {a: left[a.bytes, a.op].popleft() for a, _ in last if a not in made and left[a.bytes, a.op]}
    recurring = (made & released) | set(heirs.values())
    events: list[Event] = list(trace.events)
    before = {allocation: allocation for allocation in recurring}
    for _ in range(steps):
        now = {allocation: dataclasses.replace(allocation) for allocation in recurring}
        for allocation, is_new in last:
            if allocation in recurring:
                events.append(now[allocation] if is_new else Release(now[allocation]))
            elif allocation in heirs:
                events.append(Release(before[heirs[allocation]]))
        before = now
    return Trace(events)


def _with_holes(trace: Trace, seed: int) -> Trace:
    """The trace, with gaps between its residents such as building a model leaves."""
    start = next((i for i, event in enumerate(trace.events) if type(event) is not Allocation), 0)
    pick, residents = random.Random(seed), trace.events[:start]
    holes = [Allocation(pick.randint(2 * MIB, 16 * MIB)) for _ in range(3)]
    for hole in holes:
        residents.insert(pick.randint(0, len(residents)), hole)
    return Trace([*residents, *map(Release, holes), *trace.events[start:]])


def _variants(trace: Trace, expandable: bool) -> Iterator[Trace]:
    longer = _continued(trace, 1 if expandable else _FURTHER_STEPS)
    yield longer
    needed = [event for event in longer.events if type(event) is not Allocation or not event.optional]
    if len(needed) < len(longer.events):
        yield Trace(needed)  # cuDNN may well choose other workspaces than those estimated
    for seed in range(_OTHER_LAYOUTS[expandable]):
        yield _with_holes(longer, seed)


def _failing(variants: Iterable[Trace], cap: int, expandable: bool) -> tuple[Trace, float] | None:
    """A variant that runs out of memory, and the multiple of the cap at which it does."""
    for number, trace in enumerate(variants):
        for share in _NEARBY_CAPS[: 1 if expandable or number > 1 else None]:
            outcome = replay(trace, int(cap * share), expandable=expandable)
            if outcome is None:
                return trace, share
            if outcome.peak_reserved < ROOMY * cap and not outcome.was_short and not number:
                return None
            if not outcome.was_short:
                break  # any larger cap gives the same run
    return None


def runs_under(trace: Trace, hardware: Hardware, cap: int, *, expandable: bool) -> bool:
    if not hardware.is_cuda:
        return live_peak(trace, grain=1) <= cap
    return _failing(_variants(trace, expandable), cap, expandable) is None


def smallest_cap(trace: Trace, hardware: Hardware, *, expandable: bool, above: int = 0) -> int:
    """A cap under which the trace runs, within 0.2% of one under which it does not, such as `above`."""
    if not hardware.is_cuda:
        return live_peak(trace, grain=1)
    cap = max(above + 1, live_peak(trace, grain=GRAIN, optional=False))
    variants = list(_variants(trace, expandable))
    while failed := _failing(variants, cap, expandable):
        cap = _next_cap(*failed, cap, expandable)
    return cap


def _next_cap(trace: Trace, share: float, low: int, expandable: bool) -> int:
    """Bisect on the one variant that failed, since trying all of them at each cap is slow."""

    def runs(cap: int) -> bool:
        return replay(trace, int(cap * share), expandable=expandable) is not None

    step = max(low // 128, 10 * MIB)
    while not runs(low + step):
        low, step = low + step, 2 * step
    high = low + step
    while high - low > max(high // 500, MIB):
        middle = (low + high) // 2
        low, high = (low, middle) if runs(middle) else (middle, high)
    return high
