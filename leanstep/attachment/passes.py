"""Keep a plan's scopes open from a model's call until the backward pass, while the loop runs in between."""

import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from leanstep import _torch
from leanstep.attachment.programs import is_stand_in
from leanstep.core import trees
from leanstep.core.resources import Resource
from leanstep.runtime.hooks import Hooks, Scope, entered
from leanstep.runtime.iterators import rewindable


class OpenPass:
    """The forward passes under one set of hooks whose graphs may still be needed."""

    def __init__(self, hooks: Hooks) -> None:
        self.hooks, self._updater = hooks, hooks.begin_step()
        self.modes: list[Any] = []  # function modes that also see the loop's own loss
        self._graphs: list[_Graph] = []
        self._is_new = True
        self._step: ExitStack | None = None
        self._forward: ExitStack | None = None
        self._around_calls: list[Scope] = []
        self._scopes = ExitStack()
        with _autocast_cache_kept():
            self._scopes.enter_context(entered(hooks.around_pass))
            self._caches = torch.is_autocast_cache_enabled()

    def awaits_backward(self, called: Any = None, updated: Collection[Tensor] = ()) -> bool:
        """Whether a graph may still be used, now that `called` runs again or the `updated` weights change."""
        self._graphs = [graph for graph in self._graphs if graph.is_open(called, updated)]
        return bool(self._graphs)

    def call(self, run: Callable[[], Any], inputs: Any, module: nn.Module | None) -> Any:
        """Call a module, whose outputs the loop takes on to its loss. With None, `run` is all there is."""
        hooks = self.hooks
        if not self._is_new:
            hooks.check_assumptions()
        self._is_new = False
        if (snapshot := hooks.progress.snapshot) is not None and (places := snapshot.scope.reach.iterators):
            self._scopes.enter_context(rewindable(places))  # a recomputation draws the same items again
        if self._step is None:
            self._step = ExitStack()
            self._step.enter_context(entered(hooks.around_step))
        for begin in hooks.before_forward if self._forward is None else ():
            begin(inputs)
        if module is not None and self._forward is None:
            self._open_forward()
        scopes = hooks.around_forward if self._forward is None else self._around_calls
        with hooks.attached(), _autocast_cache_kept():
            torch.set_autocast_cache_enabled(self._caches and torch.is_autocast_cache_enabled())
            with under(self.modes), entered(scopes):
                result = run() if self._forward is not None else self._finished(run())
        if Resource.PRECISION in hooks.claims:  # the loop's own loss is outside autocast
            with under(self.modes):
                result = trees.map_tensors(_widened, result)
        if torch.is_grad_enabled():
            self._graphs.append(_Graph(hooks.model if module is None else module, trees.tensors_in(result)))
        return result

    def _open_forward(self) -> None:
        """Function modes stay, but off torch's stack. Other scopes, such as autocast, end with each call."""
        self._forward, self._around_calls, outside = ExitStack(), [], _torch.function_modes()
        for scope in self.hooks.around_forward:
            with ExitStack() as trial:
                trial.enter_context(scope())
                if len(_torch.function_modes()) > len(outside) + len(self.modes):
                    self.modes = _torch.function_modes()[len(outside) :]
                    self._forward.push(trial.pop_all())
                else:
                    self._around_calls.append(scope)
        _torch.set_function_modes(outside)

    def _finished(self, result: Any) -> Any:
        for finish in self.hooks.after_loss:
            result = finish(result)
        return result

    def end_forward(self, losses: Any = ()) -> Any:
        """Leave the function modes. Returns `losses` as ordinary tensors."""
        forward, modes, self._forward, self.modes = self._forward, self.modes, None, []
        if forward is None:
            return losses
        _torch.set_function_modes([*_torch.function_modes(), *modes])
        with forward, self.hooks.attached():
            return self._finished(losses)

    @contextmanager
    def in_backward(self, *, is_plain: bool) -> Iterator[None]:
        """A plain pass adds to every weight's gradient, and frees the graph."""
        progress = self.hooks.progress
        progress.own_backward = is_plain
        try:
            with self.hooks.attached():
                yield
        finally:
            progress.own_backward = False
            for graph in self._graphs:
                graph.may_be_used_up |= is_plain
            if self.hooks.placement.weights_on_host:
                self._updater.release()  # the loop may read gradients that are on their way to the host

    def before_update(self) -> None:
        self.end_forward()
        step, self._step = self._step, None
        if step is not None:
            step.close()

    def close(self) -> None:
        try:
            self.before_update()
        finally:
            with _autocast_cache_kept():
                self._scopes.close()
            self._updater.release()


class _Graph:
    """What one call has left for a backward pass."""

    def __init__(self, module: nn.Module, outputs: list[Tensor]) -> None:
        self._module, self.may_be_used_up = module, False
        # A stand-in has no node to watch, so only the order of the loop's calls tells.
        self._is_unwatched = any(is_stand_in(tensor) and tensor.requires_grad for tensor in outputs)
        watch = _Watch()
        self._watch = weakref.ref(watch)  # which goes with the last of the nodes
        for tensor in outputs:
            if not is_stand_in(tensor) and tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(watch)

    def is_open(self, called: Any, updated: Collection[Tensor]) -> bool:
        watch = self._watch()
        if watch is not None and watch.is_used_up:
            return False
        if self.may_be_used_up and updated and any(weight in updated for weight in self._module.parameters()):
            return False
        if self._is_unwatched:
            return not (self.may_be_used_up and called is self._module)
        return watch is not None


class _Watch:
    is_used_up = False

    def __call__(self, gradients: Any) -> None:
        self.is_used_up |= not _torch.backward_keeps_graph()


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


@contextmanager
def under(modes: list[Any]) -> Iterator[None]:
    if not modes:
        yield
        return
    outside = _torch.function_modes()
    _torch.set_function_modes([*outside, *modes])
    try:
        yield
    finally:
        _torch.set_function_modes(outside)


@contextmanager
def _autocast_cache_kept() -> Iterator[None]:
    """The loop's own autocast sets and resets this switch while our scopes are open."""
    cached = torch.is_autocast_cache_enabled()
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(cached)
