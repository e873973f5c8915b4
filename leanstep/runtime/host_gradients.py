"""Gradients that wait on the host for the global norm, which is summed on the device as they leave."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from leanstep.backends.backend import Backend, Event, size_of
from leanstep.core import tracer
from leanstep.runtime.update import Updater


@dataclass
class _Waiting:
    arrived: Event
    norm: Tensor
    factor: float = 1.0  # that it has yet to be multiplied by


class HostGradients:
    """The host never takes their norms: that would be slower than the link, and less precise."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.parameters: set[Tensor] = set()  # whose gradients come here
        self.waiting: dict[Tensor, _Waiting] = {}
        self._buffers: dict[Tensor, Tensor] = {}  # pinning is slow, so they last from step to step

    def add(self, parameter: Tensor, gradient: Tensor, updater: Updater) -> None:
        backend = self._backend
        if parameter in self.waiting:
            gradient = self._fetched(parameter).add_(gradient)
        if parameter not in self._buffers:
            self._buffers[parameter] = tracer.label(backend.host_like(parameter), "gradients")
        with backend.stream("download", after=backend.record_event()):
            self._buffers[parameter].copy_(gradient, non_blocking=True)
            arrived = backend.record_event()
        self.waiting[parameter] = _Waiting(arrived, torch.linalg.vector_norm(gradient))
        updater.in_flight.hold(gradient, size_of(gradient), [arrived])
        updater.in_flight.trim(updater.backlog_bytes)

    def scale(self, factor: float) -> None:
        for waiting in self.waiting.values():
            waiting.factor *= factor

    def update(self, parameters: Sequence[Tensor], max_norm: float | None, updater: Updater) -> Tensor | None:
        """Clip as torch would, and hand each gradient to the updater. Returns the norm before clipping."""
        for parameter in [p for p in self.waiting if p.grad is not None]:  # a part that came late
            assert parameter.grad is not None
            self.add(parameter, parameter.grad, updater)
            parameter.grad = None
        gradients, backend = {p: p.grad for p in parameters if p.grad is not None}, self._backend
        staying = {p: gradients.pop(p) for p in list(gradients) if backend.on_host(gradients[p])}
        norm = factor = None
        if max_norm is not None and (self.waiting or gradients or staying):
            norms = [waiting.norm * waiting.factor for waiting in self.waiting.values()]
            norms += [self._norm(gradient, updater.settings.slice_bytes) for gradient in staying.values()]
            norms += map(torch.linalg.vector_norm, gradients.values())
            norm = torch.linalg.vector_norm(torch.stack(norms))
            factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
            for gradient in gradients.values():
                gradient.mul_(factor)
        del gradients
        on_host = updater.placement.updated_on_host
        number = _read(factor) if staying or not on_host.isdisjoint(self.waiting) else 1.0
        for parameter, gradient in staying.items():
            updater.take_from_host(parameter, gradient, number)
        for parameter in list(self.waiting):
            if parameter in on_host:
                waiting = self.waiting.pop(parameter)
                backend.block_on(waiting.arrived)
                updater.take_from_host(parameter, self._buffers[parameter], number * waiting.factor)
                continue
            gradient = self._fetched(parameter)
            gradient = gradient if factor is None else gradient.mul_(factor)
            if not self._backend.on_host(parameter):
                parameter.grad = gradient
            updater.take(parameter, gradient)
            del gradient
        return norm

    def _norm(self, gradient: Tensor, slice_bytes: int) -> Tensor:
        """Of a table's gradient, which is summed on the host and never whole on the device."""
        wide, norms = torch.promote_types(gradient.dtype, torch.float32), []
        for part in gradient.split(max(1, slice_bytes * len(gradient) // size_of(gradient))):
            fetched = self._backend.empty_like(part).copy_(part, non_blocking=True)
            norms.append(torch.linalg.vector_norm(fetched, dtype=wide))
            del fetched
        return torch.linalg.vector_norm(torch.stack(norms)).to(gradient.dtype)

    def _fetched(self, parameter: Tensor) -> Tensor:
        backend, waiting = self._backend, self.waiting.pop(parameter)
        gradient = tracer.label(backend.empty_like(parameter), "gradients")
        with backend.stream("upload", after=backend.record_event()):
            backend.wait(waiting.arrived)
            gradient.copy_(self._buffers[parameter], non_blocking=True)
            uploaded = backend.record_event()
        backend.wait(uploaded)
        return gradient if waiting.factor == 1 else gradient.mul_(waiting.factor)


def _read(factor: Tensor | None) -> float:
    if factor is None:
        return 1.0
    tracer.note("sync")
    return 0.5 if tracer.simulated() else float(factor)
