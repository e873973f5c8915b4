"""Keep a share of the optimizer's state on the host. It visits the device slice by slice."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from leanstep.engine.device import size_of
from leanstep.engine.step import Step
from leanstep.strategies.base import Declined, Strategy, require_host, require_slices
from leanstep.survey.survey import Survey
from leanstep.units import KIB, format_size

_SMALLEST = 32 * KIB  # below this, the copies cost more than the memory is worth
_GOLDEN = (5**0.5 - 1) / 2
_RUNGS = 40


@dataclass(frozen=True)
class OptimizerOffload(Strategy):
    name = "optimizer_offload"
    role = "dial"
    touches_gradients = False
    places_state = True
    reluctance = 1.04  # the host must wait for the last copy of each step

    share: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.share <= 1:
            raise ValueError("share must be above 0 and at most 1")

    @classmethod
    def ladders(cls, survey: Survey) -> Sequence[Sequence[Self]]:
        require_host(survey)
        require_slices(survey)
        if not survey.traits.state_copies or not survey.fact(_order):
            raise Declined("The optimizer keeps no state worth moving.")
        rungs = [cls(rung / _RUNGS) for rung in range(1, _RUNGS + 1)]
        return [list({rung.reach(survey): rung for rung in rungs}.values())]

    def _moved(self, survey: Survey) -> dict[Tensor, int]:
        """How many of each parameter's state tensors go. A huge table may send only one of its two."""
        order, copies = survey.fact(_order), _copies(survey)
        wanted, moved = self.share * copies * sum(map(size_of, order)), {}
        for parameter in order:
            if wanted > 0:
                moved[parameter] = min(copies, math.ceil(wanted / size_of(parameter)))
                wanted -= moved[parameter] * size_of(parameter)
        return moved

    def apply(self, step: Step, survey: Survey) -> None:
        require_slices(survey)
        moved, copies = self._moved(survey), _copies(survey)
        step.update.in_parts = True
        step.update.state_on_host |= moved.keys()
        step.update.state_kept = {
            parameter: copies - count for parameter, count in moved.items() if count < copies
        }

    def reach(self, survey: Survey) -> float:
        return sum(size_of(parameter) * count for parameter, count in self._moved(survey).items())

    def describe(self, survey: Survey) -> str:
        whole = sum(map(size_of, survey.seen.gradient_order)) * _copies(survey)
        return (
            f"Keeps {format_size(self.reach(survey))} of {format_size(whole)} of optimizer state on the host."
        )


def _copies(survey: Survey) -> int:
    return max(1, round(survey.traits.state_copies))


def _order(survey: Survey) -> list[Tensor]:
    """Any prefix is spread evenly over the backward pass, which keeps the link evenly busy.

    What completes at the very end comes last, as nothing is left to hide its copies behind.
    """
    seen = survey.seen
    optimized = {p for group in survey.workload.optimizer.param_groups for p in group["params"]}
    movable = [p for p in seen.gradient_order if p in optimized and size_of(p) >= _SMALLEST]
    movable = [p for p in movable if p not in seen.sparse_gradients]
    spread = sorted(range(len(movable) - 1), key=lambda index: index * _GOLDEN % 1)
    return [movable[index] for index in spread] + movable[-1:]
