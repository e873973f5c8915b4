"""Swaps the user's tensors for stand-ins, and puts everything back."""

import copy
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from leanstep import _torch
from leanstep.core.errors import TraceError
from leanstep.core.trees import map_tensors
from leanstep.runtime.optimizer_state import keep_tables, state_holders
from leanstep.runtime.quantized import quantized_weights, rejoin
from leanstep.runtime.trials import rewound
from leanstep.runtime.workload import Workload
from leanstep.tracing.fakes import CPU, fake_like, view_on
from leanstep.tracing.values import Values, is_small, proxy_storage


class Proxies:
    def __init__(self, values: Values, undo: ExitStack) -> None:
        self._values, self._undo = values, undo
        self._storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._swapped: set[int] = set()
        self._remembered: set[int] = set()

    def proxy(self, tensor: Tensor, *, keep_values: bool = True) -> Tensor:
        """Tensors that share a storage get twins that do."""
        if _torch.is_wrapper(tensor):
            return _torch.map_parts(tensor, lambda part: self.proxy(part, keep_values=keep_values))
        if hasattr(tensor, "__tensor_flatten__") or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
            kind = "meta" if tensor.is_meta else type(tensor).__name__
            raise TraceError(f"A {kind} tensor cannot be traced without data. Plan on the device itself.")
        if tensor.layout is not torch.strided:
            parts = [self.proxy(part, keep_values=keep_values) for part in _torch.dense_parts(tensor)]
            coalesced = tensor.is_sparse and tensor.is_coalesced()
            return _torch.sparse_from_parts(tensor.layout, tensor.shape, parts, coalesced)
        storage = tensor.untyped_storage()
        if storage not in self._storages:
            self._storages[storage] = self._values.own_storage(
                proxy_storage(storage, tensor.dtype, keep_values)
            )
        return view_on(self._storages[storage], tensor)

    def batch(self, batch: Any, *, keep_values: bool) -> Any:
        def proxy(tensor: Tensor) -> Tensor:
            is_slice = (
                tensor.layout is torch.strided
                and tensor.is_cpu
                and tensor.untyped_storage().nbytes() > tensor.nbytes
            )
            if is_slice:
                return self._compact(tensor, keep_values).requires_grad_(tensor.requires_grad)
            return self.proxy(tensor, keep_values=keep_values).requires_grad_(tensor.requires_grad)

        return map_tensors(proxy, batch)

    def _compact(self, tensor: Tensor, keep_values: bool) -> Tensor:
        """Of a slice of a data set, only the slice counts."""
        layout = torch.empty_like(tensor, device="meta")
        if keep_values and self._values.known(tensor) and is_small(layout.nbytes, tensor.dtype):
            return self._values.own(tensor.detach().clone())
        return fake_like(layout)

    def swap(self, tensor: Tensor, *, keep_values: bool) -> None:
        """Point the tensor itself at a twin, so that every reference to it follows."""
        if id(tensor) in self._swapped or not tensor.is_leaf or tensor.layout is not torch.strided:
            return
        proxy = None if _torch.is_wrapper(tensor) else self.proxy(tensor, keep_values=keep_values)
        self._swapped.add(id(tensor))
        self._remember(tensor)
        with _mode_of(tensor):
            tensor.grad = None
            if proxy is not None:
                is_alike = proxy.is_inference() == tensor.is_inference()
                tensor.data = proxy if is_alike else view_on(proxy.untyped_storage(), proxy)
                return
        self._undo.callback(_torch.set_wrapper_device, tensor, tensor.device)
        _torch.set_wrapper_device(tensor, CPU)
        for part in _torch.dense_parts(tensor):
            self.swap(part, keep_values=keep_values)

    def guard(self, tensor: Tensor) -> None:
        """The step may be about to give one of the user's other tensors a gradient, or other data."""
        is_users = any(self._values.is_users(part) for part in _torch.dense_parts(tensor))
        if is_users and tensor.is_leaf:
            self._remember(tensor)

    def guard_external(self, tensor: Tensor) -> None:
        """Like `guard`, and also for a weight outside the model that is itself a fake tensor."""
        if id(tensor) not in self._remembered:
            with _torch.unobserved():
                self._remember(tensor) if tensor.requires_grad and tensor.is_leaf else self.guard(tensor)

    def _remember(self, tensor: Tensor) -> None:
        if id(tensor) not in self._remembered:
            self._remembered.add(id(tensor))
            has_data = tensor.layout in (torch.strided, torch.sparse_coo) and not _torch.is_wrapper(tensor)
            data = tensor.data if has_data else None
            self._undo.callback(_put_back, tensor, data, tensor.grad, tensor.requires_grad)

    def swap_workload(self, workload: Workload) -> None:
        parameters = workload.parameters()
        if any(map(nn.parameter.is_lazy, parameters)):
            raise TraceError("The model has lazy layers with no shapes yet. Run one batch through it first.")
        self._undo.enter_context(rewound(workload, CPU))
        buffers = list(workload.model.buffers())
        self._undo.enter_context(_torch.versions_kept([*parameters, *buffers]))
        for parameter in parameters:
            self.swap(parameter, keep_values=False)
        for quantized in quantized_weights(workload.model.modules()).values():
            for tensor in quantized.tensors():
                self.swap(tensor, keep_values=False)
        rejoin(workload.model)  # as training does: moving a model leaves the aliases behind
        for buffer in buffers:
            self.swap(buffer, keep_values=True)
        self._undo.callback(keep_tables(workload.optimizer))
        for holder in state_holders(workload.optimizer):
            for key, state in holder.state.items():
                holder.state[key] = self._proxy_state(state)

    def _proxy_state(self, state: Any) -> Any:
        if isinstance(state, dict):
            return {name: self._proxy_state(value) for name, value in state.items()}
        if isinstance(state, list):
            return [self._proxy_state(value) for value in state]
        if isinstance(state, Tensor):
            return self.proxy(state, keep_values=not state.dim())  # counts of steps are needed
        return copy.copy(state)

    def let_go(self) -> None:
        """From now on a twin lives only as long as the step keeps it."""
        self._storages.clear()


def _mode_of(tensor: Tensor) -> AbstractContextManager[Any]:
    """Inference mode, or none, as the tensor was made."""
    wanted = tensor.is_inference()
    return nullcontext() if wanted == torch.is_inference_mode_enabled() else torch.inference_mode(wanted)


def _put_back(tensor: Tensor, data: Tensor | None, grad: Tensor | None, requires_grad: bool) -> None:
    with _torch.unobserved(), _mode_of(tensor):
        if not tensor.is_leaf and _torch.base_of(tensor) is tensor:
            tensor.detach_()  # a buffer that was written from a tensor with a graph
        if data is not None:
            tensor.data = data
        if tensor.is_leaf:
            tensor.requires_grad_(requires_grad).grad = grad
