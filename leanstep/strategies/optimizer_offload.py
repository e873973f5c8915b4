"""Keep a share of the optimizer's state on the host. It visits the device slice by slice."""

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
        return [list({len(rung._parameters(survey)): rung for rung in rungs}.values())]

    def _parameters(self, survey: Survey) -> list[Tensor]:
        order = survey.fact(_order)
        wanted, chosen = self.share * sum(map(size_of, order)), []
        for parameter in order:
            if wanted <= 0:
                break
            chosen.append(parameter)
            wanted -= size_of(parameter)
        return chosen

    def apply(self, step: Step, survey: Survey) -> None:
        require_slices(survey)
        step.update.in_parts = True
        step.update.state_on_host |= set(self._parameters(survey))

    def reach(self, survey: Survey) -> float:
        return sum(map(size_of, self._parameters(survey))) * survey.traits.state_copies

    def describe(self, survey: Survey) -> str:
        moved, whole = (
            sum(map(size_of, parameters)) * survey.traits.state_copies
            for parameters in (self._parameters(survey), survey.seen.gradient_order)
        )
        return f"Keeps {format_size(moved)} of {format_size(whole)} of optimizer state on the host."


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
