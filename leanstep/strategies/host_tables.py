"""Embeddings and heads that stay on the host. Only the rows that are read, or a tile, visit the device."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from leanstep import _torch
from leanstep.backends.backend import Backend, Event, size_of
from leanstep.core import tracer, trees
from leanstep.runtime.hooks import Hooks
from leanstep.runtime.modes import CallMode
from leanstep.runtime.weak import weakly
from leanstep.strategies.tiling.deferred import with_values

HOST_RATE = 10e9  # bytes of rows that the host gathers, adds or clears in a second
_NEEDS_NO_DATA = {"__get__", "t", "transpose", "size", "dim", "numel", "__len__", "stride", "element_size"}
_PLACE = {"device", "is_cpu", "is_cuda"}


class Gradient(NamedTuple):
    """Where a weight's gradient is summed."""

    total: Tensor
    is_fresh: bool  # it holds nothing yet
    is_returned: bool  # to autograd, since it is not the weight's own

    @property
    def result(self) -> Tensor | None:
        return self.total if self.is_returned else None


def is_plain_lookup(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    special = kwargs.get("max_norm") is not None or kwargs.get("scale_grad_by_freq") or kwargs.get("sparse")
    return func is F.embedding and len(args) == 2 and not special


class HostTables:
    """Serves those of some weights that the plan keeps on the host. Graphs hold it, so it holds no model."""

    def __init__(self, hooks: Hooks, weights: Collection[Tensor]) -> None:
        self.backend, self._update = hooks.backend, hooks.update
        self._weights, self._on_host = set(weights), hooks.placement.weights_on_host
        self._accumulates = weakly(lambda hooks: hooks.progress.own_backward, hooks)
        self._gradients: dict[Tensor, Tensor] = {}  # pinning is slow, so these last from step to step
        self._staging: dict[Tensor, Tensor] = {}

    def holds(self, weight: Tensor) -> bool:
        return weight in self._weights and weight in self._on_host

    def rows_at_once(self, weight: Tensor) -> int:
        return min(len(weight), max(1, self._update.slice_bytes * len(weight) // size_of(weight)))

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Any torch function. One that is no lookup gets the whole table."""
        if not (held := self._weights & self._on_host):
            return func(*args, **kwargs)
        if is_plain_lookup(func, args, kwargs) and args[1] in held:
            return self.lookup(args[1], with_values(args[0]), kwargs.get("padding_idx"))
        with _torch.no_function_modes():
            storages = set(map(_torch.storage_id, held))
            plain = (
                t for t in trees.flat_tensors(*args, *kwargs.values()) if type(t) in (Tensor, nn.Parameter)
            )
            read = {t for t in plain if t.layout is torch.strided and _torch.storage_id(t) in storages}
        name = getattr(func, "__name__", "")
        if read and name == "__get__" and func.__self__.__name__ in _PLACE:  # type: ignore[attr-defined]
            return func(torch.empty(0, device=self.backend.device))
        if read and name not in _NEEDS_NO_DATA:
            args, kwargs = trees.map_tensors(lambda t: self.whole(t) if t in read else t, (args, kwargs))
        return func(*args, **kwargs)

    def whole(self, weight: Tensor) -> Tensor:
        with _torch.no_function_modes():
            return _Whole.apply(weight, self.backend)

    def lookup(self, weight: Tensor, indices: Tensor, padding: int | None) -> Tensor:
        with _torch.no_function_modes():
            return _Lookup.apply(weight, indices, padding, self)

    def gradient(self, weight: Tensor) -> Gradient:
        if not self._accumulates():
            return Gradient(self.backend.host_scratch(weight.shape, weight.dtype), True, True)
        if weight.grad is not None:
            return Gradient(weight.grad, False, False)
        if weight not in self._gradients:
            self._gradients[weight] = tracer.label(self.backend.host_like(weight), "gradients")
        weight.grad = self._gradients[weight]
        return Gradient(self._gradients[weight], True, False)

    def staged(self, weight: Tensor, count: int) -> Iterator[tuple[slice, Tensor]]:
        """Runs of `count` rows, each with pinned memory of its size. Copies to and from that must block."""
        rows = self.rows_at_once(weight)
        if weight not in self._staging:
            self._staging[weight] = tracer.label(self.backend.host_like(weight.detach()[:rows]), "workspaces")
        for start in tracer.alike(range(0, count, rows)):
            staging = self._staging[weight][: min(rows, count - start)]
            tracer.note("host", size_of(staging) / HOST_RATE)
            yield slice(start, start + rows), staging

    def tiles(
        self, weight: Tensor, parts: Sequence[slice], gradient: Gradient | None
    ) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
        """Each run of rows on the device, with its gradient, which goes back. The next comes meanwhile."""
        backend, widest = self.backend, max(part.stop - part.start for part in parts)
        with _torch.no_function_modes():
            weight = weight.detach()
            shape = weight[:widest]
            values = [tracer.label(backend.empty_like(shape), "parameters") for _ in parts[:2]]
            sums = [tracer.label(backend.empty_like(shape), "gradients") for _ in parts[:2] if gradient]
        sent: list[Event] = [None, None]

        def views(index: int) -> list[Tensor]:
            return [
                pair[index % 2][: parts[index].stop - parts[index].start] for pair in (values, sums) if pair
            ]

        def fetch(index: int) -> Event:
            homes = [weight] if gradient is None or gradient.is_fresh else [weight, gradient.total]
            with _torch.no_function_modes(), backend.stream("table up", after=backend.record_event()):
                backend.wait(sent[index % 2])
                for view, home in zip(views(index), homes, strict=False):
                    view.copy_(home[parts[index]], non_blocking=True)
                return backend.record_event()

        arrived = fetch(0)
        try:
            for index in tracer.alike(range(len(parts))):
                backend.wait(arrived)
                if index + 1 < len(parts):
                    arrived = fetch(index + 1)
                tile, total = [*views(index), None][:2]
                assert tile is not None
                yield parts[index], tile, total
                if gradient is not None and total is not None:
                    with backend.stream("table down", after=backend.record_event()):
                        gradient.total[parts[index]].copy_(total, non_blocking=True)
                        sent[index % 2] = backend.record_event()
        finally:
            for event in (arrived, *sent):
                backend.wait(event)
        if gradient is not None and gradient.is_returned:
            backend.block_on(backend.record_event())


class TableCalls(CallMode):
    def __init__(self, tables: HostTables) -> None:
        super().__init__()
        self._tables = tables

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._tables.call(func, args, kwargs or {})


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, backend: Backend) -> Tensor:
        ctx.backend = backend
        return tracer.label(backend.empty_like(weight), "parameters").copy_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.backend.host_scratch(gradient.shape, gradient.dtype).copy_(gradient), None


class _Lookup(torch.autograd.Function):
    """The host gathers the rows. The device sums each row's gradients, as for a table of its own."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, indices: Tensor, padding: int | None, tables: HostTables) -> Tensor:
        backend, count = tables.backend, indices.numel()
        wanted = backend.host_scratch([count], torch.long).copy_(indices.reshape(-1))
        result = torch.empty(*indices.shape, weight.size(1), dtype=weight.dtype, device=backend.device)
        rows = result.view(count, weight.size(1))
        for part, staging in tables.staged(weight, count):
            rows[part].copy_(torch.index_select(weight.detach(), 0, wanted[part], out=staging))
        ctx.weight, ctx.wanted, ctx.padding, ctx.tables = weight, wanted, padding, tables
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        weight, wanted, tables = ctx.weight, ctx.wanted, ctx.tables
        gradient, skipped = tables.gradient(weight), -1
        if gradient.is_fresh:
            tracer.note("host", size_of(weight) / HOST_RATE)
            gradient.total.zero_()
        if tracer.simulated():  # as many distinct rows as there can be
            distinct, places = wanted[: len(weight)], wanted
        else:
            distinct, places = torch.unique(wanted, return_inverse=True)
            if ctx.padding is not None and len(found := (distinct == ctx.padding % len(weight)).nonzero()):
                skipped = int(found)
        places = tables.backend.empty_like(places).copy_(places)
        rows = upstream.reshape(len(places), weight.size(1))
        sums = _torch.aten.embedding_dense_backward(rows, places, len(distinct), skipped, False)
        for part, staging in tables.staged(weight, len(distinct)):
            gradient.total.index_add_(0, distinct[part], staging.copy_(sums[part]))
        return gradient.result, None, None, None
