"""Whether a trace runs under a cap, fragmentation included."""

import dataclasses
import random
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from leanstep.core.hardware import Hardware
from leanstep.core.trace import Allocation, Event, Note, Operator, Release, Trace
from leanstep.tracing.cuda.caching_allocator import GRAIN, CachingAllocator, MemoryBlock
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


# What the allocator sees of a trace: each allocation with True and its release with False, and None with
# False where a step begins. An allocation that has been released may come again.
Requests = list[tuple[Any, bool]]
_STEP = (None, False)


def _requests(trace: Trace) -> Requests:
    requests: Requests = []
    for event in trace.events:
        if type(event) is Operator:
            continue
        if type(event) is Allocation:
            if event.bytes and not event.on_host:
                requests.append((event, True))
        elif type(event) is Release:
            if event.allocation.bytes and not event.allocation.on_host:
                requests.append((event.allocation, False))
        elif type(event) is Note and event.kind == "step":
            requests.append(_STEP)
    return requests


def live_peak(trace: Trace, *, grain: int, optional: bool = True) -> int:
    """The most bytes alive at once, each allocation rounded up to `grain`."""
    live = peak = 0
    for event in trace.events:
        if type(event) is Allocation:
            if not event.on_host and (optional or not event.optional):
                live += -(-event.bytes // grain)
                if live > peak:
                    peak = live
        elif (
            type(event) is Release
            and not (gone := event.allocation).on_host
            and (optional or not gone.optional)
        ):
            live -= -(-gone.bytes // grain)
    return peak * grain


def replay(trace: Trace, cap: int | None = None, *, expandable: bool = False) -> Replay | None:
    """Run a trace through the allocator. None if it runs out of memory under the cap."""
    return _run(_requests(trace), cap, expandable)


def reserved_bytes(trace: Trace, *, expandable: bool) -> int:
    """With no cap."""
    outcome = replay(trace, expandable=expandable)
    assert outcome is not None
    return outcome.peak_reserved


def _run(requests: Requests, cap: int | None, expandable: bool) -> Replay | None:
    allocator = CachingAllocator(cap, expandable=expandable)
    blocks: dict[Allocation, MemoryBlock] = {}
    sizes: dict[Allocation, int] = {}
    refused: set[tuple[str, int]] = set()  # cuDNN keeps the plan that it fell back to
    for allocation, is_new in requests:
        if is_new:
            if refused and allocation.optional and (allocation.op, allocation.bytes) in refused:
                continue
            block = allocator.allocate(allocation.bytes, allocation.pooled)
            if block is not None:
                blocks[allocation], sizes[allocation] = block, block[2]
            elif allocation.optional:
                refused.add((allocation.op, allocation.bytes))
            else:
                return None
        elif allocation in blocks:
            pool, start, size = blocks.pop(allocation)
            pool.add(start, size)
        elif allocation is None:
            allocator.given_back = 0
    return Replay(sizes, allocator.peak_reserved, allocator.given_back, allocator.was_short)


def _continued(requests: Requests, steps: int) -> Requests:
    """The requests, with their last step run again and again."""
    starts = [position for position, request in enumerate(requests) if request is _STEP]
    if len(starts) < 2:
        return requests
    last = requests[starts[-1] + 1 :]
    made = {allocation for allocation, is_new in last if is_new}
    released = {allocation for allocation, is_new in last if not is_new}
    # What a step leaves behind, such as its loss, stands where its like from the step before stood.
    left: defaultdict[tuple[int, str], deque[Allocation]] = defaultdict(deque)
    for allocation, _ in last:
        if allocation not in released:
            left[allocation.bytes, allocation.op].append(allocation)
    heirs = {a: left[a.bytes, a.op].popleft() for a, _ in last if a not in made and left[a.bytes, a.op]}
    recurring, longer = made & released, list(requests)
    before = {heir: heir for heir in heirs.values()}
    for _ in range(steps):
        now = {heir: dataclasses.replace(heir) for heir in before}
        for request in last:
            if (allocation := request[0]) in recurring:
                longer.append(request)
            elif allocation in now:
                longer.append((now[allocation], True))
            elif allocation in heirs:
                longer.append((before[heirs[allocation]], False))
        before = now
    return longer


def _with_holes(requests: Requests, residents: list[Event], seed: int) -> Requests:
    """The requests, with gaps between the residents such as building a model leaves."""
    pick, spaced = random.Random(seed), list(residents)
    holes = [Allocation(pick.randint(2 * MIB, 16 * MIB)) for _ in range(3)]
    for hole in holes:
        spaced.insert(pick.randint(0, len(spaced)), hole)
    first = _requests(Trace(spaced))
    return [*first, *((hole, False) for hole in holes), *requests[len(first) - len(holes) :]]


def _variants(trace: Trace, expandable: bool) -> Iterator[Requests]:
    longer = _continued(_requests(trace), 1 if expandable else _FURTHER_STEPS)
    yield longer
    needed = [request for request in longer if request is _STEP or not request[0].optional]
    if len(needed) < len(longer):
        yield needed  # cuDNN may well choose other workspaces than those estimated
    start = next((i for i, event in enumerate(trace.events) if type(event) is not Allocation), 0)
    for seed in range(_OTHER_LAYOUTS[expandable]):
        yield _with_holes(longer, trace.events[:start], seed)


def _failing(variants: Iterable[Requests], cap: int, expandable: bool) -> tuple[Requests, float] | None:
    """A variant that runs out of memory, and the multiple of the cap at which it does."""
    for number, requests in enumerate(variants):
        for share in _NEARBY_CAPS[: 1 if expandable or number > 1 else None]:
            outcome = _run(requests, int(cap * share), expandable)
            if outcome is None:
                return requests, share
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


def _next_cap(requests: Requests, share: float, low: int, expandable: bool) -> int:
    """Bisect on the one variant that failed, since trying all of them at each cap is slow."""

    def runs(cap: int) -> bool:
        return _run(requests, int(cap * share), expandable) is not None

    step = max(low // 128, 10 * MIB)
    while not runs(low + step):
        low, step = low + step, 2 * step
    high = low + step
    while high - low > max(high // 500, MIB):
        middle = (low + high) // 2
        low, high = (low, middle) if runs(middle) else (middle, high)
    return high
