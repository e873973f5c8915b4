"""Autocast to bf16, or to fp16 with loss scaling. Weights and optimizer state keep their type."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import torch

from leanstep.engine.scaling import LossScaler
from leanstep.engine.step import Step
from leanstep.plans import Plan
from leanstep.report import Numerics
from leanstep.strategies.base import Declined, Strategy
from leanstep.survey.survey import Survey

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class MixedPrecision(Strategy):
    name = "mixed_precision"
    role = "switch"

    dtype: Literal["bf16", "fp16"] = "bf16"

    @classmethod
    def ladders(cls, survey: Survey) -> Sequence[Sequence[Self]]:
        if survey.seen.has_own_autocast:
            raise Declined("The model or the loss already uses autocast.")
        if all(p.dtype != torch.float32 for p in survey.workload.parameters()):
            raise Declined("The model has no float32 weights.")
        return [[cls("bf16" if survey.hardware.supports_bf16 else "fp16")]]

    def conflict(self, plan: Plan, survey: Survey) -> str:
        if self.dtype == "bf16" and not survey.hardware.supports_bf16:
            return f"{survey.hardware.name} has no bf16; use fp16"
        if self.dtype == "fp16" and any(
            p.requires_grad and p.element_size() < 4 for p in survey.workload.parameters()
        ):
            return "loss scaling needs the trained weights in float32"
        return ""

    def apply(self, step: Step, survey: Survey) -> None:
        self.cast(step)
        if self.dtype == "fp16":
            step.scaler = LossScaler()

    def cast(self, step: Step) -> None:
        step.around_forward.append(lambda: torch.autocast(step.device.where.type, DTYPES[self.dtype]))

    def describe(self, survey: Survey) -> str:
        return "Autocast to bf16." if self.dtype == "bf16" else "Autocast to fp16, with loss scaling."

    def numerics(self, survey: Survey) -> Numerics:
        return "lower_precision"
