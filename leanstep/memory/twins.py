"""Swaps the user's tensors for stand-ins, and puts everything back."""

import copy
import functools
import types
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from leanstep.errors import TraceError
from leanstep.memory import internals
from leanstep.memory.phantoms import CPU, phantom_like, view_on
from leanstep.memory.values import Values, is_small, twin_storage
from leanstep.snapshot import Attributes, RandomState, global_generators
from leanstep.trees import map_tensors
from leanstep.workload import Workload


def _within_reach(function: Any, depth: int = 2) -> Iterator[Any]:
    """What a loss function can change or use besides its arguments: a teacher, a queue, a counter."""
    if isinstance(function, functools.partial):
        found = [function.func, *function.args, *function.keywords.values()]
    elif isinstance(function, types.MethodType):
        found = [function.__func__, function.__self__]
    elif isinstance(function, types.FunctionType):
        found = [function.__globals__.get(name) for name in function.__code__.co_names]
        for cell in function.__closure__ or ():
            try:
                found.append(cell.cell_contents)
            except ValueError:  # not assigned yet
                continue
    elif isinstance(function, nn.Module):
        found = []
        yield function
    elif callable(function) and not isinstance(function, type) and hasattr(function, "__dict__"):
        found = []
        yield vars(function)
    else:
        found = []
        if not isinstance(function, types.ModuleType | type):
            yield function
    for item in found if depth else ():
        yield from _within_reach(item, depth - 1)


class Twins:
    def __init__(self, values: Values, undo: ExitStack) -> None:
        self._values, self._undo = values, undo
        self._storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._swapped: set[int] = set()
        self._guarded: set[int] = set()

    def twin(self, tensor: Tensor, *, keep_values: bool = True) -> Tensor:
        """Tensors that share a storage get twins that do."""
        if hasattr(tensor, "__tensor_flatten__") or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
            kind = "meta" if tensor.is_meta else type(tensor).__name__
            raise TraceError(f"A {kind} tensor cannot be traced without data. Plan on the device itself.")
        if tensor.layout is not torch.strided:
            parts = [self.twin(part, keep_values=keep_values) for part in internals.dense_parts(tensor)]
            coalesced = tensor.is_sparse and tensor.is_coalesced()
            return internals.sparse_from_parts(tensor.layout, tensor.shape, parts, coalesced)
        storage = tensor.untyped_storage()
        if storage not in self._storages:
            self._storages[storage] = twin_storage(storage, tensor.dtype, keep_values)
        return self._values.own(view_on(self._storages[storage], tensor))

    def batch(self, batch: Any, *, keep_values: bool) -> Any:
        def twin(tensor: Tensor) -> Tensor:
            is_slice = (
                tensor.layout is torch.strided
                and tensor.is_cpu
                and tensor.untyped_storage().nbytes() > tensor.nbytes
            )
            if is_slice:
                return self._compact(tensor, keep_values).requires_grad_(tensor.requires_grad)
            return self.twin(tensor, keep_values=keep_values).requires_grad_(tensor.requires_grad)

        return map_tensors(twin, batch)

    def _compact(self, tensor: Tensor, keep_values: bool) -> Tensor:
        """Of a slice of a data set, only the slice counts."""
        layout = torch.empty_like(tensor, device="meta")
        if keep_values and self._values.known(tensor) and is_small(layout.nbytes, tensor.dtype):
            return self._values.own(tensor.detach().clone())
        return phantom_like(layout)

    def swap(self, tensor: Tensor, *, keep_values: bool) -> None:
        """Point the tensor itself at a twin, so that every reference to it follows."""
        if (
            id(tensor) in self._swapped
            or not tensor.is_leaf
            or tensor.layout is not torch.strided
            or tensor.is_inference()
        ):
            return
        self._swapped.add(id(tensor))
        twin = self.twin(tensor, keep_values=keep_values)
        self._guarded.add(id(tensor))
        self._undo.callback(_put_back, tensor, tensor.data, tensor.grad, tensor.requires_grad)
        tensor.grad = None
        tensor.data = twin

    def guard_gradient(self, tensor: Tensor) -> None:
        if tensor.requires_grad and tensor.is_leaf and id(tensor) not in self._guarded:
            self._guarded.add(id(tensor))
            self._undo.callback(setattr, tensor, "grad", tensor.grad)

    def swap_workload(self, workload: Workload) -> None:
        parameters = workload.parameters()
        if any(map(nn.parameter.is_lazy, parameters)):
            raise TraceError("The model has lazy layers with no shapes yet. Run one batch through it first.")
        nearby = [item for hook in (workload.loss_fn, workload.on_gradients) for item in _within_reach(hook)]
        models = dict.fromkeys([workload.model, *(item for item in nearby if isinstance(item, nn.Module))])
        attributes = Attributes(
            (named for model in models for named in model.named_modules()),
            (item for item in nearby if not isinstance(item, nn.Module | Tensor)),
        )
        self._undo.callback(attributes.restore)
        self._undo.callback(RandomState([*global_generators(CPU), *attributes.generators]).restore)
        buffers = list(workload.model.buffers())
        self._undo.enter_context(internals.versions_kept([*parameters, *buffers]))
        for parameter in parameters:
            self.swap(parameter, keep_values=False)
        for buffer in buffers:
            self.swap(buffer, keep_values=True)
        self._swap_optimizer(workload.optimizer)

    def _swap_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        for mapping in (vars(optimizer), optimizer.state, *optimizer.param_groups):
            self._undo.callback(_refill, mapping, dict(mapping))
        for sequence in (optimizer.param_groups, *(group["params"] for group in optimizer.param_groups)):
            self._undo.callback(sequence.__setitem__, slice(None), list(sequence))
        for key, state in optimizer.state.items():
            optimizer.state[key] = self._twin_state(state)

    def _twin_state(self, state: Any) -> Any:
        if isinstance(state, dict):
            return {name: self._twin_state(value) for name, value in state.items()}
        if isinstance(state, list):
            return [self._twin_state(value) for value in state]
        if isinstance(state, Tensor):
            return self.twin(state, keep_values=not state.dim())  # counts of steps are needed
        return copy.copy(state)

    def let_go(self) -> None:
        """From now on a twin lives only as long as the step keeps it."""
        self._storages.clear()


def _put_back(tensor: Tensor, data: Tensor, grad: Tensor | None, requires_grad: bool) -> None:
    if not tensor.is_leaf:  # a buffer that was written from a tensor with a graph
        tensor.detach_()
    tensor.grad = None
    tensor.data = data
    tensor.requires_grad_(requires_grad)
    tensor.grad = grad


def _refill(mapping: dict[Any, Any], items: dict[Any, Any]) -> None:
    mapping.clear()
    mapping.update(items)
