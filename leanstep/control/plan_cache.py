"""Plans by batch shape, so that varying lengths neither replan on every step nor slow the short ones."""

import math
import zlib
from collections import Counter
from collections.abc import Callable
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
_NEAR, _FAR = 1.4, 4  # ratios of volume
_PATIENCE = 3  # from the fourth plan on, each waits for this many times more steps than the last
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
        topic = "a training step" if self.trains else "an evaluation step"
        everyone = job.gather(topic, self.sizes)
        if len(everyone) == 1:
            return self
        kinds = tuple(job.gather(topic, zlib.crc32(repr(self.kind[1:]).encode())))
        if len(set(kinds)) > 1:
            return Shape((self.kind[0], kinds), sum(everyone, ()))
        tensors = zip(*everyone, strict=True)
        return Shape(self.kind, tuple(tuple(map(max, zip(*sizes, strict=True))) for sizes in tensors))

    @property
    def trains(self) -> bool:
        return bool(self.kind[0][0])

    @property
    def volume(self) -> int:
        return max(1, sum(map(math.prod, self.sizes)))

    def combined(self, other: "Shape", combine: Callable[[int, int], int]) -> "Shape":
        pairs = zip(self.sizes, other.sizes, strict=False)
        return Shape(self.kind, tuple(tuple(map(combine, mine, theirs)) for mine, theirs in pairs))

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
    """One plan holds every size seen so far. Smaller sizes get plans of their own if they keep coming."""

    def __init__(self) -> None:
        self._entries: list[CachedPlan] = []
        self._largest: dict[Any, Shape] = {}  # by kind: each axis's largest size, with room to grow
        self._made: Counter[Any] = Counter()
        self._waits: Counter[Shape] = Counter()  # steps run under a plan for much larger batches

    def find(self, shape: Shape) -> CachedPlan | None:
        holding = (entry for entry in self._entries if entry.shape.holds(shape))
        entry = min(holding, key=lambda entry: entry.shape.volume, default=None)
        if entry is None or not entry.costs_time or entry.shape.volume <= shape.volume * _NEAR:
            return entry
        rounded = self._rounded(shape)
        if entry.shape.volume <= rounded.volume * _GROWTH:
            return entry
        self._waits[rounded] += 1
        return entry if self._waits[rounded] < _PATIENCE ** (self._made[shape.kind] - 3) else None

    def __contains__(self, entry: CachedPlan) -> bool:
        return any(entry is other for other in self._entries)

    def add(self, entry: CachedPlan) -> None:
        self._entries = [other for other in self._entries if other.shape != entry.shape] + [entry]
        self._made[entry.shape.kind] += 1

    def clear(self) -> None:
        self._entries.clear()

    def headroom(self, shape: Shape) -> list[Shape]:
        """Larger shapes that are worth planning for in its place, the largest first."""
        before = self._largest.setdefault(shape.kind, shape)
        if list(map(len, before.sizes)) != list(map(len, shape.sizes)):
            return []
        largest = self._largest[shape.kind] = shape.combined(
            before, lambda size, most: most if size <= most else _round_up(size)
        )
        is_held = any(entry.shape.holds(shape) for entry in self._entries)
        # Where long batches have few rows, the largest of both would be far from any real batch.
        is_likely = largest.volume <= _FAR * max([shape.volume, *(e.shape.volume for e in self._entries)])
        wanted = [largest] * (is_likely and not is_held) + [self._rounded(shape)]
        return [other for other in dict.fromkeys(wanted) if other != shape]

    def _rounded(self, shape: Shape) -> Shape:
        largest = self._largest.get(shape.kind, shape)
        return shape.combined(largest, lambda size, most: max(size, min(_round_up(size), most)))


def _round_up(size: int) -> int:
    return size and math.ceil(_GROWTH ** math.ceil(math.log(size, _GROWTH)))


def grown(batch: Any, shape: Shape) -> Any:
    """For tracing only: the batch at larger sizes. Itself if it has those, or cannot grow."""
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
