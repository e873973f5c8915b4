"""Add up gradients in buckets while backward goes on, with torch's DistributedDataParallel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from leanstep.distributed.buckets import BucketedReplicas
from leanstep.distributed.step import SharedStep
from leanstep.engine.device import size_of
from leanstep.engine.step import Step
from leanstep.plans import Plan
from leanstep.report import Numerics
from leanstep.strategies.base import Declined, Strategy
from leanstep.survey.survey import Survey
from leanstep.units import format_size


@dataclass(frozen=True)
class DDP(Strategy):
    """It buys time with memory. Without it, gradients are added up in place after backward."""

    name = "ddp"
    role = "fixed"
    layer = -1
    touches_gradients = False

    @classmethod
    def ladders(cls, survey: Survey) -> Sequence[Sequence[Self]]:
        if survey.ranks == 1:
            raise Declined("There is one rank.")
        if reason := cls().conflict(Plan(), survey):
            raise Declined(f"{reason[0].upper()}{reason[1:]}.", "rejected")
        return [[cls()]]

    def conflict(self, plan: Plan, survey: Survey) -> str:
        seen = survey.seen
        if "fsdp" in plan:
            return "fsdp reduces the gradients itself"
        if seen.has_own_backward or seen.has_own_checkpoints:
            return "the model runs backward passes of its own, which DDP's search for unused weights misses"
        return "" if set(seen.gradient_order) - seen.sparse_gradients else "there are no dense gradients"

    def apply(self, step: Step, survey: Survey) -> None:
        assert isinstance(step, SharedStep)
        # The model's own order, backwards: unlike a trace's, it is the same on every rank.
        sparse = survey.seen.sparse_gradients
        order = [p for p in reversed(step.parameters) if p.requires_grad and p not in sparse]
        step.use(BucketedReplicas(step, step.ranks.group, order))

    def describe(self, survey: Survey) -> str:
        size = format_size(sum(size_of(p) for p in survey.workload.parameters() if p.requires_grad))
        return (
            f"Sends gradients during backward, from {size} of buckets that are held through the whole step."
        )

    def numerics(self, survey: Survey) -> Numerics:
        return "reordered_sums"
