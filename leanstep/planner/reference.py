"""The plain step, block by block, for verifying a model that the device cannot hold with its gradients.

It shares no code with any strategy. Nothing runs twice, early or on another stream.
"""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from leanstep import _torch
from leanstep.runtime.blocks import Block, Forward
from leanstep.runtime.hooks import Hooks, after_each_gradient
from leanstep.runtime.placement import Placement


def run_by_blocks(hooks: Hooks, placement: Placement, blocks: dict[Block, list[Tensor]]) -> None:
    """Leave the blocks' weights on the host, as the plan has them, and hand each gradient on at once."""
    hooks.placement = placement
    copies: WeakKeyDictionary[Any, Tensor] = WeakKeyDictionary()  # the weight behind each copy's storage

    def take(weight: Tensor, gradient: Tensor | None = None) -> None:
        assert hooks.progress.updater is not None
        hooks.progress.updater.take(weight, gradient)

    def fetch(weight: Tensor) -> Tensor:
        return hooks.backend.empty_like(weight).copy_(weight.detach())

    def run(block: Block, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        fetched = {weight: fetch(weight) for weight in blocks[block]}
        for weight, copy in fetched.items():
            copies[copy.untyped_storage()] = weight
            if weight.requires_grad:
                anchor = torch.empty(0, device=copy.device, requires_grad=True)
                fetched[weight] = _Fetched.apply(anchor, [copy], partial(take, weight))
        tables = [_torch.own_parameters(module) for module in block.modules()]
        places = [(table, name, p) for table in tables for name, p in table.items() if p in fetched]
        for table, name, weight in places:
            table[name] = fetched[weight]
        try:
            return forward(*args, **kwargs)
        finally:
            for table, name, weight in places:
                table[name] = weight

    def pack(tensor: Tensor) -> Any:
        plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
        if plain and (weight := copies.get(tensor.untyped_storage())) is not None:
            layout = tensor.shape, tensor.stride(), tensor.storage_offset()
            if tensor.dtype == weight.dtype:
                return lambda: fetch(weight).as_strided(*layout)
        if not plain or (base := _torch.base_of(tensor)) in resident or base.is_cpu:
            return tensor.detach().detach
        return partial(tensor.detach().cpu().to, tensor.device)

    resident = set(hooks.parameters) - placement.weights_on_host
    hooks.around_step.append(partial(after_each_gradient, resident, take))
    hooks.around_forward.append(partial(saved_tensors_hooks, pack, lambda unpack: unpack()))
    for block in blocks:
        hooks.wrap(block, partial(partial, run, block))  # type: ignore[arg-type]


class _Fetched(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, copy: list[Tensor], take: Any) -> Tensor:
        ctx.take = take
        return copy[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.take(gradient)
        return None, None, None
