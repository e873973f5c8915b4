"""A real job. Its ranks confer on the host before each collective, so a failure leaves none waiting."""

import atexit
import os
import pickle
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from leanstep.core.errors import RankError, StateError, UsageError
from leanstep.core.faults import PlanViolation, is_out_of_memory
from leanstep.core.hardware import Hardware
from leanstep.core.resources import Resource
from leanstep.distributed.group import Group, row_span
from leanstep.distributed.views import lend, lend_bytes, wait_for_returns

T = TypeVar("T")
TIMEOUT_VARIABLE = "LEANSTEP_RANK_TIMEOUT"
_DEFAULT_TIMEOUT = 900.0  # seconds: one rank may be planning, or writing a large state
_SLOT = 256  # bytes of a message that go in the first round, which is nearly always all of it
_LENGTH = struct.Struct("<q")
_FAILED = "a failure"
_RESUME = "Start the job again from the last saved state."


@dataclass(frozen=True)
class RankFault:
    """What went wrong on one rank, in words: an exception would keep tensors alive."""

    rank: int
    text: str
    out_of_memory: bool = False
    strategy: str | Resource = ""  # whose assumption broke
    state_error: str = ""  # the message, if saving or loading failed

    @property
    def can_replan(self) -> bool:
        return self.out_of_memory or bool(self.strategy)


def _timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE, str(_DEFAULT_TIMEOUT))
    with suppress(ValueError):
        if 0 < float(text) < 1e9:
            return float(text)
    raise UsageError(f"{TIMEOUT_VARIABLE} is {text!r}. Give a positive number of seconds.")


@cache
def _host_group(world: Any, seconds: float) -> Any:
    """One for all the trainers of a process. Host memory is there even when the device's has run out."""
    if dist.get_backend() == "fake":
        return None
    atexit.register(wait_for_returns)
    return dist.new_group(backend="gloo", timeout=timedelta(seconds=seconds))


class ProcessGroup(Group):
    def __init__(self, hardware: Hardware, where: torch.device) -> None:
        super().__init__(dist.get_world_size(), hardware)
        self.rank, self.where, self.timeout = dist.get_rank(), where, _timeout()
        self.faults: list[RankFault] = []  # of the latest `together`
        self.host_group = _host_group(dist.group.WORLD, self.timeout)
        self.device_group: Any = (
            dist.group.WORLD if where.type == "cuda" else self.host_group or dist.group.WORLD
        )
        self._has_gloo = where.type != "cuda" or dist.get_backend() == "gloo"
        self._broken = ""

    def gather(self, topic: str, value: T) -> list[T]:
        messages = self._exchange(topic, value)
        if self.faults:
            first = self.faults[0]
            raise RankError(f"Rank {first.rank} failed, so every rank stops: {first.text}")
        for rank, (other, _) in enumerate(messages):
            if other != messages[0][0]:
                self._broken = (
                    f"The ranks have gone different ways: rank 0 is at {messages[0][0]}, and rank {rank} at "
                    f"{other}. Every rank must make the same calls with as many batches, and under fsdp "
                    "must use the same weights in each step."
                )
                raise RankError(self._broken)
        return [found for _, found in messages]

    @contextmanager
    def together(self, topic: str) -> Iterator[None]:
        """If the inside raises on one rank, it raises on all. These do not nest."""
        self.faults = []
        try:
            yield
            self.meet(f"the end of {topic}")
        except Exception as error:
            if not self.faults and not self._broken:
                strategy = error.strategy if isinstance(error, PlanViolation) else ""
                text = str(error) if strategy else f"{type(error).__name__}: {error}"
                state_error = str(error) if isinstance(error, StateError) else ""
                self._exchange(
                    _FAILED, RankFault(self.rank, text, is_out_of_memory(error), strategy, state_error)
                )
            raise

    def _exchange(self, topic: str, value: Any) -> list[tuple[str, Any]]:
        if self._broken:
            raise RankError(self._broken)
        own = pickle.dumps((topic, value))
        own = _LENGTH.pack(len(own)) + own
        slots = self._gather_bytes(own, _SLOT)
        longest = _LENGTH.size + max(_LENGTH.unpack_from(slot)[0] for slot in slots)
        if longest > _SLOT:
            slots = self._gather_bytes(own, longest)
        messages = [pickle.loads(slot[_LENGTH.size :]) for slot in slots]
        self.faults = [fault for other, fault in messages if other == _FAILED]
        return messages

    def _gather_bytes(self, own: bytes, size: int) -> list[bytearray]:
        slots = bytearray(own[:size].ljust(size, b"\0") * (self.count + 1))
        if self.host_group is not None:
            sent, *received = lend_bytes(slots).split(size)
            with self.guarded():
                dist.all_gather(received, sent, group=self.host_group)
        return [slots[start : start + size] for start in range(size, len(slots), size)]

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Around a collective. One that fails leaves the ranks out of step for good."""
        started = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            # gloo words a timeout in several ways, some of them like a closed socket.
            silent = time.monotonic() - started >= self.timeout or "timed out" in str(error).lower()
            self._broken = (
                f"Another rank has not answered for {self.timeout:g} s. {_RESUME} "
                f"If it was only busy, raise {TIMEOUT_VARIABLE}."
                if silent
                else f"Another rank has exited or been killed, or the link to it is down. {_RESUME}"
            )
            raise RankError(self._broken) from error

    def _group_for(self, tensor: Tensor) -> Any:
        return self.device_group if tensor.is_cuda else self.host_group or self.device_group

    def add_up(self, tensor: Tensor) -> None:
        with self.guarded():
            dist.all_reduce(lend(tensor), group=self._group_for(tensor))

    def join_rows(self, whole: Tensor) -> None:
        with self.guarded():
            if whole.is_cuda and not self._has_gloo and len(whole) % self.count == 0:
                gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
                gather(whole, self.own_rows(whole), group=self.device_group)
                return
            # Parts may be unequal, and gloo's own gather would make a second copy of the whole.
            for rank in range(self.count):
                part = whole.narrow(0, *row_span(len(whole), self.count, rank))
                if part.numel():
                    dist.broadcast(lend(part), src=rank, group=self._group_for(whole))

    def add_up_rows(self, own: Tensor, whole: Tensor) -> None:
        """Fill `own` with this rank's rows of the sum of every rank's `whole`, which is used up."""
        if self._has_gloo:
            self.add_up(whole)
            own.copy_(self.own_rows(whole))
            return
        with self.guarded():
            scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            scatter(own, whole, group=self.device_group)

    def copy_from_main(self, tensor: Tensor) -> None:
        dense = tensor.contiguous()
        with self.guarded():  # as bytes, since gloo does not know every type
            dist.broadcast(dense.view(-1).view(torch.uint8), src=0, group=self._group_for(tensor))
        if dense is not tensor:
            tensor.copy_(dense)
