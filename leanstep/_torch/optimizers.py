"""An optimizer's step hooks, and its step without them."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from leanstep._torch.hooks import is_own_hook

FOREACH_DEVICES = (sys.modules["torch.optim.optimizer"], "_get_foreach_kernels_supported_devices")  # to patch
SCALE_COPY_ENTRY = (torch.amp.grad_scaler._MultiDeviceReplicator, "get")  # takes a scale to a device


def _step_hook_tables(optimizer: Optimizer) -> list[dict[int, Any]]:
    """The pre-hooks and the post-hooks. A wrapper that skips `Optimizer.__init__` has none."""
    return [vars(optimizer).get(f"_optimizer_step_{when}_hooks", {}) for when in ("pre", "post")]


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Whether the user has hooked this optimizer's step, or every optimizer's."""
    everywhere = chain(_global_optimizer_pre_hooks.values(), _global_optimizer_post_hooks.values())
    return any(_step_hook_tables(optimizer)) or not all(map(is_own_hook, everywhere))


def takes_step_hooks(optimizer: Optimizer) -> bool:
    """Whether hooks can be registered. A wrapper that skips `Optimizer.__init__` takes none."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def run_step_pre_hooks(optimizer: Optimizer) -> None:
    for hook in chain(_global_optimizer_pre_hooks.values(), optimizer._optimizer_step_pre_hooks.values()):
        hook(optimizer, (optimizer,), {})


def run_step_post_hooks(optimizer: Optimizer) -> None:
    optimizer._opt_called = True  # type: ignore[attr-defined]  # schedulers warn without it
    for hook in chain(optimizer._optimizer_step_post_hooks.values(), _global_optimizer_post_hooks.values()):
        hook(optimizer, (optimizer,), {})


@contextmanager
def step_hooks_suspended(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    tables = [table for member in optimizers for table in _step_hook_tables(member)]
    tables += [_global_optimizer_pre_hooks, _global_optimizer_post_hooks]
    saved = [{key: hook for key, hook in table.items() if not is_own_hook(hook)} for table in tables]
    for table, hooks in zip(tables, saved, strict=True):
        for key in hooks:
            table.pop(key, None)
    try:
        yield
    finally:
        for table, hooks in zip(tables, saved, strict=True):
            table.update(hooks)


def bare_step(optimizer: Optimizer) -> Callable[[Optimizer], Any]:
    """The class's `step`, without the wrapper that runs hooks."""
    step: Any = type(optimizer).step
    return step.__wrapped__ if getattr(step, "hooked", False) and hasattr(step, "__wrapped__") else step


def step_is_patched(optimizer: Optimizer) -> bool:
    patch = vars(optimizer).get("step")
    is_itself = getattr(patch, "__func__", None) is type(optimizer).step  # as accelerate leaves it
    return patch is not None and not is_itself and not hasattr(patch, "_wrapped_by_lr_sched")


def without_hooks(optimizer: Optimizer) -> Optimizer:
    """A shallow copy with no step hooks. `copy.copy` would drop every attribute but three."""
    clone = object.__new__(type(optimizer))
    vars(clone).update(vars(optimizer), _optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})
    vars(clone).pop("step", None)
    return clone


def capturable_checks() -> list[tuple[Any, str]]:
    """Where each of torch's optimizers looks up the devices that take `capturable=True`, to patch."""
    name = "_get_capturable_supported_devices"
    modules = {sys.modules[kind.__module__] for kind in vars(torch.optim).values() if isinstance(kind, type)}
    return [(module, name) for module in modules if name in vars(module)]


# To patch. `clip_grad_norm_` calls the first, and accelerate the second.
TOTAL_NORM_ENTRIES = [(torch.nn.utils.clip_grad, "_get_total_norm"), (torch.nn.utils, "get_total_norm")]
