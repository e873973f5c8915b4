"""Each rank keeps the optimizer's state for its own rows of the weights, and updates those."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from torch import Tensor

from leanstep.distributed.shards import RowUpdater
from leanstep.distributed.step import SharedStep
from leanstep.engine.device import size_of
from leanstep.engine.step import Step
from leanstep.plans import Plan
from leanstep.strategies.base import Declined, Strategy, require_slices
from leanstep.survey.survey import Survey
from leanstep.units import format_size

_FEWEST_ELEMENTS = 1024  # below this, a collective costs more than the memory is worth


@dataclass(frozen=True)
class ShardedOptimizer(Strategy):
    name = "sharded_optimizer"
    role = "dial"
    touches_gradients = False
    places_state = True

    @classmethod
    def ladders(cls, survey: Survey) -> Sequence[Sequence[Self]]:
        if survey.ranks == 1:
            raise Declined("There is one rank.")
        require_slices(survey)
        if not survey.traits.state_copies or not _sharded(survey):
            raise Declined("The optimizer keeps no state worth sharding.")
        return [[cls()]]

    def conflict(self, plan: Plan, survey: Survey) -> str:
        return "fsdp shards the optimizer's state already" if "fsdp" in plan else ""

    def apply(self, step: Step, survey: Survey) -> None:
        assert isinstance(step, SharedStep)
        require_slices(survey)
        step.ranks.split_state = _sharded(survey)
        step.make_updater = partial(_updater, step)

    def describe(self, survey: Survey) -> str:
        size = format_size(sum(map(size_of, _sharded(survey))) * survey.traits.state_copies)
        return (
            f"Spreads {size} of optimizer state over {survey.ranks} ranks, which exchange the updated rows."
        )


def _updater(step: SharedStep, *arguments: Any) -> RowUpdater:
    return RowUpdater(step.ranks.group, step.ranks.split_state, *arguments)


def _sharded(survey: Survey) -> list[Tensor]:
    optimized = {p for group in survey.workload.optimizer.param_groups for p in group["params"]}
    return [
        parameter
        for parameter in survey.workload.model.parameters()
        if parameter in optimized
        and parameter.numel() >= _FEWEST_ELEMENTS
        and len(parameter) >= survey.ranks
        and parameter.is_contiguous()
        and parameter not in survey.seen.sparse_gradients
    ]
