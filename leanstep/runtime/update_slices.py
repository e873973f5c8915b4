"""One parameter's update, a run of rows at a time. What lies on the host visits the device for it."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from leanstep.backends.backend import Backend, Event, shaped_like, size_of
from leanstep.core import tracer
from leanstep.runtime.optimizer_calls import OptimizerCalls
from leanstep.runtime.optimizer_traits import State, lines_up, per_element
from leanstep.runtime.placement import Placement

STREAMS = 5  # enough that both directions of the link stay busy while some wait for a gradient
WEIGHT, GRADIENT = "<weight>", "<gradient>"


@dataclass(eq=False)
class ParameterUpdate:
    """One parameter's update, and how far it has got."""

    parameter: Tensor
    gradient: Tensor
    device_copy: Tensor | None = None  # the device's copy of a weight that lives on the host
    factor: float = 1.0  # that a gradient on the host has yet to be multiplied by
    next_row: int = 0
    new_state: State = field(default_factory=dict)
    events: dict[int, Event] = field(default_factory=dict)
    scalars: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        parameter = self.parameter
        # Along the outermost axis, slices are runs of memory whatever the layout.
        axes = [axis for axis, size in enumerate(parameter.shape) if size > 1]
        self.axis = max(axes, key=lambda axis: parameter.stride(axis), default=0)
        self.length = parameter.size(self.axis) if parameter.dim() else 1

    def rows_in(self, size: int) -> int:
        return max(1, size * self.length // max(1, size_of(self.parameter)))


class Slice:
    """The next rows of an update, and the place where each operand lives."""

    def __init__(self, job: ParameterUpdate, old: State, size: int) -> None:
        self.parameter, self.new_state, self._replaced = job.parameter, job.new_state, job.scalars
        self._axis, self._start, self._length, self._old = job.axis, job.next_row, job.length, old
        self.rows = min(job.length - job.next_row, job.rows_in(size))
        self.is_last = job.next_row + self.rows == job.length
        self.homes = {key: self.of(value) for key, value in old.items() if per_element(value, job.parameter)}
        self.scalars = {
            k: v.clone() if isinstance(v, Tensor) else v for k, v in old.items() if k not in self.homes
        }
        self.homes |= {WEIGHT: self.of(job.parameter), GRADIENT: self.of(job.gradient)}

    def of(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach() if tensor.requires_grad or self.rows == self._length else tensor
        return tensor.narrow(self._axis, self._start, self.rows) if self.rows < self._length else tensor

    def arguments(self, operands: dict[str, Tensor]) -> tuple[Tensor, State]:
        """The weight and the state for the optimizer to step."""
        weight = operands[WEIGHT]
        weight.grad = operands[GRADIENT]
        vars(weight).update(vars(self.parameter))  # an optimizer may read a mark such as `lr_scale`
        return weight, self.scalars | {key: operands[key] for key in self._old if key not in self.scalars}

    def keep(
        self, weight: Tensor, state: State, returned: Collection[str], placement: Placement, backend: Backend
    ) -> None:
        """Store the state that the optimizer has left, but for what has been `returned` to its home."""
        for key, value in state.items():
            if key in self.homes:
                if key not in returned and value is not self.homes[key]:
                    self.homes[key].copy_(value)
            elif per_element(value, weight):
                if key not in self.new_state:
                    self.new_state[key] = self._new_home(value.dtype, placement, backend)
                self.of(self.new_state[key]).copy_(value)
            else:
                self.new_state[key] = value
                self._replaced.append((value, self._old.get(key)))

    def _new_home(self, dtype: torch.dtype, placement: Placement, backend: Backend) -> Tensor:
        parameter = self.parameter
        earlier = sum(per_element(value, parameter) for value in self.new_state.values())
        stays = parameter not in placement.state_on_host or earlier < placement.state_kept.get(parameter, 0)
        if stays and not backend.on_host(parameter):
            try:
                return tracer.label(torch.empty_like(parameter, dtype=dtype), "optimizer_state")
            except torch.OutOfMemoryError:
                pass  # part of this weight has been updated, so the only way is forward
        return tracer.label(backend.host_like(parameter, dtype), "optimizer_state")


class DeviceSlices:
    """Steps slices on the device. Streams take turns, each with its own staging buffers."""

    def __init__(self, calls: OptimizerCalls, placement: Placement, size: int, *, fused: bool) -> None:
        self._calls, self.backend, self._placement = calls, calls.backend, placement
        self.size, self._fused = size, fused
        self._staging: dict[tuple[int, str], Tensor] = {}
        self._views: dict[Any, Tensor] = {}  # of the staging buffers; most slices have the same shape
        self._turn = 0

    def release(self) -> None:
        self._staging.clear()
        self._views.clear()

    def skip_alike(self, job: ParameterUpdate) -> None:
        """In a simulation, one round of the streams stands for all the middle ones."""
        rows = job.rows_in(self.size) * STREAMS
        rounds = (job.length - job.next_row - 1) // rows
        if job.next_row == rows and rounds > 2:
            tracer.note("loop", rounds)
            for _ in range(STREAMS):
                self.step(job)
            tracer.note("end loop")
            job.next_row += (rounds - 1) * rows

    def step(self, job: ParameterUpdate) -> None:
        """Update the job's next rows."""
        calls, backend = self._calls, self.backend
        old = calls.optimizer.state.get(job.parameter, {})
        part = Slice(job, old, self.size)
        homes = part.homes
        self._turn += 1
        stream = self._turn % STREAMS
        operands, uploads = self._stage(
            stream, homes, None if job.device_copy is None else part.of(job.device_copy)
        )
        downloads = [key for key in homes if operands[key] is not homes[key] and key != GRADIENT]
        weight, state = part.arguments(operands)
        fused = self._fused and lines_up(weight, state)

        def compute() -> None:
            if not fused:
                calls.secure([weight])
            if job.factor != 1:
                operands[GRADIENT].mul_(job.factor)
            calls.step(job.parameter, {weight: state}, fused)

        def download() -> None:
            for key in downloads:
                homes[key].copy_(state.get(key, weight), non_blocking=True)

        watched = [weight, *(value for value in state.values() if isinstance(value, Tensor))]
        if not uploads and not downloads:
            calls.atomically(compute, [], watched)
        else:
            # What a stream allocates stays in its own pool, so only kernels that allocate nothing run there.
            on_stream = fused and bool(old)
            ready = backend.record_event()
            with backend.stream(f"update{stream}"):
                for key in uploads:
                    operands[key].copy_(homes[key], non_blocking=True)
                if on_stream:
                    backend.wait(ready)
                    calls.atomically(compute, [], watched)
                    download()
                job.events[stream] = backend.record_event()
            if not on_stream:
                backend.wait(job.events[stream])
                calls.atomically(compute, [], watched)
                with backend.stream(f"update{stream}", after=backend.record_event()):
                    download()
                    job.events[stream] = backend.record_event()
                if any(key in state and state[key] is not operands[key] for key in downloads):
                    backend.wait(job.events[stream])  # the optimizer made a new tensor, which is freed next
        part.keep(weight, state, downloads, self._placement, backend)
        job.next_row += part.rows

    def _stage(
        self, stream: int, homes: dict[str, Tensor], device_copy: Tensor | None
    ) -> tuple[dict[str, Tensor], list[str]]:
        """A place on the device for each operand, and the names of those that must be uploaded."""
        operands = dict(homes) if device_copy is None else homes | {WEIGHT: device_copy}
        uploads = [key for key, tensor in operands.items() if self.backend.on_host(tensor)]
        for key in uploads:
            size, buffer = size_of(homes[key]), self._staging.get((stream, key))
            if buffer is None or len(buffer) < size:
                if buffer is not None:
                    self.backend.join()
                    self._views.clear()
                buffer = torch.empty(max(size, self.size), dtype=torch.uint8, device=self.backend.device)
                self._staging[stream, key] = tracer.label(buffer, "workspaces")
                with self.backend.stream(f"update{stream}", after=self.backend.record_event()):
                    pass  # the main stream may still be using this memory
            layout = (id(buffer), homes[key].shape, homes[key].stride(), homes[key].dtype)
            if layout not in self._views:
                self._views[layout] = shaped_like(buffer, homes[key])
            operands[key] = self._views[layout].detach() if key == WEIGHT else self._views[layout]
        return operands, uploads
