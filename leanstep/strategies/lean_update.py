"""A fused or sliced update, in place of `foreach` and its temporary as large as the weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from leanstep.engine.step import Step
from leanstep.engine.update import default_slice_bytes
from leanstep.plans import Plan
from leanstep.report import Numerics
from leanstep.strategies.base import Strategy, require_slices
from leanstep.survey.survey import Survey
from leanstep.units import format_size


@dataclass(frozen=True)
class LeanUpdate(Strategy):
    name = "lean_update"
    role = "free"
    touches_gradients = False
    places_state = True  # a fused update keeps its step counters on the device

    fused: bool = False
    slice_bytes: int | None = None

    def __post_init__(self) -> None:
        if self.slice_bytes is not None and self.slice_bytes < 1:
            raise ValueError("slice_bytes must be positive")

    @classmethod
    def ladders(cls, survey: Survey) -> Sequence[Sequence[Self]]:
        require_slices(survey)
        fused = _can_fuse(survey)
        return [[cls(fused), cls(fused, default_slice_bytes(survey.workload.parameters()) // 4)]]

    def conflict(self, plan: Plan, survey: Survey) -> str:
        return (
            "this optimizer has no fused kernel for these gradients"
            if self.fused and not _can_fuse(survey)
            else ""
        )

    def apply(self, step: Step, survey: Survey) -> None:
        require_slices(survey)
        step.update.in_parts, step.update.fused = True, self.fused
        step.update.slice_bytes = self.slice_bytes or step.update.slice_bytes

    def describe(self, survey: Survey) -> str:
        if self.fused:
            return "A fused update, which needs no temporary."
        size = self.slice_bytes or default_slice_bytes(survey.workload.parameters())
        return f"Updates {format_size(size)} of weights at a time."

    def numerics(self, survey: Survey) -> Numerics:
        return "reordered_sums" if self.fused else "identical"


def _can_fuse(survey: Survey) -> bool:
    # The fused kernels round half-precision weights differently.
    full = all(p.element_size() >= 4 for p in survey.workload.parameters() if p.requires_grad)
    return survey.traits.fusable and (full or survey.hardware.is_cuda) and not survey.seen.sparse_gradients
