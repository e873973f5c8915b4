"""Sums a trace up: its peak, and what the peak is made of."""

from collections import Counter, defaultdict
from collections.abc import Callable

from leanstep import _torch
from leanstep.core.figures import Footprint, Source, TensorInfo, TimelinePoint
from leanstep.core.hardware import Hardware
from leanstep.core.trace import Allocation, Event, Note, Operator, Release, Trace
from leanstep.tracing.allocator import live_peak, replay
from leanstep.tracing.cuda.caching_allocator import GRAIN
from leanstep.units import MIB

_TIMELINE_POINTS = 120
_PAGE = 20 * MIB  # the step in which torch reserves memory
_UNMODELLED_ALLOCATOR = 0.05  # of the budget, for fragmentation that no replay shows
SizeOf = Callable[[Allocation], int]


def peak_bytes(trace: Trace, hardware: Hardware, *, optional: bool = True) -> int:
    """Allocated bytes at the peak. `optional=False` leaves out scratch that kernels can do without."""
    return live_peak(trace, grain=GRAIN if hardware.is_cuda else 1, optional=optional)


def safety_margin(trace: Trace, hardware: Hardware, budget: int) -> int:
    """What to keep free of a budget, for what a trace cannot know."""
    share = 0.01 + 0.005 * bool(trace.assumptions)
    if not hardware.is_gpu:
        return int(budget * share) + trace.uncertain_bytes
    if not hardware.is_cuda or _torch.allocator_settings().get("backend", "native") != "native":
        share += _UNMODELLED_ALLOCATOR
    share += 0 if hardware.checked else 0.015
    return int(budget * share) + min(_PAGE, budget // 50) + trace.uncertain_bytes


def _device_bytes(allocation: Allocation) -> int:
    return 0 if allocation.on_host else allocation.bytes


def _without_operators(events: list[Event]) -> list[Event]:
    return [event for event in events if type(event) is not Operator]


def _levels(events: list[Event], size_of: SizeOf) -> list[int]:
    """Live bytes after each event."""
    levels, live = [], 0
    for event in events:
        if type(event) is Allocation:
            live += size_of(event)
        elif type(event) is Release:
            live -= size_of(event.allocation)
        levels.append(live)
    return levels


def host_peak(events: list[Event]) -> int:
    live = peak = 0
    for event in events:
        if type(event) is Allocation:
            if event.on_host:
                peak = max(peak, live := live + event.bytes)
        elif type(event) is Release and event.allocation.on_host:
            live -= event.allocation.bytes
    return peak


def pageable_share(trace: Trace, hardware: Hardware) -> float:
    """The share of a step's host memory that cannot be pinned."""
    limit = hardware.pinnable_bytes
    return 0.0 if limit is None else max(0.0, 1 - limit / max(1, host_peak(trace.events)))


def _last_peak(levels: list[int]) -> int:
    """The position of the peak. Of equal ones the last, which is in the most settled step."""
    peak = max(levels, default=0)
    rises = (
        i for i in range(len(levels) - 1, -1, -1) if levels[i] == peak and (not i or levels[i - 1] < peak)
    )
    return next(rises, -1)


def _alive_after(events: list[Event], position: int) -> list[Allocation]:
    alive: dict[Allocation, None] = {}
    for event in events[: position + 1]:
        if type(event) is Allocation:
            alive[event] = None
        elif type(event) is Release:
            alive.pop(event.allocation, None)
    return list(alive)


def _phases(events: list[Event]) -> list[str]:
    phases, phase = [], "setup"
    for event in events:
        if type(event) is Note and event.kind == "phase":
            phase = event.value
        phases.append(phase)
    return phases


def _timeline(
    events: list[Event], levels: list[int], phases: list[str], start: int, size_of: SizeOf
) -> list[TimelinePoint]:
    changes = [i for i in range(start, len(events)) if type(events[i]) in (Allocation, Release)]
    stretch = max(1, -(-len(changes) // _TIMELINE_POINTS))
    highest: dict[tuple[int, str], int] = {}
    for count, position in enumerate(changes):
        key = (count // stretch, phases[position])
        if key not in highest or levels[position] > levels[highest[key]]:
            highest[key] = position
    chosen = set(highest.values())
    live: defaultdict[str, int] = defaultdict(int)
    points = []
    for position, event in enumerate(events):
        if type(event) is Allocation:
            live[event.category] += size_of(event)
        elif type(event) is Release:
            live[event.allocation.category] -= size_of(event.allocation)
        if position in chosen:
            points.append(TimelinePoint(phases[position], dict(+Counter(live))))
    return points


def footprint(
    trace: Trace,
    hardware: Hardware,
    *,
    budget: int | None = None,
    expandable: bool = False,
    source: Source = "predicted",
) -> Footprint:
    """Sum a trace up. With a budget, the figures are those under that cap, if the trace runs there."""
    events = _without_operators(trace.events)
    size_of: SizeOf = _device_bytes
    reserved = None
    if hardware.is_cuda:
        outcome = replay(trace, budget, expandable=expandable) or replay(trace, expandable=expandable)
        assert outcome is not None
        size_of, reserved = defaultdict(int, outcome.sizes).__getitem__, outcome.peak_reserved
    levels, phases = _levels(events, size_of), _phases(events)
    position = _last_peak(levels)
    peak = levels[position] if levels else 0
    by_category: Counter[str] = Counter()
    by_module: Counter[str] = Counter()
    for allocation in _alive_after(events, position):
        by_category[allocation.category] += size_of(allocation)
        by_module[allocation.module] += size_of(allocation)
    by_phase: dict[str, int] = {}
    for phase, level in zip(phases, levels, strict=True):
        if level > by_phase.get(phase, -1):
            by_phase[phase] = level
    steps = [i for i, event in enumerate(events) if type(event) is Note and event.kind == "step"]
    return Footprint(
        source=source,
        peak_allocated_bytes=peak,
        peak_reserved_bytes=peak if reserved is None else reserved,
        host_bytes=host_peak(events),
        peak_phase=phases[position] if phases else "",
        by_category=dict((+by_category).most_common()),
        by_module=dict((+by_module).most_common()),
        by_phase=by_phase,
        at_rest_bytes=[levels[i] for i in (*steps, -1)] if steps else [],
        timeline=_timeline(events, levels, phases, steps[-1] if steps else 0, size_of),
    )


def largest_tensors(trace: Trace, count: int = 10) -> list[TensorInfo]:
    """The tensors alive at the peak, largest first."""
    events = _without_operators(trace.events)
    alive = _alive_after(events, _last_peak(_levels(events, _device_bytes)))
    largest = sorted(filter(_device_bytes, alive), key=_device_bytes, reverse=True)[:count]
    return [
        TensorInfo(a.bytes, list(a.shape), a.dtype, a.category, a.op, a.module, a.source) for a in largest
    ]
