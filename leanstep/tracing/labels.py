"""Gives allocations their category, and weights and their state a module."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from leanstep import _torch
from leanstep.core.trace import Allocation, Category
from leanstep.core.trees import flat_tensors
from leanstep.runtime.optimizer_state import members
from leanstep.runtime.quantized import quantized_weights


class Labels:
    def __init__(self, allocations_of: Callable[[Tensor], list[Allocation]]) -> None:
        self._allocations_of = allocations_of
        self._optimizers: list[weakref.ref[torch.optim.Optimizer]] = []
        # What forward passes made since backward last ran, and whether autograd was recording then.
        self._from_forward: dict[Allocation, bool] = {}

    def settle(self, tensor: Tensor, category: Category, module: str | None = None) -> None:
        allocations = self._allocations_of(tensor)
        if category == "activations":  # what is saved may be a view of a weight or of the batch
            _mark_saved(allocations)
            return
        for allocation in allocations:
            allocation.category = category
            if module is not None:
                allocation.module = module

    def adopt_model(self, model: nn.Module) -> None:
        seen: set[int] = set()  # a tied weight belongs to its first owner
        quantized = quantized_weights(model.modules())
        for name, module in model.named_modules():
            for tensor in (*_torch.own_parameters(module).values(), *_torch.own_buffers(module).values()):
                if tensor is not None and id(tensor) not in seen and not nn.parameter.is_lazy(tensor):
                    seen.add(id(tensor))
                    self.settle(tensor, "parameters" if isinstance(tensor, nn.Parameter) else "buffers", name)
                    for scale in quantized[tensor].scales if quantized and tensor in quantized else ():
                        self.settle(scale, "parameters", name)
                    if tensor.is_leaf and tensor.grad is not None:
                        self.settle(tensor.grad, "gradients", name)

    def adopt_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        for member in members(optimizer):
            if all(known() is not member for known in self._optimizers):
                self._optimizers.append(weakref.ref(member))
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if not nn.parameter.is_lazy(parameter):
                    self.settle(parameter, "parameters")
        self.find_optimizer_state()

    def find_optimizer_state(self) -> None:
        for known in self._optimizers:
            for parameter, state in list(getattr(known(), "state", {}).items()):
                owners = self._allocations_of(parameter) if isinstance(parameter, Tensor) else []
                for tensor in flat_tensors(list(state.values()) if isinstance(state, dict) else state):
                    for allocation in self._allocations_of(tensor):
                        if allocation.category != "parameters":
                            allocation.category = "optimizer_state"
                            allocation.module = owners[0].module if owners else ""

    def made(
        self, op: str, inputs: list[Allocation], made: list[Allocation], result: Any, in_backward: bool
    ) -> None:
        is_recording = torch.is_grad_enabled()
        if (
            op == "_to_copy"
            and inputs
            and inputs[0].category == "parameters"
            and made[0].bytes < inputs[0].bytes
        ):
            made[0].category = "autocast_copies"
        elif is_recording or not in_backward:
            for allocation in made:
                self._from_forward[allocation] = is_recording
        elif op in ("clone", "new_empty_strided"):
            self.spot_gradient(result)

    def spot_gradient(self, tensor: Tensor) -> None:
        """Label a tensor that autograd takes over as a `.grad`, which may be gone before backward ends."""
        leaf = getattr(_torch.running_node(), "variable", None)
        if leaf is None or leaf.grad is not None or tensor.shape != leaf.shape:
            return
        owners = self._allocations_of(leaf)
        for allocation in self._allocations_of(tensor) if owners else ():
            if owners[0].category == "parameters" and allocation.category in ("temporaries", "activations"):
                allocation.category, allocation.module = "gradients", owners[0].module

    def released(self, allocation: Allocation) -> None:
        self._from_forward.pop(allocation, None)

    def merged(self, copy: Allocation, original: Allocation) -> None:
        if copy in self._from_forward:
            self._from_forward[original] = self._from_forward.pop(copy)

    def backward_runs(self) -> None:
        """Label what the forward pass has left alive as saved for backward."""
        if self._from_forward and not torch.is_grad_enabled():
            saved, self._from_forward = self._from_forward, {}
            _mark_saved(list(saved))

    def forward_so_far(self) -> None:
        """Label saved tensors before backward has run, as after running out of memory."""
        _mark_saved([allocation for allocation, recorded in list(self._from_forward.items()) if recorded])


def _mark_saved(allocations: list[Allocation]) -> None:
    for allocation in allocations:
        if allocation.category == "temporaries":
            allocation.category = "activations"
