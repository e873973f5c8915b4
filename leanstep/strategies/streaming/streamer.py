"""Brings each block's weights to the device for its turn, and takes their gradients away."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from leanstep import _torch
from leanstep.backends.backend import Event, size_of
from leanstep.core import tracer
from leanstep.runtime.blocks import Block, Forward
from leanstep.runtime.hooks import Hooks
from leanstep.runtime.quantized import quantized_weights
from leanstep.runtime.weak import weakly


class Streamer:
    def __init__(self, hooks: Hooks, weights: dict[Block, list[Tensor]], order: list[Block]) -> None:
        self.hooks, self.backend, self._weights, self._order = hooks, hooks.backend, weights, order
        self._homes = {
            block: [
                (_torch.own_parameters(module), name, parameter)
                for module in block.modules()
                for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
                if type(parameter) is torch.nn.Parameter
                and any(parameter is weight for weight in weights[block])
            ]
            for block in weights
        }
        # A quantized weight must stay the same object, so it and its aliases are pointed at the copy.
        self._pointed = {
            block: [
                (tensor, part)
                for quantized in quantized_weights(block.modules()).values()
                for part in set(weights[block]).intersection(quantized.data)
                for tensor in (part, *quantized.aliases)
            ]
            for block in weights
        }
        self._host_gradients: dict[Tensor, Tensor] = {}
        self._saved: dict[Tensor, Event] = {}  # when each host gradient has arrived
        self._coming: dict[Block, tuple[dict[Tensor, Tensor], Event]] = {}
        self._device_copies: dict[Tensor, Tensor] = {}  # from the recomputation, for the update
        self._open_uses: Counter[Tensor] = Counter()
        self._position = -1

    @contextmanager
    def micro_batch(self) -> Iterator[None]:
        self._position = -1
        if self._order:
            self._prefetch(self._order[0])
        try:
            yield
        finally:
            self._drop_prefetched()
            self._device_copies.clear()
            self._open_uses.clear()

    def _drop_prefetched(self) -> None:
        for _, event in self._coming.values():
            self.backend.wait(event)
        self._coming.clear()

    def _prefetch(self, block: Block) -> None:
        copies = {p: tracer.label(self.backend.empty_like(p), "parameters") for p in self._weights[block]}
        with torch.no_grad(), self.backend.stream("weights", after=self.backend.record_event()):
            for parameter, copy in copies.items():
                copy.copy_(parameter, non_blocking=True)
            self._coming[block] = copies, self.backend.record_event()

    def _arrive(self, block: Block, backward: bool) -> dict[Tensor, Tensor]:
        if block not in self._coming:
            self._drop_prefetched()  # the order was not the traced one
            self._prefetch(block)
        copies, event = self._coming.pop(block)
        self.backend.wait(event)
        places = [index for index, other in enumerate(self._order) if other == block]
        if places:
            expected = self._position + (0 if backward else 1)
            here = min(places, key=lambda place: abs(place - expected))
            self._position = here - 1 if backward else here
            following = here - 1 if backward else here + 1
            if 0 <= following < len(self._order):
                self._prefetch(self._order[following])
        return copies

    def run(self, block: Block, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        backward = _torch.in_backward()
        copies = self._arrive(block, backward)
        if not backward:
            self._trim(0)
        for parameter, copy in copies.items():
            if parameter.requires_grad and torch.is_grad_enabled():
                if not backward:
                    self._open_uses[parameter] += 1
                elif self._updates(parameter):
                    self._device_copies[parameter] = copy
                anchor = torch.empty(0, device=copy.device, requires_grad=True)
                copies[parameter] = _Visit.apply(anchor, [copy], weakly(Streamer._receive, self, parameter))
        for table, name, parameter in self._homes[block]:
            table[name] = copies[parameter]
        on_host = [(tensor, tensor.data) for tensor, _ in self._pointed[block]]
        for tensor, part in self._pointed[block]:
            tensor.data = copies[part]
        try:
            return forward(*args, **kwargs)
        finally:
            for table, name, parameter in self._homes[block]:
                table[name] = parameter
            for tensor, data in on_host:
                tensor.data = data

    def _updates(self, parameter: Tensor) -> bool:
        return self.hooks.progress.final_backward and parameter in self.hooks.update.early

    def _trim(self, limit: int | None = None) -> None:
        if (updater := self.hooks.progress.updater) is not None:
            updater.in_flight.trim(updater.backlog_bytes if limit is None else limit)

    def _receive(self, parameter: Tensor, gradient: Tensor) -> None:
        backend, updater = self.backend, self.hooks.progress.updater
        assert updater is not None
        self._open_uses[parameter] -= 1
        if gradient.stride() != parameter.stride():
            gradient = backend.empty_like(parameter).copy_(gradient)
        if parameter in self.hooks.host_gradients.parameters:
            self.hooks.host_gradients.add(parameter, tracer.label(gradient, "gradients"), updater)
            return
        if parameter.grad is not None:
            backend.wait(self._saved.get(parameter))
            gradient = backend.empty_like(parameter).copy_(parameter.grad, non_blocking=True).add_(gradient)
        tracer.label(gradient, "gradients")
        if self._updates(parameter) and not self._open_uses[parameter]:
            updater.take(parameter, gradient, self._device_copies.pop(parameter, None))
            return
        self._device_copies.pop(parameter, None)
        if parameter not in self._host_gradients:
            self._host_gradients[parameter] = backend.host_like(parameter)
        parameter.grad = self._host_gradients[parameter]
        with backend.stream("download", after=backend.record_event()):
            parameter.grad.copy_(gradient, non_blocking=True)
            self._saved[parameter] = backend.record_event()
        updater.in_flight.hold(gradient, size_of(gradient), [self._saved[parameter]])
        self._trim()


class _Visit(torch.autograd.Function):
    """The device's copy of a weight. Its gradient goes to `receive`, not to the weight on the host."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, copy: list[Tensor], receive: Any) -> Tensor:
        ctx.receive = receive
        return copy[0].detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.receive(gradient)
        return None, None, None
