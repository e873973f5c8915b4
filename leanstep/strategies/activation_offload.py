"""Send what blocks save for backward to the host, and fetch it back one block ahead of its use."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from leanstep import marks
from leanstep.engine import internals
from leanstep.engine.blocks import Block, Forward
from leanstep.engine.device import InFlight, Token
from leanstep.engine.faults import PlanViolation
from leanstep.engine.step import Step
from leanstep.strategies.base import Declined, Strategy, counted, require_host
from leanstep.survey.survey import Survey
from leanstep.units import KIB

_SMALLEST = 256 * KIB


@dataclass(frozen=True)
class ActivationOffload(Strategy):
    name = "activation_offload"
    role = "dial"
    layer = 4
    reluctance = 1.03

    blocks: list[str] | None = None  # None: every block that is found

    @classmethod
    def ladders(cls, survey: Survey) -> Sequence[Sequence[Self]]:
        require_host(survey)
        names = [block.name for block in survey.blocks]
        if len(names) < 2:
            raise Declined("The model has no blocks whose tensors wait long enough to be moved.")
        # The earliest wait longest. The last is needed again at once.
        return [[cls(names[:count]) for count in range(1, len(names))]]

    def _blocks(self, survey: Survey) -> list[Block]:
        return survey.blocks if self.blocks is None else list(map(survey.block, self.blocks))

    def apply(self, step: Step, survey: Survey) -> None:
        chosen = self._blocks(survey)
        depot = _Depot(step)
        step.around_piece.append(depot.piece)
        for block in chosen:
            step.wrap(block, lambda forward: partial(depot.run, forward, True))
        # The block after the last one starts the fetching, and lets go of what has been sent.
        for before, block in zip(survey.blocks, survey.blocks[1:], strict=False):
            if before in chosen and block not in chosen:
                step.wrap(block, lambda forward: partial(depot.run, forward, False))

    def reach(self, survey: Survey) -> float:
        return len(self._blocks(survey))

    def describe(self, survey: Survey) -> str:
        return f"What {counted(len(self._blocks(survey)), 'block')} save waits on the host until backward."


@dataclass(eq=False)
class _Parcel:
    """One storage, however many tensors view it."""

    host: Tensor
    sent: Token
    size: int
    views: int = 0
    returned: Tensor | None = None
    arrived: Token = None


@dataclass(eq=False)
class _Shipment:
    """The parcels of one call of a block."""

    previous: "_Shipment | None"
    parcels: list[_Parcel] = field(default_factory=list)
    opened: bool = False


class _Depot:
    def __init__(self, step: Step) -> None:
        self.step, self.device = step, step.device
        self._free: dict[int, list[Tensor]] = defaultdict(list)  # pinning is slow, so buffers are reused
        self._parcels: list[_Parcel] = []
        self._leaving: dict[tuple[Any, int], _Parcel] = {}
        self._in_flight = InFlight(self.device)
        self._latest: _Shipment | None = None
        self._resident: set[int] = set()

    @contextmanager
    def piece(self) -> Iterator[None]:
        self._resident = {id(p.untyped_storage()) for p in self.step.parameters}
        try:
            yield
        finally:
            self._in_flight.drain()
            for parcel in self._parcels:
                self.device.wait(parcel.arrived)
                parcel.returned = None
                self._free[len(parcel.host)].append(parcel.host)
            self._parcels, self._leaving, self._latest = [], {}, None

    def run(self, forward: Forward, sends: bool, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or internals.in_backward():
            return forward(*args, **kwargs)
        self._latest = shipment = _Shipment(self._latest)
        pack = partial(self._send if sends else self._keep, shipment)
        outer, self.step.stash = self.step.stash, pack
        self._leaving = {}
        try:
            with saved_tensors_hooks(pack, lambda fetch: fetch()):
                return forward(*args, **kwargs)
        finally:
            self.step.stash = outer
            tokens = [parcel.sent for parcel in self._leaving.values()][-1:]
            self._in_flight.hold(list(self._leaving), 1, tokens)
            self._in_flight.trim(1)

    def _keep(self, shipment: _Shipment, tensor: Tensor) -> Callable[[], Tensor]:
        kept, version = tensor.detach(), internals.version(tensor)

        def fetch() -> Tensor:
            self._open(shipment)
            if internals.version(kept) != version:
                raise PlanViolation(
                    ActivationOffload.name, "a saved tensor was changed in place before backward"
                )
            return kept

        return fetch

    def _send(self, shipment: _Shipment, tensor: Tensor) -> Callable[[], Tensor]:
        plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
        if not plain or tensor.device != self.device.where or tensor.is_conj() or tensor.is_neg():
            return self._keep(shipment, tensor)
        storage = tensor.untyped_storage()
        size = storage.nbytes()
        if size < _SMALLEST or id(storage) in self._resident:
            return self._keep(shipment, tensor)
        key = (storage, internals.version(tensor))
        if key not in self._leaving:
            host = self._buffer(size)
            source = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            with self.device.lane("download", after=self.device.signal()):
                host[:size].copy_(source, non_blocking=True)
                self._leaving[key] = _Parcel(host, self.device.signal(), size)
            shipment.parcels.append(self._leaving[key])
            self._parcels.append(self._leaving[key])
        parcel = self._leaving[key]
        parcel.views += 1
        layout = (tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())
        return _View(self, shipment, parcel, layout)

    def _buffer(self, size: int) -> Tensor:
        # Rounded up by at most an eighth, so that batches of varying length can share buffers.
        grain = 2 ** max(0, size.bit_length() - 4)
        rounded = -(-size // grain) * grain
        if self._free[rounded]:
            return self._free[rounded].pop()
        for other in self._free.values() if not self._parcels else ():
            other.clear()  # the shapes have changed
        return self.device.host_bytes(rounded)

    def _open(self, shipment: _Shipment) -> None:
        if shipment.opened:
            return
        shipment.opened = True
        self._in_flight.drain()
        self._leaving = {}
        for due in (shipment, shipment.previous):
            for parcel in reversed(due.parcels if due else []):
                self.fetch(parcel)

    def fetch(self, parcel: _Parcel) -> None:
        if parcel.returned is None and parcel.views:
            memory = torch.empty(parcel.size, dtype=torch.uint8, device=self.device.where)
            parcel.returned = marks.label(memory, "activations")
            with self.device.lane("upload", after=self.device.signal()):
                self.device.wait(parcel.sent)
                memory.copy_(parcel.host[: parcel.size], non_blocking=True)
                parcel.arrived = self.device.signal()

    def unpack(self, shipment: _Shipment, parcel: _Parcel) -> Tensor:
        self._open(shipment)
        self.fetch(parcel)
        self.device.wait(parcel.arrived)
        assert parcel.returned is not None
        return parcel.returned


class _View:
    """Gives back one saved tensor. The device's copy goes when the graph drops its last view."""

    def __init__(self, depot: _Depot, shipment: _Shipment, parcel: _Parcel, layout: Any) -> None:
        self._depot, self._shipment, self._parcel, self._layout = depot, shipment, parcel, layout

    def __call__(self) -> Tensor:
        dtype, offset, shape, stride = self._layout
        memory = self._depot.unpack(self._shipment, self._parcel)
        return memory.view(dtype).as_strided(shape, stride, offset)

    def __del__(self) -> None:
        self._parcel.views -= 1
        if not self._parcel.views and self._parcel.returned is not None:
            self._depot.device.wait(self._parcel.arrived)  # it may never have been used
            self._parcel.returned = None
