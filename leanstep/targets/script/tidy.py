"""Reduce the recording of a script to its training steps."""

import itertools
from dataclasses import replace

from leanstep.core.trace import Allocation, Event, Note, Release, Trace

EVALUATION = "evaluation"  # a Note: whether what follows is a pass without gradients
SKIPPED = "skipped"  # a Note: this micro-batch was like the last, and was not run


def training_only(trace: Trace) -> Trace:
    """The trace without set-up and evaluation, but for the tensors that outlive them."""
    events: list[Event] = []
    started = False
    aside: dict[Allocation, None] | None = {}
    for event in trace.events:
        if isinstance(event, Note) and event.kind in ("step", EVALUATION):
            started = started or event.kind == "step"
            if started and aside is not None:
                events += aside
                aside = None
            if event.kind == "step":
                events.append(event)
            elif event.value and aside is None:
                aside = {}
        elif aside is None:
            events.append(event)
        elif isinstance(event, Allocation):
            aside[event] = None
        elif isinstance(event, Release):
            if event.allocation in aside:
                del aside[event.allocation]
            else:
                events.append(event)
    return replace(trace, events=_with_repeats([*events, *(aside or ())]))


def evaluation_bytes(trace: Trace) -> int:
    """The most that passes without gradients add to what was held when they began."""
    live = most = 0
    start: int | None = None
    is_evaluating = False
    for event in trace.events:
        if isinstance(event, Note) and event.kind == EVALUATION:
            is_evaluating = event.value
            start = live if start is None and is_evaluating else start
        elif isinstance(event, Note):
            start = None
        elif isinstance(event, Release):
            live -= 0 if event.allocation.on_host else event.allocation.bytes
        elif isinstance(event, Allocation) and not event.on_host:
            live += event.bytes
            if is_evaluating and start is not None:
                most = max(most, live - start)
    return most


def lasting_bytes(trace: Trace) -> int:
    """Device memory from before the first backward pass that is still held at the end."""
    held: dict[Allocation, None] = {}
    is_early = True
    for event in trace.events:
        if isinstance(event, Note):
            is_early = is_early and event.value != "backward"
        elif isinstance(event, Release):
            held.pop(event.allocation, None)
        elif isinstance(event, Allocation) and is_early and not event.on_host:
            held[event] = None
    return sum(a.bytes for a in held if a.category not in ("workspaces", "optimizer_state", "gradients"))


def _with_repeats(events: list[Event]) -> list[Event]:
    """Count the last micro-batch that ran once more for each that was skipped after it."""
    starts = [
        i for i, e in enumerate(events) if isinstance(e, Note) and e.kind == "phase" and e.value != "backward"
    ]
    result: list[Event] = []
    repeat = Note("repeat", 1)
    for start, end in itertools.pairwise([0, *starts, len(events)]):
        kept = [e for e in events[start:end] if not (isinstance(e, Note) and e.kind == SKIPPED)]
        if len(kept) < end - start:
            repeat.value += 1
            result += [Note("repeat", 1), *kept]
        else:
            repeat = Note("repeat", 1)
            result += [repeat, *kept]
    return result
