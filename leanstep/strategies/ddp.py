"""Add up gradients in buckets while backward goes on, with torch's DistributedDataParallel."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

from leanstep.analysis.analysis import Analysis
from leanstep.backends.backend import size_of
from leanstep.core.figures import Numerics
from leanstep.core.resources import Resource
from leanstep.distributed.buckets import BucketedReplicas
from leanstep.distributed.replicas import replicas_of
from leanstep.runtime.hooks import Hooks, Layer
from leanstep.strategies.base import Declined, Strategy, rejected
from leanstep.units import format_size


@dataclass(frozen=True)
class DDP(Strategy):
    """torch's DDP. Its buckets stay through the step. Without it, gradients are summed after backward."""

    name = "ddp"
    role = "fixed"
    claims = frozenset({Resource.RANKS, Resource.BUCKETS})
    layer = Layer.MODEL
    touches_gradients = False

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        if analysis.ranks == 1:
            raise Declined("There is one rank.")
        if reason := cls().obstacle(analysis):
            raise rejected(reason)
        return [[cls()]]

    def needs(self) -> Collection[Resource]:
        return {Resource.REDUCTION}

    def obstacle(self, analysis: Analysis) -> str:
        profile = analysis.profile
        if profile.has_own_backward or profile.has_own_checkpoints:
            return "the model runs backward passes of its own, which DDP's search for unused weights misses"
        return (
            "" if set(profile.gradient_order) - profile.sparse_gradients else "there are no dense gradients"
        )

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        # The model's own order, backwards: unlike a trace's, it is the same on every rank.
        sparse = analysis.profile.sparse_gradients
        order = [p for p in reversed(hooks.parameters) if p.requires_grad and p not in sparse]
        hooks.reducer = BucketedReplicas(replicas_of(hooks), order)

    def describe(self, analysis: Analysis) -> str:
        size = format_size(sum(size_of(p) for p in analysis.workload.parameters() if p.requires_grad))
        return (
            f"Sends gradients during backward, from {size} of buckets that are held through the whole step."
        )

    def numerics(self, analysis: Analysis) -> Numerics:
        return "reordered_sums"
