"""Autocast to bf16, or to fp16 with loss scaling. Weights and optimizer state keep their type."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import torch

from leanstep.analysis.analysis import Analysis
from leanstep.core.figures import Numerics
from leanstep.core.plans import Plan
from leanstep.runtime.scaling import LossScaler
from leanstep.runtime.step import Step
from leanstep.strategies.base import Declined, Strategy

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class MixedPrecision(Strategy):
    name = "mixed_precision"
    role = "switch"

    dtype: Literal["bf16", "fp16"] = "bf16"

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        if analysis.profile.has_own_autocast:
            raise Declined("The model or the loss already uses autocast.")
        if all(p.dtype != torch.float32 for p in analysis.workload.parameters()):
            raise Declined("The model has no float32 weights.")
        return [[cls("bf16" if analysis.hardware.supports_bf16 else "fp16")]]

    def conflict(self, plan: Plan, analysis: Analysis) -> str:
        if self.dtype == "bf16" and not analysis.hardware.supports_bf16:
            return f"{analysis.hardware.name} has no bf16; use fp16"
        if self.dtype == "fp16" and any(
            p.requires_grad and p.element_size() < 4 for p in analysis.workload.parameters()
        ):
            return "loss scaling needs the trained weights in float32"
        return ""

    def apply(self, step: Step, analysis: Analysis) -> None:
        self.cast(step)
        if self.dtype == "fp16":
            step.scaler = LossScaler()

    def cast(self, step: Step) -> None:
        step.around_forward.append(lambda: torch.autocast(step.backend.device.type, DTYPES[self.dtype]))

    def describe(self, analysis: Analysis) -> str:
        return "Autocast to bf16." if self.dtype == "bf16" else "Autocast to fp16, with loss scaling."

    def numerics(self, analysis: Analysis) -> Numerics:
        return "lower_precision"
