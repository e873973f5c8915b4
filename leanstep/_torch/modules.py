"""The tables and hooks inside a module."""

from collections.abc import Iterable
from typing import Any

import torch

from leanstep.core.frames import OWN_PACKAGE

MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
TRUNCATED_NORMAL = (torch.nn.init, "_no_grad_trunc_normal_")  # to patch; libraries hold the public one


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The live table of parameters: what is written here is what the module computes with."""
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def named_children(module: torch.nn.Module) -> dict[str, Any]:
    """The live table of children, which unlike `named_children()` keeps one that is listed twice."""
    return module._modules


def own_children(module: torch.nn.Module) -> Iterable[Any]:
    return module._modules.values()


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def _package(hook: Any) -> str:
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


def is_repeatable(hook: Any) -> bool:
    """Whether a forward hook may fire twice.

    Spectral norm, weight norm and pruning only set a weight, and leanstep's own hooks only look.
    transformers' hooks collect outputs during the model's call, and do nothing after it.
    """
    return _package(hook).startswith(
        ("torch.nn.utils.", f"{OWN_PACKAGE}.", "transformers.utils.output_capturing")
    )


def count_forward_hooks(modules: Iterable[torch.nn.Module]) -> int:
    """Count the user's own hooks. Sharding and leanstep add theirs later."""
    hooked = (m for m in modules if m._forward_hooks or m._forward_pre_hooks)
    hooks = (hook for m in hooked for hook in forward_hooks(m) if not is_repeatable(hook))
    return sum(not _package(hook).startswith("torch.distributed.") for hook in hooks)


def compiled_by_user(module: torch.nn.Module) -> bool:
    """Whether the module went through `torch.compile(module)` or `module.compile()`."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def is_criterion(value: object) -> bool:
    return isinstance(value, torch.nn.modules.loss._Loss)


def parse_to(*args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype | None]:
    """The device and the type that the arguments of `Module.to` ask for."""
    return torch._C._nn._parse_to(*args, **kwargs)[:2]  # type: ignore[return-value]
