"""Where a planned step is tried out: on tensors without data, or else for real with everything put back."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from leanstep.backends.backend import Backend
from leanstep.core import trees
from leanstep.core.figures import Source
from leanstep.core.hardware import Hardware
from leanstep.core.trace import Allocation, Trace
from leanstep.runtime.placement import move_model, move_state
from leanstep.runtime.splitting import Axes
from leanstep.runtime.trials import preserved
from leanstep.runtime.workload import Workload
from leanstep.tracing.fakes import fake_like, is_fake
from leanstep.tracing.footprint import peak_bytes
from leanstep.tracing.privacy import in_private
from leanstep.tracing.recorder import record
from leanstep.tracing.simulation import simulate
from leanstep.tracing.values import is_small


@dataclass(frozen=True)
class TracedRun:
    batch: Any
    trace: Callable[[], Trace]


class TracingContext:
    source: Source = "predicted"

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.backend = Backend(hardware, torch.device("cpu"))

    @contextmanager
    def traced(self, workload: Workload, *, attribute: bool = False) -> Iterator[TracedRun]:
        with simulate(workload, self.hardware, attribute=attribute) as simulation:
            yield TracedRun(simulation.batch, simulation.trace)


class MeasuringContext(TracingContext):
    """For steps that need values. Copies of the weights and the optimizer's state wait on the host."""

    source: Source = "measured"

    def __init__(self, backend: Backend) -> None:
        self.hardware, self.backend = backend.hardware, backend

    @contextmanager
    def traced(self, workload: Workload, *, attribute: bool = False) -> Iterator[TracedRun]:
        if self.backend.is_accelerator:
            gc.collect()  # a step that ran out of memory leaves its tensors in cycles
        where, model, optimizer = self.backend.device, workload.model, workload.optimizer
        move_model(model, workload.parameters(), where)
        with in_private(), preserved(workload, where, updates=True):
            move_state(optimizer, where)
            batch = trees.map_tensors(lambda t: t.to(where, copy=True), workload.batch)
            with record(where, model=model, optimizer=optimizer, batch=batch, attribute=attribute) as log:
                held = peak_bytes(log.trace(), self.hardware)
                rise = (lambda: 0) if self.hardware.is_cuda else self.backend.count_from_here()
                yield TracedRun(batch, lambda: self._with_scratch(log.trace(), held + rise()))

    def _with_scratch(self, trace: Trace, counted_peak: int) -> Trace:
        """Where no rules tell what kernels take inside, the allocator's own peak does."""
        if self.hardware.is_gpu and (unseen := counted_peak - peak_bytes(trace, self.hardware)) > 0:
            trace.events.insert(0, Allocation(unseen, "workspaces"))
        return trace


def outline(batch: Any) -> Any:
    """The batch, holding no memory on the device and little on the host."""

    def light(tensor: Tensor) -> Tensor:
        if is_fake(tensor) or (tensor.layout == torch.strided and not is_small(tensor.nbytes, tensor.dtype)):
            return fake_like(torch.empty_like(tensor, device="meta")).requires_grad_(tensor.requires_grad)
        return tensor.detach().to("cpu", copy=True).requires_grad_(tensor.requires_grad)

    return trees.map_tensors(light, batch)


def resized(tensor: Tensor, axis: int, size: int) -> Tensor:
    """For tracing only: the tensor with one axis cut short, or repeated up to a size."""
    shape = [size if index == axis else length for index, length in enumerate(tensor.shape)]
    meta = torch.empty(shape, dtype=tensor.dtype, device="meta")
    if is_fake(tensor) or not is_small(meta.nbytes, meta.dtype):
        return fake_like(meta).requires_grad_(tensor.requires_grad)
    repeated = tensor.detach().cpu().index_select(axis, torch.arange(size) % tensor.size(axis))
    return repeated.requires_grad_(tensor.requires_grad)


def with_rows(batch: Any, axes: Axes, size: int) -> Any:
    """For tracing only: the batch with another number of rows."""

    def change(path: trees.Path, leaf: Any) -> Any:
        if path not in axes:
            return leaf
        if isinstance(leaf, Tensor):
            return resized(leaf, axes[path], size)
        return type(leaf)(leaf[row % len(leaf)] for row in range(size))

    return trees.map_leaves(change, batch, stop=lambda path, _: path in axes)
