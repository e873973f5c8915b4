"""Update each weight as soon as its gradient is complete, and free the gradient."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from leanstep.engine import internals
from leanstep.engine.faults import PlanViolation
from leanstep.engine.step import Step
from leanstep.plans import Plan
from leanstep.strategies.base import Declined, Strategy, require_slices
from leanstep.survey.survey import Survey


@dataclass(frozen=True)
class UpdateInBackward(Strategy):
    name = "update_in_backward"
    role = "dial"
    reluctance = 1.02  # a step that fails half-way cannot be retried

    @classmethod
    def ladders(cls, survey: Survey) -> Sequence[Sequence[Self]]:
        require_slices(survey)
        if reason := _obstacle(survey):
            raise Declined(f"{reason[0].upper()}{reason[1:]}.", "rejected")
        return [[cls()]]

    def conflict(self, plan: Plan, survey: Survey) -> str:
        if plan.strategies.get("mixed_precision", {}).get("dtype") == "fp16":
            return "fp16 must see every gradient before it knows whether to update"
        return _obstacle(survey)

    def apply(self, step: Step, survey: Survey) -> None:
        require_slices(survey)
        seen = survey.seen
        # A weight that is also read outside autograd may be read again after its gradient is complete.
        early = [p for p in seen.gradient_order if p not in seen.read_without_gradient]
        step.update.in_parts = True
        step.updated_early |= set(early)

        step.assume(
            self.name, "the optimizer's hooks", lambda: internals.has_step_hooks(step.workload.optimizer)
        )
        taken: set[Tensor] = set()

        def update(parameter: Tensor) -> None:
            if parameter in taken:
                raise PlanViolation(self.name, "a weight got more gradient after its update")
            # A reentrant checkpoint runs its own backward pass, which may not be this weight's last.
            complete = step.final_backward and internals.backward_id() == step.backward_id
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

    def describe(self, survey: Survey) -> str:
        return "Updates each weight once its gradient is complete. Such a step cannot be retried."


def _obstacle(survey: Survey) -> str:
    workload = survey.workload
    if workload.max_grad_norm is not None:
        return "clipping by the global norm needs every gradient before the first update"
    if workload.on_gradients is not None or internals.has_step_hooks(workload.optimizer):
        return "your hook expects to see every gradient before the update"
    if survey.ranks > 1:
        return "the gradients have not been reduced across ranks yet"
    if survey.seen.has_own_backward:
        return "loss_fn runs a backward pass of its own"
    return ""
