"""Let the allocator grow its segments by pages, where fragmentation is the obstacle."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from leanstep.engine import internals
from leanstep.engine.step import Step
from leanstep.strategies.base import Declined, Strategy
from leanstep.survey.survey import Survey


@dataclass(frozen=True)
class ExpandableSegments(Strategy):
    name = "expandable_segments"
    role = "fixed"
    touches_gradients = False
    places_state = True

    @classmethod
    def ladders(cls, survey: Survey) -> Sequence[Sequence[Self]]:
        if not survey.hardware.is_cuda:
            raise Declined("Only CUDA's allocator has segments.")
        if survey.hardware.present and (
            sys.platform != "linux" or "cudaMallocAsync" in internals.allocator_settings()
        ):
            raise Declined("It needs Linux and torch's native allocator.")
        return [[cls()]]

    def apply(self, step: Step, survey: Survey) -> None:
        step.expandable_segments = True

    def describe(self, survey: Survey) -> str:
        return "Closes the gaps between tensors. These figures are reserved, not allocated, bytes."
