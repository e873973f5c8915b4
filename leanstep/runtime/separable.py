"""Optimizers that update each parameter on its own, but not each element: Muon, Adafactor and 8-bit Adam.

Their update runs one parameter at a time, and state that waits on the host comes over whole.
"""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from leanstep import _torch
from leanstep.backends.backend import Backend
from leanstep.core import tracer
from leanstep.runtime.placement import is_bulky


def _is_of(library: str, optimizer: Optimizer, attribute: str) -> bool:
    """Whether its very class is one that the library exports, of the family that has this attribute."""
    exported = getattr(sys.modules.get(library), type(optimizer).__name__, None)
    return exported is type(optimizer) and hasattr(optimizer, attribute)


def is_quantizing(optimizer: Optimizer) -> bool:
    """Whether it is bitsandbytes' or torchao's. They compute in float32, inside one kernel."""
    return _is_of("bitsandbytes.optim", optimizer, "mng") or _is_of("torchao.optim", optimizer, "block_size")


def is_separable(optimizer: Optimizer) -> bool:
    if is_quantizing(optimizer):
        # Paged state is the driver's to move, and random rounding depends on the order of the parameters.
        return not any(getattr(optimizer, name, False) for name in ("is_paged", "bf16_stochastic_round"))
    return type(optimizer) in (torch.optim.Adafactor, torch.optim.Muon)


def keep_overrides(clone: Any, optimizer: Any) -> None:
    """Let a clone of bitsandbytes' optimizer find each parameter's own settings, which go by position."""
    if not _is_of("bitsandbytes.optim", optimizer, "mng"):
        return
    if not optimizer.initialized:
        optimizer.check_overrides()
    groups = enumerate(optimizer.param_groups)
    places = {p: (number, index) for number, group in groups for index, p in enumerate(group["params"])}

    def get_config(_: int, index: int, group: dict[str, Any]) -> Any:
        return optimizer.get_config(*places.get(group["params"][index], (-1, -1)), group)

    clone.initialized, clone.get_config = True, get_config


def _fetched(backend: Backend, tensor: Tensor) -> Tensor:
    if not backend.on_host(tensor):
        return tensor
    return tracer.label(backend.empty_like(tensor), "workspaces").copy_(tensor, non_blocking=True)


@contextmanager
def staged(
    parameter: Tensor,
    gradient: Tensor,
    device_copy: Tensor | None,
    state: dict[str, Any],
    kept: int | None,
    backend: Backend,
) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Inside, the parameter, its gradient and its state are on the device.

    Afterwards all is back in its place, and the list holds each place on the host with what must be
    copied there. New state goes to the host too, but for its first `kept` tensors; None keeps all.
    """
    fetch = functools.partial(_fetched, backend)
    homes = {key: value for key, value in state.items() if is_bulky(value) and backend.on_host(value)}
    home, own_gradient, is_new = parameter.data, parameter.grad, not state
    is_streamed, downloads = backend.on_host(parameter), list[tuple[Tensor, Tensor]]()
    try:
        state.update({key: _torch.map_parts(value, fetch) for key, value in homes.items()})
        if is_streamed:
            parameter.grad, parameter.data = None, fetch(home) if device_copy is None else device_copy
        parameter.grad = fetch(gradient)
        yield downloads
        own_gradient = None
        for key in (
            [key for key in state if is_bulky(state[key])][kept:] if is_new and kept is not None else ()
        ):
            homes[key] = tracer.label(_torch.map_parts(state[key], backend.host_like), "optimizer_state")
        for key, value in homes.items():
            downloads += zip(_torch.dense_parts(value), _torch.dense_parts(state[key]), strict=True)
        downloads += [(home, parameter.data)] * is_streamed
    finally:
        state.update(homes)
        if is_streamed:
            parameter.grad, parameter.data = None, home
        parameter.grad = own_gradient
