"""Where weights and optimizer state lie between steps, and how they get there."""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from leanstep import _torch
from leanstep.backends.backend import HOST, Backend
from leanstep.runtime.optimizer_state import state_holders
from leanstep.runtime.quantized import plain_tensors, rejoin

_LARGEST_CODE_BOOK = 256  # which all of an 8-bit optimizer's parameters share


@dataclass
class Placement:
    weights_on_host: set[Tensor] = field(default_factory=set)  # with their gradients and state
    state_on_host: set[Tensor] = field(default_factory=set)
    # Of those, the ones that keep their first few state tensors on the device all the same.
    state_kept: dict[Tensor, int] = field(default_factory=dict)
    updated_on_host: set[Tensor] = field(default_factory=set)  # all of whose state lies there
    weights_kept: set[Tensor] = field(default_factory=set)  # which the model must find in their own places
    expandable_segments: bool = False

    def key(self) -> Any:
        sets = self.weights_on_host, self.state_on_host, self.updated_on_host
        on_host = [frozenset(map(id, tensors)) for tensors in sets]
        return on_host, {id(p): count for p, count in self.state_kept.items()}, self.expandable_segments


def offload(placement: Placement, optimizer: Optimizer, backend: Backend) -> set[Tensor]:
    """Move to the host what belongs there. Returns the parameters whose state has been placed."""
    for parameter in placement.weights_on_host:
        parameter.grad, parameter.data = None, backend.to_host(parameter.data)
    offloaded = placement.state_on_host | placement.weights_on_host
    for parameter in offloaded & optimizer.state.keys():
        state = optimizer.state[parameter]
        keys = [key for key, value in state.items() if is_bulky(value)]
        kept = 0 if parameter in placement.weights_on_host else placement.state_kept.get(parameter, 0)
        state.update({key: _torch.map_parts(state[key], backend.to_host) for key in keys[kept:]})
        state.update({key: state[key].to(backend.device) for key in keys[:kept]})
    return offloaded


def is_paged(value: object) -> bool:
    """Whether this is bitsandbytes' managed memory, which calls itself a CPU tensor and must never move."""
    return getattr(value, "is_paged", False)


def is_bulky(value: object) -> bool:
    """Whether this state may leave the device. Not told by shape: sharded state has fewer rows."""
    return isinstance(value, Tensor) and value.numel() > _LARGEST_CODE_BOOK and not is_paged(value)


def move_model(
    model: nn.Module, parameters: list[Tensor], where: torch.device, but: Set[Tensor] = frozenset()
) -> None:
    """In place, so that the optimizer, tied weights and the user's references all follow."""
    tensors = (*plain_tensors(model, parameters), *model.buffers())
    moving = [tensor for tensor in tensors if tensor.device != where and tensor not in but]
    if moving and where.type != "cpu":
        # Or a small weight could pin a large cached segment for good.
        getattr(torch, where.type).empty_cache()
    for tensor in moving:
        tensor.grad, tensor.data = None, tensor.data.to(where)
    for wrapper in filter(_torch.is_wrapper, parameters):
        _torch.set_wrapper_device(wrapper, where)
    rejoin(model)
    for module in model.modules() if moving else ():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def move_state(
    optimizer: Optimizer,
    where: torch.device,
    *,
    fused: bool = False,
    but: set[Tensor] | None = None,
    updated_on_host: Set[Tensor] = frozenset(),
) -> None:
    groups = [(holder, group) for holder in state_holders(optimizer) for group in holder.param_groups]
    for holder, group in groups:
        # torch keeps step counters on the host, unless a kernel reads them.
        counters = where if fused or group.get("fused") or group.get("capturable") else HOST
        for parameter in group["params"]:
            state, on_host = holder.state.get(parameter, {}), parameter in updated_on_host
            for key, value in state.items():
                is_placed = is_paged(value) or (but and parameter in but and is_bulky(value))
                if is_placed or not isinstance(value, Tensor):
                    continue
                on_host_by_design = not value.dim() and parameter.dim() and key == "mu_product"
                is_counter = key == "step" and "eta" not in state
                state[key] = value.to(
                    HOST if on_host else counters if is_counter or on_host_by_design else where
                )
            if (fused or on_host) and isinstance(state.get("step"), Tensor):
                state["step"] = state["step"].float()
