"""What torch keeps for each thread: function modes, hooks on saved tensors, and autocast's nesting."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._device import DeviceContext

_C: Any = torch._C
backward_keeps_graph = _C._autograd._get_current_graph_task_keep_graph  # of the pass that is running


def function_modes() -> list[Any]:
    """The active function modes, the innermost last."""
    return torch.overrides._get_current_function_mode_stack()


def set_function_modes(modes: Sequence[Any]) -> None:
    for _ in range(_C._len_torch_function_stack()):
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def add_outermost_mode(mode: Any) -> None:
    """Enter a function mode outside all others, so that those can still be left in order."""
    modes = function_modes()
    modes.insert(sum(isinstance(other, DeviceContext) for other in modes), mode)  # which must stay first
    set_function_modes(modes)


def remove_mode(mode: Any) -> None:
    if mode in (modes := function_modes()):
        set_function_modes([other for other in modes if other is not mode])


@contextmanager
def outside_scopes() -> Iterator[None]:
    """Step out of the caller's autocast, gradient mode and hooks on saved tensors."""
    autograd = _C._autograd
    with ExitStack() as undo:
        while hooks := autograd._top_saved_tensors_default_hooks(False):
            autograd._pop_saved_tensors_default_hooks()
            undo.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        for kind in ("cpu", "cuda", "xpu", "mps"):
            undo.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            torch.set_autocast_enabled(kind, False)
        # Only the outermost autocast empties the cache of cast weights, which must hold no fake ones.
        for _ in range(torch.autocast_increment_nesting() - 1):
            torch.autocast_decrement_nesting()
            undo.callback(torch.autocast_increment_nesting)
        torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()
        with torch.inference_mode(False), torch.enable_grad():
            yield
