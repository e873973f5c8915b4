"""Update each weight as soon as its gradient is complete, and free the gradient."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from leanstep import _torch
from leanstep.analysis.analysis import Analysis
from leanstep.core.faults import PlanViolation
from leanstep.core.resources import Resource
from leanstep.runtime.hooks import Hooks, after_each_gradient
from leanstep.runtime.optimizer_state import has_step_hooks
from leanstep.strategies.base import Strategy, rejected, require_parts
from leanstep.tracing.estimate import Estimate


@dataclass(frozen=True)
class UpdateInBackward(Strategy):
    """torch's optimizer step in backward, as in LOMO. It costs a hook for each weight, and the retry."""

    name = "update_in_backward"
    role = "graded"
    claims = frozenset({Resource.UPDATE_ORDER, Resource.GRADIENT_STORAGE})

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        require_parts(analysis)
        if reason := _obstacle(analysis):
            raise rejected(reason)
        return [[cls()]]

    def needs(self) -> Collection[Resource]:
        return {Resource.ALL_GRADIENTS}

    def obstacle(self, analysis: Analysis) -> str:
        return _obstacle(analysis)

    def penalty(self, analysis: Analysis) -> float:
        return 1.02  # a step that fails half-way cannot be retried

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        require_parts(analysis)
        profile = analysis.profile
        # A weight that is also read outside autograd may be read again after its gradient is complete.
        early = [p for p in profile.gradient_order if p not in profile.read_without_gradient]
        hooks.update.in_parts = True
        hooks.update.early |= set(early)

        hooks.assume(self.name, "the optimizer's hooks", lambda: has_step_hooks(hooks.optimizer))
        modules = list(hooks.model.modules())
        hooks.assume(
            self.name, "the gradient hooks", lambda: _torch.has_backward_hooks(modules, hooks.parameters)
        )
        taken: set[Tensor] = set()
        aliases: dict[Tensor, int] = {}

        def is_still_read(parameter: Tensor) -> bool:
            """The graph may still hold a detached view of it, or a block that reads it is yet to rerun."""
            unfinished = hooks.progress.still_read.values()
            return _torch.aliases(parameter) > aliases[parameter] or any(
                parameter in read for read in unfinished
            )

        def update(parameter: Tensor) -> None:
            if parameter in taken:
                raise PlanViolation(self.name, "a weight got more gradient after its update")
            # A reentrant checkpoint runs its own backward pass, which may not be this weight's last.
            complete = hooks.progress.final_backward and _torch.backward_id() == hooks.progress.backward_id
            if (
                complete
                and hooks.progress.updater is not None
                and parameter not in hooks.placement.weights_on_host
                and not is_still_read(parameter)
            ):
                taken.add(parameter)
                hooks.progress.updater.take(parameter)

        @contextmanager
        def hooked() -> Iterator[None]:
            taken.clear()
            aliases.update((parameter, _torch.aliases(parameter)) for parameter in early)
            with after_each_gradient(early, update):
                yield

        hooks.around_step.append(hooked)

    def estimate(self, estimate: Estimate, analysis: Analysis) -> None:
        estimate.update.in_parts = True
        estimate.update.early = set(analysis.profile.gradient_order) - analysis.profile.read_without_gradient

    def describe(self, analysis: Analysis) -> str:
        return "Updates each weight once its gradient is complete. Such a step cannot be retried."


def _obstacle(analysis: Analysis) -> str:
    workload = analysis.workload
    if workload.max_grad_norm is not None:
        return "clipping by the global norm needs every gradient before the first update"
    if workload.on_gradients is not None or has_step_hooks(workload.optimizer):
        return "your hook expects to see every gradient before the update"
    if analysis.profile.has_backward_hooks:
        return "a gradient hook could meet weights that have been updated already"
    if analysis.ranks > 1:
        return "the gradients have not been reduced across ranks yet"
    if analysis.profile.has_own_backward:
        return "loss_fn runs a backward pass of its own"
    return ""
