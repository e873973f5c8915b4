"""A model whose weights are sharded, and gathered one unit at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
from torch import Tensor, nn

from leanstep import _torch
from leanstep.core import tracer
from leanstep.core.faults import PlanViolation
from leanstep.core.resources import Resource
from leanstep.distributed.replicas import Replicas
from leanstep.runtime.reducer import scale_to_norm, total_norm

T = TypeVar("T")
Home = tuple[dict[str, Tensor], str]  # a module's table of parameters, and a name in it


@dataclass(frozen=True, eq=False)
class Unit:
    """Weights that are gathered together. The root's stay gathered for the whole pass."""

    name: str
    module: nn.Module | None  # None is the root
    weights: tuple[Tensor, ...]


class Gatherer(Protocol):
    """FSDP2, or its stand-in in a simulation."""

    def micro_batch(self) -> AbstractContextManager[None]: ...

    def around(self, forward: Callable[[], T]) -> T: ...

    def gathered(self, parameter: Tensor) -> Tensor: ...

    def backward(self, loss: Tensor, *, counts: bool) -> None:
        """Afterwards each of the user's parameters holds the gradient of its rows."""

    def end_step(self) -> None: ...


def homes_of(model: nn.Module, weights: Sequence[Tensor]) -> dict[Tensor, list[Home]]:
    homes: dict[Tensor, list[Home]] = {weight: [] for weight in weights}
    for module in model.modules():
        table = _torch.own_parameters(module)
        for name, parameter in table.items():
            if parameter in homes:
                homes[parameter].append((table, name))
    return homes


def install(homes: dict[Tensor, list[Home]], replacement: Callable[[Tensor], Tensor]) -> None:
    for weight, places in homes.items():
        new = replacement(weight)
        for table, name in places:
            table[name] = new


class ShardedRanks(Replicas):
    reduces_each_pass = True  # or every rank would keep whole gradients

    def __init__(
        self, plain: Replicas, units: Sequence[Unit], stand_in: Callable[["ShardedRanks"], Gatherer]
    ) -> None:
        """The root comes first among `units`. Parameters in none of them stay whole on every rank."""
        super().__init__(plain.hooks, plain.group, shares_buffers=plain.shares_buffers)
        self.units, self._stand_in = units, stand_in
        self.sharded = dict.fromkeys(weight for unit in units for weight in unit.weights)
        self.gatherer: Gatherer | None = None

    def arrange(self) -> None:
        if self.layout is not None:
            self.layout.arrange(self)
        else:
            self.gatherer = self._stand_in(self) if tracer.simulated() else None

    def in_use(self, weights: set[Tensor]) -> set[Tensor]:
        if self.gatherer is None:
            return weights
        root = weights.intersection(self.units[0].weights)
        return weights.difference(self.sharded) | set(map(self.gatherer.gathered, root))

    def around_pass(self) -> AbstractContextManager[None]:
        return nullcontext() if self.gatherer is None else self.gatherer.micro_batch()

    def forward(self, run: Callable[[], T]) -> T:
        return run() if self.gatherer is None else self.gatherer.around(run)

    def end_step(self) -> None:
        if self.gatherer is not None:
            self.gatherer.end_step()

    def backward(self, loss: Tensor, weight: float, *, last: bool) -> None:
        if self.gatherer is None:
            super().backward(loss, weight, last=last)
            return
        # A micro-batch that counts for nothing must still take part in the collectives.
        whole = [] if weight else [p for p in self.hooks.parameters if p not in self.sharded]
        with _gradients_kept(whole), self._rows_guarded():
            self.gatherer.backward(loss * weight, counts=bool(weight))

    @contextmanager
    def _rows_guarded(self) -> Iterator[None]:
        def refuse(_: Tensor) -> None:
            raise PlanViolation(
                Resource.REDUCTION,
                "the loss holds a weight by a reference of its own, and would see only this rank's rows",
            )

        hooks = [parameter.register_hook(refuse) for parameter in self.sharded if parameter.requires_grad]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def reduce(self, parameters: Sequence[Tensor], loss: Tensor) -> Tensor:
        return super().reduce([p for p in parameters if p not in self.sharded], loss)

    def clip(self, parameters: Sequence[Tensor], max_norm: float) -> Tensor:
        gradients = {p: p.grad for p in parameters if p.grad is not None}

        def squared(sharded: bool) -> Tensor:
            parts = [g for p, g in gradients.items() if (p in self.sharded) == sharded and g.numel()]
            return total_norm(parts).to(self.hooks.backend.device, torch.float64).square()

        rows, whole = squared(True), squared(False)
        self.group.meet("the gradients' norm")
        self.group.add_up(rows)
        return scale_to_norm(list(gradients.values()), (rows + whole).sqrt().float(), max_norm)


@contextmanager
def _gradients_kept(parameters: Sequence[Tensor]) -> Iterator[None]:
    kept = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in zip(parameters, kept, strict=True):
            parameter.grad = gradient
