"""Free gradients after each update. It is torch's default, so it is shown and never counted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from leanstep.engine.step import Step
from leanstep.plans import Plan
from leanstep.strategies.base import Strategy
from leanstep.survey.survey import Survey


@dataclass(frozen=True)
class SetToNone(Strategy):
    name = "set_to_none"
    role = "fixed"
    touches_gradients = False

    enabled: bool = True

    @classmethod
    def ladders(cls, survey: Survey) -> Sequence[Sequence[Self]]:
        return [[cls()]]

    def conflict(self, plan: Plan, survey: Survey) -> str:
        others = plan.strategies.keys() & {
            "lean_update",
            "update_in_backward",
            "optimizer_offload",
            "weight_streaming",
        }
        return f"{min(others)} frees the gradients" if others and not self.enabled else ""

    def apply(self, step: Step, survey: Survey) -> None:
        step.zero_fills_gradients = not self.enabled

    def describe(self, survey: Survey) -> str:
        return "Already torch's default. Shown against zero-filled gradients, and not counted."
