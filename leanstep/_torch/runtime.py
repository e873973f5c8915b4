"""The private torch APIs that the engine and the strategies rely on."""

import gc
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from leanstep._torch.tracing import backward_id
from leanstep.core.frames import OWN_PACKAGE

Tensors = Sequence[torch.Tensor]


def version(tensor: torch.Tensor) -> int:
    """Counts the in-place changes to a tensor and its views."""
    return 0 if tensor.is_inference() else tensor._version


def in_backward() -> bool:
    return backward_id() != -1


def by_kind(tensors: Tensors) -> list[list[torch.Tensor]]:
    """Groups that one multi-tensor kernel can take."""
    groups: dict[Any, list[torch.Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.device, tensor.dtype, tensor.layout), []).append(tensor)
    return list(groups.values())


def copy_all(targets: Tensors, sources: Tensors) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def scale_all(tensors: Tensors, factor: float) -> None:
    for group in by_kind(tensors):
        torch._foreach_mul_([t._values() if t.is_sparse else t for t in group], factor)


def unscale_all(tensors: Tensors, factor: float) -> list[torch.Tensor]:
    """Scale in place. Returns flags that are nonzero if anything was infinite or NaN."""
    flags = []
    for group in by_kind([t._values() if t.is_sparse else t for t in tensors]):
        flags.append(torch.zeros((), device=group[0].device))
        scale = torch.full((), factor, device=group[0].device)
        torch._amp_foreach_non_finite_check_and_unscale_(group, flags[-1], scale)
    return flags


def scalar_tail(loss: torch.Tensor) -> tuple[str, ...]:
    """The names of the autograd nodes from the loss down to its reductions."""
    names, seen, stack = [], set(), [loss.grad_fn]
    while stack:
        node: Any = stack.pop()
        if node is not None and node not in seen and all(not m.shape for m in node._input_metadata):
            seen.add(node)
            names.append(node.name())
            stack.extend(child for child, _ in node.next_functions)
    return tuple(names)


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """What an operator changes in place. Batch norm does so without declaring it."""
    name, arguments = op_name(op), op._schema.arguments
    if "batch_norm" in name and "backward" not in name:
        named = named_arguments(op, args, kwargs)
        statistics = [named.get("running_mean"), named.get("running_var")]
        return statistics if named.get("training", "no_" not in name) else []
    if not op._schema.is_mutable:
        return []
    named = named_arguments(op, args, kwargs)
    return [named.get(a.name) for a in arguments if a.alias_info is not None and a.alias_info.is_write]


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An operator's arguments by name, defaults included."""
    arguments = op._schema.arguments
    defaults = {a.name: a.default_value for a in arguments if a.has_default_value()}
    return defaults | dict(zip((a.name for a in arguments), args, strict=False)) | kwargs


def op_name(op: Any) -> str:
    return op._schema.name.partition("::")[2]


def has_step_hooks(optimizer: Optimizer) -> bool:
    return any(_step_hook_tables(optimizer))


def _step_hook_tables(optimizer: Optimizer) -> list[dict[int, Any]]:
    """A wrapper that skips `Optimizer.__init__` has none."""
    return [vars(optimizer).get(f"_optimizer_step_{when}_hooks", {}) for when in ("pre", "post")]


def run_step_pre_hooks(optimizer: Optimizer) -> None:
    for hook in chain(_global_optimizer_pre_hooks.values(), optimizer._optimizer_step_pre_hooks.values()):
        hook(optimizer, (optimizer,), {})


def run_step_post_hooks(optimizer: Optimizer) -> None:
    optimizer._opt_called = True  # type: ignore[attr-defined]  # schedulers warn without it
    for hook in chain(optimizer._optimizer_step_post_hooks.values(), _global_optimizer_post_hooks.values()):
        hook(optimizer, (optimizer,), {})


def bare_step(optimizer: Optimizer) -> Callable[[Optimizer], Any]:
    """The class's `step`, without the wrapper that runs hooks."""
    step: Any = type(optimizer).step
    return step.__wrapped__ if getattr(step, "hooked", False) and hasattr(step, "__wrapped__") else step


def step_is_patched(optimizer: Optimizer) -> bool:
    patch = vars(optimizer).get("step")
    return patch is not None and not hasattr(patch, "_wrapped_by_lr_sched")


def without_hooks(optimizer: Optimizer) -> Optimizer:
    """A shallow twin. `copy.copy` would drop every attribute but three."""
    clone = object.__new__(type(optimizer))
    vars(clone).update(vars(optimizer), _optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})
    vars(clone).pop("step", None)
    return clone


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def _package(hook: Any) -> str:
    return getattr(hook, "__module__", None) or ""


def is_repeatable(hook: Any) -> bool:
    """Spectral norm, weight norm and pruning only set a weight, and our own recorder only looks.

    transformers' hooks collect outputs during the model's call, and do nothing after it.
    """
    return _package(hook).startswith(
        ("torch.nn.utils.", f"{OWN_PACKAGE}.", "transformers.utils.output_capturing")
    )


def count_forward_hooks(modules: Iterable[torch.nn.Module]) -> int:
    """The user's own: sharding and our recorder add theirs later."""
    hooked = (m for m in modules if m._forward_hooks or m._forward_pre_hooks)
    hooks = (hook for m in hooked for hook in forward_hooks(m) if not is_repeatable(hook))
    return sum(not _package(hook).startswith(("torch.", "functools")) for hook in hooks)


def in_transform() -> bool:
    """Inside `torch.vmap`, `torch.func.jvp` and the like."""
    return torch._C._are_functorch_transforms_active()


def untransformed(tensor: torch.Tensor) -> torch.Tensor:
    """A transform's wrapper has no storage of its own."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def refuses_saved_tensor_hooks(error: Exception) -> bool:
    """`torch.func.grad`, `vjp`, `jacrev` and `hessian` do."""
    return isinstance(error, RuntimeError) and "support saved tensor hooks" in str(error)


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The live table: what is written here is what the module computes with."""
    return module._parameters


def own_children(module: torch.nn.Module) -> Iterable[Any]:
    return module._modules.values()


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def allocator_settings() -> str:
    return os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF") or ""


def user_expands_segments() -> bool:
    return "expandable_segments:true" in allocator_settings().lower().replace(" ", "")


def set_expandable_segments(enabled: bool) -> None:
    # The switch resets every setting that it is not given again.
    others = [
        s for s in allocator_settings().split(",") if s and "expandable" not in s and "backend" not in s
    ]
    settings = ",".join([*others, f"expandable_segments:{enabled}"])
    torch._C._accelerator_setAllocatorSettings(settings)


def profiler_is_running() -> bool:
    return bool(torch.autograd._profiler_enabled())


@contextmanager
def plain_tensor_functions() -> Iterator[None]:
    with torch._C.DisableTorchFunctionSubclass():
        yield


def no_autocast() -> Any:
    return torch._C._DisableAutocast()


def is_plain(tensor: torch.Tensor) -> bool:
    """False for a subclass that runs operators its own way."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


@contextmanager
def step_hooks_suspended(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    tables = [table for member in optimizers for table in _step_hook_tables(member)]
    saved = [table.copy() for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, saved, strict=True):
            table.update(hooks)


@contextmanager
def cpu_allocations() -> Iterator[list[int]]:
    """Afterwards, the size of each allocation inside, and of each release as a negative number."""
    changes: list[int] = []
    # The legacy profiler, since Kineto takes seconds to start and writes to standard error.
    profiler: Any = torch._C._profiler
    flags = False, True, False, False, False  # shapes, memory, stacks, flops, modules
    config = profiler.ProfilerConfig(profiler.ProfilerState.CPU, *flags, profiler._ExperimentalConfig())
    collects = gc.isenabled()
    gc.disable()  # torch warns when older garbage is freed under the profiler
    torch.autograd._enable_profiler_legacy(config)
    try:
        yield changes
    finally:
        threads = torch.autograd._disable_profiler_legacy()
        if collects:
            gc.enable()
    events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
    changes += [event.cpu_memory_usage() for event in events]


@contextmanager
def function_mode_lifted(is_unneeded: Callable[[Any], bool]) -> Iterator[None]:
    """Without the innermost function mode, if it is not needed."""
    if not is_unneeded(torch.overrides._get_current_function_mode()):
        yield
        return
    with torch.overrides._pop_mode_temporarily():
        yield


def compiled_by_user(module: torch.nn.Module) -> bool:
    """Through `torch.compile(module)` or `module.compile()`."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def saved_tensor_hooks() -> tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]] | None:
    """The innermost pair of pack and unpack hooks."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)  # type: ignore[attr-defined]


def takes_step_hooks(optimizer: Optimizer) -> bool:
    """False for a wrapper that skips `Optimizer.__init__`."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def named_children(module: torch.nn.Module) -> dict[str, Any]:
    """The live table, which unlike `named_children()` keeps a child that is listed twice."""
    return module._modules


def is_criterion(value: object) -> bool:
    return isinstance(value, torch.nn.modules.loss._Loss)
