"""Find the phases of a training loop that leanstep does not run, from what the loop calls."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from leanstep import _torch
from leanstep.core import tracer
from leanstep.core.trace import Phase
from leanstep.tracing.patching import intercepted


def this_thread() -> tuple[int, int]:
    """The process and the thread, which differ in a loader's workers."""
    return os.getpid(), threading.get_ident()


class PhaseDetector:
    """Reports a loop's model calls, backward passes and updates to a subclass, and keeps its phase.

    It changes nothing that the loop computes, and needs no dispatch mode. It follows only the thread that
    made it, and ignores the steps that a trainer simulates meanwhile.
    """

    def __init__(self, phase: Phase = "setup") -> None:
        self.phase = phase
        self.depth = 0  # of model calls and backward passes that are running
        self.owner, self._simulated = this_thread(), tracer.simulated()

    @contextmanager
    def following(self) -> Iterator[None]:
        hooks = [(nn.Module, "__call__", self._call), (*_torch.BACKWARD_ENTRY, self._backward)]
        with (
            intercepted(hooks),  # type: ignore[arg-type]
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ):
            yield

    def is_foreign(self) -> bool:
        return this_thread() != self.owner or tracer.simulated() != self._simulated

    # What a subclass overrides.

    def enter(self, phase: Phase) -> None:
        """Begin a phase."""
        self.phase = phase

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Enclose a model call or a backward pass."""
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    def run_model(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Make the outermost call of a module with parameters, as `call(module, *args, **kwargs)`."""
        if self.phase != "forward":
            self.enter("forward")
        return call(module, *args, **kwargs)

    def is_backward_pass(self, inputs: Sequence[Any] | None, create_graph: bool) -> bool:
        """Whether a run of autograd counts. `inputs` are `torch.autograd.grad`'s, and None for `backward`."""
        return True

    def before_backward(self, outputs: Sequence[Tensor]) -> None:
        """Look at the losses, while the forward phase still lasts."""

    def run_backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Make a backward pass, as `run(losses, gradients, retain_graph, create_graph, inputs, ...)`."""
        return run(*args, **kwargs)

    def after_backward(self) -> None:
        """Note the end of a backward pass that did not fail."""

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        """Begin `optimizer.step()`. With a closure, the forward and backward passes are still to come."""
        self.enter("optimizer")

    def after_update(self, optimizer: Optimizer) -> None:
        """Note the end of an `optimizer.step()` that did not fail."""

    # What torch calls.

    def _call(self, real: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # One without parameters is a loss or an image transform.
        if self.depth or self.is_foreign() or next(module.parameters(), None) is None:
            return real(module, *args, **kwargs)
        with self.inside():
            return self.run_model(real, module, args, kwargs)

    def _backward(self, real: Callable[..., Any], *args: Any, accumulate_grad: bool, **kwargs: Any) -> Any:
        outputs, _, _, create_graph, inputs = args[:5]
        is_own = not self.is_foreign() and not _torch.in_backward()
        if not (is_own and self.is_backward_pass(None if accumulate_grad else inputs, create_graph)):
            return real(*args, accumulate_grad=accumulate_grad, **kwargs)
        with self.inside():
            self.before_backward(outputs)
            self.enter("backward")
            result = self.run_backward(real, *args, accumulate_grad=accumulate_grad, **kwargs)
        self.after_backward()
        return result

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self.is_foreign():
            self.before_update(optimizer, any(map(callable, (*args[1:], *kwargs.values()))))

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self.is_foreign():
            self.after_update(optimizer)
