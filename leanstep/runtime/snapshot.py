"""Take a step's state back to where it was before a forward pass: to recompute a block, or to retry."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from operator import is_, methodcaller
from typing import Any

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.backends.backend import size_of
from leanstep.runtime.generators import RandomState, global_generators
from leanstep.runtime.python_state import Follower, PythonState
from leanstep.runtime.reach import ATOMS, Reach, last_name
from leanstep.units import KIB

# A tensor this small is copied even if no trace saw it change: it may change only on some steps.
ALWAYS_COPIED = 16 * KIB
_MOST_COPIED_OUTSIDE = 8  # tensors that no module holds. More than that are a data set


@dataclass(frozen=True)
class Effects:
    """What a forward pass was seen to change, besides making its outputs."""

    written: frozenset[str] = frozenset()  # tensors and arrays, changed in place
    moves_state: bool = False  # tensors or modules are put in place of others
    inputs: bool = False  # an argument is changed in place, during the call or after it
    generators: tuple[Any, ...] = field(default=(), compare=False)  # passed to an operator
    tensors: tuple[Tensor, ...] = field(default=(), compare=False)  # changed, though they are no buffers
    is_partial: bool = False  # a loop's own code, which no trace has seen, runs before the backward pass


def can_copy(tensor: Tensor) -> bool:
    """Whether it is a plain tensor that could be written to, and written back."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_meta
    return is_dense and not (tensor.requires_grad or tensor.is_inference() or 0 in tensor.stride())


def _is_small_and_frozen(weight: Tensor) -> bool:
    return can_copy(weight) and _torch.is_plain(weight) and size_of(weight) <= ALWAYS_COPIED


def copies_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies, in one kernel for each run of tensors of one type."""
    with torch.no_grad(), _torch.no_function_modes():  # tiling would put the copies off
        twins = {tensor: torch.empty_like(tensor, requires_grad=False) for tensor in tensors}
        for group in _torch.by_kind(list(twins)):
            _torch.copy_all([twins[tensor] for tensor in group], group)
    return [twins[tensor] for tensor in tensors]


class SnapshotScope:
    """Knows what to save of all that some code can reach, so that saving it costs little on each call."""

    def __init__(
        self, find: Callable[[], Reach], effects: Effects, device: torch.device, *, follows: bool = True
    ) -> None:
        """Unless it `follows`, it looks for new state only when a buffer has been replaced."""
        self.effects, self._device, self.follows = effects, device, follows or effects.moves_state
        self.follower = Follower(
            find if self.follows else lambda: find().without_stock_layers(),
            effects.written,
            thorough=effects.is_partial,
        )
        self._changing = set(effects.tensors)
        self._sort()

    @property
    def reach(self) -> Reach:
        return self.follower.reach

    def catch_up(self) -> None:
        if self.follows:
            self.follower.catch_up()
        elif len(now := self._buffers_now()) != len(self._buffers) or not all(map(is_, now, self._buffers)):
            self.follower.refresh()
        if self._sorted is not self.reach:
            self._sort()

    def learn(self, changed: Collection[Tensor]) -> None:
        """Copy these tensors from now on."""
        self._changing.update(changed)
        self._sort()

    def _sort(self) -> None:
        self._sorted = reach = self.reach
        self.generators = [*global_generators(self._device), *reach.generators, *self.effects.generators]
        self.copied, self.watched = self.sort(reach)
        self.copied += [tensor for tensor in self.effects.tensors if tensor not in set(self.copied)]
        self._tables = [] if self.follows else [t for m in reach.modules if (t := _torch.own_buffers(m))]
        self._buffers = self._buffers_now()
        self._layout: list[Any] = []
        self._copies: list[Tensor] | None = None
        self._batches: list[tuple[list[Tensor], list[Tensor]]] = []

    def sort(self, reach: Reach) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors to copy, and the ones that are only checked for changes."""
        copied: list[Tensor] = []
        watched: list[Tensor] = []
        few_outside = len(reach.tensors.keys() - reach.held) <= _MOST_COPIED_OUTSIDE
        for tensor, name in reach.tensors.items():
            small = size_of(tensor) <= ALWAYS_COPIED and (few_outside or tensor in reach.held)
            if can_copy(tensor):
                changes = small or name in self.effects.written or tensor in self._changing
                (copied if changes else watched).append(tensor)
        writes_unseen = reach.writes and "data" in reach.names  # which no version counter shows
        for weight in reach.weights if reach.has_weights else ():
            if weight in self._changing or (writes_unseen and _is_small_and_frozen(weight)):
                copied.append(weight)
            elif not weight.requires_grad:
                watched.append(weight)
        return copied, watched

    def _buffers_now(self) -> list[Tensor | None]:
        return list(chain.from_iterable(map(methodcaller("values"), self._tables)))

    def copy_again(self) -> list[Tensor]:
        """Allocating a copy of each buffer would delay the start of every step."""
        layout = list(map(Tensor.numel, self.copied))
        if self._copies is None or layout != self._layout:
            self._layout = layout
            self._copies = copies_of(self.copied)
            self._batches = list(zip(_torch.by_kind(self._copies), _torch.by_kind(self.copied), strict=True))
        else:
            with torch.no_grad():
                for copies, tensors in self._batches:
                    _torch.copy_all(copies, tensors)
        return self._copies


class Snapshot:
    """The state within a scope's reach, and within that of the objects in `arguments`, right now."""

    def __init__(self, scope: SnapshotScope, arguments: Sequence[Any] = (), *, only: bool = False) -> None:
        """`only` promises that no earlier snapshot is still needed, so that its memory can be used again."""
        self.scope = scope
        self._states = [scope.follower.state(remember=scope.follows)]
        self._generators = scope.generators
        self._values = dict(
            zip(scope.copied, scope.copy_again() if only else copies_of(scope.copied), strict=True)
        )
        self.watched = scope.watched
        if objects := [argument for argument in arguments if type(argument) not in ATOMS]:
            reach = Reach([], objects, parameters=scope.reach.has_weights)
            copied, watched = scope.sort(reach)
            self._states.append(PythonState(reach, also=scope.effects.written))
            self._generators, self.watched = self._generators + reach.generators, self.watched + watched
            self._values |= zip(copied, copies_of(copied), strict=True)
        self._random = RandomState(self._generators)
        self._versions = list(map(_torch.version, self.watched))

    def keep(self, tensor: Tensor, values: Tensor | None = None) -> None:
        """Add a tensor that is about to change, or the `values` that it had."""
        if tensor not in self._values:
            self._values[tensor] = copies_of([tensor])[0] if values is None else values

    def changed(self) -> list[Tensor]:
        """The tensors that have changed in place, though they were not copied."""
        if (versions := list(map(_torch.version, self.watched))) == self._versions:
            return []
        pairs = zip(self.watched, versions, self._versions, strict=True)
        return [tensor for tensor, now, then in pairs if now != then and tensor not in self._values]

    def changed_names(self) -> set[str]:
        """Python's variables, attributes and containers that have changed."""
        return {last_name(change.name) for state in self._states for change in state.changes()}

    def is_intact(self) -> bool:
        return not self.changed() and all(state.can_restore() for state in self._states)

    def restore(self, but: Collection[str] = ()) -> None:
        """Put everything back, `but` for Python's variables and attributes of these names."""
        self._rewind_python(but)
        with torch.no_grad():
            for tensor, value in self._values.items():
                if tensor.shape == value.shape:
                    tensor.data.copy_(value)  # a graph that saved it stays valid
                else:
                    tensor.data = value.clone()

    def _rewind_python(self, but: Collection[str] = ()) -> None:
        self._random.restore()
        for state in self._states:
            state.restore(but)

    @contextmanager
    def revisited(self, *, again: bool) -> Iterator[None]:
        """Go back for a while. Whatever happens inside leaves no mark on the present."""
        effects = self.scope.effects
        states = [PythonState(s.reach, trial=effects.is_partial, also=effects.written) for s in self._states]
        random, tensors, past = RandomState(self._generators), list(self._values), list(self._values.values())
        present = [tensor.data for tensor in tensors]
        self._rewind_python()
        for tensor, value in zip(tensors, copies_of(past) if again else past, strict=True):
            tensor.data = value
        try:
            with _torch.versions_kept(tensors):
                yield
        finally:
            for tensor, value in zip(tensors, present, strict=True):
                tensor.data = value
            random.restore()
            for state in states:
                state.restore()
