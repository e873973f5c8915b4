"""How a real job's weights, gradients and optimizer state lie across its ranks, from one step to the next."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from leanstep.backends.backend import size_of
from leanstep.distributed.buckets import BucketedReplicas, TorchBuckets
from leanstep.distributed.fsdp import FullySharded
from leanstep.distributed.process_group import ProcessGroup
from leanstep.distributed.replicas import Replicas
from leanstep.distributed.shards import HOST, Shards, by_rows
from leanstep.distributed.units import ShardedRanks, Unit
from leanstep.runtime.placement import move_model
from leanstep.runtime.workload import Workload
from leanstep.tracing.fakes import fake_like


class JobLayout:
    def __init__(self, workload: Workload, job: ProcessGroup) -> None:
        self.workload, self.job = workload, job
        self.shards = Shards(workload.optimizer, job)
        self._fsdp: FullySharded | None = None
        self._buckets: tuple[list[int], TorchBuckets] | None = None
        self._trainable: dict[Tensor, bool] = {}  # as last seen
        self._pretending = False
        self.is_arranged = False  # for a plan, and not taken apart since

    def arrange(self, ranks: Replicas) -> None:
        """Every rank calls this at once."""
        sharded = ranks if isinstance(ranks, ShardedRanks) else None
        if not isinstance(ranks, BucketedReplicas):
            self.drop_buckets()
        if sharded is None or self._fsdp is None or _names(self._fsdp.units) != _names(sharded.units):
            self.unwrap()
            self.shards.arrange(
                list(sharded.sharded) if sharded else [], ranks.split_state, ranks.hooks.backend
            )
            if sharded is not None:
                self._wrap(sharded.units)
        if sharded is not None:
            sharded.gatherer = self._fsdp
        self.is_arranged = True

    def reset(self) -> None:
        """DDP and FSDP2 may have been stopped half-way through a pass, so both are made anew."""
        self.drop_buckets()
        with self.unwrapped():
            pass

    def buckets(self, parameters: Sequence[Tensor]) -> TorchBuckets:
        key = list(map(id, parameters))
        if self._buckets is None or self._buckets[0] != key:
            self.drop_buckets()
            self._buckets = key, TorchBuckets(parameters, self.job)
        return self._buckets[1]

    @property
    def bucket_bytes(self) -> int:
        return sum(map(size_of, self._buckets[1].places)) if self._buckets else 0

    def drop_buckets(self) -> None:
        if self._buckets is not None:
            self._buckets = None
            gc.collect()  # DDP's hooks go only when it does

    def _wrap(self, units: Sequence[Unit]) -> None:
        move_model(self.workload.model, self.workload.parameters(), self.job.where)
        self._fsdp = FullySharded(self.workload.model, units, self.shards, self.job)
        self.workload.originals.update({new: old for old, new in self._fsdp.sharded.items()})
        self._trainable = {parameter: parameter.requires_grad for parameter in self._fsdp.sharded}

    def unwrap(self) -> None:
        """The model gets the user's parameters back, each still holding only this rank's rows."""
        self.is_arranged = False
        if self._fsdp is not None:
            self.follow_user()
            self._fsdp.remove()
            self._fsdp = None
            self.workload.originals.clear()
            gc.collect()  # FSDP2's state is full of cycles, and may hold gathered weights

    def follow_user(self) -> None:
        """Under FSDP2 the model's parameters are not the optimizer's, and the user may change either."""
        originals = self.workload.originals
        for sharded, original in originals.items():
            if sharded.requires_grad != original.requires_grad:
                sharded.requires_grad = original.requires_grad = not self._trainable[original]
            self._trainable[original] = original.requires_grad
        for group in self.workload.optimizer.param_groups if originals else ():
            group["params"][:] = [originals.get(parameter, parameter) for parameter in group["params"]]

    @contextmanager
    def unwrapped(self) -> Iterator[None]:
        units = self._fsdp.units if self._fsdp else None
        self.unwrap()
        try:
            yield
        finally:
            if units is not None and self.shards.weights:
                self._wrap(units)

    @contextmanager
    def replaced(self, replace: Any) -> Iterator[None]:
        """For a while, each sharded tensor is `replace(rows, whole shape)`."""
        states = self.workload.optimizer.state
        with self.unwrapped():
            weights = {parameter: parameter.data for parameter in self.shards.weights}
            kept = {parameter: states[parameter] for parameter in self.shards.states if parameter in states}
            try:
                for parameter, rows in weights.items():
                    parameter.data = replace(rows, self.shards.weights[parameter])
                for parameter, state in kept.items():
                    shape = self.shards.states[parameter]
                    states[parameter] = state | {key: replace(state[key], shape) for key in by_rows(state)}
                yield
            finally:
                for parameter, rows in weights.items():
                    parameter.grad, parameter.data = None, rows
                states.update(kept)

    @contextmanager
    def as_whole(self) -> Iterator[None]:
        """For planning: the plain model, with no data where it is sharded. This needs no other rank."""
        if self._pretending:
            yield
            return
        self.drop_buckets()
        self._pretending = True
        try:
            with self.replaced(lambda rows, shape: fake_like(rows.new_empty(shape, device="meta"))):
                yield
        finally:
            self._pretending = False

    @contextmanager
    def whole_weights(self) -> Iterator[None]:
        """Real weights, all on the host. Changes to them are kept. Every rank enters this at once."""
        shapes, parameters = self.shards.weights, self.workload.parameters()
        if not shapes:
            yield
            return
        with self.unwrapped():
            with self.job.together("gathering the model"):
                wholes = {parameter: self.shards.whole(parameter) for parameter in shapes}
            for parameter in shapes:
                parameter.data = wholes.pop(parameter)
            move_model(self.workload.model, parameters, HOST)
            try:
                yield
            finally:
                for parameter in shapes:
                    rows = self.job.own_rows(parameter.data)
                    parameter.data = rows.to(self.job.where, copy=True, memory_format=torch.contiguous_format)

    def make_whole(self, *, with_state: bool = True) -> None:
        self.drop_buckets()
        self.unwrap()
        self.shards.make_whole(states=None if with_state else set())


def _names(units: Sequence[Unit]) -> list[tuple[str, list[int]]]:
    return [(unit.name, list(map(id, unit.weights))) for unit in units]
