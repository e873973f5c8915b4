"""Let the allocator grow its segments by pages, where fragmentation is the obstacle."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from leanstep import _torch
from leanstep.analysis.analysis import Analysis
from leanstep.core.resources import Resource
from leanstep.runtime.hooks import Hooks
from leanstep.strategies.base import Declined, Strategy


@dataclass(frozen=True)
class ExpandableSegments(Strategy):
    """An option of torch's allocator. Mapping pages costs time whenever the cache is given back."""

    name = "expandable_segments"
    role = "fixed"
    claims = frozenset({Resource.ALLOCATOR})
    lowers = frozenset({"fragmentation"})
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

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        hooks.placement.expandable_segments = True

    def describe(self, analysis: Analysis) -> str:
        return "Closes the gaps between tensors. These figures are reserved, not allocated, bytes."
