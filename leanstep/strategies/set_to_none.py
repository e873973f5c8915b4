"""Free gradients after each update. It is torch's default, so it is shown and never counted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from leanstep.analysis.analysis import Analysis
from leanstep.core.plans import Plan
from leanstep.runtime.step import Step
from leanstep.strategies.base import Strategy


@dataclass(frozen=True)
class SetToNone(Strategy):
    name = "set_to_none"
    role = "fixed"
    touches_gradients = False

    enabled: bool = True

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        return [[cls()]]

    def conflict(self, plan: Plan, analysis: Analysis) -> str:
        others = plan.strategies.keys() & {
            "lean_update",
            "update_in_backward",
            "optimizer_offload",
            "weight_streaming",
        }
        return f"{min(others)} frees the gradients" if others and not self.enabled else ""

    def apply(self, step: Step, analysis: Analysis) -> None:
        step.zero_fills_gradients = not self.enabled

    def describe(self, analysis: Analysis) -> str:
        return "Already torch's default. Shown against zero-filled gradients, and not counted."
