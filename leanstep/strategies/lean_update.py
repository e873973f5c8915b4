"""A fused or sliced update, in place of `foreach` and its temporary as large as the weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from leanstep.analysis.analysis import Analysis
from leanstep.core.figures import Numerics
from leanstep.core.resources import Resource
from leanstep.runtime.hooks import Hooks
from leanstep.runtime.update import default_slice_bytes
from leanstep.strategies.base import Strategy, require_slices
from leanstep.units import format_size


@dataclass(frozen=True)
class LeanUpdate(Strategy):
    """torch's fused optimizers, or a chunked step. Fusing gains time, and each slice costs a call."""

    name = "lean_update"
    role = "zero_cost"
    claims = frozenset({Resource.GRADIENT_STORAGE})
    lowers = frozenset({"update"})
    touches_gradients = False
    places_state = True  # a fused update keeps its step counters on the device

    fused: bool = False
    slice_bytes: int | None = None

    def __post_init__(self) -> None:
        if self.slice_bytes is not None and self.slice_bytes < 1:
            raise ValueError("slice_bytes must be positive")

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        require_slices(analysis)
        fused = _can_fuse(analysis)
        return [[cls(fused), cls(fused, default_slice_bytes(analysis.workload.parameters()) // 4)]]

    def obstacle(self, analysis: Analysis) -> str:
        return (
            "this optimizer has no fused kernel for these gradients"
            if self.fused and not _can_fuse(analysis)
            else ""
        )

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        require_slices(analysis)
        hooks.update.in_parts, hooks.update.fused = True, self.fused
        hooks.update.slice_bytes = self.slice_bytes or hooks.update.slice_bytes

    def describe(self, analysis: Analysis) -> str:
        if self.fused:
            return "A fused update, which needs no temporary."
        size = self.slice_bytes or default_slice_bytes(analysis.workload.parameters())
        return f"Updates {format_size(size)} of weights at a time."

    def numerics(self, analysis: Analysis) -> Numerics:
        return "reordered_sums" if self.fused else "identical"


def _can_fuse(analysis: Analysis) -> bool:
    # The fused kernels round half-precision weights differently.
    full = all(p.element_size() >= 4 for p in analysis.workload.parameters() if p.requires_grad)
    return (
        analysis.traits.fusable
        and (full or analysis.hardware.is_cuda)
        and not analysis.profile.sparse_gradients
    )
