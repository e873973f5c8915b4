"""Send what blocks save for backward to the host, and fetch it back one block ahead of its use."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from leanstep import _torch
from leanstep.analysis.analysis import Analysis
from leanstep.backends.backend import Event, InFlight
from leanstep.core import tracer
from leanstep.core.faults import PlanViolation
from leanstep.core.resources import Resource
from leanstep.runtime.blocks import Block, Forward
from leanstep.runtime.hooks import Hooks, Layer
from leanstep.strategies.base import Declined, Strategy, counted, require_host
from leanstep.strategies.recomputation.blocks import recomputed_modules
from leanstep.tracing.estimate import Estimate
from leanstep.units import KIB

_SMALLEST = 256 * KIB
_OPERATORS = 5  # to send one storage, and to fetch it


@dataclass(frozen=True)
class ActivationOffload(Strategy):
    """Activation offloading, after vDNN. What is saved crosses the link twice, beside the arithmetic."""

    name = "activation_offload"
    role = "graded"
    claims = frozenset({Resource.SAVED_TENSORS})
    lowers = frozenset({"activations"})
    uses_host = True
    layer = Layer.SAVED_TENSORS

    blocks: list[str] | None = None  # None: every block that is found

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        require_host(analysis)
        names = [block.name for block in analysis.blocks]
        if len(names) < 2:
            raise Declined("The model has no blocks whose tensors wait long enough to be moved.")
        # The earliest wait longest. The last is needed again at once.
        return [[cls(names[:count]) for count in range(1, len(names))]]

    def _blocks(self, analysis: Analysis) -> list[Block]:
        return analysis.blocks if self.blocks is None else list(map(analysis.block, self.blocks))

    def penalty(self, analysis: Analysis) -> float:
        return 1.03

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        # Inside a recomputed block, these hooks would hide saved tensors from the recomputation's own.
        around = recomputed_modules(hooks)

        def outer(block: Block) -> Block:
            found = around.get(block.named_modules()[0][1], block)
            return found if block.modules() < found.modules() else block

        chosen = list(dict.fromkeys(map(outer, self._blocks(analysis))))
        manager = _OffloadManager(hooks)
        hooks.around_pass.append(manager.micro_batch)
        for block in chosen:
            hooks.wrap(block, lambda forward: partial(manager.run, forward, True))
        # The block after the last one starts the fetching, and lets go of what has been sent.
        for before, block in pairwise(dict.fromkeys(map(outer, analysis.blocks))):
            if before in chosen and block not in chosen:
                hooks.wrap(block, lambda forward: partial(manager.run, forward, False))

    def estimated_saving(self, analysis: Analysis) -> float:
        return len(self._blocks(analysis))

    def estimate(self, estimate: Estimate, analysis: Analysis) -> None:
        chosen = set(self._blocks(analysis))
        calls = [
            (span, block in chosen) for block in analysis.blocks for span in estimate.recorded.spans(block)
        ]
        calls.sort(key=lambda pair: pair[0].start)
        for (span, sends), (following, next_sends) in pairwise(calls):
            tensors = estimate.waiting(span)
            tensors = tensors[estimate.sizes[tensors] >= _SMALLEST]
            # What other code reads later, as through a skip connection, is held by that code.
            tensors = tensors[
                estimate.recorded.last_read[tensors] <= (following if next_sends else span).nodes
            ]
            if sends and (size := estimate.sizes[tensors].sum()):
                estimate.remove(tensors, following.end, following.backward_start)
                estimate.host_bytes += size
                # Each leaves once made, and is awaited when needed. A compiled block's go all at once.
                made, needed = (span.start + span.end) // 2, (span.backward_start + span.backward_end) // 2
                if estimate.recorded.is_compiled:
                    made, needed = span.end, span.backward_start
                estimate.transfer(size, made, following.end, down=True)
                estimate.transfer(size, following.backward_start, needed)
                estimate.spend(
                    span.start, host=_OPERATORS * len(tensors) * analysis.hardware.seconds_per_operator
                )

    def describe(self, analysis: Analysis) -> str:
        return f"What {counted(len(self._blocks(analysis)), 'block')} save waits on the host until backward."


@dataclass(eq=False)
class _OffloadedStorage:
    """One storage, however many tensors view it."""

    host: Tensor
    sent: Event
    size: int
    views: int = 0
    returned: Tensor | None = None
    arrived: Event = None


@dataclass(eq=False)
class _Group:
    """What one call of a block has sent."""

    previous: "_Group | None"
    storages: list[_OffloadedStorage] = field(default_factory=list)
    opened: bool = False


class _OffloadManager:
    def __init__(self, hooks: Hooks) -> None:
        self.hooks, self.backend = hooks, hooks.backend
        self._free: dict[int, list[Tensor]] = defaultdict(list)  # pinning is slow, so buffers are reused
        self._storages: list[_OffloadedStorage] = []
        self._leaving: dict[tuple[Any, int], _OffloadedStorage] = {}
        self._in_flight = InFlight(self.backend)
        self._latest: _Group | None = None
        self._resident: set[int] = set()

    @contextmanager
    def micro_batch(self) -> Iterator[None]:
        self._resident = {id(p.untyped_storage()) for p in self.hooks.parameters}
        try:
            yield
        finally:
            self._in_flight.drain()
            for stored in self._storages:
                self.backend.wait(stored.arrived)
                stored.returned = None
                if not stored.views:  # or a graph may still ask for it
                    self._free[len(stored.host)].append(stored.host)
            self._storages, self._leaving, self._latest = [], {}, None

    def run(self, forward: Forward, sends: bool, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or _torch.in_backward():
            return forward(*args, **kwargs)
        self._latest = group = _Group(self._latest)
        pack = partial(self._send if sends else self._keep, group)
        self._leaving = {}
        try:
            with saved_tensors_hooks(pack, lambda fetch: fetch()):
                return forward(*args, **kwargs)
        finally:
            events = [stored.sent for stored in self._leaving.values()][-1:]
            self._in_flight.hold(list(self._leaving), 1, events)
            self._in_flight.trim(1)

    def _keep(self, group: _Group, tensor: Tensor) -> Callable[[], Tensor]:
        kept, version = tensor.detach(), _torch.version(tensor)

        def fetch() -> Tensor:
            self._open(group)
            if _torch.version(kept) != version:
                raise PlanViolation(
                    ActivationOffload.name, "a saved tensor was changed in place before backward"
                )
            return kept

        return fetch

    def _send(self, group: _Group, tensor: Tensor) -> Callable[[], Tensor]:
        plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
        if not plain or tensor.device != self.backend.device or tensor.is_conj() or tensor.is_neg():
            return self._keep(group, tensor)
        storage = tensor.untyped_storage()
        size = storage.nbytes()
        if size < _SMALLEST or id(storage) in self._resident:
            return self._keep(group, tensor)
        key = (storage, _torch.version(tensor))
        if key not in self._leaving:
            host = self._buffer(size)
            source = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            with self.backend.stream("download", after=self.backend.record_event()):
                host[:size].copy_(source, non_blocking=True)
                self._leaving[key] = _OffloadedStorage(host, self.backend.record_event(), size)
            group.storages.append(self._leaving[key])
            self._storages.append(self._leaving[key])
        stored = self._leaving[key]
        stored.views += 1
        layout = (tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())
        return _View(self, group, stored, layout)

    def _buffer(self, size: int) -> Tensor:
        # Rounded up by at most an eighth, so that batches of varying length can share buffers.
        grain = 2 ** max(0, size.bit_length() - 4)
        rounded = -(-size // grain) * grain
        if self._free[rounded]:
            return self._free[rounded].pop()
        for other in self._free.values() if not self._storages else ():
            other.clear()  # the shapes have changed
        return self.backend.host_bytes(rounded)

    def _open(self, group: _Group) -> None:
        if group.opened:
            return
        group.opened = True
        self._in_flight.drain()
        self._leaving = {}
        for due in (group, group.previous):
            for stored in reversed(due.storages if due else []):
                self.fetch(stored)

    def fetch(self, stored: _OffloadedStorage) -> None:
        if stored.returned is None and stored.views:
            memory = torch.empty(stored.size, dtype=torch.uint8, device=self.backend.device)
            stored.returned = tracer.label(memory, "activations")
            with self.backend.stream("upload", after=self.backend.record_event()):
                self.backend.wait(stored.sent)
                memory.copy_(stored.host[: stored.size], non_blocking=True)
                stored.arrived = self.backend.record_event()

    def unpack(self, group: _Group, stored: _OffloadedStorage) -> Tensor:
        self._open(group)
        self.fetch(stored)
        self.backend.wait(stored.arrived)
        assert stored.returned is not None
        return stored.returned


class _View:
    """Gives back one saved tensor. The device's copy goes when the graph drops its last view."""

    def __init__(
        self, manager: _OffloadManager, group: _Group, stored: _OffloadedStorage, layout: Any
    ) -> None:
        self._manager, self._group, self._stored, self._layout = manager, group, stored, layout

    def __call__(self) -> Tensor:
        dtype, offset, shape, stride = self._layout
        memory = self._manager.unpack(self._group, self._stored)
        return memory.view(dtype).as_strided(shape, stride, offset)

    def __del__(self) -> None:
        self._stored.views -= 1
        if not self._stored.views and self._stored.returned is not None:
            self._manager.backend.wait(self._stored.arrived)  # it may never have been used
            self._stored.returned = None
