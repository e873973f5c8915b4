"""Run a step so that a failure leaves everything as it was, or says that it could not."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

from torch import Tensor

from leanstep import _torch
from leanstep.backends.backend import size_of
from leanstep.core import trees
from leanstep.core.errors import UpdateInterruptedError, UsageError
from leanstep.core.faults import PlanViolation, first_sentence, is_out_of_memory, raising_code
from leanstep.runtime.iterators import Replay, rewindable
from leanstep.runtime.reach import objects_in
from leanstep.runtime.snapshot import ALWAYS_COPIED, Effects, Snapshot, SnapshotScope, can_copy
from leanstep.runtime.step import Step, StepResult

T = TypeVar("T")


class _InterruptedByUserError(UpdateInterruptedError, KeyboardInterrupt):
    """Ctrl-C in the middle of an update, which a handler of either must see."""


class Attempts:
    def __init__(self, step: Step, effects: Effects) -> None:
        self.step = step
        self._effects, self._changes_batch = effects, effects.inputs
        self._replays: dict[int, Replay] = {}
        self._hooks_seen: int | None = None
        # A step that may turn out not to be exact is retried far more often than one that may only run out.
        self._is_guarded = bool(step.hooks.wrappers or step.hooks.has_modes)

    @cached_property
    def _scope(self) -> SnapshotScope:
        """Made late, once the model has been placed."""
        device = self.step.hooks.backend.device
        return SnapshotScope(self.step.passes.reach, self._effects, device, follows=self._is_guarded)

    def run(self, batch: Any, *, train: bool = True) -> StepResult:
        self.step.hooks.progress.updater = None
        action = partial(self.step.run if train else self.step.evaluate, batch)
        return self.guarded(batch, action, objects_in(batch) if self._is_guarded else ())

    def guarded(self, batch: Any, action: Callable[[], T], arguments: Sequence[Any] = ()) -> T:
        """Call `action`, which is the step or a part of it. It may also change the objects in `arguments`."""
        scope, progress = self._scope, self.step.hooks.progress
        if self._hooks_seen not in (None, _torch.hooks_registered()) and not scope.follows:
            scope.follower.refresh()  # a new hook may keep state
        scope.catch_up()
        with rewindable(scope.reach.iterators, self._replays):
            progress.snapshot = Snapshot(scope, arguments, only=True)
            try:
                return self._run(batch, action, progress.snapshot)
            finally:
                progress.snapshot, self._hooks_seen = None, _torch.hooks_registered()

    def _run(self, batch: Any, action: Callable[[], T], snapshot: Snapshot) -> T:
        step = self.step
        inputs = [t for t in trees.tensors_in(batch) if t.device == step.hooks.backend.device and can_copy(t)]
        small = self._is_guarded and sum(map(size_of, inputs)) <= ALWAYS_COPIED
        for tensor in inputs if self._changes_batch or small else ():
            snapshot.keep(tensor)
        watched = [] if self._changes_batch or small else inputs
        versions = list(map(_torch.version, watched))
        leaves = [t for t in trees.tensors_in(batch) if t.requires_grad and t.is_leaf]
        gradients = [None if leaf.grad is None else leaf.grad.clone() for leaf in leaves]
        try:
            result = action()
        except BaseException as error:
            if step.hooks.progress.has_updated and not isinstance(error, UpdateInterruptedError | SystemExit):
                raise _interrupted(error) from (None if _is_retried(error) else error)
            if not step.hooks.progress.has_updated:
                for leaf, gradient in zip(leaves, gradients, strict=True):
                    leaf.grad = gradient
                self._take_back(snapshot, error, batch_changed=_have_changed(watched, versions))
            raise
        self._changes_batch |= _have_changed(watched, versions)
        if changed := [tensor for tensor in snapshot.changed() if not tensor.requires_grad]:
            self._scope.learn(changed)
        return result

    def _take_back(self, snapshot: Snapshot, error: BaseException, *, batch_changed: bool) -> None:
        reach, changed = snapshot.scope.reach, snapshot.changed()
        intact = snapshot.is_intact() and not batch_changed
        # The code that raised keeps what it has set, as it would in a plain loop.
        mentioned = ({*code.co_names, *code.co_freevars} for code in raising_code(error))
        snapshot.restore(but=next((names for names in mentioned if names & snapshot.changed_names()), ()))
        if not intact and _is_retried(error):
            name = next((reach.tensors.get(t) or reach.weights.get(t) for t in changed), None)
            raise UsageError(
                f"The step failed ({first_sentence(error)[:-1]}) after it had begun to change "
                f"{name or ('the batch' if batch_changed else 'a large container')} in place, which it had "
                "not done before, so it cannot be retried. No update was made. "
                "Resume from the last saved state."
            ) from None


def _have_changed(tensors: list[Tensor], versions: list[int]) -> bool:
    return list(map(_torch.version, tensors)) != versions


def _is_retried(error: BaseException) -> bool:
    return isinstance(error, PlanViolation) or is_out_of_memory(error)


def _interrupted(error: BaseException) -> BaseException:
    kind = _InterruptedByUserError if isinstance(error, KeyboardInterrupt) else UpdateInterruptedError
    advice = ", with a lower budget or with the device to yourself" if is_out_of_memory(error) else ""
    return kind(
        "The step failed after some weights had been updated, so it cannot be taken back "
        f"({first_sentence(error)[:-1]}). Resume from the last saved state{advice}."
    )
