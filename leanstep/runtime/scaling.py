"""Autocast's types, and loss scaling for fp16 with the schedule of `torch.amp.GradScaler`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from leanstep import _torch
from leanstep.core import tracer
from leanstep.core.errors import UsageError

logger = logging.getLogger("leanstep")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_GROWTH_INTERVAL = 2000
_FIRST_SCALE, _LOWEST_SCALE = 2.0**16, 2.0**-24
_SKIPS_TO_WARN, _SKIPS_TO_STOP = 20, 100  # in a row. The first scale is down to 1 after 16


@dataclass
class LossScaler:
    """Unlike `GradScaler`, it comes back from a scale that has fallen too low for anything to be learned."""

    scale: float = _FIRST_SCALE
    clean_steps: int = 0

    def __post_init__(self) -> None:
        self._skips = 0

    def unscale(self, gradients: Sequence[torch.Tensor]) -> tuple[bool, bool]:
        """Return whether no gradient overflowed, and whether the scale is needlessly far below 1."""
        flags = _torch.unscale_all(gradients, 1 / self.scale)
        if tracer.simulated():
            return True, False
        finite = not any(flag.item() for flag in flags)
        # Gradients that need such a scale are near fp16's largest number after it, and not below 1.
        values = (part for g in gradients for part in _torch.dense_parts(g) if part.is_floating_point())
        tiny = (not v.numel() or float(v.abs().max()) * self.scale < 1 for v in values)
        return finite, finite and self.scale < 1 and all(tiny)

    def advance(self, finite: bool, too_low: bool) -> None:
        """Set the next step's scale. Raises UsageError once training has stalled for good."""
        if finite and too_low:
            logger.warning(
                "leanstep: fp16's loss scale had fallen to %.1g, where gradients vanish. "
                "This batch is skipped, and the scale starts again.",
                self.scale,
            )
            self.scale, self.clean_steps = _FIRST_SCALE, 0
        elif finite:
            self.clean_steps, self._skips = self.clean_steps + 1, 0
            if self.clean_steps == _GROWTH_INTERVAL:
                self.scale, self.clean_steps = self.scale * 2, 0
        else:
            self.scale, self.clean_steps = max(self.scale / 2, _LOWEST_SCALE), 0
            self._skip()

    def _skip(self) -> None:
        self._skips += 1
        text = (
            f"{self._skips} steps in a row have overflowed in fp16 and were skipped, at any loss scale. "
            "Look for NaN or huge values in the data, or use mixed_precision='bf16' or 'no'."
        )
        if self._skips == _SKIPS_TO_WARN:
            logger.warning("leanstep: %s", text)
        elif self._skips >= _SKIPS_TO_STOP:
            self._skips = 0
            raise UsageError(f"Training has stalled: {text} The weights are those of the last good step.")
