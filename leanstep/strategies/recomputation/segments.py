"""A run of recorded operators, which can make again the tensors that they saved for backward."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.core import tracer
from leanstep.core.trees import flat_tensors
from leanstep.runtime.generators import RandomState


class Diverged(Exception):
    """A second run would not give what the first one did."""


class SavedStorage:
    """Shared by all that is saved of one storage, and freed when backward has used the last of it."""

    __slots__ = ("__weakref__", "tensor")

    def __init__(self) -> None:
        self.tensor: Tensor | None = None


@dataclass(eq=False, slots=True)
class RecordedStorage:
    """A storage that a recorded operator made. It holds no memory."""

    size: int
    dtype: torch.dtype
    stride: tuple[int, ...]
    segment: int
    is_blank: bool  # allocated, and not yet filled
    writes: int = 0
    cell: Callable[[], SavedStorage | None] = lambda: None
    link: Callable[[], SavedStorage | None] = lambda: None  # the same, for later segments that read it

    def new_cell(self) -> SavedStorage:
        self.cell = weakref.ref(cell := SavedStorage())
        return cell


class View:
    """A tensor, as a layout on a value."""

    __slots__ = ("_layout", "value")

    def __init__(self, value: RecordedStorage, tensor: Tensor) -> None:
        self.value, self._layout = value, (tensor.shape, tensor.stride(), tensor.storage_offset())

    def on(self, base: Tensor) -> Tensor:
        return base.as_strided(*self._layout)


class Input:
    """A tensor that is kept as it is."""

    __slots__ = ("__weakref__", "_original", "_tensor", "_version")

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.detach()
        # Below autograd, an alias does not share the count of changes.
        self._original: Tensor | None = tensor
        self._version = _torch.version(tensor)

    def preserve(self) -> None:
        """Its memory is about to be written to."""
        tensor = self._tensor
        if self._original is not None and tensor.numel():
            reach = 1 + sum(
                (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            copy = tracer.label(tensor.as_strided((reach,), (1,)).clone(), "activations")
            self._tensor, self._original = copy.as_strided(tensor.shape, tensor.stride()), None

    def get(self) -> Tensor:
        if self._original is not None and _torch.version(self._original) != self._version:
            raise Diverged("a tensor was changed in place before backward")
        return self._tensor


class Link:
    """An input that is not kept, since an earlier segment can make it again."""

    __slots__ = ("_cell", "_segment", "_view", "value")

    def __init__(self, segment: "Segment", view: View) -> None:
        self._segment, self._view, self.value = segment, view, view.value
        self._cell = view.value.link() or SavedStorage()
        view.value.link = weakref.ref(self._cell)
        segment.linked.add(view.value)

    def get(self) -> Tensor:
        if self._cell.tensor is None:
            self._segment.replay(links_only=True)
        assert self._cell.tensor is not None
        return self._view.on(self._cell.tensor)


@dataclass(slots=True)
class OperatorCall:
    """One call of an operator. Each tensor among its arguments is a `View`, an `Input` or a `Link`."""

    operator: Any
    args: list[Any]
    kwargs: dict[str, Any]
    random: RandomState | None
    reads: list[RecordedStorage]
    writes: list[RecordedStorage]
    makes: dict[int, RecordedStorage] = field(default_factory=dict)  # by position among the results
    links: list[Link] = field(default_factory=list)

    def fetch_links(self) -> None:
        for link in self.links:
            link.get()

    def run(self, bases: dict[RecordedStorage, Tensor]) -> None:
        args, kwargs = _real(self.args, bases), {key: _real(item, bases) for key, item in self.kwargs.items()}
        present = RandomState(generator for generator, _ in self.random.states) if self.random else None
        try:
            if self.random is not None:
                self.random.restore()
            results = flat_tensors(self.operator(*args, **kwargs))
        finally:
            if present is not None:
                present.restore()
        for position, value in self.makes.items():
            made = results[position] if position < len(results) else None
            if made is None or (made.untyped_storage().nbytes(), made.stride()) != (value.size, value.stride):
                raise Diverged(f"{_torch.op_name(self.operator)} gave other shapes when it was run again")
            bases[value] = made


def _real(argument: Any, bases: dict[RecordedStorage, Tensor]) -> Any:
    if type(argument) is View:
        return argument.on(bases[argument.value])
    if type(argument) is list:
        return [_real(item, bases) for item in argument]
    return argument.get() if type(argument) in (Input, Link) else argument


class Segment:
    def __init__(self) -> None:
        self.entries: list[OperatorCall] = []
        self.saved: list[RecordedStorage] = []
        self.linked: set[RecordedStorage] = set()
        self.live: set[RecordedStorage] = set()  # its values that the forward pass still holds
        self.saved_bytes = self.live_bytes = 0

    def _missing(self, *, links_only: bool = False) -> set[RecordedStorage]:
        cells = [(value, value.link()) for value in self.linked]
        cells += [] if links_only else [(value, value.cell()) for value in self.saved]
        return {value for value, cell in cells if cell is not None and cell.tensor is None}

    def _entries_for(self, values: set[RecordedStorage]) -> list[OperatorCall]:
        needed, kept = set(values), []
        for entry in reversed(self.entries):
            if not needed.isdisjoint((*entry.makes.values(), *entry.writes)):
                needed.update(entry.reads)
                kept.append(entry)
        return kept[::-1]

    def prune(self, *, keeps_live: bool = False) -> None:
        """Drop the operators that no saved tensor comes from, and the inputs that only they held."""
        self.entries = self._entries_for(self._missing() | (self.live if keeps_live else set()))

    def replay(self, *, links_only: bool = False) -> None:
        """Make what it saved. With `links_only`, just what later segments read, and it can be run again."""
        if not self.entries:
            raise Diverged("the step needs its saved tensors outside its backward pass")
        wanted = self._missing(links_only=links_only)
        waiting = self._entries_for(wanted)[::-1]
        if not links_only:
            self.entries = []
        last_use = {
            value: id(entry) for entry in reversed(waiting) for value in (*entry.reads, *entry.makes.values())
        }
        bases: dict[RecordedStorage, Tensor] = {}
        # No argument asks for a gradient, but a few kernels look at the mode. Casts were recorded.
        with torch.enable_grad(), _torch.no_autocast():
            for entry in reversed(waiting):
                entry.fetch_links()  # before this segment holds anything, since it may go a long way back
            while waiting:
                entry = waiting.pop()
                entry.run(bases)
                for value in {*entry.reads, *entry.makes.values()}:
                    if last_use[value] == id(entry) and value not in wanted:
                        del bases[value]
        for value in wanted:
            for cell in (value.cell(), value.link()):
                if cell is not None and cell.tensor is None:
                    cell.tensor = tracer.label(bases[value], "activations")
