"""Put weights and optimizer state where a step wants them, and cap the allocator."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from leanstep.core import tracer
from leanstep.runtime.optimizer_state import state_holders
from leanstep.runtime.step import Step


def arrange(step: Step) -> None:
    """Moves to the host come first, to make room for the rest."""
    step.ranks.arrange()
    backend, states = step.backend, step.workload.optimizer.state
    for parameter in step.weights_on_host:
        parameter.grad, parameter.data = None, backend.to_host(parameter.data)
    offloaded = step.update.state_on_host | step.weights_on_host
    for parameter in offloaded & states.keys():
        state = states[parameter]
        keys = [key for key, value in state.items() if _is_bulky(value)]
        kept = 0 if parameter in step.weights_on_host else step.update.state_kept.get(parameter, 0)
        state.update({key: backend.to_host(state[key]) for key in keys[kept:]})
        state.update({key: state[key].to(backend.device) for key in keys[:kept]})
    if tracer.simulated():
        return
    backend.use_expandable_segments(step.expandable_segments)
    move_model(
        step.workload.model, [p for p in step.parameters if p not in step.weights_on_host], backend.device
    )
    move_state(step.workload.optimizer, backend.device, fused=step.update.fused, but=offloaded)


def _is_bulky(value: object) -> bool:
    """Not told by its shape, since sharded state has fewer rows than its parameter."""
    return isinstance(value, Tensor) and value.dim() > 0


def move_model(model: nn.Module, parameters: list[Tensor], where: torch.device) -> None:
    """In place, so that the optimizer, tied weights and the user's references all follow."""
    moving = [tensor for tensor in (*parameters, *model.buffers()) if tensor.device != where]
    if moving and where.type == "cuda":
        torch.cuda.empty_cache()  # or a small weight could pin a large cached segment for good
    for tensor in moving:
        tensor.grad, tensor.data = None, tensor.data.to(where)
    for module in model.modules() if moving else ():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def move_state(
    optimizer: Optimizer, where: torch.device, *, fused: bool = False, but: set[Tensor] | None = None
) -> None:
    groups = [(holder, group) for holder in state_holders(optimizer) for group in holder.param_groups]
    for holder, group in groups:
        # torch keeps step counters on the host, unless a kernel reads them.
        counters = where if fused or group.get("fused") or group.get("capturable") else torch.device("cpu")
        for parameter in group["params"]:
            state = holder.state.get(parameter, {})
            for key, value in state.items():
                if not isinstance(value, Tensor) or (but and parameter in but and _is_bulky(value)):
                    continue
                on_host_by_design = not value.dim() and parameter.dim() and key == "mu_product"
                is_counter = key == "step" and "eta" not in state
                state[key] = value.to(counters if is_counter or on_host_by_design else where)
            if fused and isinstance(state.get("step"), Tensor):
                state["step"] = state["step"].float()
