"""Keep a share of the optimizer's state on the host. It visits the device in slices, or is used there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from leanstep.analysis.analysis import Analysis
from leanstep.backends.backend import size_of
from leanstep.core.figures import Numerics
from leanstep.core.resources import Resource
from leanstep.runtime.hooks import Hooks
from leanstep.strategies.base import Declined, Strategy, require_host, require_parts
from leanstep.strategies.host_update import host_update_obstacle, may_update_on_host, update_on_host
from leanstep.tracing.estimate import Estimate
from leanstep.units import KIB, format_size

_SMALLEST = 32 * KIB  # below this, the copies cost more than the memory is worth
_GOLDEN = (5**0.5 - 1) / 2
_LEVELS = 40
_LEAST_STATE = 0.1  # in multiples of the weights; Adafactor has far less


@dataclass(frozen=True)
class OptimizerOffload(Strategy):
    """ZeRO-Offload. The state crosses the link twice a step, unless the host makes the update."""

    name = "optimizer_offload"
    role = "graded"
    claims = frozenset({Resource.GRADIENT_STORAGE})
    lowers = frozenset({"optimizer_state"})
    uses_host = True
    touches_gradients = False
    places_state = True

    share: float = 1.0
    update_on_host: bool | None = None  # the weights and their gradients travel, in place of the state

    def __post_init__(self) -> None:
        if not 0 < self.share <= 1:
            raise ValueError("share must be above 0 and at most 1")

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        require_host(analysis)
        require_parts(analysis)
        if analysis.traits.state_copies < _LEAST_STATE or not analysis.fact(_order):
            raise Declined("The optimizer keeps no state worth moving.")
        levels = [cls(level / _LEVELS) for level in range(1, _LEVELS + 1)]
        levels = list({level.estimated_saving(analysis): level for level in levels}.values())
        on_host = [replace(level, update_on_host=True) for level in levels]
        return [levels, on_host] if may_update_on_host(analysis) else [levels]

    def obstacle(self, analysis: Analysis) -> str:
        return host_update_obstacle(analysis) if self.update_on_host else ""

    def _moved(self, analysis: Analysis) -> dict[Tensor, int]:
        """How many of each parameter's state tensors go. A huge table may send only one of its two."""
        order, copies = analysis.fact(_order), _copies(analysis)
        wanted, moved = self.share * copies * sum(map(size_of, order)), {}
        for parameter in order:
            if wanted > 0:
                moved[parameter] = min(copies, math.ceil(wanted / size_of(parameter)))
                wanted -= moved[parameter] * size_of(parameter)
        return moved

    def penalty(self, analysis: Analysis) -> float:
        return 1.04  # the host must wait for the last copy of each step

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        require_parts(analysis)
        self._place(hooks, analysis)

    def _place(self, hooks: Hooks | Estimate, analysis: Analysis) -> None:
        moved, copies = self._moved(analysis), _copies(analysis)
        hooks.update.in_parts = True
        hooks.placement.state_on_host |= moved.keys()
        hooks.placement.state_kept = {
            parameter: copies - count for parameter, count in moved.items() if count < copies
        }
        if self.update_on_host:
            update_on_host(hooks, moved.keys() - hooks.placement.state_kept.keys(), analysis)

    def estimated_saving(self, analysis: Analysis) -> float:
        each = analysis.traits.state_copies / _copies(analysis)  # 8-bit state is smaller than its weight
        return sum(size_of(parameter) * count * each for parameter, count in self._moved(analysis).items())

    def estimate(self, estimate: Estimate, analysis: Analysis) -> None:
        self._place(estimate, analysis)

    def describe(self, analysis: Analysis) -> str:
        moved, whole = self.estimated_saving(analysis), analysis.state_bytes
        where = ", which updates those weights" if self.update_on_host else ""
        return f"Keeps {format_size(moved)} of {format_size(whole)} of optimizer state on the host{where}."

    def numerics(self, analysis: Analysis) -> Numerics:
        return "reordered_sums" if self.update_on_host else "identical"


def _copies(analysis: Analysis) -> int:
    return max(1, round(analysis.traits.state_copies))


def _order(analysis: Analysis) -> list[Tensor]:
    """Any prefix is spread evenly over the backward pass, which keeps the link evenly busy.

    What completes at the very end comes last, as nothing is left to hide its copies behind.
    """
    profile = analysis.profile
    optimized = {p for group in analysis.workload.optimizer.param_groups for p in group["params"]}
    movable = [p for p in profile.gradient_order if p in optimized and size_of(p) >= _SMALLEST]
    movable = [p for p in movable if p not in profile.sparse_gradients]
    spread = sorted(range(len(movable) - 1), key=lambda index: index * _GOLDEN % 1)
    return [movable[index] for index in spread] + movable[-1:]
