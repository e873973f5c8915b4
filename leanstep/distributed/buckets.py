"""torch's DistributedDataParallel, which adds up buckets of gradients while backward goes on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from leanstep import _torch
from leanstep.backends.backend import size_of
from leanstep.core import tracer
from leanstep.distributed.process_group import ProcessGroup
from leanstep.distributed.replicas import Replicas
from leanstep.units import MIB

BUCKET_BYTES = 25 * MIB


class Buckets:
    """Their memory alone, for a simulation."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.places: dict[Tensor, Tensor] = {}  # where each gradient lives
        for kind in _torch.by_kind(parameters):
            start = size = 0
            for stop, parameter in enumerate(kind, 1):
                size += size_of(parameter)
                if size >= BUCKET_BYTES or stop == len(kind):
                    sizes = [p.numel() for p in kind[start:stop]]
                    bucket = tracer.label(parameter.new_empty(sum(sizes)), "gradients")
                    _note_places(self.places, kind[start:stop], bucket.split(sizes))
                    start, size = stop, 0

    def last_backward(self, loss: Tensor | None) -> None:
        if loss is not None:
            loss.backward()


def _note_places(places: dict[Tensor, Tensor], parameters: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
    for parameter, part in zip(parameters, parts, strict=True):
        strides = torch.empty_like(parameter, device="meta").stride()
        places[parameter] = part.as_strided(parameter.shape, strides)


class _Carrier(nn.Module):
    """DDP arms itself only through its own forward. This one is given the finished loss.

    So loss_fn may call any method of the model, and earlier micro-batches send nothing.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        # `anchor` always gets a gradient, which starts DDP on a rank that has no loss.
        # `spare` never does, so DDP does not warn that its search for unused weights found none.
        self.anchor, self.spare = (nn.Parameter(parameters[0].new_zeros(16)) for _ in range(2))
        self.weights = nn.ParameterList(reversed(parameters))

    def forward(self, loss: Tensor | None) -> Tensor:
        return self.anchor.sum() if loss is None else loss + self.anchor.sum()


def _send(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    job, places, known, works = state
    if bucket.index() not in known:
        known.add(bucket.index())
        _note_places(places, bucket.parameters(), bucket.gradients())
    job.meet(f"bucket {bucket.index()} of the gradients")
    # A sum, and not DDP's mean: the losses carry their weights already.
    buffer = bucket.buffer()

    def summed(done: Any) -> Tensor:
        done.value()  # raises if the collective failed
        return buffer

    works.append(dist.all_reduce(buffer, group=job.device_group, async_op=True))
    return works[-1].get_future().then(summed)


class TorchBuckets(Buckets):
    def __init__(self, parameters: Sequence[Tensor], job: ProcessGroup) -> None:
        self.places, self._carrier, self._job = {}, _Carrier(parameters), job
        self._ddp = nn.parallel.DistributedDataParallel(
            self._carrier,
            process_group=job.device_group,
            bucket_cap_mb=BUCKET_BYTES // MIB,
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
            init_sync=False,
        )
        self._works: list[Any] = []
        self._ddp.register_comm_hook((job, self.places, set(), self._works), _send)
        self.last_backward(None)  # shows where each gradient's place is

    def last_backward(self, loss: Tensor | None) -> None:
        try:
            with torch.enable_grad():
                self._ddp(loss).backward()
        finally:
            while self._works:  # until it is waited for, NCCL keeps a bucket alive
                with self._job.guarded():
                    self._works.pop().wait()


class BucketedReplicas(Replicas):
    def __init__(self, plain: Replicas, order: Sequence[Tensor]) -> None:
        """`order` is that in which the gradients are complete."""
        super().__init__(plain.hooks, plain.group, shares_buffers=plain.shares_buffers)
        self.bucketed = list(order)
        self._buckets: Buckets | None = None
        self._sent: Any = None
        self.hooks.around_step.append(self._collecting)

    def arrange(self) -> None:
        super().arrange()
        self._buckets = None

    @contextmanager
    def _collecting(self) -> Iterator[None]:
        """Gradients move into their buckets at once, or earlier micro-batches would keep a second copy."""
        if self.layout is not None:
            self._buckets = self.layout.buckets(self.bucketed)
        elif tracer.simulated() and self._buckets is None:
            self._buckets = Buckets(self.bucketed)
        moved = self.bucketed if self._buckets else []
        hooks = [parameter.register_post_accumulate_grad_hook(self._collect) for parameter in moved]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
            if self.layout is not None:
                self._buckets = None

    def _collect(self, parameter: Tensor) -> None:
        assert self._buckets is not None
        place, backend = self._buckets.places[parameter], self.hooks.backend
        if parameter.grad is not None and parameter.grad.data_ptr() != place.data_ptr():
            parameter.grad = place.copy_(parameter.grad).detach()
        if tracer.simulated() and self.hooks.progress.final_backward:
            with backend.stream("collectives", after=backend.record_event()):
                tracer.note("busy", 2 * (self.group.seconds(size_of(place)) - self.group.seconds(0)))
                self._sent = backend.record_event()

    def backward(self, loss: Tensor, weight: float, *, last: bool) -> None:
        if not last or self._buckets is None:
            super().backward(loss, weight, last=last)
            return
        self._buckets.last_backward(loss * weight if weight else None)
        if tracer.simulated():
            self.hooks.backend.wait(self._sent)

    def reduce(self, parameters: Sequence[Tensor], loss: Tensor) -> Tensor:
        done = set(self.bucketed)
        return super().reduce([p for p in parameters if p not in done], loss)
