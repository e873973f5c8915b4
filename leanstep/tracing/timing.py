"""How long a trace takes: the host queues operators, and streams and the link work them off."""

from collections import defaultdict
from functools import cache
from typing import Any

from leanstep import _torch
from leanstep.core.hardware import Hardware
from leanstep.core.trace import Allocation, Event, Note, Operator, Release, Trace
from leanstep.core.trees import flat_tensors
from leanstep.tracing.allocator import replay
from leanstep.tracing.calls import Call, signature_of
from leanstep.tracing.costs import operator_of
from leanstep.tracing.footprint import pageable_share
from leanstep.tracing.target import target_for

_VIEW_SHARE = 0.3  # of the host's time for an operator that launches a kernel
KERNEL_SECONDS = 2e-6  # that even an empty kernel takes
_RAMP_SECONDS = 3e-6  # more, for a product or a sum to fill the card and to drain
_FUSED_TRAFFIC, _FUSED_HOST = 0.35, 0.5  # what is left of each when blocks are compiled
_REMAP_BYTES_PER_SECOND = 50e9  # giving memory back to the driver and taking it again
_PAGEABLE_BANDWIDTH = 10e9
BOTH_WAYS = 0.7  # of the link's rate, while it also copies the other way. From offloaded updates on an H100
_HOST, _UP, _DOWN = "<host>", "<up>", "<down>"
# How many times as long as its arithmetic or its traffic a CUDA kernel takes, from profiles on Hopper.
_SLOWDOWNS = (
    ("native_batch_norm", 6.0),
    ("batch_norm", 2.4),
    ("convolution", 2.8),
    ("rnn", 6.0),
    ("scaled_dot_product", 2.4),
    ("layer_norm_backward", 3.4),
    ("layer_norm", 1.6),
    ("group_norm", 4.0),
    ("pool2d_backward", 8.0),
    ("pool", 5.0),
    ("safe_softmax", 3.2),
    ("softmax", 1.5),
    ("sum", 3.5),
    ("cat", 2.0),
    ("roll", 3.0),
    ("bmm", 1.4),
    ("addmm", 1.2),
    ("copy", 1.1),
    ("clone", 1.3),
)


@cache
def _slowdown(name: str) -> float:
    return next((factor for part, factor in _SLOWDOWNS if part in name), 1.0)


def work_seconds(operator: Operator, hardware: Hardware) -> float:
    rate = hardware.half_flops if operator.unit == "half" else hardware.fp32_flops
    rate = hardware.tf32_flops or rate if operator.unit == "tf32" else rate
    seconds = max(operator.flops / rate, operator.bytes_moved / hardware.memory_bandwidth)
    if not hardware.is_cuda:
        return seconds
    return seconds * _slowdown(operator.name) + _RAMP_SECONDS * bool(operator.flops or operator.name == "sum")


class OperatorTimer:
    """The time of calls that a dispatch mode has seen, each on its own."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware, self._target = hardware, target_for(hardware)
        self._known: dict[Any, float] = {}

    def seconds(self, op: Any, args: Any, kwargs: Any, result: Any) -> float:
        if op.is_view:
            return 0.0
        with _torch.unobserved():
            call = Call(signature_of(op), args, kwargs)
            if (seconds := self._known.get(call.key)) is None:
                work = work_seconds(operator_of(call, flat_tensors(result), self._target), self._hardware)
                seconds = self._known[call.key] = max(work, self._hardware.seconds_per_operator)
        return seconds


def last_step(events: list[Event]) -> int:
    backwards = zip(range(len(events) - 1, -1, -1), reversed(events), strict=True)
    return next((i for i, event in backwards if type(event) is Note and event.kind == "step"), 0)


def step_seconds(trace: Trace, hardware: Hardware) -> float:
    """Of the trace's last step."""
    clocks = _Clocks(hardware, pageable_share(trace, hardware))
    for event in trace.events[last_step(trace.events) :]:
        if type(event) is Operator:
            clocks.run(event)
        elif type(event) is Note:
            clocks.read(event)
    return clocks.now()


def compiled_seconds(trace: Trace, hardware: Hardware) -> float:
    """What the same step would take with its blocks compiled."""
    return step_seconds(Trace([Note("fused"), *trace.events[last_step(trace.events) + 1 :]]), hardware)


def fixed_seconds(operator: Operator, hardware: Hardware) -> float:
    """The part of its time on the device that smaller operands would not save."""
    ramp = _RAMP_SECONDS * bool(operator.flops or operator.name == "sum")
    return (KERNEL_SECONDS * operator.kernels + ramp) * hardware.is_cuda


def event_seconds(events: list[Event], hardware: Hardware) -> tuple[list[float], list[float], list[bool]]:
    """For each event of a step on one stream: the host's time, the device's, and whether the host waits."""
    clocks, loops = _Clocks(hardware, 0.0), [1]
    hosts, works, syncs = [0.0] * len(events), [0.0] * len(events), [False] * len(events)
    for position, event in enumerate(events):
        if type(event) is Operator:
            host, work = clocks.seconds_of(event)
            if size := event.upload_bytes or event.download_bytes:
                work = size / hardware.link_bandwidth
            work += KERNEL_SECONDS * event.kernels * hardware.is_cuda
            hosts[position], works[position], syncs[position] = (
                host * loops[-1],
                work * loops[-1],
                event.syncs,
            )
        elif type(event) is Note:
            if event.kind in ("fused", "slower host"):
                clocks.read(event)
            elif event.kind == "loop":
                loops.append(loops[-1] * event.value)
            elif event.kind == "end loop":
                loops.pop()
            hosts[position] = event.value * loops[-1] if event.kind == "host" else 0.0
            syncs[position] = event.kind == "sync"
    return hosts, works, syncs


def remapping_seconds(trace: Trace, cap: int) -> float:
    """What a settled step loses because, under the cap, it must hand cached pages back to get others."""
    step = trace.events[last_step(trace.events) :]
    released = {event.allocation for event in step if type(event) is Release}
    again = [event for event in step if type(event) is not Allocation or event in released]
    first = replay(trace, cap, expandable=True)
    if first is None or not first.releases:
        return 0.0
    settled = replay(Trace([*trace.events, *again, *again]), cap, expandable=True)
    return (settled or first).releases / _REMAP_BYTES_PER_SECOND


class _Clocks:
    """When the host, each stream and each direction of the link are next free. None is the main stream."""

    def __init__(self, hardware: Hardware, pageable: float) -> None:
        self._hardware, self._pageable = hardware, pageable
        self._free: dict[Any, float] = defaultdict(float)
        self._work: dict[int, float] = {}  # by each operator's id. Equal calls share one
        self._signals: dict[Any, float] = {}
        self._stream: str | None = None
        self._repeat = (1, 0.0)
        self._loops: list[tuple[int, dict[Any, float]]] = []
        self._fused = self._replayed = False
        self._host_factor = 1.0

    def now(self) -> float:
        return max(self._free.values(), default=0.0)

    def seconds_of(self, operator: Operator) -> tuple[float, float]:
        """On the host, and on the device."""
        if (work := self._work.get(id(operator))) is None:
            work = self._work[id(operator)] = work_seconds(operator, self._hardware)
        host = self._hardware.seconds_per_operator * self._host_factor
        if self._fused:
            work, host = work * (1 if operator.flops else _FUSED_TRAFFIC), host * _FUSED_HOST
        return host * (1 if operator.kernels else _VIEW_SHARE), work

    def run(self, operator: Operator) -> None:
        hardware, free, stream = self._hardware, self._free, self._stream
        host, work = self.seconds_of(operator)
        free[_HOST] += host * (not self._replayed)
        start = max(free[_HOST], free[stream])
        if not hardware.is_gpu:
            free[_HOST] += work
        elif hardware.has_own_memory and (size := operator.upload_bytes or operator.download_bytes):
            link, other = (_UP, _DOWN) if operator.upload_bytes else (_DOWN, _UP)
            start = max(start, free[link])
            rate = hardware.link_bandwidth * (BOTH_WAYS if free[other] > start else 1)
            staged = size * self._pageable / min(hardware.link_bandwidth / 2, _PAGEABLE_BANDWIDTH)
            free[link] = free[stream] = start + staged + size * (1 - self._pageable) / rate
            free[_HOST] += staged  # the host itself copies what is not pinned
        elif operator.kernels:
            free[stream] = start + work + KERNEL_SECONDS * operator.kernels
            if stream is not None and free[None] > start:
                free[None] += work  # streams share one device
        if operator.syncs and not self._replayed:
            free[_HOST] = max(free[_HOST], free[stream])

    def read(self, note: Note) -> None:
        free, stream = self._free, self._stream
        match note.kind:
            case "graph":
                self._replayed = note.value
            case "host" | "sync" if self._replayed:
                pass
            case "host":
                free[_HOST] += note.value
            case "slower host":
                self._host_factor *= note.value
            case "fused":
                self._fused = True
            case "sync":
                free[_HOST] = max(free[_HOST], free[stream])
            case "busy":
                free[stream] = max(free[stream], free[_HOST]) + note.value
                if stream is None and not self._hardware.is_gpu:
                    free[_HOST] = free[stream]
            case "stream":
                self._stream = note.value
            case "signal":
                self._signals[note.value] = max(free[stream], free[_HOST])
            case "wait":
                free[stream] = max(free[stream], self._signals.get(note.value, 0.0))
            case "repeat":
                self._skip(*self._repeat)
                self._repeat = (note.value, self.now())
            case "loop":
                self._loops.append((note.value, free.copy()))
            case "end loop":
                self._end_loop(*self._loops.pop())

    def _end_loop(self, times: int, before: dict[Any, float]) -> None:
        """Only the clocks that the loop uses set its pace. Queued work can hide one round, but not all."""
        free = self._free
        used = [clock for clock in free if free[clock] != before[clock] or clock == _HOST]
        period = max(map(free.__getitem__, used), default=0) - max(map(before.__getitem__, used), default=0)
        period = max(period, free[_HOST] - before[_HOST])
        for clock in used:
            free[clock] += (times - 1) * period

    def _skip(self, times: int, start: float) -> None:
        skipped = (times - 1) * (self.now() - start)
        for clock in list(self._free) if skipped else ():
            self._free[clock] += skipped
