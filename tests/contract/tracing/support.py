"""Small workloads, and ways to look into their traces."""

import torch
from torch import nn

from leanstep.backends.cards import find_card
from leanstep.core.hardware import Hardware
from leanstep.core.trace import Allocation, Operator
from leanstep.runtime.workload import Workload

H100 = find_card("H100")
CPU = Hardware("cpu", "CPU", 2**34, 1e10, 1e10, 1e10, present=True)


def mean_square(model, batch):
    return model(batch).square().mean()


def workload_of(model=None, batch=None, loss_fn=mean_square, optimizer=torch.optim.AdamW, **options):
    if model is None:
        model = nn.Sequential(nn.Linear(256, 512), nn.BatchNorm1d(512), nn.Dropout(), nn.Linear(512, 256))
    batch = torch.randn(512, 256) if batch is None else batch
    return Workload(model, optimizer(model.parameters(), **options), loss_fn, batch)


def allocations(trace, **fields):
    found = (event for event in trace.events if isinstance(event, Allocation))
    return [a for a in found if all(getattr(a, name) == value for name, value in fields.items())]


def operators(trace, name):
    return [event for event in trace.events if isinstance(event, Operator) and event.name == name]
