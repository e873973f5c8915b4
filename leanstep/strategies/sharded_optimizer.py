"""Each rank keeps the optimizer's state for its own rows of the weights, and updates those."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from leanstep.analysis.analysis import Analysis
from leanstep.backends.backend import size_of
from leanstep.core.resources import Resource
from leanstep.distributed.replicas import replicas_of
from leanstep.runtime.hooks import Hooks
from leanstep.strategies.base import Declined, Strategy, require_slices
from leanstep.units import format_size

_FEWEST_ELEMENTS = 1024  # below this, a collective costs more than the memory is worth


@dataclass(frozen=True)
class ShardedOptimizer(Strategy):
    """ZeRO stage 1. It costs one gather of the weights after each update."""

    name = "sharded_optimizer"
    role = "graded"
    claims = frozenset({Resource.RANKS})
    lowers = frozenset({"optimizer_state"})
    touches_gradients = False
    places_state = True

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        if analysis.ranks == 1:
            raise Declined("There is one rank.")
        require_slices(analysis)
        if not analysis.traits.state_copies or not _sharded(analysis):
            raise Declined("The optimizer keeps no state worth sharding.")
        return [[cls()]]

    def needs(self) -> Collection[Resource]:
        return {Resource.STATE_ROWS}

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        require_slices(analysis)
        replicas_of(hooks).split_state = _sharded(analysis)

    def describe(self, analysis: Analysis) -> str:
        size = format_size(sum(map(size_of, _sharded(analysis))) * analysis.traits.state_copies)
        return (
            f"Spreads {size} of optimizer state over {analysis.ranks} ranks, which exchange the updated rows."
        )


def _sharded(analysis: Analysis) -> list[Tensor]:
    optimized = {p for group in analysis.workload.optimizer.param_groups for p in group["params"]}
    return [
        parameter
        for parameter in analysis.workload.model.parameters()
        if parameter in optimized
        and parameter.numel() >= _FEWEST_ELEMENTS
        and len(parameter) >= analysis.ranks
        and parameter.is_contiguous()
        and parameter not in analysis.profile.sparse_gradients
    ]
