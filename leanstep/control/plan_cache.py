"""Plans by batch shape, so that varying lengths neither replan on every step nor slow the short ones."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from leanstep.control.record import Record
from leanstep.core import trees
from leanstep.core.plans import Plan
from leanstep.runtime.attempt import Attempts
from leanstep.strategies.registry import STRATEGIES
from leanstep.tracing.context import resized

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
        return any(kind.role in ("dial", "pivot") and not kind.places_state for kind in kinds)


class PlanCache:
    def __init__(self) -> None:
        self._routes: list[CachedPlan] = []
        self._seen: dict[Any, Shape] = {}  # the first of each kind

    def find(self, shape: Shape) -> CachedPlan | None:
        holding = (route for route in self._routes if route.shape.holds(shape))
        route = min(holding, key=lambda route: route.shape.volume, default=None)
        near = route is not None and route.shape.volume <= shape.volume * _GROWTH**1.5
        return route if route is not None and (near or not route.costs_time) else None

    def add(self, route: CachedPlan) -> None:
        self._routes = [other for other in self._routes if other.shape != route.shape] + [route]

    def clear(self) -> None:
        self._routes.clear()

    def stretched(self, batch: Any, shape: Shape) -> Any:
        """The batch with each axis that has varied rounded up, or None if there is nothing to round."""
        first = self._seen.setdefault(shape.kind, shape)
        tensors = trees.tensors_in(batch)
        if first == shape or len(tensors) > _MOST_TENSORS or any(t.layout != torch.strided for t in tensors):
            return None
        earlier = iter(first.sizes)

        def stretch(tensor: Tensor) -> Tensor:
            for axis, (size, before) in enumerate(zip(tensor.shape, next(earlier), strict=True)):
                if size and size != before:
                    rounded = math.ceil(_GROWTH ** math.ceil(math.log(size, _GROWTH)))
                    tensor = resized(tensor, axis, min(rounded, before) if size < before else rounded)
            return tensor

        return trees.map_tensors(stretch, batch)
