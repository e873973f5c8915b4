"""An optimizer's own `zero_grad`, which may count, keep part of the gradients, or fill them with zeros."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from leanstep.runtime.optimizer_set import parts_of
from leanstep.runtime.optimizer_traits import clears_its_own_way

Carried = dict[Tensor, Tensor | None]  # None stands for zeros


def call_own_zero_grad(optimizer: Optimizer) -> Carried | None:
    """Call it once for a batch, and set aside what it leaves. None if the optimizer has only torch's."""
    if not any(map(clears_its_own_way, parts_of(optimizer))):
        return None
    optimizer.zero_grad()
    carried: Carried = {}
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        if (gradient := parameter.grad) is not None:
            carried[parameter] = gradient if gradient.is_sparse or gradient.any() else None
            parameter.grad = None
    return carried


@torch.no_grad()
def add_back(carried: Carried) -> None:
    """Add them to this step's gradients, as the backward pass would have."""
    for parameter, gradient in carried.items():
        if parameter.grad is None:
            parameter.grad = (
                torch.zeros_like(parameter) if gradient is None else gradient.to(parameter.device, copy=True)
            )
        elif gradient is not None:
            parameter.grad += gradient.to(parameter.device)
