"""A memory budget for a loop that stays the user's own."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer

from leanstep.attachment.loop import Loop
from leanstep.attachment.plans import Settings
from leanstep.core.plans import Plan
from leanstep.reporting.report import Report


class Attachment:
    """What `attach` returns. The loop stays attached whether or not this is kept."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    def report(self) -> Report:
        """Explain the plan for the largest batch so far."""
        return self._loop.report()

    def close(self) -> None:
        """Hand the model and the optimizer back. What was offloaded returns if the device has room."""
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def attach(
    model: nn.Module | Sequence[nn.Module],
    optimizer: Optimizer | Sequence[Optimizer],
    budget: int | str = "auto",
    *,
    mixed_precision: str = "auto",
    device: torch.device | str | None = None,
    host_memory: int | str | None = None,
    compile: bool = False,
    plan: Plan | Mapping[str, Any] | str | Path | None = None,
    verify: bool = True,
) -> Attachment:
    """Keep your own training loop inside a memory budget. Nothing else in the loop changes.

    Args:
        model: The model, or a list of models that share the budget.
        optimizer: An optimizer built on its parameters, or a list of them.
        budget: Bytes, a size such as "6GiB" or "50%", or "auto" for all that is free.
        mixed_precision: "no", "bf16", "fp16", or "auto" to lower the precision only if nothing else fits.
        device: Where to train. By default, where the model is.
        host_memory: The most that offloading may take of the host's memory.
        compile: Allow `torch.compile` on repeated blocks.
        plan: A plan, a report, or the path of either, to use in place of the search.
        verify: Compare each new plan with the plain pass, on a few rows of a real batch.
    """
    settings = Settings(budget, mixed_precision, device, host_memory, compile, plan, verify)
    return Attachment(Loop(model, optimizer, settings))
