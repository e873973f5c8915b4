"""Run the calls, backward passes and updates of a loop that is the user's own under a plan."""

import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from leanstep import _torch
from leanstep.attachment.following import Follower
from leanstep.attachment.passes import OpenPass, under
from leanstep.attachment.plans import Plans, Settings, without_advice
from leanstep.attachment.programs import Call, fresh_containers, is_stand_in
from leanstep.attachment.recording import BACKWARD, Recording
from leanstep.attachment.unwrapping import one_model, one_optimizer
from leanstep.attachment.updates import (
    ScaledBackward,
    Takeover,
    loading_onto_host,
    taken_back,
    update_in_parts,
)
from leanstep.control.controller import MEASURED_STEPS
from leanstep.control.plan_cache import CachedPlan
from leanstep.core import trees
from leanstep.core.errors import LeanstepError, UsageError
from leanstep.core.faults import Failure, PlanViolation, is_out_of_memory, logger
from leanstep.planner.measure import held_tensors
from leanstep.reporting.report import DoesNotFitError, Report
from leanstep.runtime.hooks import Hooks, Scope
from leanstep.runtime.optimizer_set import parts_of
from leanstep.runtime.optimizer_state import members

T = TypeVar("T")
Under = Callable[[Callable[[], Any]], Any]  # calls a function that computes the loss, under the plan
_MOST_UPDATES_IN_A_ROUND = 12  # as when a WGAN's critic is updated five times for each of the generator's
_LOOPS: "weakref.WeakSet[Loop]" = weakref.WeakSet()


def without_training(model: nn.Module, settings: Settings) -> "Loop":
    """For a model that is only evaluated, and needs a plan to be on the device at all."""
    return Loop(model, torch.optim.SGD(model.parameters()), settings)


class Loop:
    """A round of the loop runs from a call with gradients until every optimizer has stepped.

    It lives as long as its optimizers do. `owner` is a trainer whose state a loss function may change.
    """

    def __init__(self, model: Any, optimizer: Any, settings: Settings, owner: Any = None) -> None:
        self.model, self.optimizer = one_model(model), one_optimizer(optimizer)
        self.plans = Plans(self.model, self.optimizer, settings, owner)
        self.on_refusal: Callable[[LeanstepError], None] | None = None  # if set, the loop then runs as it is
        self.as_in_training: Scope = nullcontext  # for a report, which traces the step again
        self.is_closed = False
        for other in list(_LOOPS):
            if other.holds(self.model):
                other.close()
        self._passes: dict[Hooks, OpenPass] = {}
        self._used: set[Hooks] = set()  # since the last update
        self._recording: Recording | None = None
        self._round: ExitStack | None = None
        self._cap, self._exceeds = ExitStack(), False  # the loop's own code has passed the budget
        self._stepped: list[Optimizer] = []
        self._is_measured = self._retries_backward = self._evaluates_freely = False
        self._takeovers: dict[Optimizer, Takeover] = {}
        self._scaling = ScaledBackward()
        self._parts = {member: part for part in parts_of(self.optimizer) for member in members(part)}
        self.on_close = ExitStack()
        for member in filter(_torch.takes_step_hooks, self._parts):
            self.on_close.enter_context(loading_onto_host(member, self.plans.controller.forget_placement))
            # It keeps this object alive, and tells the planner that gradients outlast the update.
            self.on_close.enter_context(member.register_step_post_hook(partial(_keep, self)))
        self._follower = Follower(self)
        _LOOPS.add(self)

    @property
    def is_idle(self) -> bool:
        return self._round is None

    def holds(self, module: nn.Module) -> bool:
        """Whether it is the model, a part of it, or a wrapper around it."""
        if any(module is part for part in (self.model, *_torch.own_children(self.model))):
            return True
        return not set(self.model.parameters()).isdisjoint(module.parameters())

    def report(self) -> Report:
        self._settle()
        if (record := self.plans.record) is None:
            raise UsageError("There is no plan before the model's first call. Run a training step first.")
        self.plans.controller.forget_placement()
        with self.as_in_training(), self.plans.aside.as_whole():
            return record.report()

    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        _LOOPS.discard(self)
        with ExitStack() as undo:
            undo.callback(self.plans.hand_back)
            undo.push(self.on_close)
            undo.callback(self._follower.stop)
            for takeover in self._takeovers.values():
                undo.callback(takeover.remove)
            while self._passes:
                undo.callback(self._passes.popitem()[1].close)
            self._end_round()

    # The forward pass.

    def loss_step(self, loss: Call, run: Callable[[Under, Any], T], *, has_backward: bool = False) -> T:
        """Plan for `loss`, and call `run(under, loss.args)`, which computes the same loss through `under`."""
        if (
            self.is_closed
            or self._follower.depth
            or self._follower.is_foreign()
            or not torch.is_grad_enabled()
        ):
            return run(lambda compute: compute(), loss.args)
        self._begin_pass(loss)

        def action(cached: CachedPlan) -> T:
            def under_plan(compute: Callable[[], Any]) -> Any:
                with self._follower.inside():
                    return self._under(cached, compute, loss.args, None)

            with ExitStack() as undo:
                if has_backward:
                    self._retries_backward = True
                    undo.callback(setattr, self, "_retries_backward", False)
                    undo.enter_context(taken_back(cached.attempts.step.hooks, self._drop))
                return cached.attempts.guarded(
                    loss.args, partial(run, under_plan, fresh_containers(loss.args))
                )

        as_it_is = partial(run, lambda compute: compute(), loss.args)
        return self._or_as_it_is(partial(self.plans.train_loss, loss), action, as_it_is)

    def module_called(self, call: Call, run: Callable[..., Any]) -> Any:
        self._follower.see_functions(False)
        try:
            module: Any = call.function
            # Under `functional_call` it has other weights, for which no plan was made.
            is_ours = self.holds(module) and all(weight.is_leaf for weight in module.parameters())
            if is_ours and torch.is_grad_enabled():
                self._begin_pass(call)
            elif self._round is None and self._recording is not None:
                self._recording.stop()  # an evaluation has begun
            make = partial(self._make if is_ours else self._make_as_it_is, call, run)
            return make() if self._recording is None else self._recording.call(call, make)
        finally:
            self._see_functions()

    def _see_functions(self) -> None:
        records = self._recording is not None and self._recording.is_on
        self._follower.see_functions(not self.is_closed and (records or bool(self._modes())))

    def _begin_pass(self, call: Call) -> None:
        self._close_passes(called=call.function)
        if self._round is not None and self._recording is not None and self._recording.is_too_long:
            self._recording = None  # such as an evaluation without `no_grad`
            self._end_round()
        if self._round is None:
            self._round = ExitStack()
            with self.plans.controller.capped():
                self._settle(call)
            if not self._exceeds:
                self._round.enter_context(self._cap).enter_context(self.plans.controller.capped())
            self._recording = None if call.is_loss else self.plans.recording_for(call)

    def _settle(self, next_call: Call | None = None) -> None:
        """Plan for the round that was recorded, once it is over."""
        if self._recording is not None and (next_call is not None or self._round is None):
            recording, self._recording = self._recording, None
            self._follower.see_functions(False)
            if recording.has_backward and self.plans.settle(recording, next_call):
                self._exceeds = False

    def _make_as_it_is(self, call: Call, run: Callable[..., Any]) -> Any:
        with under(self._modes()):
            return run(*call.args, **call.kwargs)

    def _make(self, call: Call, run: Callable[..., Any]) -> Any:
        plans, trains = self.plans, torch.is_grad_enabled()
        if not trains and (not self._evaluation_needs_a_plan() or self._has_left(call)):
            return self._make_as_it_is(call, run)
        inputs = call.args, call.kwargs
        # A loop may send its inputs to `model.device`, which is the host where the embedding stays there.
        if (plans.moves or plans.is_on_host()) and all(tensor.is_cpu for tensor in trees.tensors_in(inputs)):
            inputs = plans.backend.place(inputs)
        plain = [tensor for tensor in trees.tensors_in(inputs) if not is_stand_in(tensor)]
        call, untouched = Call(call.function, *inputs), [fresh_containers(inputs), inputs]

        def action(cached: CachedPlan) -> Any:
            args, kwargs = untouched.pop() if len(untouched) > 1 else fresh_containers(untouched[0])
            objects = [leaf for leaf in trees.leaves(inputs).values() if not isinstance(leaf, Tensor)]
            module: Any = call.function if trains else None
            make = partial(self._under, cached, partial(run, *args, **kwargs), inputs, module)
            return cached.attempts.guarded(plain, make, objects)

        as_it_is = partial(run, *call.args, **call.kwargs)
        if trains:
            is_recorded = self._recording is not None
            return self._or_as_it_is(partial(plans.train, call, is_recorded=is_recorded), action, as_it_is)
        try:
            with plans.controller.capped(), torch.inference_mode(False), torch.no_grad():  # for versions
                result = plans.evaluate(call, action)
                has_loss = any(not tensor.dim() for tensor in trees.tensors_in(result))
                return result if has_loss else trees.map_tensors(_with_values, result)
        except DoesNotFitError as refusal:
            if plans.is_on_host():
                raise
            logger.warning("leanstep: evaluation runs outside the budget. %s", without_advice(refusal))
            self._evaluates_freely = True
        return as_it_is()

    def _or_as_it_is(
        self, planned: Callable[[Any], T], action: Callable[..., T], plain: Callable[[], T]
    ) -> T:
        if self.on_refusal is None:
            return planned(action)
        has_run = False

        def noted(cached: CachedPlan) -> T:
            nonlocal has_run
            has_run = True
            return action(cached)

        try:
            return planned(noted)
        except LeanstepError as error:
            if has_run:
                raise
            self.on_refusal(error)
        self.close()
        return plain()

    def _evaluation_needs_a_plan(self) -> bool:
        plans = self.plans
        if plans.moves or not (self._evaluates_freely or plans.controller.limits.is_all_free):
            return True
        return plans.is_on_host()

    def _has_left(self, call: Call) -> bool:
        """Whether the user has taken the model back to the CPU, as for export or inference."""
        if not self.plans.backend.is_accelerator or self.plans.is_on_host():
            return False
        return all(weight.is_cpu for weight in call.function.parameters())  # type: ignore[attr-defined]

    def _under(
        self, cached: CachedPlan, run: Callable[[], Any], inputs: Any, module: nn.Module | None
    ) -> Any:
        hooks = cached.attempts.step.hooks
        if any(other is not hooks and opened.modes for other, opened in self._passes.items()):
            self._end_forward()  # two plans' modes would each take the other's work for its own
        if hooks not in self._passes:
            self._passes[hooks] = OpenPass(hooks)
            self._used.add(hooks)
        if torch.is_grad_enabled():
            self._measure(cached)
        try:
            return self._passes[hooks].call(run, inputs, module)
        except BaseException:
            self._close_passes()
            raise
        finally:
            if not torch.is_grad_enabled():
                self._close_passes()

    def _measure(self, cached: CachedPlan) -> None:
        """On a card, the first rounds under the plan that the report explains are measured."""
        record, backend = cached.record, self.plans.backend
        if self._round is None or self._is_measured or not backend.is_accelerator:
            return
        self._is_measured = True
        if self._recording is None and record is self.plans.record and len(record.measured) < MEASURED_STEPS:
            self._round.enter_context(
                backend.metered(partial(held_tensors, self.plans.workload), record.measured)
            )

    def _modes(self) -> list[Any]:
        return [mode for opened in self._passes.values() for mode in opened.modes]

    def _end_forward(self, result: Any = ()) -> Any:
        for opened in reversed(self._passes.values()):
            result = opened.end_forward(result)
        return result

    def function_called(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The loop calls a torch function outside its models."""

        def run() -> Any:
            if function in BACKWARD:
                return function(self._end_forward(args[0]), *args[1:], **kwargs)
            try:
                return self._make_as_it_is(Call(function, args, kwargs), function)
            except torch.OutOfMemoryError:
                if self._recording is None or self.plans.controller.limits.is_all_free:
                    raise
            logger.warning("leanstep: your loss takes more than was guessed, so this step passes the budget.")
            self._exceeds = True
            self._cap.close()
            return self._make_as_it_is(Call(function, args, kwargs), function)

        return (
            run() if self._recording is None else self._recording.function(Call(function, args, kwargs), run)
        )

    # The backward pass.

    def backward(self, run: Callable[..., Any], args: Sequence[Any], *, accumulates: bool) -> Any:
        """Make a backward pass. `args` are those of autograd's engine."""
        losses, seeds, keeps_graph, _, inputs = args[:5]
        with ExitStack() as stack:
            for hooks in [hooks for hooks in self._passes if hooks.scaler is not None and accumulates][:1]:
                scale = stack.enter_context(self._scaling.scaled(hooks, losses))
                seeds = tuple(None if seed is None else seed * scale for seed in seeds)
            for opened in self._passes.values():
                stack.enter_context(opened.in_backward(is_plain=accumulates and not (keeps_graph or inputs)))
            try:
                return run(losses, seeds, *args[2:])
            except PlanViolation as violation:
                if self._retries_backward:
                    raise
                self._failed(Failure(violation.strategy, str(violation)))
                raise UsageError(
                    f"The plan would not be exact for this step: {violation}. No weight has changed, but the "
                    "gradients are incomplete. Zero them and run the step again, under another plan."
                ) from None
            except RuntimeError as error:
                if self._passes and is_out_of_memory(error) and not self._retries_backward:
                    self._failed(Failure())  # for a loop that catches the error and goes on
                raise

    def _failed(self, failure: Failure) -> None:
        if self.plans.trained is not None:
            self.plans.controller.recover(self.plans.trained, failure, None)

    # The update.

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        if optimizer not in self._parts or not _torch.takes_step_hooks(optimizer):
            return
        self._follower.see_functions(False)
        if stale := self._takeovers.pop(optimizer, None):
            stale.remove()
        self._takeovers[optimizer] = Takeover(optimizer, partial(self._update, optimizer))

    def _update(self, optimizer: Optimizer) -> bool:
        """Do the work of `optimizer.step()` if the plan does it in another way. Returns whether it has."""
        self._follower.see_functions(False)
        for opened in self._passes.values():
            opened.before_update()
        used, self._used = self._used, set()
        for prepare in [prepare for hooks in used | set(self._passes) for prepare in hooks.before_own_update]:
            prepare()
        self._close_passes(updated={p for group in optimizer.param_groups for p in group["params"]})
        if (hooks := self.plans.arranged_for_update()) is None:
            return False
        if hooks.scaler is not None and self._scaling.skips(hooks):
            return True
        if hooks.update.in_parts:
            with self._follower.inside():
                update_in_parts(hooks, optimizer)
        return hooks.update.in_parts

    def after_update(self, optimizer: Optimizer) -> None:
        if (takeover := self._takeovers.pop(optimizer, None)) is None:
            return
        takeover.remove()
        self._stepped.append(self._parts[optimizer])
        if set(self._stepped) >= set(self._parts.values()) or len(self._stepped) >= _MOST_UPDATES_IN_A_ROUND:
            self._end_round()
        self._see_functions()

    def _end_round(self) -> None:
        current, self._round, self._stepped, self._is_measured = self._round, None, [], False
        if self._recording is not None:
            self._recording.end_round()
        if current is not None:
            current.close()

    def _close_passes(self, called: Any = None, updated: Collection[Tensor] = ()) -> None:
        for hooks, opened in reversed(list(self._passes.items())):
            if not opened.awaits_backward(called, updated):
                self._drop(hooks)

    def _drop(self, hooks: Hooks) -> None:
        if hooks in self._passes:
            self._passes.pop(hooks).close()


def _keep(*_: Any) -> None:
    pass


def _with_values(tensor: Tensor) -> Tensor:
    return torch.ops.aten.alias(tensor) if is_stand_in(tensor) else tensor
