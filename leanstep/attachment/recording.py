"""Record what a loop does between two updates, so that the planner can run it again.

A model's call is one entry, and so is each torch function that works on what a model has made.
"""

import weakref
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from leanstep import _torch
from leanstep.attachment.programs import (
    Autocast,
    Call,
    Program,
    as_input,
    as_intermediate,
    autocast_as,
    autocast_state,
    fresh,
    guessed_loss,
    holding,
    is_stand_in,
)
from leanstep.core import trees
from leanstep.core.faults import is_out_of_memory
from leanstep.runtime.hooks import Progress, running_progress

BACKWARD = (Tensor.backward, torch.autograd.backward)
_MOST_ENTRIES = 20_000
_MOST_CALLS_IN_A_PASS = 1024
_MOST_FUNCTIONS_AFTER = 256  # after the update, where the loop computes its metrics
_GRADIENT = Tensor.grad.__get__  # type: ignore[union-attr]


@dataclass(eq=False)
class _Entry:
    function: Callable[..., Any]
    arguments: Any  # with an empty tensor for each that is an input or an earlier result
    with_gradient: bool
    autocast: Autocast
    is_needed: bool = True  # it is a call, a backward pass, or part of the graph
    results: list[int] = field(default_factory=list)
    freed: list[int] = field(default_factory=list)  # results that the loop let go before its next entry
    modes: list[tuple[nn.Module, bool]] = field(default_factory=list)
    trained: list[tuple[Tensor, bool]] = field(default_factory=list)


class Recording:
    """`keep` makes what is stored of each tensor that comes from outside: the batch, labels and noise."""

    def __init__(self, keep: Callable[[Tensor], Tensor] = Tensor.detach) -> None:
        self.entries: list[_Entry] = []
        self.inputs: dict[int, Tensor] = {}  # by slot
        self.slots: dict[Tensor, int] = {}  # of the empty tensors in the entries' arguments
        self.written: set[int] = set()  # slots that are changed in place, such as a running total
        self.repeats = False  # a pass came again, and was left out
        self.is_whole = True  # no part of the graph was made where it could not be seen
        self.is_on = True
        self.left_over = 0  # bytes that the loop still holds when its next round begins
        self._keep = keep
        self._patience: int | None = None
        self._live: dict[int, tuple[Any, int, bool]] = {}  # by id: a weak reference, the slot, its flag
        self._count = self._pass_start = self._first_slot = self._calls = 0
        self._passes: set[Any] = set()

    @property
    def has_backward(self) -> bool:
        return bool(self._passes)

    @property
    def is_too_long(self) -> bool:
        return len(self.entries) > _MOST_ENTRIES or self._calls > _MOST_CALLS_IN_A_PASS

    @property
    def has_ended(self) -> bool:
        return self._patience is not None

    def end_round(self) -> None:
        self._patience = _MOST_FUNCTIONS_AFTER

    def stop(self) -> None:
        self.is_on = False

    def call(self, call: Call, run: Callable[[], Any]) -> Any:
        """Note a module's call, which `run` makes."""
        module: Any = call.function
        if not self.is_on:
            return run()
        with _torch.unobserved():
            entry = self._entry(module, fresh((call.args, call.kwargs)))
            entry.modes = [(part, part.training) for part in module.modules()]
            entry.trained = [(weight, weight.requires_grad) for weight in module.parameters()]
        self._calls += 1
        return self._add(entry, run())

    def function(self, call: Call, run: Callable[[], Any]) -> Any:
        """Note a torch function, which `run` calls, if it belongs to the loss or to a metric."""
        function, args, kwargs = call.function, call.args, call.kwargs
        if self._patience is not None:
            self._patience -= 1
            self.is_on &= self._patience >= 0
        if not self.is_on:
            return run()
        if function in BACKWARD:
            with _torch.unobserved():
                self.entries.append(self._entry(function, (args, kwargs)))
                self._end_pass()
            return run()
        result = run()
        with _torch.unobserved():
            if self._belongs(function, trees.flat_tensors(*args, *kwargs.values()), result):
                made = args[0] if result is None else result
                entry = self._entry(function, (args, kwargs), tensors := trees.flat_tensors(made))
                entry.is_needed = self._patience is None and any(tensor.requires_grad for tensor in tensors)
                self._add(entry, made)
        return result

    def _belongs(self, function: Any, operands: list[Tensor], result: Any) -> bool:
        name = getattr(function, "__name__", "")
        results = operands[:1] if name == "__setitem__" else trees.flat_tensors(result)
        if not results or not operands or function == _GRADIENT:
            return False
        if any(isinstance(tensor, nn.Parameter) for tensor in results):
            return False  # the loop changes a weight
        if all(tensor.is_cpu for tensor in results) and not all(tensor.is_cpu for tensor in operands):
            return False  # it has left the device
        from_weights = any(t.requires_grad for t in results) and any(
            type(t) is nn.Parameter for t in operands
        )
        made = (self._live.get(id(tensor)) for tensor in operands)
        return from_weights or any(found is not None and found[1] not in self.inputs for found in made)

    def _entry(
        self, function: Callable[..., Any], arguments: Any, written: Collection[Tensor] = ()
    ) -> _Entry:
        on_card = not all(tensor.is_cpu for tensor in trees.tensors_in(arguments))

        def stand_in(tensor: Tensor) -> Tensor:
            if isinstance(tensor, nn.Parameter) or (on_card and tensor.is_cpu and not tensor.requires_grad):
                return tensor
            if (found := self._live.get(id(tensor))) is None:
                # It may be a feature that a hook took.
                self.is_whole &= tensor.grad_fn is None or self._patience is not None
                slot = self._follow(tensor)
                kept = as_input(tensor) if is_stand_in(tensor) else self._keep(tensor)
                self.inputs[slot] = kept.requires_grad_(tensor.requires_grad)
            else:
                _, slot, had_gradient = found
                # A custom autograd function's result gets its graph after the operators inside have run.
                self.is_whole &= had_gradient or tensor.grad_fn is None or any(tensor is t for t in written)
            if any(tensor is other for other in written):
                self.written.add(slot)
            empty = torch.empty(0, device="meta")
            self.slots[empty] = slot
            return empty

        return _Entry(
            function, trees.map_tensors(stand_in, arguments), torch.is_grad_enabled(), autocast_state()
        )

    def _add(self, entry: _Entry, result: Any) -> Any:
        with _torch.unobserved():
            self.entries.append(entry)
            entry.results = [self._follow(tensor) for tensor in trees.tensors_in(result)]
        return result

    def _follow(self, tensor: Tensor) -> int:
        key, slot, own = id(tensor), self._count, weakref.ref(self)
        self._count += 1
        if key in self._live and self.entries:  # changed in place, so it has a new slot
            self.entries[-1].freed.append(self._live[key][1])

        def freed(_: Any) -> None:
            if (recording := own()) is not None and key in recording._live:
                del recording._live[key]
                for entry in recording.entries[-1:]:
                    entry.freed.append(slot)

        self._live[key] = weakref.ref(tensor, freed), slot, tensor.requires_grad
        return slot

    def _end_pass(self) -> None:
        """A pass like an earlier one adds nothing, but that gradients are there when it starts."""
        entries = self.entries[self._pass_start :]
        kind: tuple[Any, ...] = tuple(
            entry.function for entry in entries if isinstance(entry.function, nn.Module)
        )
        kind += (sum(weight.requires_grad for entry in entries for weight, _ in entry.trained),)
        if kind in self._passes and len(kind) > 1:
            self.repeats = True
            del self.entries[self._pass_start :]
            self.inputs = {slot: tensor for slot, tensor in self.inputs.items() if slot < self._first_slot}
            self._live = {key: found for key, found in self._live.items() if found[1] < self._first_slot}
        self._passes.add(kind)
        self._pass_start, self._first_slot, self._calls = len(self.entries), self._count, 0

    def modules(self) -> list[nn.Module]:
        """Those that were called, in order."""
        return list(dict.fromkeys(e.function for e in self.entries if isinstance(e.function, nn.Module)))

    def trained(self) -> set[Tensor]:
        return {weight for entry in self.entries for weight, flag in entry.trained if flag}

    def batch(self, *, gradients: bool) -> dict[str, Any]:
        """What to plan with: all up to the last backward pass, and the metrics after it."""
        self.stop()
        with _torch.unobserved():
            held = [
                reference() for reference, slot, _ in list(self._live.values()) if slot not in self.inputs
            ]
            dense = [t for t in held if t is not None and not is_stand_in(t) and t.layout is torch.strided]
            self.left_over = sum(storage.nbytes() for storage in {t.untyped_storage() for t in dense})
        self._live.clear()
        after = list(takewhile(lambda entry: not entry.modes, self.entries[self._pass_start :]))
        program = _Replay(self, self.entries[: self._pass_start], after, gradients=gradients or self.repeats)
        return program.batch(self.inputs)


class _Replay(Program):
    """The last backward pass is the planner's own, so the functions `after` it run just before."""

    def __init__(
        self, recording: Recording, entries: list[_Entry], after: list[_Entry], *, gradients: bool
    ) -> None:
        names = (getattr(entry.function, "__name__", type(entry.function).__name__) for entry in entries)
        super().__init__(f"the loop {zlib.crc32(' '.join(names).encode()):08x}", gradients=gradients)
        self._entries, self._after, self._is_whole = entries, after, recording.is_whole
        self._slots, self._written = recording.slots, recording.written
        self._left_over = recording.left_over

    def __call__(self, model: nn.Module, inputs: Any) -> Tensor:
        values = {slot: self._as_it_came(slot, tensor) for slot, tensor in inputs.items()}
        device = next((tensor.device for tensor in inputs.values() if not tensor.is_cpu), None)
        left_over = [torch.empty(self._left_over, dtype=torch.uint8, device=device)]
        terms: list[Tensor] = []
        for entry in self._entries[:-1]:
            if entry.function in BACKWARD and not self._is_whole:
                continue  # one backward pass at the end stands for all
            result = self._run(entry, values)
            if entry.modes:
                left_over.clear()  # the loop's variables get new values
            if not self._is_whole and entry.modes and entry.with_gradient:
                terms.append(guessed_loss(result))
            del result
            for slot in entry.freed:
                values.pop(slot, None)
        roots = trees.flat_tensors(self._arguments(self._entries[-1], values)[0][0])
        terms += [root.sum() if root.dim() else root for root in roots]
        held = [tensor for slot, tensor in values.items() if slot not in inputs]
        for entry in self._after:
            self._run(entry, values)
            for slot in entry.freed:
                values.pop(slot, None)
        return holding(sum(terms[1:], terms[0]), held)

    def _as_it_came(self, slot: int, tensor: Tensor) -> Tensor:
        if slot in self._written and not tensor.requires_grad:
            return tensor.clone()
        return tensor if self._is_whole else as_intermediate(tensor)

    def _arguments(self, entry: _Entry, values: dict[int, Tensor]) -> Any:
        return trees.map_tensors(lambda t: values[self._slots[t]] if t in self._slots else t, entry.arguments)

    def _run(self, entry: _Entry, values: dict[int, Tensor]) -> Any:
        try:
            args, kwargs = fresh(self._arguments(entry, values))
            with _as_it_was(entry):
                result = entry.function(*args, **kwargs)
        except (KeyError, IndexError, RuntimeError) as error:
            if entry.is_needed or is_out_of_memory(error):
                raise
            return None  # a metric that needs values. If the loss needs it, a later entry fails
        values.update(
            zip(entry.results, trees.tensors_in(args[0] if result is None else result), strict=False)
        )
        return result


@contextmanager
def _as_it_was(entry: _Entry) -> Iterator[None]:
    with ExitStack() as undo, torch.set_grad_enabled(entry.with_gradient), autocast_as(entry.autocast):
        progress = running_progress.get(Progress())
        if entry.function not in BACKWARD:
            undo.enter_context(_torch.patched(progress, "between_calls", not entry.modes))
        elif not any(entry.arguments[1].get(key) for key in ("retain_graph", "create_graph", "inputs")):
            undo.enter_context(_torch.patched(progress, "own_backward", True))
        for module, training in entry.modes:
            if module.training != training:
                undo.callback(setattr, module, "training", module.training)
                module.training = training
        for weight, flag in entry.trained:
            if weight.requires_grad != flag:
                undo.callback(weight.requires_grad_, weight.requires_grad)
                weight.requires_grad_(flag)
        yield
