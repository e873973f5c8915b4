"""Weights and optimizer state of which a rank holds only its own rows.

The optimizer keeps the user's own parameter objects. While one is sharded its data is this rank's rows,
so an element-wise update needs to know nothing of the other ranks.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from leanstep.backends.backend import Backend
from leanstep.core import tracer
from leanstep.core.trace import Category
from leanstep.distributed.group import Group

HOST = torch.device("cpu")


def by_rows(state: dict[str, Any]) -> list[str]:
    """The entries of an element-wise optimizer's state that have a number for each weight."""
    return [key for key, value in state.items() if isinstance(value, Tensor) and value.dim()]


class Shards:
    def __init__(self, optimizer: Optimizer, group: Group) -> None:
        self.optimizer, self.group = optimizer, group
        # Each with its whole shape, in an order that all ranks share.
        self.weights: dict[Tensor, torch.Size] = {}
        self.states: dict[Tensor, torch.Size] = {}

    def arrange(self, weights: Sequence[Tensor], states: Sequence[Tensor], backend: Backend) -> None:
        """Shard these and no others. A sharded weight has sharded state."""
        wanted = dict.fromkeys([*weights, *states])
        self.make_whole(self.weights.keys() - set(weights), self.states.keys() - wanted.keys())
        for parameter in wanted:
            if parameter not in self.states:
                state = self.optimizer.state.get(parameter, {})
                state.update({key: self._keep_rows(state[key], "optimizer_state") for key in by_rows(state)})
                self.states[parameter] = parameter.shape
        for parameter in weights:
            if parameter not in self.weights:
                shape, own = parameter.shape, self._keep_rows(parameter.data, "parameters")
                parameter.grad, parameter.data = None, own
                self.weights[parameter] = shape
        for parameter in weights:
            parameter.data = parameter.data.to(backend.device)

    def _keep_rows(self, whole: Tensor, category: Category) -> Tensor:
        own = self.group.own_rows(whole).clone(memory_format=torch.contiguous_format)
        if tracer.simulated():
            tracer.note("absent", whole)  # the whole stays on the host until it has been sharded
        return tracer.label(own, category)

    def make_whole(self, weights: set[Tensor] | None = None, states: set[Tensor] | None = None) -> None:
        """Gather onto the host, one tensor at a time. Every rank must call this."""
        for parameter in [p for p in self.states if states is None or p in states]:
            state = self.optimizer.state.get(parameter, {})
            state.update({key: self._joined(state[key], self.states[parameter]) for key in by_rows(state)})
            del self.states[parameter]
        for parameter in [p for p in self.weights if weights is None or p in weights]:
            parameter.grad, parameter.data = None, self.whole(parameter)
            del self.weights[parameter]

    def whole(self, parameter: Tensor) -> Tensor:
        return self._joined(parameter.data, self.weights[parameter])

    def _joined(self, own: Tensor, shape: torch.Size) -> Tensor:
        whole = torch.empty(shape, dtype=own.dtype, device=HOST)
        self.group.own_rows(whole).copy_(own)
        self.group.meet(f"gathering a tensor of shape {list(shape)}")
        self.group.join_rows(whole)
        return whole


@contextmanager
def own_rows_only(group: Group, parameters: Sequence[Tensor]) -> Iterator[None]:
    """Inside, whole weights and their gradients are this rank's rows. Then the other ranks' are fetched."""
    wholes = {parameter: parameter.data for parameter in parameters if parameter.grad is not None}
    try:
        for parameter in wholes:
            _narrow(group, parameter)
        yield
    finally:
        for parameter, whole in wholes.items():
            parameter.grad, parameter.data = None, whole
    group.meet("gathering the updated weights")
    for whole in wholes.values():
        group.join_rows(whole)


def _narrow(group: Group, parameter: Tensor) -> None:
    gradient, parameter.grad = parameter.grad, None
    assert gradient is not None
    parameter.data = group.own_rows(parameter.data)
    parameter.grad = group.own_rows(gradient)
