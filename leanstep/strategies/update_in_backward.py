"""Update each weight as soon as its gradient is complete, and free the gradient."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from leanstep import _torch
from leanstep.analysis.analysis import Analysis
from leanstep.core.faults import PlanViolation
from leanstep.core.plans import Plan
from leanstep.runtime.step import Step
from leanstep.strategies.base import Declined, Strategy, require_slices


@dataclass(frozen=True)
class UpdateInBackward(Strategy):
    name = "update_in_backward"
    role = "dial"
    penalty = 1.02  # a step that fails half-way cannot be retried

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        require_slices(analysis)
        if reason := _obstacle(analysis):
            raise Declined(f"{reason[0].upper()}{reason[1:]}.", "rejected")
        return [[cls()]]

    def conflict(self, plan: Plan, analysis: Analysis) -> str:
        if plan.strategies.get("mixed_precision", {}).get("dtype") == "fp16":
            return "fp16 must see every gradient before it knows whether to update"
        return _obstacle(analysis)

    def apply(self, step: Step, analysis: Analysis) -> None:
        require_slices(analysis)
        profile = analysis.profile
        # A weight that is also read outside autograd may be read again after its gradient is complete.
        early = [p for p in profile.gradient_order if p not in profile.read_without_gradient]
        step.update.in_parts = True
        step.updated_early |= set(early)

        step.assume(
            self.name, "the optimizer's hooks", lambda: _torch.has_step_hooks(step.workload.optimizer)
        )
        taken: set[Tensor] = set()

        def update(parameter: Tensor) -> None:
            if parameter in taken:
                raise PlanViolation(self.name, "a weight got more gradient after its update")
            # A reentrant checkpoint runs its own backward pass, which may not be this weight's last.
            complete = step.final_backward and _torch.backward_id() == step.backward_id
            if complete and step.updater is not None and parameter not in step.weights_on_host:
                taken.add(parameter)
                step.updater.take(parameter)

        @contextmanager
        def hooked() -> Iterator[None]:
            taken.clear()
            hooks = [p.register_post_accumulate_grad_hook(update) for p in early if p.requires_grad]
            try:
                yield
            finally:
                for hook in hooks:
                    hook.remove()

        step.around_step.append(hooked)

    def describe(self, analysis: Analysis) -> str:
        return "Updates each weight once its gradient is complete. Such a step cannot be retried."


def _obstacle(analysis: Analysis) -> str:
    workload = analysis.workload
    if workload.max_grad_norm is not None:
        return "clipping by the global norm needs every gradient before the first update"
    if workload.on_gradients is not None or _torch.has_step_hooks(workload.optimizer):
        return "your hook expects to see every gradient before the update"
    if analysis.ranks > 1:
        return "the gradients have not been reduced across ranks yet"
    if analysis.profile.has_own_backward:
        return "loss_fn runs a backward pass of its own"
    return ""
