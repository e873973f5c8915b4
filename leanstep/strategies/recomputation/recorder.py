"""Recompute code that has no blocks: record the forward pass's operators, and replay runs of them.

No Python code runs twice, so hooks, counters and caches need no care. Only writes to memory do.
"""

import math
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from leanstep import _torch
from leanstep.core import tracer
from leanstep.core.faults import PlanViolation
from leanstep.core.trees import flat_tensors
from leanstep.runtime.generators import RandomState, torch_generators
from leanstep.runtime.hooks import Hooks, between_calls
from leanstep.strategies.recomputation.blocks import without_autocast_cache
from leanstep.strategies.recomputation.segments import (
    Diverged,
    Input,
    Link,
    OperatorCall,
    RecordedStorage,
    SavedStorage,
    Segment,
    View,
)

_HOST_SLOWDOWN = 6.0
_LONGEST_GROUP = 100  # its links are followed by recursion
_ALLOCATES = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_FILLS = {"fill_", "zero_", "copy_", "bernoulli_", "uniform_", "normal_", "exponential_", "random_"}
_REBINDS = {"set_", "resize_", "resize_as_"}
_HIDDEN_STATE = {"_cudnn_rnn", "miopen_rnn"}  # their dropout has a generator of its own


class OperatorRecomputation:
    """Gives each micro-batch of a step a recorder of its own."""

    def __init__(self, hooks: Hooks, strategy: str, ratio: float, most_saves: float, *, nested: bool) -> None:
        device = hooks.backend.device
        self._new_recorder = partial(OperatorRecorder, device, strategy, ratio, most_saves, nested=nested)
        self._recorder: OperatorRecorder | None = None
        hooks.around_pass += [without_autocast_cache, self._micro_batch]
        hooks.around_forward.append(self._forward)
        hooks.has_modes = True

    @contextmanager
    def _micro_batch(self) -> Iterator[None]:
        self._recorder = recorder = self._new_recorder()
        try:
            yield
        finally:
            self._recorder = None
            recorder.forget()

    @contextmanager
    def _forward(self) -> Iterator[None]:
        recorder = self._recorder
        if recorder is None or not torch.is_grad_enabled():
            yield
            return
        with (
            tracer.slower_host(_HOST_SLOWDOWN),
            saved_tensors_hooks(recorder.pack, recorder.unpack),
            recorder,
        ):
            yield
        recorder.stop()


class OperatorRecorder(_torch.TorchDispatchMode):
    """A segment ends where it has dropped `ratio` times what is alive, which favours narrow places.

    Since no size or position is named, one setting serves every batch shape and every precision.
    If `nested`, segments form groups. Only a group's inputs are kept, and the others' are made from those.
    """

    def __init__(
        self, where: torch.device, strategy: str, ratio: float, saves: float, *, nested: bool
    ) -> None:
        super().__init__()
        self._where, self._strategy, self._ratio, self._nested = where, strategy, ratio, nested
        self._saves, self._saves_seen = saves, 0  # how many the pass is known to make, or is to drop
        self._saves_left = math.inf if nested else saves
        self._group = 0  # its first segment
        self._segments = [Segment()]
        self._values: MutableMapping[Any, RecordedStorage] = weakref.WeakKeyDictionary()
        self._inputs: MutableMapping[Any, MutableMapping[Any, Input]] = weakref.WeakKeyDictionary()
        self._watchers: list[Any] = []
        self._is_paused = False

    def stop(self) -> None:
        self._end_segment()
        for segment in reversed(self._segments):
            segment.prune()

    def forget(self) -> None:
        """An input can be part of a cycle through the graph, which the collector cannot see."""
        for segment in self._segments:
            segment.entries = []
        self._watchers = []

    def _end_segment(self) -> None:
        done = len(self._segments)
        # Each group is one shorter than the last, for which one more input is kept: the peak stays level.
        to_come = done * (self._saves - self._saves_seen) / max(self._saves_seen, 1)
        if not self._nested or done - self._group >= min(_LONGEST_GROUP, math.sqrt(2 * max(to_come, 2))):
            for segment in reversed(self._segments[self._group :]):
                segment.prune()
            self._group = done
        else:
            self._segments[-1].prune(keeps_live=True)
        self._segments.append(Segment())
        self._watchers = []

    def pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        self._saves_left, self._saves_seen = self._saves_left - 1, self._saves_seen + 1
        with self._paused():
            if link := self._link(tensor):
                return partial(_if_unwritten, link, link.value.writes)
            value = self._open_value(tensor) if self._saves_left >= 0 and not between_calls() else None
            if value is None or value.is_blank:
                self._hand_over(tensor)
                return partial(_unchanged, tensor.detach(), _torch.version(tensor))
        if (cell := value.cell()) is None:
            cell, segment = value.new_cell(), self._segments[-1]
            segment.saved.append(value)
            segment.saved_bytes += value.size
        return partial(self._remade, cell, View(value, tensor), value.writes)

    def unpack(self, fetch: Callable[[], Tensor]) -> Tensor:
        try:
            with self._paused():
                return fetch()
        except Diverged as error:
            raise PlanViolation(self._strategy, str(error)) from None

    def _remade(self, cell: SavedStorage, view: View, writes: int) -> Tensor:
        value = view.value
        if value.writes != writes:
            raise Diverged("a saved tensor was changed in place before backward")
        if cell.tensor is None:
            if value.segment == len(self._segments) - 1:  # for a gradient taken inside the loss
                self._end_segment()
            self._group = len(self._segments) - 1  # what has been replayed cannot be linked to
            self._segments[value.segment].replay()
        assert cell.tensor is not None
        return view.on(cell.tensor)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def _value(self, tensor: Tensor) -> RecordedStorage | None:
        storage = _storage(tensor)
        return None if storage is None else self._values.get(storage)

    def _open_value(self, tensor: Tensor) -> RecordedStorage | None:
        """The tensor's value, if the open segment can make it again."""
        value = self._intact_value(tensor)
        return value if value is not None and value.segment == len(self._segments) - 1 else None

    def _link(self, tensor: Tensor) -> Link | None:
        value = self._intact_value(tensor) if self._nested else None
        if value is None or value.is_blank or not self._group <= value.segment < len(self._segments) - 1:
            return None
        return Link(self._segments[value.segment], View(value, tensor))

    def _intact_value(self, tensor: Tensor) -> RecordedStorage | None:
        if (value := self._value(tensor)) is None:
            return None
        storage = tensor.untyped_storage()
        # NumPy and custom kernels write where no operator shows it. Each leaves one of these signs.
        if _torch.version(tensor) > value.writes or not (tracer.simulated() or storage.resizable()):
            value.writes += _torch.version(tensor) > value.writes
            del self._values[storage]
            return None
        return value if _is_view_of(tensor, value) else None

    def _hand_over(self, tensor: Tensor) -> None:
        """The tensor stays in memory, so it need not be made again."""
        value = self._value(tensor)
        if value is not None and (cell := value.cell()) is not None and _is_view_of(tensor, value):
            cell.tensor = tensor.detach()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused or op.is_view:
            return op(*args, **kwargs)
        tensors = flat_tensors(*args, *kwargs.values())
        written = flat_tensors(*_torch.written_arguments(op, args, kwargs))
        name = _torch.op_name(op)
        if torch.Tag.inplace_view in op.tags and name not in _REBINDS:
            if (value := self._value(args[0])) is not None:
                value.writes += 1  # as torch counts it, though only the layout changes
            return op(*args, **kwargs)
        records = self._records(op, name, tensors, written)
        entry = self._entry(op, args, kwargs, tensors, written) if records else None
        for tensor in written:
            self._before_write(tensor, entry, name)
        known = set(map(_storage, tensors))
        result = op(*args, **kwargs)
        if entry is not None:
            for position, tensor in enumerate(flat_tensors(result)):
                if (storage := _storage(tensor)) not in known and _is_literal(tensor) and storage.nbytes():
                    known.add(storage)
                    entry.makes[position] = self._new_value(tensor, is_blank=name in _ALLOCATES)
            if entry.makes or entry.writes:
                self._segments[-1].entries.append(entry)
        return result

    def _records(self, op: Any, name: str, tensors: list[Tensor], written: list[Tensor]) -> bool:
        """Without gradients we may be inside a custom function, whose kernels do not show."""
        return (
            self._saves_left > 0
            and torch.is_grad_enabled()
            and op.namespace == "aten"
            and name not in _REBINDS
            and name not in _HIDDEN_STATE
            and all(_storage(tensor) is not None for tensor in tensors)
            and (not written or "batch_norm" in name or any(map(self._open_value, written)))
        )

    def _entry(
        self, op: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], written: list[Tensor]
    ) -> OperatorCall:
        segment = self._segments[-1]
        read = sum(value.size for value in set(map(self._open_value, tensors)) if value is not None)
        if not written and segment.saved_bytes > self._ratio * (segment.live_bytes + read) / 2:
            self._end_segment()
        entry = OperatorCall(op, [], {}, None, [], [])
        entry.args = self._noted(args, entry, written)
        entry.kwargs = {key: self._noted(item, entry, written) for key, item in kwargs.items()}
        if torch.Tag.nondeterministic_seeded in op.tags:
            own = [a for a in (*args, *kwargs.values()) if isinstance(a, torch.Generator)]
            entry.random = RandomState(own or torch_generators(self._where))
        return entry

    def _noted(self, argument: Any, entry: OperatorCall, written: list[Tensor]) -> Any:
        if isinstance(argument, list | tuple):
            return [self._noted(item, entry, written) for item in argument]
        if not isinstance(argument, Tensor):
            return argument
        value, is_written = self._open_value(argument), any(argument is tensor for tensor in written)
        if not is_written and (link := self._link(argument)):
            entry.links.append(link)
            return link
        if value is None or (value.is_blank and not is_written):
            return self._keep(argument, alone=is_written)
        entry.reads.append(value)
        if is_written:
            entry.writes.append(value)
        return View(value, argument)

    def _keep(self, tensor: Tensor, *, alone: bool) -> Input:
        """`alone` is for an input that the replay will write to."""
        if tensor.grad_fn is not None:
            tracer.label(tensor, "activations")
        self._hand_over(tensor)
        inputs = self._inputs.setdefault(_storage(tensor), weakref.WeakValueDictionary())
        return inputs.setdefault(object() if alone else (id(tensor), _torch.version(tensor)), Input(tensor))

    def _before_write(self, tensor: Tensor, entry: OperatorCall | None, name: str) -> None:
        if (storage := _storage(tensor)) is None:
            return
        for kept in list(self._inputs.pop(storage, {}).values()):
            kept.preserve()
        if (value := self._values.get(storage)) is not None:
            value.writes += "batch_norm" not in name  # as torch counts them
            if entry is None or value not in entry.writes:
                del self._values[storage]  # off the record, so it can no longer be made again
            elif name in _FILLS and tensor.nbytes == value.size:
                value.is_blank = False

    def _new_value(self, tensor: Tensor, *, is_blank: bool) -> RecordedStorage:
        storage, segment = tensor.untyped_storage(), self._segments[-1]
        value = self._values[storage] = RecordedStorage(
            storage.nbytes(), tensor.dtype, tensor.stride(), len(self._segments) - 1, is_blank
        )

        def released(_: Any) -> None:
            segment.live_bytes -= value.size
            segment.live.discard(value)

        segment.live.add(value)
        segment.live_bytes += value.size
        self._watchers.append(weakref.ref(storage, released))
        return value


def _storage(tensor: Tensor) -> Any:
    """None for sparse and nested tensors, and for subclasses that wrap others."""
    plain = _torch.is_plain(tensor) and tensor.layout == torch.strided and not tensor.is_nested
    return tensor.untyped_storage() if plain else None


def _is_literal(tensor: Tensor) -> bool:
    """Whether its memory and layout say all about it."""
    return _storage(tensor) is not None and not (tensor.is_conj() or tensor.is_neg() or tensor.is_quantized)


def _is_view_of(tensor: Tensor, value: RecordedStorage) -> bool:
    return tensor.dtype == value.dtype and _is_literal(tensor)


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    if _torch.version(tensor) != version:
        raise Diverged("a saved tensor was changed in place before backward")
    return tensor


def _if_unwritten(link: Link, writes: int) -> Tensor:
    if link.value.writes != writes:
        raise Diverged("a saved tensor was changed in place before backward")
    return link.get()
