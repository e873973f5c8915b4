"""Where a step meets the other processes of a job."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


class Ranks:
    """One process on its own. A job of several overrides these."""

    count = 1

    def arrange(self) -> None:
        """Called before weights and optimizer state are placed for the step."""

    def in_use(self, weights: set[Tensor]) -> set[Tensor]:
        """What the model computes with in place of these parameters, while a forward pass runs."""
        return weights

    def micro_batch(self, *, last: bool) -> AbstractContextManager[None]:
        """Encloses the forward and the backward pass of one micro-batch."""
        return nullcontext()

    def total(self, counted: float) -> float:
        """The loss's denominator over all ranks. Called once a step, before the last backward pass."""
        return counted

    def backward(self, loss: Tensor, weight: float, *, last: bool) -> None:
        """A weight of 0 marks a micro-batch with nothing to count, whose gradients could be NaN."""
        if weight:
            (loss if weight == 1 else loss * weight).backward()

    def reduce(self, parameters: Sequence[Tensor], loss: Tensor) -> Tensor:
        """Called after the last backward pass. Returns the loss of the joined batch."""
        return loss

    def all_true(self, flag: bool) -> bool:
        return flag

    def clip(self, parameters: Sequence[Tensor], max_norm: float) -> Tensor:
        gradients = [p.grad for p in parameters if p.grad is not None]
        if not any(gradient.is_sparse for gradient in gradients):
            return torch.nn.utils.clip_grad_norm_(parameters, max_norm)
        # torch's own raises on sparse gradients.
        norm = torch.nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in gradients])
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for gradient in gradients:
            gradient.mul_(factor.to(gradient.device))
        return norm
