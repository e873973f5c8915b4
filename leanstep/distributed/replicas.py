"""Every rank has the whole model, and gradients are added up in place after the last backward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.backends.backend import size_of
from leanstep.core import tracer
from leanstep.distributed.group import Group
from leanstep.distributed.shards import Shards, own_rows_only
from leanstep.runtime.hooks import Hooks
from leanstep.runtime.reducer import clip_by_norm, weighted_backward

T = TypeVar("T")
_NONE, _DENSE, _SPARSE = range(3)


class Layout(Protocol):
    """Holds what outlasts a step in a real job."""

    def arrange(self, ranks: "Replicas") -> None: ...

    def buckets(self, parameters: Sequence[Tensor]) -> Any: ...


class Replicas:
    """A `Reducer`. Until a job connects it, it is simulated, or runs on its own to be verified."""

    reduces_each_pass = False

    def __init__(self, hooks: Hooks, group: Group, *, shares_buffers: bool) -> None:
        self.hooks, self.group, self.count, self.shares_buffers = hooks, group, group.count, shares_buffers
        self.layout: Layout | None = None
        self.split_state: list[Tensor] = []  # parameters whose optimizer state is held by rows

    def arrange(self) -> None:
        if self.layout is not None:
            self.layout.arrange(self)
        elif tracer.simulated():
            Shards(self.hooks.optimizer, self.group).arrange([], self.split_state, self.hooks.backend)

    def in_use(self, weights: set[Tensor]) -> set[Tensor]:
        return weights

    def around_pass(self) -> AbstractContextManager[None]:
        return nullcontext()

    def forward(self, run: Callable[[], T]) -> T:
        return run()

    def gather(self, topic: str, value: T) -> list[T]:
        return self.group.gather(topic, value)

    def share(self, *, weighted: bool) -> float:
        return 0.0 if self.group.idle else 1.0 if weighted else 1 / self.group.working

    def backward(self, loss: Tensor, weight: float, *, last: bool) -> None:
        weighted_backward(loss, weight)

    def clip(self, parameters: Sequence[Tensor], max_norm: float) -> Tensor:
        return clip_by_norm(parameters, max_norm)

    def around_update(self) -> AbstractContextManager[None]:
        return own_rows_only(self.group, self.split_state) if self.split_state else nullcontext()

    def end_step(self) -> None:
        pass

    def reduce(self, parameters: Sequence[Tensor], loss: Tensor) -> Tensor:
        loss = loss.clone()
        self._add_up([p for p in parameters if p.requires_grad], loss)
        return loss

    def _add_up(self, parameters: list[Tensor], loss: Tensor) -> None:
        group, kinds = self.group, bytes(map(_kind, parameters))
        everyone = group.gather("the gradients' sum", kinds)
        dense, sparse = [loss], []
        for parameter, found in zip(parameters, zip(*everyone, strict=True), strict=True):
            if _DENSE in found:
                if _kind(parameter) != _DENSE:
                    zeros = tracer.label(torch.zeros_like(parameter), "gradients")
                    parameter.grad = zeros if parameter.grad is None else zeros.add_(parameter.grad)
                dense.append(_in_memory_order(parameter))
            elif _SPARSE in found:  # where no rank has one it stays None, and the optimizer skips it
                sparse.append(parameter)
        buffers = [b.data for b in self.hooks.model.buffers()] if self.shares_buffers else []
        room = self.hooks.update.slice_bytes // 2
        sums, copies = list(_packs(dense, room)), list(_packs(buffers, room))
        largest = max((sum(map(size_of, pack)) for pack in sums + copies if len(pack) > 1), default=0)
        bucket = tracer.label(torch.empty(largest, dtype=torch.uint8, device=loss.device), "workspaces")
        group.meet("the gradients' sum")  # all that needs memory has it by now
        for packs, collective in ((sums, group.add_up), (copies, group.copy_from_main)):
            for pack in packs:
                _through(bucket, pack, collective)
        for parameter in [] if tracer.simulated() else sparse:
            own = None if parameter.grad is None else parameter.grad.cpu()  # NCCL has no sparse sum
            first, *rest = (part for part in group.gather("a sparse gradient", own) if part is not None)
            parameter.grad = sum(rest, first).to(parameter.device)


def replicas_of(hooks: Hooks) -> Replicas:
    assert isinstance(hooks.reducer, Replicas)
    return hooks.reducer


def _kind(parameter: Tensor) -> int:
    return _NONE if parameter.grad is None else _SPARSE if parameter.grad.is_sparse else _DENSE


def _in_memory_order(parameter: Tensor) -> Tensor:
    """The gradient as one contiguous run, in an order that is the same on every rank."""
    gradient = parameter.grad
    assert gradient is not None
    if gradient.is_contiguous() and parameter.is_contiguous():
        return gradient
    if gradient.stride() != parameter.stride():
        gradient = parameter.grad = torch.empty_like(parameter).copy_(gradient)
    return gradient.as_strided((gradient.numel(),), (1,))


def _packs(tensors: Sequence[Tensor], room: int) -> Iterator[list[Tensor]]:
    """Small tensors travel together, and large ones alone."""
    for kind in _torch.by_kind([t for t in tensors if t.layout == torch.strided and t.numel()]):
        pack: list[Tensor] = []
        for tensor in kind:
            if size_of(tensor) > room // 2 or not tensor.is_contiguous():
                yield [tensor]
                continue
            if sum(map(size_of, pack)) + size_of(tensor) > room:
                yield pack
                pack = []
            pack.append(tensor)
        if pack:
            yield pack


def _through(bucket: Tensor, pack: list[Tensor], collective: Callable[[Tensor], None]) -> None:
    if len(pack) == 1:
        collective(pack[0])
        return
    flat = bucket[: sum(map(size_of, pack))].view(pack[0].dtype)
    parts, originals = flat.split([t.numel() for t in pack]), [t.view(-1) for t in pack]
    _torch.copy_all(parts, originals)
    collective(flat)
    _torch.copy_all(originals, parts)
