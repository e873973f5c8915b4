"""Whether the backward passes of the user's `torch.autograd.Function`s add up over micro-batches.

Each must be linear in the gradient that it gets, and keep the rows apart.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from leanstep import _torch
from leanstep.analysis.row_trace import RowTrace
from leanstep.analysis.tags import Mixed
from leanstep.core.frames import where
from leanstep.core.reasons import Code
from leanstep.core.trees import flat_tensors

# Linear in all their tensors together, and in one at a time.
_ADDING = {"add", "sub", "rsub", "neg", "sum", "mean", "cumsum", "cat", "stack", "lerp", "where", "copy"}
_ADDING |= {"clone", "_to_copy", "_unsafe_view", "repeat", "flip", "roll", "tril", "triu", "constant_pad_nd"}
_ADDING |= {"index", "index_put", "index_add", "index_select", "gather", "scatter", "scatter_add"}
_ADDING |= {"masked_fill", "masked_select", "masked_scatter", "fill", "zero", "im2col", "col2im"}
_PRODUCTS = {"mul", "div", "mm", "bmm", "mv", "dot", "convolution", "_sparse_mm", "_sparse_addmm"}
_ACCUMULATING_PRODUCTS = {"addmm", "baddbmm", "addmv", "addcmul"}


def objection_to(node: Any, rows: int, device: torch.device) -> str:
    """Run the backward pass of one node, and say why it rules out a split, if it does."""
    gradients, trace = _torch.gradients_for(node, device), RowTrace(rows)
    with torch.no_grad(), trace, _Linearity(gradients, trace) as linearity:
        results = flat_tensors(node.apply(*gradients))
    tags = [trace.tag_of(result) for result in results if trace.rules.axes(result)]
    mixed = (tag for tag in tags if isinstance(tag, Mixed) and tag.code is not Code.NOT_UNDERSTOOD)
    # The gradient of a fused mean is scaled by the size of the batch, and rightly so.
    has_rows = any(map(trace.rules.axes, gradients))
    return linearity.objection or next((tag.reason for tag in mixed if tag.certain and has_rows), "")


class _Linearity(_torch.TorchDispatchMode):
    def __init__(self, gradients: list[Tensor], trace: RowTrace) -> None:
        super().__init__()
        self.objection, self._trace = "", trace
        self._carriers = WeakIdKeyDictionary(dict.fromkeys(gradients, True))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, inputs = _torch.op_name(op).removesuffix("_"), flat_tensors(*args, *(kwargs or {}).values())
        # torch's own derivatives are linear, and keep rows apart where the forward pass does.
        is_derivative = _torch.in_backward() or "backward" in name
        self._trace.paused = is_derivative
        result = op(*args, **(kwargs or {}))
        carrying = [tensor in self._carriers for tensor in inputs]
        if any(carrying) and not (name.endswith("_like") or name.startswith("new_")):
            self._carriers.update(dict.fromkeys(flat_tensors(result), True))
            if not (is_derivative or op.is_view or _is_linear(name, carrying) or self.objection):
                self.objection = f"{name} {where()} is not known to be linear in the gradient"
        return result


def _is_linear(name: str, carrying: list[bool]) -> bool:
    if name in _ACCUMULATING_PRODUCTS:
        return sum(carrying[1:]) <= 1
    return name in _ADDING or (name in _PRODUCTS and sum(carrying) == 1 and (name != "div" or carrying[0]))
