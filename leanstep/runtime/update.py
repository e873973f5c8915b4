"""The optimizer's update: as the user wrote it, or in parts that need less memory."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from leanstep import _torch
from leanstep.backends.backend import Backend, InFlight, size_of
from leanstep.core import tracer
from leanstep.core.faults import is_out_of_memory
from leanstep.runtime.host_update import HostSlices, HostUpdate
from leanstep.runtime.optimizer_calls import OptimizerCalls, interrupted
from leanstep.runtime.optimizer_set import parts_of
from leanstep.runtime.optimizer_state import has_step_hooks
from leanstep.runtime.optimizer_traits import OptimizerTraits, lines_up, per_element
from leanstep.runtime.placement import Placement, is_bulky
from leanstep.runtime.separable import staged
from leanstep.runtime.update_slices import DeviceSlices, ParameterUpdate
from leanstep.units import KIB, MIB

BACKLOG_SLICES = 8  # how far the main stream may run ahead of the streams
_SMALLEST_SLICE = 16 * KIB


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
    on_host: HostUpdate | None = None  # for the parameters that the placement has the host update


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
        self.calls, self.in_flight = OptimizerCalls(optimizer, backend, traits), InFlight(backend)
        self._slices = DeviceSlices(self.calls, placement, settings.slice_bytes, fused=settings.fused)
        self._host: HostSlices | None = None
        if settings.on_host is not None:
            self._host = HostSlices(self.calls, placement, settings.slice_bytes, settings.on_host)
        self._bucket: list[Tensor] = []
        self._bucket_bytes = 0

    @property
    def started(self) -> bool:
        """Whether some weight has changed."""
        return self.calls.started

    @property
    def backlog_bytes(self) -> int:
        return BACKLOG_SLICES * self._slices.size

    def take(
        self, parameter: Tensor, gradient: Tensor | None = None, device_copy: Tensor | None = None
    ) -> None:
        """Update a parameter soon, and free its gradient."""
        self._accept(parameter, gradient, device_copy)
        if self._bucket_bytes >= self._slices.size:
            self._flush()

    def take_from_host(self, parameter: Tensor, gradient: Tensor, factor: float) -> None:
        """Like `take`, for a gradient that has arrived on the host, and has yet to be multiplied."""
        if parameter in self.calls.groups:
            self._step_alone(ParameterUpdate(parameter, gradient, factor=factor))
        parameter.grad = None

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
        gradients = [(p, p.grad) for p in self.calls.groups if p.grad is not None] if keep_gradients else []
        accept = self._accept if self.settings.fused else self.take  # fused needs no temporaries
        for parameter in self.calls.groups:
            if parameter.grad is not None:
                accept(parameter)
        self._flush()
        if self._host is not None:
            self._host.finish()
        self.release()
        for parameter, gradient in gradients:
            parameter.grad = gradient

    def release(self) -> None:
        self.in_flight.drain()
        self.backend.join()
        self._slices.release()

    def _step_whole(self, optimizer: Optimizer) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]

        def step() -> None:
            # Last among the hooks, so that nothing allocates between it and the update.
            hook = optimizer.register_step_pre_hook(lambda *_: self.calls.secure(parameters))
            try:
                optimizer.step()
            finally:
                hook.remove()

        hookable = self.backend.is_accelerator and _torch.takes_step_hooks(optimizer)
        self.calls.atomically(step if hookable else optimizer.step, parameters)

    def _accept(
        self, parameter: Tensor, gradient: Tensor | None = None, device_copy: Tensor | None = None
    ) -> None:
        gradient = parameter.grad if gradient is None else gradient
        if parameter not in self.calls.groups or gradient is None:
            parameter.grad = None
        elif gradient is parameter.grad and not self._goes_alone(parameter, gradient):
            self._bucket.append(parameter)
            self._bucket_bytes += size_of(parameter)
        else:
            self._step_alone(ParameterUpdate(parameter, gradient, device_copy))

    def _goes_alone(self, parameter: Tensor, gradient: Tensor) -> bool:
        if gradient.is_sparse or not parameter.dim():
            return False
        if parameter in self.placement.state_on_host or self.backend.on_host(parameter):
            return True
        if parameter in self.placement.updated_on_host:
            return True
        values, on_host = self.optimizer.state.get(parameter, {}).values(), self.backend.on_host
        if parameter in self.calls.whole:
            return any(is_bulky(value) and on_host(value) for value in values)
        if not self.settings.fused and size_of(parameter) > self._slices.size:
            return True
        return any(isinstance(v, Tensor) and on_host(v) and per_element(v, parameter) for v in values)

    def _flush(self) -> None:
        # Fused SGD cannot mix parameters that have momentum with ones that have none yet.
        calls: dict[tuple[int, bool, bool], list[Tensor]] = {}
        for p in self._bucket:
            state = self.optimizer.state.get(p, {})
            fused = self.settings.fused and lines_up(p, state)
            calls.setdefault((id(self.calls.groups[p]), not state, fused), []).append(p)
        self._bucket, self._bucket_bytes = [], 0
        for (_, _, fused), parameters in calls.items():
            if self._survives(self._step_together, parameters, fused):
                for parameter in parameters:
                    parameter.grad = None
                continue
            for parameter in parameters:
                assert parameter.grad is not None
                self._step_alone(ParameterUpdate(parameter, parameter.grad))

    def _step_together(self, parameters: list[Tensor], fused: bool) -> None:
        def step() -> None:
            if not fused:
                self.calls.secure(parameters)
            states = {p: self.optimizer.state[p] for p in parameters}
            self.calls.step(parameters[0], states, fused)

        self.calls.atomically(step, parameters)

    def _step_alone(self, job: ParameterUpdate) -> None:
        if self._host is not None and job.parameter in self.placement.updated_on_host:
            self._host.add(job)
            self._let_go(job)
        elif job.parameter not in self.calls.whole:
            self._step_in_slices(job)
        elif not any(self._survives(self._step_staged, job) for _ in range(2)):
            raise interrupted()

    def _step_staged(self, job: ParameterUpdate) -> None:
        parameter, backend, placement = job.parameter, self.backend, self.placement
        kept = placement.state_kept.get(parameter, 0) if parameter in placement.state_on_host else None
        state, kept = self.optimizer.state[parameter], 0 if backend.on_host(parameter) else kept
        with staged(parameter, job.gradient, job.device_copy, state, kept, backend) as downloads:
            if job.factor != 1 and parameter.grad is not None:
                parameter.grad.mul_(job.factor)
            self._step_together([parameter], False)
        with backend.stream("update0", after=backend.record_event()):
            for home, values in downloads:
                home.copy_(values, non_blocking=True)
            event = backend.record_event()
        self.in_flight.hold(downloads, sum(size_of(values) for _, values in downloads), [event])
        self.in_flight.trim(self._slices.size)

    def _step_in_slices(self, job: ParameterUpdate) -> None:
        while job.next_row < job.length:
            if tracer.simulated():
                self._slices.skip_alike(job)
            if not self._survives(self._slices.step, job):
                if self._slices.size <= _SMALLEST_SLICE:
                    raise interrupted()
                self._slices.size //= 4
        self.optimizer.state[job.parameter].update(job.new_state)
        self._let_go(job)

    def _let_go(self, job: ParameterUpdate) -> None:
        job.parameter.grad = None
        held = [t for t in (job.gradient, job.device_copy) if t is not None and not self.backend.on_host(t)]
        self.in_flight.hold((held, job.scalars), sum(map(size_of, held)), list(job.events.values()))
        self.in_flight.trim(self.backlog_bytes)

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
