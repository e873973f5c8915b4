"""Where a step meets the other processes of a job."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Reducer(Protocol):
    """Joins the ranks' losses and gradients. The defaults are those of one process."""

    count: int = 1  # of ranks
    reduces_each_pass: bool = False  # so all ranks must run as many micro-batches

    def arrange(self) -> None:
        """Called before weights and optimizer state are placed for the step."""
        return

    def in_use(self, weights: set[Tensor]) -> set[Tensor]:
        """What the model computes with in place of these parameters, while a forward pass runs."""
        return weights

    def around_pass(self) -> AbstractContextManager[None]:
        return nullcontext()

    def forward(self, run: Callable[[], T]) -> T:
        return run()

    def gather(self, topic: str, value: T) -> list[T]:
        """Every rank's value."""
        return [value]

    def share(self, *, weighted: bool) -> float:
        """The factor for this rank's loss. `weighted` says that it has been divided by all ranks' count."""
        return 1.0

    def backward(self, loss: Tensor, weight: float, *, last: bool) -> None:
        weighted_backward(loss, weight)

    def reduce(self, parameters: Sequence[Tensor], loss: Tensor) -> Tensor:
        """Called after the last backward pass. Returns the loss of the joined batch."""
        return loss

    def clip(self, parameters: Sequence[Tensor], max_norm: float) -> Tensor:
        return clip_by_norm(parameters, max_norm)

    def around_update(self) -> AbstractContextManager[None]:
        return nullcontext()

    def end_step(self) -> None:
        return


class NoReducer(Reducer):
    pass


def weighted_backward(loss: Tensor, weight: float) -> None:
    """Run backward, unless a weight of 0 marks a loss with nothing to count, whose gradients could be NaN."""
    if weight:
        (loss if weight == 1 else loss * weight).backward()


def clip_by_norm(parameters: Sequence[Tensor], max_norm: float) -> Tensor:
    gradients = [p.grad for p in parameters if p.grad is not None]
    if not any(gradient.is_sparse for gradient in gradients):
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm)
    return scale_to_norm(gradients, total_norm(gradients), max_norm)  # torch's own raises on sparse ones


def total_norm(gradients: Sequence[Tensor]) -> Tensor:
    return torch.nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in gradients])


def scale_to_norm(gradients: Sequence[Tensor], norm: Tensor, max_norm: float) -> Tensor:
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for gradient in gradients:
        gradient.mul_(factor.to(gradient.device))
    return norm
