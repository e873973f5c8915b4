"""The plan's update, inside the loop's own `optimizer.step()`, and optimizer state that stays on the host."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from leanstep import _torch
from leanstep.attachment.plans import Aside
from leanstep.core import trees
from leanstep.core.errors import UsageError
from leanstep.core.faults import PlanViolation, first_sentence, is_out_of_memory
from leanstep.runtime.hooks import Hooks
from leanstep.runtime.optimizer_traits import obstacle


class Takeover:
    """Takes over one call of `step`, after the user's own hooks have run.

    torch then steps a copy of the optimizer that has no parameters, and runs the hooks that come after.
    """

    def __init__(self, optimizer: Optimizer, update: Callable[[], bool]) -> None:
        """`update` is called once the gradients are there, and returns whether it did the step's work."""
        self._update = update
        self.remove = optimizer.register_step_pre_hook(self._before).remove

    def _before(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if Aside.depth:  # the closure has led to planning, which steps the optimizer too
            return None
        closure = kwargs.get("closure") or next(filter(callable, args[1:]), None)
        if closure is None:
            return ((_idle(optimizer), *args[1:]), kwargs) if self._update() else None
        if obstacle(optimizer):  # nothing says when it calls the closure, and no plan takes its update over
            return None
        with torch.enable_grad():
            loss = closure()
        rest = trees.map_leaves(lambda _, v: (lambda: loss) if v is closure else v, (args[1:], kwargs))
        return (_idle(optimizer) if self._update() else optimizer, *rest[0]), rest[1]


def _idle(optimizer: Optimizer) -> Optimizer:
    idle = _torch.without_hooks(optimizer)
    idle.param_groups = []
    return idle


def update_in_parts(hooks: Hooks, optimizer: Optimizer) -> None:
    """The gradients stay, as the loop may read them afterwards."""
    updater = hooks.make_updater(optimizer, hooks.backend, hooks.update, hooks.placement, hooks.traits)
    updater.step_in_parts(keep_gradients=True)


@contextmanager
def taken_back(hooks: Hooks, drop: Callable[[Hooks], None]) -> Iterator[None]:
    """If the passes inside fail in a way that is retried, the gradients are as they were before."""
    earlier = {p: (p.grad, _torch.version(p.grad)) for p in hooks.parameters if p.grad is not None}
    try:
        yield
    except (PlanViolation, RuntimeError, MemoryError) as error:
        if not (isinstance(error, PlanViolation) or is_out_of_memory(error)):
            raise
        drop(hooks)
        if any(
            p.grad is not grad or _torch.version(grad) != version for p, (grad, version) in earlier.items()
        ):
            raise UsageError(
                f"The backward pass failed ({first_sentence(error)[:-1]}) after it had begun to add to "
                "earlier batches' gradients, so it cannot be retried. No update was made. "
                "Resume from the last checkpoint, with a lower budget or with the device to yourself."
            ) from None
        for parameter in hooks.parameters:
            parameter.grad = parameter.grad if parameter in earlier else None
        raise


@contextmanager
def loading_onto_host(optimizer: Optimizer, after: Callable[[], None]) -> Iterator[None]:
    """Inside, `load_state_dict` leaves the state on the host, where torch would put all of it on the card."""
    waiting: dict[Tensor, dict[str, Any]] = {}

    def take(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        numbers = (number for group in saved["param_groups"] for number in group["params"])
        weights = dict(zip(numbers, (p for g in optimizer.param_groups for p in g["params"]), strict=False))
        waiting.clear()
        return saved | {"state": {n: small(s, weights.get(n)) for n, s in saved["state"].items()}}

    def small(state: Any, weight: Tensor | None) -> Any:
        if weight is None or weight.is_cpu or not weight.dim() or not weight.is_floating_point():
            return state
        large = {k: v for k, v in state.items() if isinstance(v, Tensor) and v.shape == weight.shape}
        waiting[weight] = {key: value.to(weight.dtype) for key, value in large.items()}
        return {key: torch.zeros(()) if key in large else value for key, value in state.items()}

    def give(optimizer: Optimizer) -> None:
        while waiting:
            weight, state = waiting.popitem()
            optimizer.state[weight].update(state)
        after()

    with ExitStack() as undo:
        if type(optimizer).load_state_dict is Optimizer.load_state_dict:
            undo.enter_context(optimizer.register_load_state_dict_pre_hook(take))
        undo.enter_context(optimizer.register_load_state_dict_post_hook(give, prepend=True))
        yield


class ScaledBackward:
    """fp16's loss scaling around each backward pass, so that the loop only ever sees true gradients."""

    def __init__(self) -> None:
        self.overflowed = self.too_low = False

    @contextmanager
    def scaled(self, hooks: Hooks, losses: Any) -> Iterator[float]:
        assert hooks.scaler is not None
        leaves = list(dict.fromkeys((*hooks.parameters, *_torch.graph_leaves(losses))))
        _torch.scale_all([leaf.grad for leaf in leaves if leaf.grad is not None], hooks.scaler.scale)
        try:
            yield hooks.scaler.scale
        finally:
            finite, self.too_low = hooks.scaler.unscale([p.grad for p in leaves if p.grad is not None])
            self.overflowed |= not finite

    def skips(self, hooks: Hooks) -> bool:
        """Whether the update must be left out."""
        assert hooks.scaler is not None
        overflowed, too_low, self.overflowed, self.too_low = self.overflowed, self.too_low, False, False
        hooks.scaler.advance(not overflowed, too_low)
        return overflowed or too_low
