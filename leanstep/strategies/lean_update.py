"""A fused or sliced update, in place of `foreach` and its temporary as large as the weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from leanstep.analysis.analysis import Analysis
from leanstep.core.figures import Numerics
from leanstep.core.resources import Resource
from leanstep.runtime.hooks import Hooks
from leanstep.runtime.update import UpdateSettings, default_slice_bytes
from leanstep.strategies.base import Strategy, require_parts
from leanstep.tracing.estimate import Estimate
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
        require_parts(analysis)
        fused = analysis.fact(_can_fuse)
        return [[cls(fused), cls(fused, default_slice_bytes(analysis.workload.parameters()) // 4)]]

    @classmethod
    def with_room(cls, analysis: Analysis) -> Self | None:
        groups = analysis.workload.optimizer.param_groups
        gains = analysis.hardware.is_gpu and not all(group.get("fused") for group in groups)
        return cls(fused=True) if gains and analysis.fact(_can_fuse) else None

    def obstacle(self, analysis: Analysis) -> str:
        cannot = self.fused and not analysis.fact(_can_fuse)
        return "this optimizer has no fused kernel for these gradients" if cannot else ""

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        require_parts(analysis)
        self._set(hooks.update)

    def _set(self, update: UpdateSettings) -> None:
        update.in_parts, update.fused = True, self.fused
        update.slice_bytes = self.slice_bytes or update.slice_bytes

    def estimate(self, estimate: Estimate, analysis: Analysis) -> None:
        self._set(estimate.update)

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
