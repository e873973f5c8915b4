"""The list of strategies, and the one function that builds a step from a plan."""

from leanstep.analysis.analysis import Analysis
from leanstep.backends.backend import Backend
from leanstep.core.errors import UsageError
from leanstep.core.plans import Plan
from leanstep.distributed.step import SharedStep
from leanstep.runtime.step import Step
from leanstep.runtime.workload import Workload
from leanstep.strategies.accumulation import GradientAccumulation
from leanstep.strategies.activation_offload import ActivationOffload
from leanstep.strategies.base import Declined, Strategy
from leanstep.strategies.compiling import Compile
from leanstep.strategies.ddp import DDP
from leanstep.strategies.expandable_segments import ExpandableSegments
from leanstep.strategies.fsdp import FSDP
from leanstep.strategies.lean_update import LeanUpdate
from leanstep.strategies.mixed_precision import MixedPrecision
from leanstep.strategies.optimizer_offload import OptimizerOffload
from leanstep.strategies.recomputation.strategy import ActivationCheckpointing
from leanstep.strategies.set_to_none import SetToNone
from leanstep.strategies.sharded_optimizer import ShardedOptimizer
from leanstep.strategies.sliced_loss.strategy import SlicedLoss
from leanstep.strategies.sparse_products import SparseProducts
from leanstep.strategies.update_in_backward import UpdateInBackward
from leanstep.strategies.weight_streaming import WeightStreaming

# Cheapest first: the search escalates in this order, and the report lists them in it.
STRATEGIES: dict[str, type[Strategy]] = {
    strategy.name: strategy
    for strategy in (
        SetToNone,
        LeanUpdate,
        FSDP,
        MixedPrecision,
        SlicedLoss,
        SparseProducts,
        ShardedOptimizer,
        GradientAccumulation,
        ActivationCheckpointing,
        UpdateInBackward,
        OptimizerOffload,
        ActivationOffload,
        WeightStreaming,
        Compile,
        DDP,
        ExpandableSegments,
    )
}
ACROSS_RANKS = frozenset(strategy.name for strategy in (DDP, ShardedOptimizer, FSDP))


def strategies_of(plan: Plan) -> list[Strategy]:
    for name in plan.strategies.keys() - STRATEGIES.keys():
        raise UsageError(f"The plan names an unknown strategy, {name!r}. There are: {', '.join(STRATEGIES)}.")
    return [kind.from_settings(plan.strategies[name]) for name, kind in STRATEGIES.items() if name in plan]


def build_step(workload: Workload, plan: Plan, analysis: Analysis, backend: Backend) -> Step:
    alone = analysis.ranks == 1 and ACROSS_RANKS.isdisjoint(plan.strategies)
    step = Step(workload, backend, analysis.traits) if alone else SharedStep(workload, backend, analysis)
    for strategy in sorted(strategies_of(plan), key=lambda strategy: strategy.layer):
        try:
            if conflict := strategy.conflict(plan, analysis):
                raise Declined(f"{conflict[0].upper()}{conflict[1:]}.", "rejected")
            strategy.apply(step, analysis)
        except Declined as declined:
            declined.strategy = strategy.name
            raise
    return step
