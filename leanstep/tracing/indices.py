"""Check indices on the host. No meta kernel does, and on a GPU a bad one ends the use of the device."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.tracing.calls import Call, names
from leanstep.tracing.values import Values

LOOKUPS = names("embedding _embedding_bag _embedding_bag_forward_only index index_select gather")


class CheckedIndices(_torch.TorchDispatchMode):
    """For a sample, which can have bad indices where the batch has none: a graph with fewer nodes."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not {"index", "indices", "target"}.isdisjoint(_torch.argument_names(op)):
            name, named = _torch.op_name(op), _torch.named_arguments(op, args, kwargs)
            for index, size in _indexed(name, named):
                _check(name, index, size)
        return op(*args, **kwargs)


def check_lookup(call: Call, values: Values) -> None:
    """For a step without data. One that reads past a table does not run in any budget."""
    named = _torch.named_arguments(call.signature.operator, call.args, call.kwargs)
    for index, size in _indexed(call.name, named):
        if values.known(index):
            _check(call.name, values.readable(index), size)


def _check(name: str, index: Tensor, size: int) -> None:
    if index.numel() and not bool((is_inside := (index >= -size) & (index < size)).all()):
        raise IndexError(
            f"{name} is given index {int(index[~is_inside][0])}, which is out of range for {size} entries. "
            "Check the batch's ids and its length against the model's sizes"
        )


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
