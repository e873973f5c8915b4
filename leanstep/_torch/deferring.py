"""The private parts of torch that tensors without storage rely on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

_C: Any = torch._C


def tensor_without_storage(
    kind: type, shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Any:
    """An instance of a tensor subclass, which answers for every operator itself."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, stride, dtype=dtype, device=device)


def in_custom_function() -> bool:
    """Inside the `forward` of an autograd function, which unlike `no_grad` also stops forward mode."""
    return not _C._is_fwd_grad_enabled()


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


@contextmanager
def above_autograd() -> Iterator[None]:
    """Operators record their graph, even from inside `__torch_dispatch__`."""
    keys = _C.DispatchKey
    with (
        _C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        _C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def overload_name(op: Any) -> str:
    return op._overloadname


@contextmanager
def function_mode_beneath(mode: Any, stays_above: Callable[[Any], bool]) -> Iterator[None]:
    """Enter a function mode, under those of the innermost ones that must see each call before it."""
    overrides: Any = torch.overrides
    above = []
    while stays_above(overrides._get_current_function_mode()):
        above.append(overrides._pop_mode())
    for entered in (mode, *reversed(above)):
        overrides._push_mode(entered)
    try:
        yield
    finally:
        for _ in (mode, *above):
            overrides._pop_mode()
        for entered in reversed(above):
            overrides._push_mode(entered)
