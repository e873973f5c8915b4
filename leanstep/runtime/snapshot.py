"""Take modules back to where they were before a forward pass: to recompute it, or to retry a step."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import chain
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from leanstep import _torch
from leanstep.backends.backend import size_of
from leanstep.core import trees
from leanstep.runtime.attributes import Attributes, RandomState, global_generators
from leanstep.runtime.optimizer_state import extra_state, keep_tables, state_holders
from leanstep.runtime.placement import is_paged, move_state
from leanstep.runtime.workload import Workload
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
    tensors: tuple[Tensor, ...] = field(default=(), compare=False)  # changed, though they are no buffers


def copies_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies, in one kernel for each run of tensors of one type."""
    copies = [torch.empty_like(tensor, requires_grad=False) for tensor in tensors]
    twins = dict(zip(tensors, copies, strict=True))
    with torch.no_grad():
        for group in _torch.by_kind(tensors):
            _torch.copy_all([twins[tensor] for tensor in group], group)
    return copies


class SnapshotScope:
    """Knows what to save for these modules, so that saving it costs little on each call."""

    def __init__(
        self, modules: Iterable[tuple[str, nn.Module]], effects: Effects, device: torch.device
    ) -> None:
        self.modules, self.effects, self._device = list(modules), effects, device
        self.refresh()

    def refresh(self) -> None:
        held = Attributes(self.modules)
        self.generators = [*global_generators(self._device), *held.generators, *self.effects.generators]
        self.copied, self.watched = self.sort(held)
        self._tables = [table for _, module in self.modules if (table := _torch.own_buffers(module))]
        self._buffers = self._buffers_now()  # kept alive, since they are told apart by id
        self._buffer_ids = list(map(id, self._buffers))
        self._layout: list[Any] = []
        self._copies: list[Tensor] | None = None
        self._batches: list[tuple[list[Tensor], list[Tensor]]] = []

    def is_stale(self) -> bool:
        """A buffer has been replaced, as `model.to(...)` does."""
        return not self.effects.attributes and list(map(id, self._buffers_now())) != self._buffer_ids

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

    def sort(self, held: Attributes) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors to copy, and the ones that are only checked for changes."""
        copied: list[Tensor] = list(self.effects.tensors)
        watched: list[Tensor] = []
        for tensor, name in held.tensors.items():
            if tensor.is_inference() or 0 in (tensor.stride() if tensor.layout == torch.strided else ()):
                continue  # it cannot be written to
            small = size_of(tensor) <= _ALWAYS_COPIED
            plain = tensor.layout == torch.strided and not tensor.requires_grad
            (copied if plain and (small or name in self.effects.written) else watched).append(tensor)
        return copied, watched


def _switches(modules: list[tuple[str, nn.Module]]) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    return [(vars(module), vars(module).copy()) for _, module in modules]


def _set_switches(switches: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
    for attributes, values in switches:
        attributes.update(values)


class Snapshot:
    """The state of a scope's modules, and of the objects in `arguments`, right now."""

    def __init__(self, scope: SnapshotScope, arguments: Sequence[Any] = (), *, only: bool = False) -> None:
        """`only` promises that no earlier snapshot is still needed, so that its memory can be used again."""
        if scope.is_stale():
            scope.refresh()
        self._scope, self._arguments = scope, arguments
        self._attributes = self._capture()
        self._generators, self._tensors, watched = scope.generators, scope.copied, scope.watched
        if self._attributes is not None:
            self._tensors, watched = scope.sort(self._attributes)
            self._generators = self._generators + self._attributes.generators
        # Cheap enough for every call, and a switch that the loss sets between two calls must replay.
        self._switches = [] if only else _switches(scope.modules)
        self._random = RandomState(self._generators)
        reuses = only and self._attributes is None
        self._values = scope.copy_again() if reuses else copies_of(self._tensors)
        self._versions = [(tensor, _torch.version(tensor)) for tensor in watched]

    def _capture(self) -> Attributes | None:
        stateful = self._scope.effects.attributes
        return Attributes(self._scope.modules, self._arguments) if stateful else None

    def is_intact(self) -> bool:
        """False if a tensor that was not copied has changed."""
        unchanged = all(_torch.version(tensor) == version for tensor, version in self._versions)
        return unchanged and not self._scope.is_stale()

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
        switches = _switches(self._scope.modules)
        _set_switches(self._switches)
        self._rewind_python()
        for tensor, value in zip(self._tensors, past, strict=True):
            tensor.data = value
        try:
            yield
        finally:
            for tensor, value in zip(self._tensors, present, strict=True):
                tensor.data = value
            random.restore()
            _set_switches(switches)
            if attributes is not None:
                attributes.restore()


@contextmanager
def preserved(
    workload: Workload, where: torch.device, *, updates: bool = False, also: tuple[Tensor, ...] = ()
) -> Iterator[None]:
    """Afterwards buffers, attributes, random state, gradients and the tensors in `also` are as they were.

    With `updates`, so are the weights and the optimizer, whose copies wait on the host.
    """
    parameters, (modules, others) = workload.parameters(), workload.reachable()
    attributes = Attributes(modules, others, parameters=True)
    everything = Effects(frozenset(attributes.tensors.values()), frozenset({"any"}), tensors=also)
    with ExitStack() as undo:
        for parameter in parameters:
            undo.callback(_give_gradient, parameter, parameter.grad)
        undo.callback(attributes.restore)
        undo.callback(Snapshot(SnapshotScope(modules, everything, where), others).restore)
        if updates:
            undo.callback(move_state, workload.optimizer, where, but=set(parameters))
            undo.callback(_kept_on_host(workload.optimizer))
            for parameter in parameters:
                undo.callback(_give_values, parameter, parameter.detach().to("cpu", copy=True))
        yield


def _give_gradient(parameter: Tensor, gradient: Tensor | None) -> None:
    parameter.grad = gradient if gradient is not None and gradient.device == parameter.device else None


def _give_values(parameter: Tensor, values: Tensor) -> None:
    parameter.data.copy_(values)


def _kept_on_host(optimizer: Optimizer) -> Callable[[], None]:
    """Return what puts the optimizer back as it is now."""
    attributes = Attributes([], extra_state(optimizer))
    values = {tensor: tensor.detach().to("cpu", copy=True) for tensor in attributes.tensors}
    restore_tables, saved = keep_tables(optimizer), []
    for holder in state_holders(optimizer):
        states = trees.map_tensors(lambda t: t.to("cpu", copy=True), list(holder.state.values()))
        states = copy.deepcopy(states)
        for own, copied in zip(holder.state.values(), states, strict=True):
            for key in [key for key, value in own.items() if is_paged(value)]:
                values[own[key]], copied[key] = copied[key], own[key]  # it gets its values back in place
        saved.append((holder.state, dict(zip(holder.state, states, strict=True))))

    def restore() -> None:
        attributes.restore()
        for tensor, value in values.items():
            _give_values(tensor, value)
        restore_tables()
        for table, states in saved:
            table.update(states)

    return restore
