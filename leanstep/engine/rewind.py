"""Take modules back to where they were before a forward pass: to recompute it, or to retry a step."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from leanstep.engine import internals
from leanstep.engine.device import size_of
from leanstep.snapshot import Attributes, RandomState, global_generators
from leanstep.units import KIB

# A buffer this small is copied even if no trace saw it change: it may change only on some steps.
_ALWAYS_COPIED = 16 * KIB


@dataclass(frozen=True)
class Effects:
    """What a forward pass was seen to change, besides making its outputs."""

    written: frozenset[str] = frozenset()  # buffers and other held tensors, changed in place
    attributes: frozenset[str] = frozenset()  # rebound or appended to
    inputs: bool = False  # an argument is changed in place, during the call or after it
    generators: tuple[Any, ...] = field(default=(), compare=False)  # drawn from, but held by no module

    def __or__(self, other: "Effects") -> "Effects":
        return Effects(
            self.written | other.written,
            self.attributes | other.attributes,
            self.inputs or other.inputs,
            tuple(dict.fromkeys(self.generators + other.generators)),
        )


def copies_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies, in one kernel for each run of tensors of one type."""
    copies = [torch.empty_like(tensor) for tensor in tensors]
    twins = dict(zip(tensors, copies, strict=True))
    with torch.no_grad():
        for group in internals.by_kind(tensors):
            internals.copy_all([twins[tensor] for tensor in group], group)
    return copies


class Rewinder:
    """Knows what to save for these modules, so that saving it costs little on each call."""

    def __init__(
        self, modules: Iterable[tuple[str, nn.Module]], effects: Effects, device: torch.device
    ) -> None:
        self.modules, self.effects = list(modules), effects
        held = Attributes(self.modules)
        self.generators = [*global_generators(device), *held.generators, *effects.generators]
        self.copied, self.watched = self.sort(held)

    def sort(self, held: Attributes) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors to copy, and the ones that are only checked for changes."""
        copied, watched = [], []
        for tensor, name in held.tensors.items():
            if tensor.is_inference() or 0 in (tensor.stride() if tensor.layout == torch.strided else ()):
                continue  # it cannot be written to
            small = size_of(tensor) <= _ALWAYS_COPIED
            plain = tensor.layout == torch.strided and not tensor.requires_grad
            (copied if plain and (small or name in self.effects.written) else watched).append(tensor)
        return copied, watched


class Moment:
    """The state of a rewinder's modules, and of the objects in `arguments`, right now."""

    def __init__(self, rewinder: Rewinder, arguments: Sequence[Any] = ()) -> None:
        self._rewinder, self._arguments = rewinder, arguments
        self._attributes = self._capture()
        self._generators, self._tensors, watched = rewinder.generators, rewinder.copied, rewinder.watched
        if self._attributes is not None:
            self._tensors, watched = rewinder.sort(self._attributes)
            self._generators = self._generators + self._attributes.generators
        self._random = RandomState(self._generators)
        self._values = copies_of(self._tensors)
        self._versions = [(tensor, internals.version(tensor)) for tensor in watched]

    def _capture(self) -> Attributes | None:
        stateful = self._rewinder.effects.attributes
        return Attributes(self._rewinder.modules, self._arguments) if stateful else None

    def is_intact(self) -> bool:
        """False if a tensor that was not copied has changed."""
        return all(internals.version(tensor) == version for tensor, version in self._versions)

    def restore(self) -> None:
        self._rewind_python()
        with torch.no_grad():
            for tensor, value in zip(self._tensors, self._values, strict=True):
                tensor.data.copy_(value)  # a graph that saved it stays valid

    def _rewind_python(self) -> None:
        self._random.restore()
        if self._attributes is not None:
            self._attributes.restore()

    @contextmanager
    def revisited(self, *, again: bool) -> Iterator[None]:
        """Go back for a while. Whatever happens inside leaves no mark on the present."""
        attributes, random = self._capture(), RandomState(self._generators)
        present = [tensor.data for tensor in self._tensors]
        past = copies_of(self._values) if again else self._values
        self._rewind_python()
        for tensor, value in zip(self._tensors, past, strict=True):
            tensor.data = value
        try:
            yield
        finally:
            for tensor, value in zip(self._tensors, present, strict=True):
                tensor.data = value
            random.restore()
            if attributes is not None:
                attributes.restore()
