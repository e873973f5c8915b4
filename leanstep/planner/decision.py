"""A plan that has been traced and held against the limits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from leanstep.core.plans import Plan
from leanstep.core.trace import Trace
from leanstep.planner.budget import Limits
from leanstep.strategies.base import Declined


@dataclass(frozen=True)
class Decision:
    plan: Plan
    fits: bool
    limits: Limits
    traced: Callable[[], Trace]  # with much room to spare, the step is traced only for a report
    need: int  # bytes of budget that the plan takes, margin included
    declined: Mapping[str, Declined] = field(default_factory=dict)
    is_given: bool = False  # the user chose the plan
    rival: Plan | None = None  # predicted to be so nearly as fast that only real steps can tell

    @property
    def trace(self) -> Trace:
        return self.traced()
