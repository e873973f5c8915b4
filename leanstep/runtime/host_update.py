"""The update on the host's cores, where the optimizer's state lies, so that the state never moves."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from leanstep.backends.backend import Backend, Event, shaped_like, size_of
from leanstep.core import tracer
from leanstep.runtime.optimizer_calls import OptimizerCalls
from leanstep.runtime.optimizer_traits import CALL_SECONDS, lines_up
from leanstep.runtime.placement import Placement
from leanstep.runtime.update_slices import GRADIENT, WEIGHT, ParameterUpdate, Slice

LAG = 12  # slices, or about a block: the device must have work queued while the host computes
PLACES = LAG + 2


@dataclass
class HostUpdate:
    """What lasts from step to step."""

    rate: float  # bytes that the host reads and writes in a second
    buffers: dict[tuple[int, str], Tensor] = field(default_factory=dict)  # pinning is slow

    def seconds(self, size: float, state_copies: float, *, scales: bool = False) -> float:
        """The weights and their state are read and written, and the gradient is read."""
        return size * (3 + 2 * state_copies + 2 * scales) / self.rate


class _Waiting(NamedTuple):
    part: Slice
    operands: dict[str, Tensor]
    factor: float
    place: int
    arrived: Event


class HostSlices:
    """Slices come down on a side stream, and the calling thread steps each one `LAG` slices later."""

    def __init__(self, calls: OptimizerCalls, placement: Placement, size: int, lasting: HostUpdate) -> None:
        self._calls, self._placement, self._size, self._lasting = calls, placement, size, lasting
        self._backend: Backend = calls.backend
        self._waiting: deque[_Waiting] = deque()
        self._returned: dict[int, Event] = {}  # when each place's weights have gone back to the device
        self._turn = 0

    def add(self, job: ParameterUpdate) -> None:
        """Queue the whole of an update. The job's events tell when its gradient has left the device."""
        while job.next_row < job.length:
            self._send(job)
            if len(self._waiting) > LAG:
                self._step(self._waiting.popleft())

    def finish(self) -> None:
        while self._waiting:
            self._step(self._waiting.popleft())

    def _send(self, job: ParameterUpdate) -> None:
        backend = self._backend
        part = Slice(job, self._calls.optimizer.state.get(job.parameter, {}), self._size)
        self._turn += 1
        place, operands, arrived = self._turn % PLACES, dict(part.homes), None
        if away := [key for key, home in part.homes.items() if not backend.on_host(home)]:
            operands |= {key: self._buffer(place, key, part.homes[WEIGHT], part.homes[key]) for key in away}
            with backend.stream("update down", after=backend.record_event()):
                backend.wait(self._returned.pop(place, None))
                for key in away:
                    operands[key].copy_(part.homes[key], non_blocking=True)
                arrived = job.events[0] = backend.record_event()
            if GRADIENT in away:
                del part.homes[GRADIENT]  # or it would stay on the device for as long as the slice waits
        self._waiting.append(_Waiting(part, operands, job.factor, place, arrived))
        job.next_row += part.rows

    def _buffer(self, place: int, key: str, weight: Tensor, home: Tensor) -> Tensor:
        buffers = self._lasting.buffers
        if (place, key) not in buffers or len(buffers[place, key]) < size_of(home):
            self._backend.block_on(self._returned.get(place))
            memory = self._backend.host_bytes(max(size_of(home), self._size))
            buffers[place, key] = tracer.label(memory, "workspaces")
        return shaped_like(buffers[place, key], weight, home.dtype)

    def _step(self, waiting: _Waiting) -> None:
        part, operands, backend, calls = waiting.part, waiting.operands, self._backend, self._calls
        backend.block_on(waiting.arrived)
        weight, state = part.arguments(operands)
        size, scales = size_of(weight), waiting.factor != 1
        tracer.note("host", self._lasting.seconds(size, calls.traits.state_copies, scales=scales))

        def compute() -> None:
            if scales:
                operands[GRADIENT].mul_(waiting.factor)
            calls.step(part.parameter, {weight: state}, lines_up(weight, state))

        if tracer.simulated() and (state or part.new_state):  # it would allocate nothing
            tracer.note("host", CALL_SECONDS)
        else:
            state |= {key: value.cpu() for key, value in part.scalars.items() if isinstance(value, Tensor)}
            calls.atomically(compute, [], [weight, *(v for v in state.values() if isinstance(v, Tensor))])
        returned = [key for key, home in part.homes.items() if operands[key] is not home]
        if returned:
            with backend.stream("update up"):
                for key in returned:
                    part.homes[key].copy_(state.get(key, weight), non_blocking=True)
                self._returned[waiting.place] = backend.record_event()
        part.keep(weight, state, returned, self._placement, backend)
        if part.is_last:
            calls.optimizer.state[part.parameter].update(part.new_state)
