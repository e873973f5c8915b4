"""How long a trace takes: the host queues operators, and streams and the link work them off."""

from collections import defaultdict
from typing import Any

from leanstep.hardware import Hardware
from leanstep.trace import Note, Operator, Trace

_VIEW_SHARE = 0.3  # of the host's time for an operator that launches a kernel
_KERNEL_SECONDS = 2e-6  # that even an empty kernel takes
_HOST, _UP, _DOWN = "<host>", "<up>", "<down>"


def work_seconds(operator: Operator, hardware: Hardware) -> float:
    rate = hardware.half_flops if operator.unit == "half" else hardware.fp32_flops
    rate = hardware.tf32_flops or rate if operator.unit == "tf32" else rate
    return max(operator.flops / rate, operator.bytes_moved / hardware.memory_bandwidth)


def step_seconds(trace: Trace, hardware: Hardware) -> float:
    """Of the trace's last step."""
    starts = [i for i, event in enumerate(trace.events) if type(event) is Note and event.kind == "step"]
    clocks: dict[Any, float] = defaultdict(float)  # None is the main stream
    signals: dict[Any, float] = {}
    lane, repeats, repeat_start, skipped = None, 1, 0.0, 0.0
    for event in trace.events[starts[-1] if starts else 0 :]:
        if type(event) is Operator:
            clocks[_HOST] += hardware.seconds_per_operator * (1 if event.kernels else _VIEW_SHARE)
            work = work_seconds(event, hardware)
            start = max(clocks[_HOST], clocks[lane])
            if not hardware.is_cuda:
                clocks[_HOST] += work
            elif event.upload_bytes or event.download_bytes:
                link = _UP if event.upload_bytes else _DOWN
                size = event.upload_bytes or event.download_bytes
                clocks[link] = clocks[lane] = max(start, clocks[link]) + size / hardware.link_bandwidth
            elif event.kernels:
                clocks[lane] = start + work + _KERNEL_SECONDS * event.kernels
                if lane is not None and clocks[None] > start:
                    clocks[None] += work  # streams share one device
            if event.syncs:
                clocks[_HOST] = max(clocks[_HOST], clocks[lane])
        elif type(event) is Note:
            if event.kind == "host":
                clocks[_HOST] += event.value
            elif event.kind == "busy":
                clocks[lane] = max(clocks[lane], clocks[_HOST]) + event.value
                if lane is None and not hardware.is_cuda:
                    clocks[_HOST] = clocks[lane]
            elif event.kind == "lane":
                lane = event.value
            elif event.kind == "signal":
                signals[event.value] = max(clocks[lane], clocks[_HOST])
            elif event.kind == "wait":
                clocks[lane] = max(clocks[lane], signals.get(event.value, 0.0))
            elif event.kind == "repeat":
                now = max(clocks.values(), default=0.0)
                skipped += (repeats - 1) * (now - repeat_start)
                repeats, repeat_start = event.value, now
    return max(clocks.values(), default=0.0) + skipped
