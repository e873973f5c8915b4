"""Copies a tensor just before it is first written to, where copying all beforehand would cost too much."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.core.trees import flat_tensors
from leanstep.runtime.snapshot import Snapshot

_PAST_AUTOGRAD = frozenset({"data", "no_grad", "detach", "inference_mode", "set_grad_enabled"})


def at_risk(snapshot: Snapshot) -> list[Tensor]:
    """The tensors that are not in the snapshot, and that the user's code has the syntax to write to."""
    reach = snapshot.scope.reach
    if not reach.writes:
        return []
    trained = () if _PAST_AUTOGRAD.isdisjoint(reach.names) or not reach.has_weights else reach.weights
    return [t for t in (*snapshot.watched, *trained) if t.layout == torch.strided and _torch.is_plain(t)]


def written_unseen(snapshot: Snapshot) -> list[Tensor]:
    """The large buffers that the user's code may write to through `.data`, past their version counters."""
    reach = snapshot.scope.reach
    return [tensor for tensor in at_risk(snapshot) if tensor in reach.held] if "data" in reach.names else []


@contextmanager
def copied_on_write(
    tensors: Sequence[Tensor], snapshots: Callable[[Tensor], Iterable[Snapshot]]
) -> Iterator[None]:
    """Whichever of the tensors changes inside joins its `snapshots`, with the values that it had."""
    before = [tensor.data for tensor in tensors]
    with _Writes(tensors, snapshots):
        yield
    for tensor, values in zip(tensors, before, strict=True):
        if tensor.data_ptr() != values.data_ptr():  # `tensor.data = other` runs no operator
            for snapshot in snapshots(tensor):
                snapshot.keep(tensor, values.clone())


class _Writes(_torch.TorchDispatchMode):
    def __init__(self, tensors: Sequence[Tensor], snapshots: Callable[[Tensor], Iterable[Snapshot]]) -> None:
        super().__init__()
        self._snapshots = snapshots
        self._by_storage: dict[Any, list[Tensor]] = {}
        for tensor in tensors:
            self._by_storage.setdefault(tensor.untyped_storage(), []).append(tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for written in flat_tensors(*_torch.written_arguments(op, args, kwargs or {})):
            if written.layout == torch.strided and _torch.is_plain(written):
                for tensor in self._by_storage.get(written.untyped_storage(), ()):
                    for snapshot in self._snapshots(tensor):
                        snapshot.keep(tensor)
        return op(*args, **(kwargs or {}))
