"""Let the allocator grow its segments by pages, where fragmentation is the obstacle."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from leanstep.analysis.analysis import Analysis
from leanstep.backends.segments import why_fixed_segments
from leanstep.core.resources import Resource
from leanstep.runtime.hooks import Hooks
from leanstep.strategies.base import Declined, Strategy
from leanstep.tracing.estimate import Estimate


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
        if why := why_fixed_segments(analysis.hardware):
            raise Declined(why)
        return [[cls()]]

    def obstacle(self, analysis: Analysis) -> str:
        return why_fixed_segments(analysis.hardware).removesuffix(".") if analysis.hardware.is_gpu else ""

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        hooks.placement.expandable_segments = True

    def estimate(self, estimate: Estimate, analysis: Analysis) -> None:
        """It changes no tensor."""

    def describe(self, analysis: Analysis) -> str:
        return "Closes the gaps between tensors. These figures are reserved, not allocated, bytes."
