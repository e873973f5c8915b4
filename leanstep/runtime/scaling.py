"""Autocast's types, and loss scaling for fp16 with the schedule of `torch.amp.GradScaler`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from leanstep import _torch
from leanstep.core import tracer

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_GROWTH_INTERVAL = 2000


@dataclass
class LossScaler:
    scale: float = 2.0**16
    clean_steps: int = 0

    def unscale(self, gradients: Sequence[torch.Tensor]) -> bool:
        """False if a gradient overflowed."""
        flags = _torch.unscale_all(gradients, 1 / self.scale)
        return tracer.simulated() or not any(flag.item() for flag in flags)

    def advance(self, finite: bool) -> None:
        self.clean_steps = self.clean_steps + 1 if finite else 0
        if not finite:
            self.scale /= 2
        elif self.clean_steps == _GROWTH_INTERVAL:
            self.scale, self.clean_steps = self.scale * 2, 0
