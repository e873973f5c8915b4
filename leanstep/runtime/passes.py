"""The user's loss as a closure: its forward and backward passes, under a plan's hooks."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from leanstep import _torch
from leanstep.core import tracer, trees
from leanstep.core.errors import UsageError
from leanstep.core.frames import call_user
from leanstep.runtime.hooks import Hooks, entered, running_progress
from leanstep.runtime.reach import Reach
from leanstep.runtime.workload import LossFn


class Passes:
    def __init__(self, hooks: Hooks, loss_fn: LossFn) -> None:
        self.hooks, self._loss_fn = hooks, loss_fn
        self._watcher: AbstractContextManager[Any] | None = None

    def reach(self) -> Reach:
        """Find the state that a pass can get at."""
        hooks = self.hooks
        roots = [self._loss_fn, *_torch.global_hook_tables()]
        return Reach(hooks.model.named_modules(), roots, parameters=not hooks.swaps_weights)

    @contextmanager
    def paired(self) -> Iterator[None]:
        """Encloses one forward pass and its backward pass."""
        with self.hooks.reducer.around_pass(), entered(self.hooks.around_pass):
            yield

    @contextmanager
    def watched(self, watcher: AbstractContextManager[Any] | None) -> Iterator[None]:
        """Inside, each forward pass enters this before its own watchers."""
        self._watcher = watcher
        try:
            yield
        finally:
            self._watcher = None

    def forward(self, batch: Any, *watchers: AbstractContextManager[Any] | None) -> tuple[Tensor, Any]:
        """Return the loss and the detached outputs. `watchers` are entered inside every other scope."""
        return self.hooks.reducer.forward(partial(self._forward, batch, (self._watcher, *watchers)))

    def plain_forward(self, batch: Any) -> Any:
        """The user's loss under no strategy but its precision. The hooks must be detached."""
        with self.hooks.autocast():
            return call_user(self._loss_fn, self.hooks.model, batch)

    def _forward(self, batch: Any, watchers: Iterable[Any]) -> tuple[Tensor, Any]:
        tracer.note("phase", "forward")
        for begin in self.hooks.before_forward:
            begin(batch)
        with entered(self.hooks.around_forward), ExitStack() as stack:
            for watcher in watchers:
                if watcher is not None:
                    stack.enter_context(watcher)
            return call_user(self._result, batch)

    def _result(self, batch: Any) -> tuple[Tensor, Any]:
        outer = running_progress.set(self.hooks.progress)
        try:
            result = self._loss_fn(self.hooks.model, batch)
        finally:
            running_progress.reset(outer)
        for finish in self.hooks.after_loss:
            result = finish(result)
        loss, outputs = split_result(result)
        return loss, trees.map_tensors(Tensor.detach, outputs)

    def backward(self, loss: Tensor, weight: float, *, last: bool) -> None:
        hooks = self.hooks
        if weight and not loss.requires_grad:
            raise UsageError(
                "The loss does not depend on any trainable parameter. Check that loss_fn does not detach "
                "it or run under no_grad, and that some parameter has requires_grad=True."
            )
        tracer.note("phase", "backward")
        with hooks.in_backward(loss, last=last):
            hooks.reducer.backward(loss, weight * (hooks.scaler.scale if hooks.scaler else 1), last=last)


def split_result(result: Any) -> tuple[Tensor, Any]:
    loss, outputs = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
    if not isinstance(loss, Tensor):
        hint = (
            "Return its `.loss`." if hasattr(loss, "loss") else "Return the loss tensor, without `.item()`."
        )
        raise UsageError(
            f"loss_fn must return a scalar tensor or (loss, outputs), not {type(loss).__name__}. {hint}"
        )
    if loss.numel() != 1:
        raise UsageError(
            f"loss_fn returned a tensor of shape {tuple(loss.shape)}, not a scalar. "
            "Reduce it with .mean() or .sum()."
        )
    return loss.reshape(()) if loss.dim() else loss, outputs
