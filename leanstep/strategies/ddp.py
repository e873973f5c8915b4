"""Add up gradients in buckets while backward goes on, with torch's DistributedDataParallel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from leanstep.analysis.analysis import Analysis
from leanstep.backends.backend import size_of
from leanstep.core.figures import Numerics
from leanstep.core.plans import Plan
from leanstep.distributed.buckets import BucketedReplicas
from leanstep.distributed.step import SharedStep
from leanstep.runtime.step import Step
from leanstep.strategies.base import Declined, Strategy
from leanstep.units import format_size


@dataclass(frozen=True)
class DDP(Strategy):
    """It buys time with memory. Without it, gradients are added up in place after backward."""

    name = "ddp"
    role = "fixed"
    layer = -1
    touches_gradients = False

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        if analysis.ranks == 1:
            raise Declined("There is one rank.")
        if reason := cls().conflict(Plan(), analysis):
            raise Declined(f"{reason[0].upper()}{reason[1:]}.", "rejected")
        return [[cls()]]

    def conflict(self, plan: Plan, analysis: Analysis) -> str:
        profile = analysis.profile
        if "fsdp" in plan:
            return "fsdp reduces the gradients itself"
        if profile.has_own_backward or profile.has_own_checkpoints:
            return "the model runs backward passes of its own, which DDP's search for unused weights misses"
        return (
            "" if set(profile.gradient_order) - profile.sparse_gradients else "there are no dense gradients"
        )

    def apply(self, step: Step, analysis: Analysis) -> None:
        assert isinstance(step, SharedStep)
        # The model's own order, backwards: unlike a trace's, it is the same on every rank.
        sparse = analysis.profile.sparse_gradients
        order = [p for p in reversed(step.parameters) if p.requires_grad and p not in sparse]
        step.use(BucketedReplicas(step, step.ranks.group, order))

    def describe(self, analysis: Analysis) -> str:
        size = format_size(sum(size_of(p) for p in analysis.workload.parameters() if p.requires_grad))
        return (
            f"Sends gradients during backward, from {size} of buckets that are held through the whole step."
        )

    def numerics(self, analysis: Analysis) -> Numerics:
        return "reordered_sums"
