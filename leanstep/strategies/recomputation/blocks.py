"""Drop what a block saves for backward, and make it again from the block's inputs."""

from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Protocol
from weakref import ref

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from leanstep import _torch
from leanstep.core import tracer, trees
from leanstep.core.faults import PlanViolation
from leanstep.core.resources import Resource
from leanstep.runtime.blocks import Block, Forward, recomputation_seconds
from leanstep.runtime.bytecode import is_users
from leanstep.runtime.hooks import Hooks
from leanstep.runtime.reach import Reach
from leanstep.runtime.snapshot import Effects, Snapshot, SnapshotScope
from leanstep.runtime.write_guard import at_risk, copied_on_write, written_unseen


class Memo(Protocol):
    """Keeps some results of the first run, so that the second can skip them."""

    def recording(self) -> AbstractContextManager[Any]: ...

    def replaying(self) -> AbstractContextManager[Any]: ...


class _Complete(BaseException):
    """Every saved tensor has been made again, so the rest of the block need not run."""


class _Input:
    def __init__(self, fetch: Callable[[], Tensor], requires_grad: bool) -> None:
        self.fetch, self.requires_grad = fetch, requires_grad


@contextmanager
def without_autocast_cache() -> Iterator[None]:
    """The cache would hold every weight's half-precision copy until the forward pass ends."""
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(cached)


class _Recomputed:
    def __init__(self, run: Callable[..., Any]) -> None:
        self._run = run

    def __call__(self, forward: Forward) -> Forward:
        return partial(self._run, forward)


def is_recomputed(hooks: Hooks, block: Block) -> bool:
    return any(isinstance(wrapper, _Recomputed) for wrapper in hooks.wrappers[block])


def recomputed_modules(hooks: Hooks) -> dict[nn.Module, Block]:
    """For each module inside blocks that are recomputed already, the largest of those."""
    blocks = [block for block in hooks.wrappers if is_recomputed(hooks, block)]
    blocks.sort(key=lambda block: len(block.modules()))
    return {module: block for block in blocks for module in block.modules()}


class Recomputation:
    """Recomputes blocks of one step."""

    def __init__(self, hooks: Hooks, strategy: str, memo: Callable[[], Memo] | None = None) -> None:
        self.hooks, self.strategy, self.memo = hooks, strategy, memo
        self._calls: list[_Call] = []
        self.outer_modes: list[Any] = []
        hooks.around_pass += [without_autocast_cache, self._micro_batch]
        hooks.around_forward.append(self._watching_data)
        hooks.assume(strategy, "the hooks on all modules", lambda: bool(_torch.global_forward_hooks()))

    def add(self, block: Block, effects: Effects) -> None:
        scopes: list[SnapshotScope] = []
        inner = [module for module in block.modules() if module is not block.module]
        self.hooks.assume(self.strategy, "the forward hooks", lambda: _torch.count_forward_hooks(inner))

        def find() -> Reach:
            return Reach(block.named_modules(), parameters=not self.hooks.swaps_weights)

        def run(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():
                return forward(*args, **kwargs)
            if not scopes:  # not before the model has been placed
                scopes.append(SnapshotScope(find, effects, self.hooks.backend.device))
            scopes[0].catch_up()
            self._calls.append(call := _Call(self, block, forward, scopes[0]))
            return call.run(args, kwargs)

        self.hooks.wrap(block, _Recomputed(run))

    def _watching_data(self) -> AbstractContextManager[None]:
        """The rest of the step may change a block's buffer after it has run."""
        whole = self.hooks.progress.snapshot
        if whole is None or Resource.OPERATORS in self.hooks.claims or not (tensors := written_unseen(whole)):
            return nullcontext()

        def snapshots(tensor: Tensor) -> list[Snapshot]:
            own = filter(None, (call.snapshot for call in self._calls))
            return [whole, *(snapshot for snapshot in own if tensor in snapshot.scope.reach.held)]

        return copied_on_write(tensors, snapshots)

    @contextmanager
    def _micro_batch(self) -> Iterator[None]:
        self.outer_modes = _torch.dispatch_modes()  # the backward pass runs under these too
        try:
            yield
        finally:
            self.outer_modes = []
            # A call can be part of a cycle through the graph, which the collector cannot see.
            while self._calls:
                self._calls.pop().forget()


class _Slot:
    """Stands in the graph for one saved tensor, and holds it once it has been made again."""

    __slots__ = ("__weakref__", "call", "tensor")

    def __init__(self, call: "_Call") -> None:
        self.call = call
        self.tensor: Tensor | None = None
        call.open_slots += 1

    def __del__(self) -> None:
        self.call.open_slots -= 1
        if not self.call.open_slots and not self.call.running:
            self.call.forget()


class _Call:
    def __init__(self, owner: Recomputation, block: Block, forward: Forward, scope: SnapshotScope) -> None:
        self._owner, self._block, self._forward, self._scope = owner, block, forward, scope
        self._slots: list[tuple[Any, torch.Size, torch.dtype]] = []
        self._arguments: Any = None
        self._versions: list[tuple[Tensor, int]] = []
        self.snapshot: Snapshot | None = None
        self._memo = owner.memo() if owner.memo else None
        kinds = {"cpu", owner.hooks.backend.device.type}
        self._autocast = [(k, torch.get_autocast_dtype(k), torch.is_autocast_enabled(k)) for k in kinds]
        self.hooks = owner.hooks
        self.open_slots, self.running = 0, True

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tracer.note("host", recomputation_seconds(self.hooks.backend.hardware))
        for mode in (*_torch.function_modes(), *_torch.dispatch_modes()):
            if is_users(type(mode).__module__) and mode not in self._owner.outer_modes:
                raise self._violation(f"runs under your {type(mode).__name__}, and its second run would not")
        inputs: dict[Tensor, _Input] = {}
        objects: list[Any] = []

        def keep(_: trees.Path, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                objects.append(leaf)
                return leaf
            if leaf not in inputs:  # attention asks whether its query *is* its key
                inputs[leaf] = self._keep(leaf)
            return inputs[leaf]

        self._arguments = trees.map_leaves(keep, (args, kwargs))
        self.snapshot = Snapshot(self._scope, objects)
        reach = self._scope.reach
        self.hooks.progress.still_read[id(self)] = ChainMap(reach.weights, reach.tensors)
        try:
            with (
                self._guarded(self.snapshot),
                saved_tensors_hooks(self._pack, _unpack),
                self._memo.recording() if self._memo else nullcontext(),
            ):
                return self._forward(*args, **kwargs)
        finally:
            self.running = False
            if not self.open_slots:
                self.forget()

    def _guarded(self, snapshot: Snapshot) -> AbstractContextManager[None]:
        """The block may begin to write to a tensor that was too large to copy in case."""
        if (
            tracer.simulated()
            or Resource.OPERATORS in self.hooks.claims
            or not (tensors := at_risk(snapshot))
        ):
            return nullcontext()
        return copied_on_write(tensors, lambda _: filter(None, (snapshot, self.hooks.progress.snapshot)))

    def _keep(self, tensor: Tensor) -> _Input:
        value = tensor.detach()
        if self._scope.effects.inputs:
            value = value.clone()
        if tensor.grad_fn is not None:
            tracer.label(value, "activations")
        if outer := _torch.saved_tensor_hooks():  # an input is saved as any other tensor would be
            if is_users(getattr(outer[0], "__module__", None)):
                raise self._violation("runs under your hooks on saved tensors, which would not see its own")
            return _Input(partial(outer[1], outer[0](value)), tensor.requires_grad)
        self._versions.append((value, _torch.version(value)))
        return _Input(lambda: value, tensor.requires_grad)

    def _pack(self, tensor: Tensor) -> _Slot:
        slot = _Slot(self)
        self._slots.append((ref(slot), _shape(tensor), tensor.dtype))
        return slot

    def forget(self) -> None:
        self._arguments = self.snapshot = self._memo = None
        self._versions = []
        self.hooks.progress.still_read.pop(id(self), None)

    def recompute(self) -> None:
        if self.snapshot is None or self.running:
            raise self._violation("needs its saved tensors outside the step's backward pass")
        if not self.snapshot.is_intact() or any(_torch.version(t) != v for t, v in self._versions):
            raise self._violation("reads a tensor that was changed in place after it ran")
        slots = iter(self._slots)
        last = max(index for index, (slot, _, _) in enumerate(self._slots) if slot() is not None)
        remaining = last + 1

        def fill(tensor: Tensor) -> None:
            nonlocal remaining
            reference, shape, dtype = next(slots)
            if (_shape(tensor), tensor.dtype) != (shape, dtype):
                raise self._violation("took another path when it was run again")
            if (slot := reference()) is not None:
                slot.tensor = tensor.detach()
            remaining -= 1
            if not remaining:
                raise _Complete

        with ExitStack() as stack, suppress(_Complete):
            stack.enter_context(torch.enable_grad())
            for kind, dtype, enabled in self._autocast:
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            args, kwargs = self._remade_arguments()
            stack.enter_context(self.snapshot.revisited(again=not self.hooks.progress.own_backward))
            stack.enter_context(saved_tensors_hooks(fill, self._never))
            if self._memo is not None:
                stack.enter_context(self._memo.replaying())
            self._forward(*args, **kwargs)
        if remaining:
            raise self._violation("took another path when it was run again")
        if self.hooks.progress.own_backward:
            self.hooks.progress.still_read.pop(id(self), None)

    def _remade_arguments(self) -> Any:
        tensors: dict[_Input, Tensor] = {}

        def made(kept: _Input) -> Tensor:
            if kept not in tensors:
                tensor = kept.fetch().detach().requires_grad_(kept.requires_grad)
                tensors[kept] = tensor.clone() if self._scope.effects.inputs else tensor
            return tensors[kept]

        return trees.map_leaves(
            lambda _, leaf: made(leaf) if isinstance(leaf, _Input) else leaf, self._arguments
        )

    def _never(self, _: Any) -> Tensor:
        raise self._violation("let a tensor of its second run escape")

    def _violation(self, what: str) -> PlanViolation:
        return PlanViolation(self._owner.strategy, f"{self._block.name or 'the model'} {what}")


def _unpack(slot: _Slot) -> Tensor:
    if slot.tensor is None:
        slot.call.recompute()
    tensor = slot.tensor
    assert tensor is not None
    if not slot.call.hooks.progress.own_backward:
        slot.tensor = None  # a gradient taken inside the loss keeps the graph, and the slot with it
    return tensor


def _shape(tensor: Tensor) -> torch.Size:
    return torch.Size() if tensor.is_nested else tensor.shape
