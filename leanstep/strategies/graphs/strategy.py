"""When graphs are offered, and what they cost."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

from leanstep.analysis.analysis import Analysis
from leanstep.backends.backend import size_of, why_measured
from leanstep.core import trees
from leanstep.core.resources import Resource
from leanstep.runtime.hooks import Hooks, Layer
from leanstep.runtime.schedule import Schedule
from leanstep.runtime.splitting import Split
from leanstep.strategies.base import Declined, Strategy, rejected
from leanstep.strategies.graphs.schedule import LAUNCH_OPERATORS, MOST_GRAPHS, NAME, Graphed
from leanstep.tracing.estimate import Estimate

_CHECK_SHARE = 0.5  # of the host's time for an operator of the plain forward pass


@dataclass(frozen=True)
class CudaGraphs(Strategy):
    """CUDA graphs of whole passes, so that small micro-batches and tiles no longer wait for Python.

    It costs a capture for each shape, and the gradients and the graphs' pool stay reserved between steps.
    """

    name = NAME
    role = "exclusive"
    layer = Layer.PASSES
    claims = frozenset({Resource.LAUNCHES})
    touches_gradients = False  # the first replay is compared with the pass itself

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        if not analysis.hardware.is_cuda or why_measured(analysis.hardware):
            raise Declined("They need an NVIDIA card whose memory is predicted.")
        if reason := cls().obstacle(analysis):
            raise rejected(reason)
        return [[cls()]]

    def needs(self) -> Collection[Resource]:
        return {
            Resource.UPDATE_ORDER,
            Resource.GRADIENTS,
            Resource.SAVED_TENSORS,
            Resource.WEIGHTS,
            Resource.RANKS,
        }

    def obstacle(self, analysis: Analysis) -> str:
        profile = analysis.profile
        if analysis.ranks > 1:
            return "a replay would skip the exchange between ranks"
        if not profile.simulated or profile.needs_values:
            return f"the host must wait for the result of {profile.needs_values or 'an operator'}"
        if profile.has_backward_hooks or profile.has_custom_functions or profile.has_own_checkpoints:
            return "the backward pass runs Python of the model's own, which a replay would skip"
        if profile.draws_outside_torch:
            return "the step draws from Python's or NumPy's generator"
        if profile.changes_batch or profile.has_own_backward or profile.sparse_gradients:
            return "the step changes its batch, takes gradients itself, or has sparse ones"
        if analysis.compiles and not analysis.options.compile:
            return "the model is compiled already. Pass compile=True to graph it"
        if isinstance(analysis.split, Split) and analysis.split.statistics:
            return "a replay of one micro-batch would not see the whole batch's statistics"
        if profile.rebinds:  # a split has shown whether that only fills a cache
            split = analysis.split
            if not isinstance(split, Split) or split.rebinds or split.logs:
                return f"{profile.rebinds} changes in the forward pass, and would not in a replay"
        return ""

    def penalty(self, analysis: Analysis) -> float:
        return 1.02

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        hooks.keeps_graphs = True

    def schedule(self, inner: Schedule, analysis: Analysis) -> Schedule:
        decides = bool(
            analysis.profile.operators & {"_local_scalar_dense", "is_nonzero", "equal", "allclose", "item"}
        )
        return Graphed(
            inner, analysis.profile.gradient_order, decides=decides, check_seconds=_check_seconds(analysis)
        )

    def estimate(self, estimate: Estimate, analysis: Analysis) -> None:
        estimate.replay(LAUNCH_OPERATORS * analysis.hardware.seconds_per_operator, _check_seconds(analysis))
        estimate.hold(sum(map(size_of, trees.tensors_in(analysis.workload.batch))) / estimate.passes)

    def describe(self, analysis: Analysis) -> str:
        return (
            f"Replays each pass as a CUDA graph, for up to {MOST_GRAPHS} shapes that recur. "
            "The model's Python is checked against the capture on each step."
        )


def _check_seconds(analysis: Analysis) -> float:
    return _CHECK_SHARE * len(analysis.profile.elapsed) * analysis.hardware.seconds_per_operator
