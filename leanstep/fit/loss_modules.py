"""The modules that the loss reaches outside the model: a criterion with a centre, a queue, a teacher."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from leanstep import _torch
from leanstep.runtime.reach import Reach

States = Mapping[str, Mapping[str, Any]]  # each module's own weights, buffers and extra state
_EXTRA = "<extra state>"


def _modules(model: nn.Module, loss_fn: Any) -> dict[str, nn.Module]:
    """By the path that leads to each, which is the same in the next process."""
    own, seen, found = set(model.modules()), Counter[str](), {}
    for module, name in Reach(model.named_modules(), [loss_fn]).modules.items():
        if module not in own:
            seen[name] += 1
            found[name if seen[name] == 1 else f"{name} {seen[name]}"] = module
    return found


def _tensors(module: nn.Module) -> dict[str, Tensor | None]:
    return dict((*_torch.own_parameters(module).items(), *_torch.own_buffers(module).items()))


def state_of(model: nn.Module, loss_fn: Any) -> States:
    shared, states = {*model.parameters(), *model.buffers()}, {}
    for name, module in _modules(model, loss_fn).items():
        tensors = _tensors(module).items()
        state: dict[str, Any] = {k: t.detach() for k, t in tensors if t is not None and t not in shared}
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            state[_EXTRA] = module.get_extra_state()
        if state:
            states[name] = state
    return states


def problems(model: nn.Module, loss_fn: Any, saved: States) -> Iterator[str]:
    """A buffer may have grown or been made since the module was built. A weight may not."""
    for name, module in _modules(model, loss_fn).items() if saved else ():
        for key, weight in _torch.own_parameters(module).items():
            before = saved.get(name, {}).get(key)
            if weight is not None and before is not None and weight.shape != before.shape:
                yield f"the loss's {name}.{key} is {list(weight.shape)}, and was {list(before.shape)}"


def load(model: nn.Module, loss_fn: Any, saved: States, device: torch.device) -> None:
    modules = _modules(model, loss_fn) if saved else {}
    if missing := [name for name in saved if name not in modules]:
        warnings.warn(
            f"The saved run's loss reached a module, {missing[0]}, that this one does not. "
            "Its weights and buffers were not loaded.",
            stacklevel=2,
        )
    for name, module in modules.items():
        for key, value in saved.get(name, {}).items():
            target = _tensors(module).get(key)
            if key == _EXTRA:
                module.set_extra_state(value)
            elif target is not None and target.shape == value.shape and not _is_expanded(target):
                target.copy_(value)
            else:
                _torch.own_buffers(module)[key] = value.to(device if target is None else target.device)


def _is_expanded(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and 0 in tensor.stride()
