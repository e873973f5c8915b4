"""The list of strategies, and the questions about a plan that need it."""

from collections.abc import Callable

from leanstep.core.errors import UsageError
from leanstep.core.options import Options
from leanstep.core.plans import Plan
from leanstep.core.resources import Resource
from leanstep.strategies.accumulation import GradientAccumulation
from leanstep.strategies.activation_offload import ActivationOffload
from leanstep.strategies.base import Strategy
from leanstep.strategies.compiling import Compile
from leanstep.strategies.ddp import DDP
from leanstep.strategies.direct_casts import DirectCasts
from leanstep.strategies.expandable_segments import ExpandableSegments
from leanstep.strategies.fsdp import FSDP
from leanstep.strategies.gradient_offload import GradientOffload
from leanstep.strategies.graphs.strategy import CudaGraphs
from leanstep.strategies.lean_update import LeanUpdate
from leanstep.strategies.mixed_precision import MixedPrecision
from leanstep.strategies.optimizer_offload import OptimizerOffload
from leanstep.strategies.recomputation.strategy import ActivationCheckpointing
from leanstep.strategies.set_to_none import SetToNone
from leanstep.strategies.sharded_optimizer import ShardedOptimizer
from leanstep.strategies.sliced_loss.strategy import SlicedLoss
from leanstep.strategies.sparse_products import SparseProducts
from leanstep.strategies.streaming.strategy import WeightStreaming
from leanstep.strategies.tiling.strategy import Tiling
from leanstep.strategies.update_in_backward import UpdateInBackward

# Cheapest first: the search escalates in this order, and the report lists them in it.
STRATEGIES: dict[str, type[Strategy]] = {
    strategy.name: strategy
    for strategy in (
        SetToNone,
        LeanUpdate,
        FSDP,
        MixedPrecision,
        DirectCasts,
        SlicedLoss,
        SparseProducts,
        ShardedOptimizer,
        GradientAccumulation,
        ActivationCheckpointing,
        UpdateInBackward,
        GradientOffload,
        OptimizerOffload,
        ActivationOffload,
        Tiling,
        WeightStreaming,
        Compile,
        CudaGraphs,
        DDP,
        ExpandableSegments,
    )
}


def strategies_of(plan: Plan) -> list[Strategy]:
    for name in plan.strategies.keys() - STRATEGIES.keys():
        raise UsageError(f"The plan names an unknown strategy, {name!r}. There are: {', '.join(STRATEGIES)}.")
    return [kind.from_settings(plan.strategies[name]) for name, kind in STRATEGIES.items() if name in plan]


def claimant(what: Resource | str) -> str:
    """The name of the one strategy that claims a resource. A name stands for itself."""
    return what if isinstance(what, str) else next(n for n, kind in STRATEGIES.items() if what in kind.claims)


def claims(plan: Plan, resource: Resource) -> bool:
    return any(resource in STRATEGIES[name].claims for name in plan.strategies if name in STRATEGIES)


def only(plan: Plan, wanted: Callable[[type[Strategy]], bool]) -> Plan:
    return Plan({name: settings for name, settings in plan.strategies.items() if wanted(STRATEGIES[name])})


def without(plan: Plan, resource: Resource) -> Plan:
    return only(plan, lambda kind: resource not in kind.claims)


def requested(options: Options) -> Plan:
    """What the user's own loop would have."""
    found = (kind.requested(options) for kind in STRATEGIES.values())
    return Plan({strategy.name: strategy.settings() for strategy in found if strategy is not None})


def precision_of(plan: Plan) -> str:
    return next((s.dtype for s in strategies_of(plan) if isinstance(s, MixedPrecision)), "no")


def agreed_precision(asked: str, given: Plan | None) -> str:
    """The precision to run in, where the user may have given both a precision and a plan."""
    if given is None:
        return asked
    planned = precision_of(given)
    if planned != "no" and asked not in ("auto", planned):
        raise UsageError(f"The plan uses {planned}, but mixed_precision is {asked!r}. Change one of them.")
    return planned if asked == "auto" else asked


def halved(plan: Plan) -> Plan:
    """The plan, with the batch in two micro-batches."""
    return plan.using(GradientAccumulation.name, GradientAccumulation(pieces=2).settings())
