"""What FSDP2 allocates and frees, and when, for a step that runs without data or other processes.

FSDP2 itself cannot run there: it needs a process group, and it resizes storages behind the dispatcher's back.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from leanstep import _torch
from leanstep.backends.backend import Event, size_of
from leanstep.core import tracer, trees
from leanstep.core.faults import PlanViolation
from leanstep.core.resources import Resource
from leanstep.core.trace import Category
from leanstep.distributed.shards import Shards
from leanstep.distributed.units import ShardedRanks, Unit, homes_of, install

T = TypeVar("T")
_HOOK_SECONDS = 3e-4  # of Python, each time that a unit is gathered or reduced


class StandIn:
    def __init__(self, ranks: ShardedRanks) -> None:
        self._hooks, self._group, self._backend = ranks.hooks, ranks.group, ranks.hooks.backend
        self._root, *self._blocks = self._units = list(ranks.units)
        self._homes = homes_of(self._hooks.model, list(ranks.sharded))
        # The model computes with these. They take no memory: `_held` stands for it while they are gathered.
        self._wholes = {p: nn.Parameter(p.data, p.requires_grad) for p in ranks.sharded}
        Shards(self._hooks.optimizer, self._group).arrange(list(ranks.sharded), [], self._backend)
        self._held: dict[Unit, list[Tensor]] = {}
        self._arriving: dict[Unit, tuple[Tensor | None, Event]] = {}
        self._last_gather: Tensor | None = None  # each buffer outlives the start of the next collective
        self._last_scatter: Tensor | None = None
        self._copied: Event = None
        self._scattered: Event = None
        self._order: list[Unit] = []
        self._in_backward: set[Unit] = set()
        self._gradients: list[Tensor] = []

    def gathered(self, parameter: Tensor) -> Tensor:
        return self._wholes[parameter]

    @contextmanager
    def micro_batch(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(install, self._homes, lambda parameter: parameter)
            install(self._homes, self.gathered)
            for unit in self._blocks:
                assert unit.module is not None
                before = partial(self._before_forward, unit)
                stack.enter_context(
                    unit.module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
                )
                stack.enter_context(unit.module.register_forward_hook(partial(self._after_forward, unit)))
            yield

    def around(self, forward: Callable[[], T]) -> T:
        self._order = []
        self._gather(self._root, forward=True)
        result = forward()
        self._last_gather = None
        return result

    def backward(self, loss: Tensor, *, counts: bool) -> None:
        self._in_backward.add(self._root)
        if self._order:
            self._request(self._order[-1])
        loss.backward()
        for unit in self._units:
            self._scatter(unit)
        self._backend.wait(self._scattered)
        self._arriving, self._last_gather, self._last_scatter = {}, None, None

    def end_step(self) -> None:
        self._held, self._gradients = {}, []

    def _empty(self, size: int, category: Category) -> Tensor:
        return tracer.label(torch.empty(size, dtype=torch.uint8), category)

    def _padded(self, parameter: Tensor) -> int:
        return size_of(parameter) * self._group.count

    def _collective(self, size: int, after: Event) -> Event:
        tracer.note("host", _HOOK_SECONDS)
        tracer.note("busy", 2 * size / self._backend.hardware.memory_bandwidth)  # the copy into or out of it
        with (
            self._backend.stream("collectives", after=after)
            if self._backend.hardware.is_cuda
            else nullcontext()
        ):
            tracer.note("busy", self._group.seconds(size))
            return self._backend.record_event()

    def _request(self, unit: Unit) -> None:
        if unit not in self._held and unit not in self._arriving:
            size = sum(map(self._padded, unit.weights)) if self._group.count > 1 else 0
            self._arriving[unit] = self._empty(size, "workspaces"), self._collective(size, self._copied)

    def _gather(self, unit: Unit, *, forward: bool) -> None:
        if unit in self._held:
            return
        self._request(unit)
        buffer, arrived = self._arriving.pop(unit)
        self._backend.wait(arrived)
        if forward:
            self._last_gather = buffer
        self._held[unit] = [self._empty(self._padded(weight), "parameters") for weight in unit.weights]
        self._copied = self._backend.record_event()

    def _before_forward(self, unit: Unit, _: nn.Module, args: Any, kwargs: Any) -> Any:
        self._gather(unit, forward=unit not in self._in_backward)
        inputs = [tensor for tensor in _tensors((args, kwargs)) if tensor.requires_grad]
        if unit in self._in_backward or not inputs or not torch.is_grad_enabled():
            return None
        marked = dict(zip(inputs, _WhenReached.apply(partial(self._scatter, unit), *inputs), strict=True))
        return trees.map_leaves(
            lambda _, leaf: marked.get(leaf, leaf) if isinstance(leaf, Tensor) else leaf, (args, kwargs)
        )

    def _after_forward(self, unit: Unit, _: nn.Module, __: Any, output: Any) -> None:
        if _torch.in_backward():
            return
        del self._held[unit]
        earlier = self._order[-1] if self._order else None
        self._order.append(unit)
        for tensor in _tensors(output):
            if tensor.requires_grad:
                tensor.register_hook(partial(self._before_backward, unit, earlier))

    def _before_backward(self, unit: Unit, earlier: Unit | None, _: Tensor) -> None:
        if not self._hooks.progress.own_backward:
            raise PlanViolation(
                Resource.REDUCTION, "loss_fn takes a gradient of its own, which FSDP2 mistakes for backward"
            )
        if unit not in self._in_backward:
            self._in_backward.add(unit)
            self._gather(unit, forward=False)
            if earlier is not None:
                self._request(earlier)

    def _scatter(self, unit: Unit) -> None:
        trained = [weight for weight in unit.weights if self._wholes[weight].grad is not None]
        if trained and unit not in self._in_backward:
            raise PlanViolation(
                Resource.REDUCTION, f"backward reaches {unit.name} other than through its output as returned"
            )
        self._in_backward.discard(unit)
        if self._held.pop(unit, None) is not None:
            self._last_scatter = None
        if not trained:
            return
        size = sum(map(self._padded, trained))
        self._last_scatter = self._empty(size, "workspaces")
        for weight in trained:
            self._wholes[weight].grad = None
        rows = self._empty(size // self._group.count, "gradients")
        self._backend.wait(self._scattered)
        self._scattered = self._collective(size, self._backend.record_event())
        for weight, part in zip(trained, rows.split(list(map(size_of, trained))), strict=True):
            if weight.grad is None:
                weight.grad = part.view(weight.dtype).view(weight.shape)
                self._gradients.append(rows)


def _tensors(tree: Any) -> list[Tensor]:
    return list(dict.fromkeys(leaf for leaf in trees.leaves(tree).values() if isinstance(leaf, Tensor)))


class _WhenReached(torch.autograd.Function):
    """Calls back once the gradients of all these tensors are complete."""

    @staticmethod
    def forward(ctx: Any, callback: Callable[[], None], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.callback = callback
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.callback()
        return None, *gradients
