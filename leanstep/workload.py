"""What is trained: the user's own objects and one batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from leanstep.errors import UsageError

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

    def parameters(self) -> list[torch.Tensor]:
        """The model's, then any that only the optimizer knows, such as a loss's temperature."""
        optimized = (p for group in self.optimizer.param_groups for p in group["params"])
        return list(dict.fromkeys([*self.model.parameters(), *optimized]))
