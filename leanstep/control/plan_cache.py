"""Plans by batch shape, so that varying lengths neither replan on every step nor slow the short ones."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from leanstep.control.job import Job
from leanstep.control.record import Record
from leanstep.core import trees
from leanstep.core.plans import Plan
from leanstep.runtime.attempt import Attempts
from leanstep.strategies.registry import STRATEGIES
from leanstep.tracing.context import outline, resized

_GROWTH = 1.25  # between the sizes that are planned for
_MOST_TENSORS = 32  # beyond this a batch is a list of rows, and only its total size counts


@dataclass(frozen=True)
class Shape:
    kind: Any  # what must be equal for two batches to share a plan
    sizes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, batch: Any, context: Any) -> "Shape":
        found = {
            path: [leaf] if isinstance(leaf, Tensor) else trees.tensors_in(leaf)
            for path, leaf in trees.leaves(batch).items()
        }
        tensors = [tensor for held in found.values() for tensor in held]
        if len(tensors) > _MOST_TENSORS:
            return cls((context, type(batch)), ((len(tensors),), (sum(t.numel() for t in tensors),)))
        keys = tuple(path for path, held in found.items() if held)
        kind = (context, keys, tuple((tensor.dtype, tensor.dim()) for tensor in tensors))
        return cls(kind, tuple(tuple(tensor.shape) for tensor in tensors))

    def across(self, job: Job) -> "Shape":
        """The largest that any rank has, axis by axis."""
        topic = "a training step" if self.kind[0][0] else "an evaluation step"
        everyone = job.gather(topic, self.sizes)
        if len(everyone) == 1:
            return self
        kinds = tuple(job.gather(topic, zlib.crc32(repr(self.kind[1:]).encode())))
        if len(set(kinds)) > 1:
            return Shape((self.kind[0], kinds), sum(everyone, ()))
        tensors = zip(*everyone, strict=True)
        return Shape(self.kind, tuple(tuple(map(max, zip(*sizes, strict=True))) for sizes in tensors))

    @property
    def volume(self) -> int:
        return max(1, sum(map(math.prod, self.sizes)))

    def holds(self, other: "Shape") -> bool:
        pairs = (
            pair for a, b in zip(self.sizes, other.sizes, strict=False) for pair in zip(a, b, strict=False)
        )
        return self.kind == other.kind and all(mine >= theirs for mine, theirs in pairs)


@dataclass
class CachedPlan:
    """A plan, ready to run, for every batch up to a shape."""

    shape: Shape
    plan: Plan
    record: Record
    attempts: Attempts
    runs: int = 0

    @property
    def costs_time(self) -> bool:
        kinds = (STRATEGIES[name] for name in self.plan.strategies)
        return any(kind.role in ("graded", "outer") and not kind.places_state for kind in kinds)


class PlanCache:
    def __init__(self) -> None:
        self._entries: list[CachedPlan] = []
        self._seen: dict[Any, Shape] = {}  # the first of each kind

    def find(self, shape: Shape) -> CachedPlan | None:
        holding = (entry for entry in self._entries if entry.shape.holds(shape))
        entry = min(holding, key=lambda entry: entry.shape.volume, default=None)
        near = entry is not None and entry.shape.volume <= shape.volume * _GROWTH**1.5
        return entry if entry is not None and (near or not entry.costs_time) else None

    def add(self, entry: CachedPlan) -> None:
        self._entries = [other for other in self._entries if other.shape != entry.shape] + [entry]

    def clear(self) -> None:
        self._entries.clear()

    def stretched(self, batch: Any, shape: Shape) -> Any:
        """The batch with each axis that has varied rounded up, or None if there is nothing to round."""
        first = self._seen.setdefault(shape.kind, shape)
        tensors = trees.tensors_in(batch)
        if (
            first == shape
            or len(tensors) != len(shape.sizes)
            or any(t.layout != torch.strided for t in tensors)
        ):
            return None
        earlier = iter(first.sizes)

        def stretch(tensor: Tensor) -> Tensor:
            for axis, (size, before) in enumerate(zip(tensor.shape, next(earlier), strict=True)):
                if size and size != before:
                    rounded = math.ceil(_GROWTH ** math.ceil(math.log(size, _GROWTH)))
                    tensor = resized(tensor, axis, min(rounded, before) if size < before else rounded)
            return tensor

        return trees.map_tensors(stretch, batch)


def grown(batch: Any, shape: Shape) -> Any:
    """For tracing only: the batch at another rank's sizes. Itself if it has those, or cannot grow."""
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
