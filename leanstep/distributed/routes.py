"""Plans by batch shape, where the shape is the largest that any rank has."""

import zlib
from typing import Any

import torch
from torch import Tensor

from leanstep.control.plan_cache import CachedPlan, PlanCache, Shape
from leanstep.core import trees
from leanstep.distributed.process_group import ProcessGroup
from leanstep.tracing.context import outline, resized


class SharedRoutes(PlanCache):
    def __init__(self, job: ProcessGroup) -> None:
        super().__init__()
        self._job = job
        self._alike = True  # the ranks' batches have the same tensors, if not the same sizes
        self.shape = Shape(None, ())

    def find(self, shape: Shape) -> CachedPlan | None:
        """The same route on every rank, or none on any."""
        job = self._job
        topic = "a training step" if shape.kind[0][0] else "an evaluation step"
        kinds, sizes, idle = zip(
            *job.gather(topic, (_digest(shape.kind), shape.sizes, job.idle)), strict=True
        )
        job.working, self._alike = idle.count(False), len(set(kinds)) == 1
        if self._alike:
            largest = tuple(tuple(map(max, zip(*tensor, strict=True))) for tensor in zip(*sizes, strict=True))
            self.shape = Shape(shape.kind, largest)
        else:
            self.shape = Shape((shape.kind[0], kinds), sum(sizes, ()))
        route = super().find(self.shape)
        if (
            len(set(job.gather(topic, route and _digest((route.shape.sizes, sorted(route.plan.strategies))))))
            > 1
        ):
            self.clear()
            return None
        return route

    def stretched(self, batch: Any, shape: Shape) -> Any:
        return super().stretched(grown(batch, shape), shape) if self._alike else None


def _digest(value: Any) -> int:
    return zlib.crc32(repr(value).encode())


def grown(batch: Any, shape: Shape) -> Any:
    """For tracing only: the batch at the largest size. The batch itself if it has that, or cannot grow."""
    tensors = trees.tensors_in(batch)
    sizes = tuple(tuple(tensor.shape) for tensor in tensors)
    if sizes == shape.sizes or list(map(len, sizes)) != list(map(len, shape.sizes)):
        return batch
    if any(tensor.layout != torch.strided for tensor in tensors):
        return batch
    wanted = iter(shape.sizes)

    def grow(tensor: Tensor) -> Tensor:
        size = next(wanted)
        if not tensor.numel():
            return outline(torch.zeros(size, dtype=tensor.dtype))
        for axis, length in enumerate(size):
            tensor = tensor if tensor.size(axis) == length else resized(tensor, axis, length)
        return tensor

    return trees.map_tensors(grow, outline(batch))
