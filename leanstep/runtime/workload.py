"""What is trained: the user's own objects and one batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from leanstep import _torch
from leanstep.core.errors import UsageError
from leanstep.runtime.optimizer_set import parts_of
from leanstep.runtime.quantized import awaits_quantization
from leanstep.runtime.reach import Reach, objects_in

LossFn = Callable[[Any, Any], Any]
SplitBatch = Callable[[Any, int], Sequence[Any]]


def default_loss(model: nn.Module, batch: Any) -> torch.Tensor:
    way_out = "Pass loss_fn(model, batch), returning a scalar loss."
    if not isinstance(batch, Mapping):
        raise UsageError(
            f"The default loss is model(**batch).loss, but the batch is a {type(batch).__name__}. {way_out}"
        )
    outputs = model(**batch)
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", None)
    if loss is None:
        raise UsageError(f"model(**batch) returned no loss. Does the batch hold labels? {way_out}")
    return loss


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss_fn: LossFn
    batch: Any
    max_grad_norm: float | None = None
    split_batch: SplitBatch | None = None
    on_gradients: Callable[[Any], None] | None = None
    # The user's parameter for each that a sharded model holds in its place.
    originals: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)

    def parameters(self) -> list[torch.Tensor]:
        """The model's, then any that only the optimizer knows, such as a loss's temperature."""
        optimized = (p for group in self.optimizer.param_groups for p in group["params"])
        return list(dict.fromkeys(self.originals.get(p, p) for p in (*self.model.parameters(), *optimized)))

    def reach(self, *also: Any) -> Reach:
        """Find the state that the model and the loss can get at, and whatever is in `also`."""
        roots = [self.loss_fn, *_torch.global_hook_tables(), *objects_in(self.batch), *also]
        return Reach(self.model.named_modules(), roots)


def checked(workload: Workload) -> Workload:
    """The workload, if its parts are what they should be and belong together."""
    model, optimizer, norm = workload.model, workload.optimizer, workload.max_grad_norm
    if not isinstance(model, nn.Module):
        raise UsageError(f"The model is a {type(model).__name__}. Pass a torch.nn.Module.")
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(
            f"The optimizer is a {type(optimizer).__name__}. "
            "Pass a built one, such as torch.optim.AdamW(model.parameters())."
        )
    if any(isinstance(part, torch.optim.LBFGS) for part in parts_of(optimizer)):
        raise UsageError(
            "LBFGS runs the step itself through a closure, so it cannot be planned. Use another optimizer."
        )
    own = set(model.parameters())
    if any(map(nn.parameter.is_lazy, own)):
        raise UsageError("The model has lazy layers with no shapes yet. Run one batch through it first.")
    if any(parameter.is_meta for parameter in own):
        raise UsageError("The model's weights are on the meta device. Load them first; the CPU will do.")
    if any(map(awaits_quantization, own)):
        raise UsageError(
            "The model has bitsandbytes layers that are not quantized yet; their first move does that. "
            "Call model.to('cuda') first, or model.to('cpu') if the card is too small or absent."
        )
    if not any(p in own for group in optimizer.param_groups for p in group["params"]):
        raise UsageError(
            "The optimizer holds none of this model's parameters. Build it from model.parameters(), "
            "after any copying or wrapping of the model."
        )
    if not any(p.requires_grad for p in workload.parameters()):
        raise UsageError("Every parameter is frozen. Set requires_grad=True on the ones to train.")
    if _torch.is_criterion(workload.loss_fn):
        raise UsageError(
            f"loss_fn is called as loss_fn(model, batch), but this is a {type(workload.loss_fn).__name__}. "
            "Wrap it: lambda model, batch: criterion(model(batch[0]), batch[1])."
        )
    for name in ("loss_fn", "split_batch", "on_gradients"):
        if getattr(workload, name) is not None and not callable(getattr(workload, name)):
            raise UsageError(f"{name} is a {type(getattr(workload, name)).__name__}. Pass a function.")
    if norm is not None and not (isinstance(norm, int | float) and norm > 0):
        raise UsageError(f"max_grad_norm is {norm!r}. Give a positive number, or None for no clipping.")
    return workload
