"""Let the allocator grow its segments by pages, where fragmentation is the obstacle."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from leanstep import _torch
from leanstep.analysis.analysis import Analysis
from leanstep.runtime.step import Step
from leanstep.strategies.base import Declined, Strategy


@dataclass(frozen=True)
class ExpandableSegments(Strategy):
    name = "expandable_segments"
    role = "fixed"
    touches_gradients = False
    places_state = True

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        if not analysis.hardware.is_cuda:
            raise Declined("Only CUDA's allocator has segments.")
        if analysis.hardware.present and (
            sys.platform != "linux" or "cudaMallocAsync" in _torch.allocator_settings()
        ):
            raise Declined("It needs Linux and torch's native allocator.")
        return [[cls()]]

    def apply(self, step: Step, analysis: Analysis) -> None:
        step.expandable_segments = True

    def describe(self, analysis: Analysis) -> str:
        return "Closes the gaps between tensors. These figures are reserved, not allocated, bytes."
