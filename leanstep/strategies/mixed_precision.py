"""Autocast to bf16, or to fp16 with loss scaling. Weights and optimizer state keep their type."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, Self

import torch

from leanstep.analysis.analysis import Analysis
from leanstep.core.figures import Numerics
from leanstep.core.options import Options
from leanstep.core.resources import Resource
from leanstep.runtime.hooks import Hooks
from leanstep.runtime.scaling import DTYPES, LossScaler
from leanstep.strategies.base import Declined, Strategy


@dataclass(frozen=True)
class MixedPrecision(Strategy):
    """torch's automatic mixed precision. It costs precision, and on a card it gains time."""

    name = "mixed_precision"
    role = "boolean"
    claims = frozenset({Resource.PRECISION})

    dtype: Literal["bf16", "fp16"] = "bf16"

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        if asked := cls.requested(analysis.options):
            return [[asked]]
        if analysis.options.mixed_precision == "no":
            raise Declined("mixed_precision is 'no'.")
        if analysis.profile.has_own_autocast:
            raise Declined("The model or the loss already uses autocast.")
        if all(p.dtype != torch.float32 for p in analysis.workload.parameters()):
            raise Declined("The model has no float32 weights.")
        return [[cls("bf16" if analysis.hardware.supports_bf16 else "fp16")]]

    @classmethod
    def requested(cls, options: Options) -> Self | None:
        return (
            cls.from_settings({"dtype": options.mixed_precision})
            if options.mixed_precision in DTYPES
            else None
        )

    def claimed(self) -> frozenset[Resource]:
        return self.claims | {Resource.ALL_GRADIENTS} if self.dtype == "fp16" else self.claims

    def obstacle(self, analysis: Analysis) -> str:
        if self.dtype == "bf16" and not analysis.hardware.supports_bf16:
            return f"{analysis.hardware.name} has no bf16; use fp16"
        if self.dtype == "fp16" and any(
            p.requires_grad and p.element_size() < 4 for p in analysis.workload.parameters()
        ):
            return "loss scaling needs the trained weights in float32"
        return ""

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        hooks.autocast = partial(torch.autocast, hooks.backend.device.type, DTYPES[self.dtype])
        hooks.around_forward.append(hooks.autocast)
        if self.dtype == "fp16":
            hooks.scaler = LossScaler()

    def describe(self, analysis: Analysis) -> str:
        return "Autocast to bf16." if self.dtype == "bf16" else "Autocast to fp16, with loss scaling."

    def numerics(self, analysis: Analysis) -> Numerics:
        return "lower_precision"
