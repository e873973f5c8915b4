"""What leanstep asks of a device: memory, counters, a cap, host buffers and streams."""

import os
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from leanstep import _torch
from leanstep.backends.graph_pool import GraphPool
from leanstep.backends.host import usable_host_bytes
from leanstep.core import tracer, trees
from leanstep.core.figures import Footprint
from leanstep.core.hardware import Feature, Hardware

Event = Any  # marks a point on a stream
HOST = torch.device("cpu")
PREDICT_VARIABLE = "LEANSTEP_PREDICT"


class Backend:
    """The CPU, which also stands in for a card while a step is traced. Each copy happens at once.

    A device with memory of its own overrides these methods, and gets a line in `backends.select`.
    """

    is_accelerator = False  # tensors really are on a device apart from the host

    def __init__(self, hardware: Hardware, device: torch.device = HOST) -> None:
        self.hardware, self.device = hardware, device
        self._busy: set[str] = set()
        self.graph_pool: GraphPool | None = None  # where the device has graphs

    # Abilities.

    def missing_features(self) -> list[Feature]:
        """Try what the allocator can do, and list what fails."""
        return []

    def find_pin_limit(self) -> int | None:
        """Try how much host memory can be pinned. None if no limit was met."""
        return None

    # Memory.

    def free_bytes(self, held: int = 0) -> int:
        """What the allocator could reserve right now. `held` is the workload's own memory on the host."""
        if self.hardware.is_cuda:
            taken = self.hardware.context_bytes + self.hardware.desktop_bytes
            return int((self.hardware.capacity_bytes - taken) * 0.99)
        return usable_host_bytes() + held

    def allocated_bytes(self) -> int:
        """What this process holds on the device, beside libraries' workspaces; 0 if that is not known."""
        return 0

    def capped(self, budget: int | None) -> AbstractContextManager[None]:
        """Inside, allocating more than `budget` fails, if the device can be made to."""
        return nullcontext()

    def cache_flushes(self) -> int:
        """How often the allocator has had to hand its cache back, to stay under the cap."""
        return 0

    def empty_cache(self) -> None:
        """Hand cached memory back to the driver."""

    @contextmanager
    def using_graphs(self) -> Iterator[None]:
        """Encloses a step. Between steps, the graphs' memory goes to any model that needs it."""
        if self.graph_pool is not None:
            self.graph_pool.stay_open()
        yield
        if self.graph_pool is not None:
            self.graph_pool.close_for_other_models()

    def drop_graphs(self) -> None:
        if self.graph_pool is not None:
            self.graph_pool.stay_open()
            self.graph_pool.close()

    def synchronize(self) -> None:
        """Block until the device has done all that is queued."""

    def device_seconds(self, work: Callable[[], object], calls: int) -> float:
        """How long the device takes for each of some calls."""
        self.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        self.synchronize()
        return (time.perf_counter() - start) / calls

    def count_from_here(self) -> Callable[[], int]:
        """Start to count. The result tells how far the allocator's count has risen since; 0 if unknown."""
        return lambda: 0

    def use_expandable_segments(self, wanted: bool) -> None:
        """Switch how the allocator grows, if it has a choice."""

    @contextmanager
    def metered(self, held: Callable[[], list[torch.Tensor]], found: list[Footprint]) -> Iterator[None]:
        """Append the footprint of the step inside to `found`. `held` lists the step's lasting tensors."""
        if _torch.profiler_is_running():  # there can be only one, and it is the user's
            yield
            return
        resident = _sizes_on(held(), "cpu")
        with _torch.cpu_allocations() as changes:
            yield
        peak = _peak(resident, changes)
        found.append(Footprint("measured", peak, peak))

    # Placement.

    def place(self, batch: Any) -> Any:
        return trees.map_tensors(lambda t: t.to(self.device, non_blocking=self.is_accelerator), batch)

    def on_host(self, tensor: torch.Tensor) -> bool:
        return tracer.is_on_host(tensor)

    def empty_like(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(tensor, device=self.device, requires_grad=False)

    def host_bytes(self, size: int) -> torch.Tensor:
        return self.to_host(torch.empty(size, dtype=torch.uint8))

    def host_like(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        dtype = dtype or tensor.dtype
        return shaped_like(self.host_bytes(tensor.numel() * dtype.itemsize), tensor, dtype)

    def host_scratch(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Host memory that is too short-lived to be worth pinning."""
        memory = torch.empty(shape, dtype=dtype, device=HOST)
        return memory if self.is_accelerator else self.to_host(memory)

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor itself if it is in the right place already, else a copy."""
        return tracer.put_on_host(tensor) if self.hardware.is_cuda else tensor

    # Streams.

    @contextmanager
    def stream(self, name: str, *, after: Event = None) -> Iterator[None]:
        """Queue the work inside on a side stream, once `after` has been reached."""
        self._busy.add(name)
        with self._on_stream(name):
            self.wait(after)
            yield

    def wait(self, event: Event) -> None:
        """Make the current stream wait for an event, if there is one."""
        if event is not None:
            self._wait(event)

    def block_on(self, event: Event) -> None:
        """Make the host wait for an event, if there is one."""
        if event is not None:
            for note in (("stream", "host"), ("wait", event), ("sync", None), ("stream", None)):
                tracer.note(*note)
            self._block_on(event)

    def join(self) -> None:
        """Block until the side streams are done, so that host memory can be read."""
        for name in list(self._busy):
            with self.stream(name):
                event = self.record_event()
            self.wait(event)
            self._block_on(event)
        self._busy.clear()

    def record_event(self) -> Event:
        event = object()
        tracer.note("signal", event)
        return event

    @contextmanager
    def _on_stream(self, name: str) -> Iterator[None]:
        tracer.note("stream", name)
        try:
            yield
        finally:
            tracer.note("stream", None)

    def _wait(self, event: Event) -> None:
        tracer.note("wait", event)

    def _block_on(self, event: Event) -> None:
        pass


def why_measured(hardware: Hardware) -> str:
    """Why plans for this hardware come from real steps; empty if its memory can be predicted."""
    if hardware.kind not in ("cuda", "cpu"):
        return f"The memory of kernels on the {hardware.name} cannot be predicted"
    is_off = hardware.present and os.environ.get(PREDICT_VARIABLE, "").strip().lower() in ("0", "no", "false")
    return f"{PREDICT_VARIABLE} turns prediction off" if is_off else ""


class InFlight:
    """Keeps tensors alive while side streams use them.

    The main stream waits before it lets go, which frees memory at a fixed point of the step.
    `record_stream` would free it whenever the copy happens to end, and no prediction could hold.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._held: deque[tuple[Any, int, list[Event]]] = deque()

    def hold(self, tensors: Any, size: int, events: list[Event]) -> None:
        self._held.append((tensors, size, events))

    def trim(self, limit: int) -> None:
        """Let go of the oldest, but never the newest, until at most `limit` bytes are held."""
        while len(self._held) > 1 and sum(size for _, size, _ in self._held) > limit:
            self._release_oldest()

    def drain(self) -> None:
        while self._held:
            self._release_oldest()

    def _release_oldest(self) -> None:
        for event in self._held[0][2]:
            self._backend.wait(event)
        self._held.popleft()


def shaped_like(memory: torch.Tensor, model: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The start of a byte buffer, as a tensor with the shape and memory order of `model`."""
    dtype = dtype or model.dtype
    flat = memory[: model.numel() * dtype.itemsize].view(dtype)
    if model.is_contiguous():
        return flat.view(model.shape)
    order = sorted(range(model.dim()), key=model.stride, reverse=True)
    return flat.view([model.size(d) for d in order]).permute([order.index(d) for d in range(model.dim())])


def size_of(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def stored_bytes(tensor: torch.Tensor) -> int:
    """Its size, or for a wrapper that of its parts, whatever type it claims to have."""
    return sum(map(size_of, _torch.dense_parts(tensor))) if _torch.is_wrapper(tensor) else size_of(tensor)


def bytes_on(tensors: Iterable[torch.Tensor], kind: str) -> int:
    return sum(_sizes_on(tensors, kind))


def _sizes_on(tensors: Iterable[torch.Tensor], kind: str) -> list[int]:
    """The sizes of distinct tensors. A view counts by its own: a batch may be a slice of a data set."""
    parts = (p for t in tensors for p in (_torch.dense_parts(t) if _torch.is_wrapper(t) else (t,)))
    dense = (tensor for tensor in parts if tensor.device.type == kind and tensor.layout == torch.strided)
    return list({t.data_ptr(): min(t.nbytes, t.untyped_storage().nbytes()) for t in dense}.values())


def _peak(resident: list[int], changes: list[int]) -> int:
    """The most that was alive, leaving out releases of what only an earlier profile saw allocated."""
    held = Counter(resident)
    live = peak = sum(resident)
    for change in changes:
        if change > 0 or held[-change]:
            held[abs(change)] += 1 if change > 0 else -1
            live += change
            peak = max(peak, live)
    return peak
