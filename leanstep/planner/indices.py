"""Check indices on the host. On a GPU, one that is out of range ends the process's use of the device.

A sample of a batch can have such indices where the batch has none: a graph's edges, with fewer nodes.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from leanstep import _torch


class CheckedIndices(_torch.TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not {"index", "indices", "target"}.isdisjoint(_torch.argument_names(op)):
            name, named = _torch.op_name(op), _torch.named_arguments(op, args, kwargs)
            for index, size in _indexed(name, named):
                if index.numel() and not bool(((index >= -size) & (index < size)).all()):
                    raise IndexError(f"{name} is given an index out of range")
        return op(*args, **kwargs)


def _indexed(name: str, named: dict[str, Any]) -> Iterator[tuple[Tensor, int]]:
    """Each tensor of indices, with the length of what it picks from."""
    source, index = named.get("self"), named.get("index")
    if name.startswith("nll_loss") and name.endswith("forward") and source is not None:
        target = named["target"]
        yield target[target != named["ignore_index"]], source.size(min(1, source.dim() - 1))
    elif name.strip("_").startswith("embedding") and "weight" in named:
        yield named["indices"], len(named["weight"])
    elif isinstance(source, Tensor) and source.dim() and isinstance(index, Tensor):
        yield index, source.size(named["dim"]) if "dim" in named else source.numel()
    elif isinstance(source, Tensor) and isinstance(named.get("indices"), list | tuple):
        dim = 0
        for index in named["indices"]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask and dim < source.dim():
                yield index, source.size(dim)
            dim += index.dim() if is_mask else 1
