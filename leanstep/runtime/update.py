"""The optimizer's update: as the user wrote it, or in parts that need less memory."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from leanstep import _torch
from leanstep.backends.backend import Backend, Event, InFlight, shaped_like, size_of
from leanstep.core import tracer
from leanstep.core.errors import UpdateInterruptedError
from leanstep.core.faults import is_out_of_memory
from leanstep.runtime.eager import Eager
from leanstep.runtime.optimizer_set import parts_of
from leanstep.runtime.optimizer_state import has_step_hooks
from leanstep.runtime.optimizer_traits import (
    Group,
    OptimizerTraits,
    Partial,
    State,
    lines_up,
    per_element,
    writes_unseen,
)
from leanstep.runtime.placement import Placement, is_bulky
from leanstep.runtime.separable import is_separable, staged
from leanstep.units import KIB, MIB

STREAMS = 5  # enough that both directions of the link stay busy while some wait for a gradient
BACKLOG_SLICES = 8  # how far the main stream may run ahead of the streams
_SMALLEST_SLICE = 16 * KIB
_WEIGHT, _GRADIENT = "<weight>", "<gradient>"


def default_slice_bytes(parameters: Iterable[Tensor]) -> int:
    """Small beside the model, yet large enough that the cost of a call does not show."""
    total = sum(map(size_of, parameters))
    return min(64 * MIB, max(256 * KIB, total // 160, min(16 * MIB, total // 64))) // KIB * KIB


@dataclass
class UpdateSettings:
    slice_bytes: int
    in_parts: bool = False  # False: call the user's `optimizer.step()` and nothing else
    fused: bool = False
    set_to_none: bool = True  # False: gradients are filled with zeros, and kept
    early: set[Tensor] = field(default_factory=set)  # updated as soon as their gradient is complete


@dataclass(eq=False)
class _ParameterUpdate:
    """One parameter's update, and how far it has got."""

    parameter: Tensor
    gradient: Tensor
    device_copy: Tensor | None = None  # the device's copy of a weight that lives on the host
    next_row: int = 0
    new_state: State = field(default_factory=dict)
    events: dict[int, Event] = field(default_factory=dict)
    scalars: list[Any] = field(default_factory=list)


class Updater:
    """Carries out one update. Gradients come through `take` as they complete, or all in `finish`."""

    def __init__(
        self,
        optimizer: Optimizer,
        backend: Backend,
        settings: UpdateSettings,
        placement: Placement,
        traits: OptimizerTraits,
    ) -> None:
        self.placement = placement
        self.optimizer, self.backend, self.settings, self.traits = optimizer, backend, settings, traits
        self.eager = Eager()  # an optimizer that compiles its update does so during backward too
        self.started = False  # some weight has changed
        self.in_flight = InFlight(backend)
        self._slice_bytes = settings.slice_bytes
        self._bucket: list[Tensor] = []
        self._bucket_bytes = 0
        self._staging: dict[tuple[int, str], Tensor] = {}
        self._views: dict[Any, Tensor] = {}  # of the staging buffers; most slices have the same shape
        self._turn = 0
        self._is_securing = False  # memory that runs out now does so before the optimizer's own code

    # Made when first used, which is after the forward pass has been queued.
    @cached_property
    def _groups(self) -> dict[Tensor, Group]:
        return {p: group for group in self.optimizer.param_groups for p in group["params"]}

    @cached_property
    def _partials(self) -> dict[int, Partial]:
        """For each group, by its id, what steps a part of it."""
        clones = {part: Partial(part) for part in parts_of(self.optimizer)}
        return {id(group): clone for part, clone in clones.items() for group in part.param_groups}

    @cached_property
    def _whole(self) -> set[Tensor]:
        """The parameters whose optimizer takes no slices."""
        parts = filter(is_separable, parts_of(self.optimizer))
        return {p for part in parts for group in part.param_groups for p in group["params"]}

    def _step_part(self, like: Tensor, states: dict[Tensor, State], fused: bool) -> None:
        group = self._groups[like]
        self.eager.exempt(self._partials[id(group)].step)(group, states, fused=fused)
        if fused:
            increment_version(list(states))  # as any other update does, which a cache may go by

    @property
    def backlog_bytes(self) -> int:
        return BACKLOG_SLICES * self._slice_bytes

    def take(
        self, parameter: Tensor, gradient: Tensor | None = None, device_copy: Tensor | None = None
    ) -> None:
        """Update a parameter soon, and free its gradient."""
        self._accept(parameter, gradient, device_copy)
        if self._bucket_bytes >= self._slice_bytes:
            self._flush()

    def finish(self) -> None:
        """Update every parameter that still holds a gradient."""
        if not self.settings.in_parts:
            for part in parts_of(self.optimizer):
                self._step_whole(part)
            return
        for part in parts_of(self.optimizer):
            _torch.run_step_pre_hooks(part)
        # Each gradient is freed with its weight's update, unless a hook is yet to see it.
        self.step_in_parts(keep_gradients=self.traits.has_hooks or has_step_hooks(self.optimizer))
        for part in parts_of(self.optimizer):
            _torch.run_step_post_hooks(part)

    def step_in_parts(self, *, keep_gradients: bool) -> None:
        """The update itself, without the optimizer's hooks."""
        self._flush()
        gradients = [(p, p.grad) for p in self._groups if p.grad is not None] if keep_gradients else []
        accept = self._accept if self.settings.fused else self.take  # fused needs no temporaries
        for parameter in self._groups:
            if parameter.grad is not None:
                accept(parameter)
        self._flush()
        self.release()
        for parameter, gradient in gradients:
            parameter.grad = gradient

    def release(self) -> None:
        self.in_flight.drain()
        self.backend.join()
        self._staging.clear()
        self._views.clear()

    def _step_whole(self, optimizer: Optimizer) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]

        def step() -> None:
            # Last among the hooks, so that nothing allocates between it and the update.
            hook = optimizer.register_step_pre_hook(lambda *_: self._secure(parameters))
            try:
                optimizer.step()
            finally:
                hook.remove()

        hookable = self.backend.is_accelerator and _torch.takes_step_hooks(optimizer)
        self._atomically(step if hookable else optimizer.step, parameters)

    def _accept(
        self, parameter: Tensor, gradient: Tensor | None = None, device_copy: Tensor | None = None
    ) -> None:
        gradient = parameter.grad if gradient is None else gradient
        if parameter not in self._groups or gradient is None:
            parameter.grad = None
        elif gradient is parameter.grad and not self._goes_alone(parameter, gradient):
            self._bucket.append(parameter)
            self._bucket_bytes += size_of(parameter)
        else:
            self._step_alone(_ParameterUpdate(parameter, gradient, device_copy))

    def _goes_alone(self, parameter: Tensor, gradient: Tensor) -> bool:
        if gradient.is_sparse or not parameter.dim():
            return False
        if parameter in self.placement.state_on_host or self.backend.on_host(parameter):
            return True
        values, on_host = self.optimizer.state.get(parameter, {}).values(), self.backend.on_host
        if parameter in self._whole:
            return any(is_bulky(value) and on_host(value) for value in values)
        if not self.settings.fused and size_of(parameter) > self._slice_bytes:
            return True
        return any(isinstance(v, Tensor) and on_host(v) and per_element(v, parameter) for v in values)

    def _flush(self) -> None:
        # Fused SGD cannot mix parameters that have momentum with ones that have none yet.
        calls: dict[tuple[int, bool, bool], list[Tensor]] = {}
        for p in self._bucket:
            state = self.optimizer.state.get(p, {})
            fused = self.settings.fused and lines_up(p, state)
            calls.setdefault((id(self._groups[p]), not state, fused), []).append(p)
        self._bucket, self._bucket_bytes = [], 0
        for (_, _, fused), parameters in calls.items():
            if self._survives(self._step_together, parameters, fused):
                for parameter in parameters:
                    parameter.grad = None
                continue
            for parameter in parameters:
                assert parameter.grad is not None
                self._step_alone(_ParameterUpdate(parameter, parameter.grad))

    def _step_together(self, parameters: list[Tensor], fused: bool) -> None:
        def step() -> None:
            if not fused:
                self._secure(parameters)
            states = {p: self.optimizer.state[p] for p in parameters}
            self._step_part(parameters[0], states, fused)

        self._atomically(step, parameters)

    def _step_alone(self, job: _ParameterUpdate) -> None:
        if job.parameter not in self._whole:
            self._step_in_slices(job)
        elif not any(self._survives(self._step_staged, job) for _ in range(2)):
            raise _interrupted()

    def _step_staged(self, job: _ParameterUpdate) -> None:
        parameter, backend, placement = job.parameter, self.backend, self.placement
        kept = placement.state_kept.get(parameter, 0) if parameter in placement.state_on_host else None
        state, kept = self.optimizer.state[parameter], 0 if backend.on_host(parameter) else kept
        with staged(parameter, job.gradient, job.device_copy, state, kept, backend) as downloads:
            self._step_together([parameter], False)
        with backend.stream("update0", after=backend.record_event()):
            for home, values in downloads:
                home.copy_(values, non_blocking=True)
            event = backend.record_event()
        self.in_flight.hold(downloads, sum(size_of(values) for _, values in downloads), [event])
        self.in_flight.trim(self._slice_bytes)

    def _step_in_slices(self, job: _ParameterUpdate) -> None:
        parameter = job.parameter
        axis = _outermost(parameter)
        while job.next_row < _length(parameter, axis):
            if tracer.simulated():
                self._skip_alike(job, axis)
            if not self._survives(self._step_slice, job, axis):
                if self._slice_bytes <= _SMALLEST_SLICE:
                    raise _interrupted()
                self._slice_bytes //= 4
        self.optimizer.state[parameter].update(job.new_state)
        parameter.grad = None
        held = [t for t in (job.gradient, job.device_copy) if t is not None and not self.backend.on_host(t)]
        self.in_flight.hold((held, job.scalars), sum(map(size_of, held)), list(job.events.values()))
        self.in_flight.trim(self.backlog_bytes)

    def _slice_rows(self, parameter: Tensor, axis: int) -> int:
        return max(1, self._slice_bytes * _length(parameter, axis) // max(1, size_of(parameter)))

    def _skip_alike(self, job: _ParameterUpdate, axis: int) -> None:
        """In a simulation, one round of the streams stands for all the middle ones."""
        rows = self._slice_rows(job.parameter, axis) * STREAMS
        rounds = (_length(job.parameter, axis) - job.next_row - 1) // rows
        if job.next_row == rows and rounds > 2:
            tracer.note("loop", rounds)
            for _ in range(STREAMS):
                self._step_slice(job, axis)
            tracer.note("end loop")
            job.next_row += (rounds - 1) * rows

    def _step_slice(self, job: _ParameterUpdate, axis: int) -> None:
        parameter, backend = job.parameter, self.backend
        total = _length(parameter, axis)
        rows = min(total - job.next_row, self._slice_rows(parameter, axis))

        def part(tensor: Tensor) -> Tensor:
            tensor = tensor.detach() if tensor.requires_grad or rows == total else tensor
            return tensor.narrow(axis, job.next_row, rows) if rows < total else tensor

        old = self.optimizer.state.get(parameter, {})
        homes = {key: part(value) for key, value in old.items() if per_element(value, parameter)}
        scalars = {k: v.clone() if isinstance(v, Tensor) else v for k, v in old.items() if k not in homes}
        homes |= {_WEIGHT: part(parameter), _GRADIENT: part(job.gradient)}
        self._turn += 1
        stream = self._turn % STREAMS
        operands, uploads = self._stage(
            stream, homes, None if job.device_copy is None else part(job.device_copy)
        )
        downloads = [key for key in homes if operands[key] is not homes[key] and key != _GRADIENT]
        weight = operands[_WEIGHT]
        weight.grad = operands[_GRADIENT]
        vars(weight).update(vars(parameter))  # an optimizer may read a mark such as `lr_scale`
        state = scalars | {key: operands[key] for key in old if key in homes}
        fused = self.settings.fused and lines_up(weight, state)

        def compute() -> None:
            if not fused:
                self._secure([weight])
            self._step_part(parameter, {weight: state}, fused)

        def download() -> None:
            for key in downloads:
                homes[key].copy_(state.get(key, weight), non_blocking=True)

        watched = [weight, *(value for value in state.values() if isinstance(value, Tensor))]
        if not uploads and not downloads:
            self._atomically(compute, [], watched)
        else:
            # What a stream allocates stays in its own pool, so only kernels that allocate nothing run there.
            on_stream = fused and bool(old)
            ready = backend.record_event()
            with backend.stream(f"update{stream}"):
                for key in uploads:
                    operands[key].copy_(homes[key], non_blocking=True)
                if on_stream:
                    backend.wait(ready)
                    self._atomically(compute, [], watched)
                    download()
                job.events[stream] = backend.record_event()
            if not on_stream:
                backend.wait(job.events[stream])
                self._atomically(compute, [], watched)
                with backend.stream(f"update{stream}", after=backend.record_event()):
                    download()
                    job.events[stream] = backend.record_event()
                if any(key in state and state[key] is not operands[key] for key in downloads):
                    backend.wait(job.events[stream])  # the optimizer made a new tensor, which is freed next
        for key, value in state.items():
            if key in homes:
                if key not in downloads and value is not homes[key]:
                    homes[key].copy_(value)
            elif per_element(value, weight):
                if key not in job.new_state:
                    job.new_state[key] = self._new_home(job, value.dtype)
                part(job.new_state[key]).copy_(value)
            else:
                job.new_state[key] = value
                job.scalars.append((value, old.get(key)))
        job.next_row += rows

    def _stage(
        self, stream: int, homes: dict[str, Tensor], device_copy: Tensor | None
    ) -> tuple[dict[str, Tensor], list[str]]:
        """A place on the device for each operand, and the names of those that must be uploaded."""
        operands = dict(homes) if device_copy is None else homes | {_WEIGHT: device_copy}
        uploads = [key for key, tensor in operands.items() if self.backend.on_host(tensor)]
        for key in uploads:
            size, buffer = size_of(homes[key]), self._staging.get((stream, key))
            if buffer is None or len(buffer) < size:
                if buffer is not None:
                    self.backend.join()
                    self._views.clear()
                buffer = torch.empty(
                    max(size, self._slice_bytes), dtype=torch.uint8, device=self.backend.device
                )
                self._staging[stream, key] = tracer.label(buffer, "workspaces")
                with self.backend.stream(f"update{stream}", after=self.backend.record_event()):
                    pass  # the main stream may still be using this memory
            layout = (id(buffer), homes[key].shape, homes[key].stride(), homes[key].dtype)
            if layout not in self._views:
                self._views[layout] = shaped_like(buffer, homes[key])
            operands[key] = self._views[layout].detach() if key == _WEIGHT else self._views[layout]
        return operands, uploads

    def _new_home(self, job: _ParameterUpdate, dtype: torch.dtype) -> Tensor:
        parameter, placement = job.parameter, self.placement
        earlier = sum(per_element(value, parameter) for value in job.new_state.values())
        stays = parameter not in placement.state_on_host or earlier < placement.state_kept.get(parameter, 0)
        if stays and not self.backend.on_host(parameter):
            try:
                return tracer.label(torch.empty_like(parameter, dtype=dtype), "optimizer_state")
            except torch.OutOfMemoryError:
                pass  # part of this weight has been updated, so the only way is forward
        return tracer.label(self.backend.host_like(parameter, dtype), "optimizer_state")

    def _secure(self, parameters: Sequence[Tensor]) -> None:
        """Allocate and free what the update will need, so that it cannot run out half-way."""
        if not self.backend.is_accelerator or not parameters:
            return
        groups: dict[int, list[Tensor]] = {}
        for parameter in parameters:
            groups.setdefault(id(self._groups.get(parameter)), []).append(parameter)
        stateless = [p for p in parameters if p in self._groups and not self.optimizer.state.get(p)]
        needed = max(groups.values(), key=lambda g: sum(map(size_of, g))) * self.traits.shared_temporaries
        needed += [max(parameters, key=size_of)] * self.traits.single_temporaries
        count = max(1, round(self.traits.state_copies))  # of tensors, which may be smaller than the weight
        sizes = [int(size_of(p) * self.traits.state_copies / count) for p in stateless] * count
        sizes += map(size_of, needed)
        self._is_securing = True
        held = [torch.empty(size, dtype=torch.uint8, device=self.backend.device) for size in sizes]
        self._is_securing = False
        del held

    def _atomically(
        self, step: Callable[[], Any], parameters: Sequence[Tensor], watched: Sequence[Tensor] = ()
    ) -> None:
        """Run part of the update. If memory runs out, either nothing has changed or training stops."""
        states = self.optimizer.state
        found = list(map(states.get, parameters))
        stateless = [p for p, state in zip(parameters, found, strict=True) if not state]
        counters = [state.get("step") for state in found if state]
        watched = [*watched, *parameters, *(c for c in counters if isinstance(c, Tensor))]

        def progress() -> list[int]:
            """bitsandbytes writes past the count of versions, but counts each update just before it."""
            steps = (states.get(p, {}).get("step", 0) for p in parameters)
            return [*map(_torch.version, watched), *(step if type(step) is int else 0 for step in steps)]

        before, self._is_securing = progress(), False
        try:
            step()
        except BaseException as error:
            is_seen = self._is_securing or not any(map(writes_unseen, parts_of(self.optimizer)))
            if is_seen and not self.traits.opaque and before == progress():
                for parameter in stateless:
                    states.pop(parameter, None)
                raise
            self.started = True
            if is_out_of_memory(error):
                raise _interrupted() from None
            raise
        self.started = True

    def _survives(self, step: Callable[..., None], *arguments: Any) -> bool:
        """False if memory ran out after other weights had changed, so that the update must go on."""
        try:
            step(*arguments)
            return True
        except Exception as error:
            if not (self.started and is_out_of_memory(error)):
                raise
        self.release()
        return False


def _outermost(parameter: Tensor) -> int:
    """The axis along which slices are runs of memory, whatever the layout."""
    axes = [axis for axis, size in enumerate(parameter.shape) if size > 1]
    return max(axes, key=lambda axis: parameter.stride(axis), default=0)


def _length(parameter: Tensor, axis: int) -> int:
    return parameter.size(axis) if parameter.dim() else 1


def _interrupted() -> UpdateInterruptedError:
    return UpdateInterruptedError(
        "Memory ran out after part of the update had been applied, so the weights are between two steps. "
        "Resume from the last saved state, with a lower budget or with the device to yourself."
    )
