"""The profiler's count of CPU tensor bytes, as an independent truth."""

import gc
from collections import Counter

import torch


def profiled_peak(action):
    """The most bytes that `action` holds at once, besides what was there before."""
    with started() as profile:
        action()
    return peak_of(profile)


def started():
    gc.collect(1)
    return torch.autograd.profiler.profile(profile_memory=True)


def peak_of(profile):
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held, live, peak = Counter(), 0, 0
    for size in (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())):
        if size > 0 or held[-size]:  # the profiler also reports releases of what earlier profiles saw
            held[abs(size)] += 1 if size > 0 else -1
            live += size
            peak = max(peak, live)
    return peak
