"""Small workloads, and the profiler's count of CPU tensor bytes as an independent truth."""

import torch
from torch import nn

from leanstep.cards import find_card
from leanstep.hardware import Hardware
from leanstep.trace import Allocation, Operator
from leanstep.workload import Workload

H100 = find_card("H100")
CPU = Hardware("cpu", "CPU", 2**34, 1e10, 1e10, 1e10, present=True)


def mean_square(model, batch):
    return model(batch).square().mean()


def workload_of(model=None, batch=None, loss_fn=mean_square, optimizer=torch.optim.AdamW, **options):
    if model is None:
        model = nn.Sequential(nn.Linear(256, 512), nn.BatchNorm1d(512), nn.Dropout(), nn.Linear(512, 256))
    batch = torch.randn(512, 256) if batch is None else batch
    return Workload(model, optimizer(model.parameters(), **options), loss_fn, batch)


def profiled_peak(action):
    """The most bytes that `action` holds at once, besides what was there before."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        action()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return peak


def allocations(trace, **fields):
    found = (event for event in trace.events if isinstance(event, Allocation))
    return [a for a in found if all(getattr(a, name) == value for name, value in fields.items())]


def operators(trace, name):
    return [event for event in trace.events if isinstance(event, Operator) and event.name == name]
