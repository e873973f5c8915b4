"""CUDA graphs, and the pool of memory that they share."""

import gc
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from leanstep import _torch


class Graph:
    """Captured kernels. They read and write the same addresses on each replay."""

    def __init__(self, pool: "GraphPool") -> None:
        self._stream, self.captured = pool.stream, torch.cuda.CUDAGraph()
        self._marked = torch.cuda.Event(external=True)

    def mark(self) -> None:
        """While capturing: the point for `read` to wait for."""
        self._marked.record()

    def replay(self) -> None:
        self.captured.replay()

    def read(self, tensors: list[Tensor]) -> list[Any]:
        """Their values at the latest replay's mark, without waiting for the rest of it."""
        self._marked.synchronize()
        with torch.cuda.stream(self._stream):
            return [tensor.tolist() for tensor in tensors]


class GraphPool:
    """Its memory stays reserved until it is closed, and each graph may overwrite all of it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.contents: dict[Any, Any] = {}  # whatever must go when the pool does
        self._graphs: list[Graph] = []
        self._id: Any = None
        self.stream: Any = None
        self._leaves_room: bool | None = None  # for as much again, outside the pool
        self._watch: Any = None

    @property
    def has_graphs(self) -> bool:
        return bool(self._graphs)

    def close(self) -> None:
        self.contents.clear()
        self._leaves_room = None
        if self._id is not None:
            torch.cuda.synchronize(self.device)
            while self._graphs:
                self._graphs.pop().captured.reset()
            self._id = None
            torch.cuda.empty_cache()

    def close_for_other_models(self) -> None:
        """On a full card, give way to the next model that is called: the user may evaluate or generate."""
        if self.has_graphs and self._leaves_room is None:
            free, total = torch.cuda.mem_get_info(self.device)
            allowed = total * torch.cuda.get_per_process_memory_fraction(self.device)
            room = min(free, allowed - torch.cuda.memory_reserved(self.device))
            self._leaves_room = room > self.reserved_bytes()
        if self._leaves_room is False:
            hook = partial(_give_way, weakref.ref(self), threading.get_ident(), os.getpid())
            self._watch = weakref.finalize(self, register_module_forward_pre_hook(hook).remove)

    def stay_open(self) -> None:
        if self._watch is not None:
            self._watch()
            self._watch = None

    def reserved_bytes(self) -> int:
        return sum(segment["total_size"] for segment in self._segments())

    def allocated_bytes(self) -> int:
        return sum(segment["allocated_size"] for segment in self._segments())

    def _segments(self) -> list[dict[str, Any]]:
        return [] if self._id is None else torch.cuda.memory_snapshot(self._id, include_traces=False)

    def capture(self, run: Callable[[Graph], None]) -> Graph:
        """Record the kernels that `run` launches. If it raises, the device is left fit for use."""
        if self._id is None:
            self._id, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.device)
        graph = Graph(self)
        with self._on_own_stream(), _without_collection():
            torch.cuda.empty_cache()  # nothing can be handed back once the capture has begun
            graph.captured.capture_begin(self._id, capture_error_mode="thread_local")
            try:
                run(graph)
                graph.captured.capture_end()
            except BaseException:
                self._abandon(graph)
                raise
        self._graphs.append(graph)
        return graph

    def _abandon(self, graph: Graph) -> None:
        with suppress(RuntimeError):
            if torch.cuda.is_current_stream_capturing():
                graph.captured.capture_end()
                graph.captured.reset()
                return
        # An invalid capture leaves the allocator and the generators believing that it goes on.
        _torch.stop_allocating_in_pool(self.device, self._id)
        with suppress(RuntimeError):
            torch.zeros(1, device=self.device).add_(1)  # takes the error that the next launch would report
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=self.stream, capture_error_mode="thread_local"):
            torch.zeros(1, device=self.device)

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Run ordinary code in the pool's memory. What it leaves there, the next replay overwrites."""
        with self._on_own_stream(), _torch.allocating_in_pool(self.device, self._id):
            yield

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """The allocator hands a block only to the stream that made it."""
        main = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(main)
        _forget_caches()
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            _forget_caches()
            main.wait_stream(self.stream)


def _give_way(held: "weakref.ref[GraphPool]", thread: int, process: int, module: nn.Module, _: Any) -> None:
    """Not to a loader's transforms, which have no weights or run elsewhere."""
    if torch.compiler.is_compiling() or (threading.get_ident(), os.getpid()) != (thread, process):
        return
    if (pool := held()) is not None and any(weight.device == pool.device for weight in module.parameters()):
        pool.stay_open()
        pool.close()


def _forget_caches() -> None:
    """So that a graph neither reads a cache from before it nor leaves one in the pool."""
    _torch.free_blas_workspaces()
    torch.clear_autocast_cache()


@contextmanager
def _without_collection() -> Iterator[None]:
    """Freeing an old graph or pinned memory would break the capture."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()
