"""The hooks that the user may have put on tensors, on modules, and on all modules at once."""

from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _module

from leanstep.core.frames import OWN_PACKAGE, package_of

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MODULE_TABLES = frozenset(name for name, table in vars(nn.Module()).items() if isinstance(table, dict | set))
_gradient_tables = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
_backward_tables = attrgetter("_backward_pre_hooks", "_backward_hooks")


def is_own_hook(hook: Any) -> bool:
    hook = getattr(hook, "hook", hook) if isinstance(hook, _module._WrappedHook) else hook
    return package_of(getattr(getattr(hook, "func", hook), "__module__", None)) == OWN_PACKAGE


def gradient_hooks(tensors: Iterable[Tensor]) -> Iterator[tuple[dict[int, Any], int, Any]]:
    """Each of the user's hooks on these tensors' gradients, with its table and its key there."""
    for table in filter(None, chain.from_iterable(map(_gradient_tables, tensors))):
        yield from ((table, key, hook) for key, hook in table.items() if not is_own_hook(hook))


def has_backward_hooks(modules: Iterable[nn.Module], weights: Iterable[Tensor]) -> bool:
    """Whether the backward pass calls a hook of the user's: a weight's, a module's, or a global one."""
    everywhere = _module._global_backward_pre_hooks, _module._global_backward_hooks
    tables = filter(None, chain(everywhere, *map(_backward_tables, modules)))
    return any(not is_own_hook(hook) for table in tables for hook in table.values()) or any(
        gradient_hooks(weights)
    )


def global_forward_hooks() -> list[Any]:
    """The user's hooks on every module's call."""
    hooks = chain(_module._global_forward_pre_hooks.values(), _module._global_forward_hooks.values())
    return [hook for hook in hooks if not is_own_hook(hook)]


def global_hook_tables() -> list[dict[int, Any]]:
    return [getattr(_module, f"_global{name}") for name in HOOK_TABLES]


def aliases(tensor: Tensor) -> int:
    """Counts the tensors that share this one's memory, plus a constant."""
    if tensor.layout != torch.strided or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return 0
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


def compiled_graphs() -> int:
    """Counts the graphs that `torch.compile` has made in this process."""
    from torch._dynamo.utils import counters

    return int(counters["stats"]["unique_graphs"])


def hooks_registered() -> int:
    """Counts the hooks of any sort that have been registered in this process."""
    return torch.utils.hooks.RemovableHandle.next_id


def recompile_limit(variants: int) -> Any:
    from torch._dynamo import config

    return config.patch(recompile_limit=max(variants, config.recompile_limit))


def is_compilers(error: Exception) -> bool:
    """Whether `torch.compile` itself has failed, as it does without a C++ compiler or Triton."""
    from torch._dynamo.exc import TorchDynamoException

    return isinstance(error, TorchDynamoException)
