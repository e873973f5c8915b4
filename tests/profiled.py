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


def peak_of(profile, but=""):
    """What is held only inside a `record_function` named `but` does not count."""
    events = profile.kineto_results.events()
    left_out = [(event.start_ns(), event.end_ns()) for event in events if event.name() == but]
    held, live, peak = Counter(), 0, 0
    for event in sorted((e for e in events if e.name() == "[memory]"), key=lambda event: event.start_ns()):
        size, time = event.nbytes(), event.start_ns()
        if size > 0 or held[-size]:  # the profiler also reports releases of what earlier profiles saw
            held[abs(size)] += 1 if size > 0 else -1
            live += size
            if live > peak and not any(start <= time <= end for start, end in left_out):
                peak = live
    return peak
