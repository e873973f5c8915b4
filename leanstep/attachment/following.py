"""Tell a listener of the calls, torch functions, backward passes and updates of a loop."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from leanstep import _torch
from leanstep.attachment.plans import Aside
from leanstep.attachment.programs import Call
from leanstep.tracing.patching import intercepted
from leanstep.tracing.phases import PhaseDetector, this_thread

if TYPE_CHECKING:
    from leanstep.attachment.loop import Loop


class Follower(PhaseDetector):
    """It holds the loop weakly, and takes its patches away once the loop has gone."""

    def __init__(self, loop: "Loop") -> None:
        super().__init__()
        self._loop, self._mode, self._patches = weakref.ref(loop), _Outside(self), ExitStack()
        self._patches.enter_context(self.following())
        self._patches.enter_context(intercepted((*entry, self._norm) for entry in _torch.TOTAL_NORM_ENTRIES))
        self._patches.enter_context(intercepted([(*_torch.SCALE_COPY_ENTRY, self._copy_scale)]))
        # The loop's own compiled code must call these, and not trace them.
        self._uncompiled = torch.compiler.disable(lambda function, *args: function(*args))

    def stop(self) -> None:
        self.see_functions(False)
        self._loop = lambda: None  # type: ignore[assignment]
        self._patches.close()

    def see_functions(self, wanted: bool) -> None:
        """Whether to report what the loop computes outside its models, which slows it."""
        _torch.remove_mode(self._mode)
        if wanted:
            _torch.add_outermost_mode(self._mode)

    def is_foreign(self) -> bool:
        return bool(Aside.depth) or super().is_foreign()

    def run_model(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        if (loop := self._loop()) is None:
            self.stop()
        if loop is None or _torch.in_transform():
            return call(module, *args, **kwargs)
        return self._uncompiled(loop.module_called, Call(module, args, kwargs), partial(call, module))

    def function_called(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (loop := self._loop()) is None or self.depth or self.is_foreign():
            return function(*args, **kwargs)
        return self._uncompiled(loop.function_called, function, args, kwargs)

    def run_backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (loop := self._loop()) is None or self.depth > 1:
            return run(*args, **kwargs)
        return loop.backward(partial(run, **kwargs), args, accumulates=kwargs["accumulate_grad"])

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        if (loop := self._loop()) is not None:
            loop.before_update(optimizer, has_closure)

    def after_update(self, optimizer: Optimizer) -> None:
        if (loop := self._loop()) is not None:
            loop.after_update(optimizer)

    def _norm(self, real: Any, tensors: Any, norm_type: float = 2.0, *args: Any, **kwargs: Any) -> Any:
        """The host takes longer over a streamed weight's gradient than the link and the device do."""
        loop = self._loop()
        if loop is not None and not self.is_foreign() and loop.plans.is_on_host() and float(norm_type) > 0:
            device, order = loop.plans.backend.device, float(norm_type)
            tensors = [
                torch.linalg.vector_norm(t.to(device), order) if t.is_pinned() else t
                for t in ([tensors] if isinstance(tensors, Tensor) else tensors)
            ]
        return real(tensors, norm_type, *args, **kwargs)

    def _copy_scale(self, real: Any, owner: Any, device: torch.device) -> Tensor:
        """`GradScaler` does not wait for its copy, and would unscale the host's gradients by stale memory."""
        copy = real(owner, device)
        if copy.is_cpu and (loop := self._loop()) is not None:
            loop.plans.backend.synchronize()
        return copy

    def _call(self, real: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self.depth and (loop := self._loop()) and self.owner[1] != this_thread()[1]:
            self._uncompiled(self._adopt, loop, module)
        return super()._call(real, module, *args, **kwargs)

    def _adopt(self, loop: "Loop", module: nn.Module) -> None:
        """The loop may run in another thread than the one that attached it."""
        is_training = torch.is_grad_enabled() and not (Aside.depth or _torch.in_backward())
        if is_training and self.owner[0] == this_thread()[0] and loop.is_idle and loop.holds(module):
            self.owner = this_thread()


class _Outside(TorchFunctionMode):
    def __init__(self, follower: Follower) -> None:
        super().__init__()
        self._follower = follower

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._follower.function_called(function, args, kwargs or {})
