"""Send each gradient to the host as it completes, for steps whose clipping rules out updating it at once."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from torch import Tensor

from leanstep import _torch
from leanstep.analysis.analysis import Analysis
from leanstep.backends.backend import size_of
from leanstep.core.resources import Resource
from leanstep.runtime.hooks import Hooks, after_each_gradient
from leanstep.runtime.optimizer_state import has_step_hooks
from leanstep.strategies.base import Declined, Strategy, rejected, require_host, require_parts
from leanstep.tracing.estimate import Estimate
from leanstep.units import KIB, format_size

_SMALLEST = 32 * KIB  # below this, the copies cost more than the memory is worth


@dataclass(frozen=True)
class GradientOffload(Strategy):
    """ZeRO-Offload's gradients, with their norm and their update on the device. They cross the link twice."""

    name = "gradient_offload"
    role = "graded"
    claims = frozenset({Resource.GRADIENTS, Resource.GRADIENT_STORAGE})
    uses_host = True
    touches_gradients = False

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        require_host(analysis)
        require_parts(analysis)
        if analysis.workload.max_grad_norm is None:
            raise Declined("Without clipping, no gradient has to wait for the others.")
        if reason := why_gradients_stay(analysis):
            raise rejected(reason)
        return [[cls()]]

    def needs(self) -> Collection[Resource]:
        return {Resource.ALL_GRADIENTS, Resource.UPDATE_ORDER}

    def obstacle(self, analysis: Analysis) -> str:
        return why_gradients_stay(analysis)

    def penalty(self, analysis: Analysis) -> float:
        return 1.04  # the update cannot be retried

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        require_parts(analysis)
        moved, streamed = _moved(analysis), hooks.placement.weights_on_host
        keep_on_host(hooks, self.name, moved)

        def send(parameter: Tensor) -> None:
            gradient, updater = parameter.grad, hooks.progress.updater
            if gradient is not None and updater is not None and parameter not in streamed:
                parameter.grad = None
                hooks.host_gradients.add(parameter, gradient, updater)

        hooks.around_step.append(partial(after_each_gradient, moved, send))

    def estimate(self, estimate: Estimate, analysis: Analysis) -> None:
        estimate.update.in_parts = True
        estimate.gradients_on_host.update(_moved(analysis))

    def describe(self, analysis: Analysis) -> str:
        size = format_size(sum(map(size_of, _moved(analysis))))
        return f"{size} of gradients wait on the host until their norm is known."


def keep_on_host(hooks: Hooks, strategy: str, parameters: Collection[Tensor]) -> None:
    modules = list(hooks.model.modules())
    hooks.update.in_parts = True
    hooks.host_gradients.parameters.update(parameters)
    hooks.assume(strategy, "the optimizer's hooks", lambda: has_step_hooks(hooks.optimizer))
    hooks.assume(strategy, "the gradient hooks", lambda: _torch.has_backward_hooks(modules, hooks.parameters))


def why_gradients_stay(analysis: Analysis) -> str:
    """Why they must be on their parameters until the update, if they must."""
    workload, profile = analysis.workload, analysis.profile
    if workload.on_gradients is not None or has_step_hooks(workload.optimizer) or profile.has_backward_hooks:
        return "your hook expects to see every gradient before the update"
    if analysis.ranks > 1:
        return "the gradients have not been reduced across ranks yet"
    if profile.has_own_backward or profile.sparse_gradients:
        return "loss_fn runs a backward pass of its own, or a gradient is sparse"
    return ""


def _moved(analysis: Analysis) -> list[Tensor]:
    return [p for p in analysis.profile.gradient_order if size_of(p) >= _SMALLEST]
