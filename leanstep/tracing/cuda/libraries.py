"""Keep TRL's chunked head from its branches for the CPU, which make copies that its CUDA kernels do not."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.core.imports import once_imported


def triton_kernels() -> AbstractContextManager[None]:
    return once_imported("trl.kernels.chunked_logprob", _as_on_cuda)


def _as_on_cuda(module: Any, stack: ExitStack) -> None:
    stand_ins = {"_forward_tile": _in_place, "_backward_tile": _in_place, "_addmm_fp32": _add_product}
    for name in stand_ins.keys() & vars(module).keys():
        stack.enter_context(_torch.patched(module, name, stand_ins[name]))


def _in_place(tile: Tensor, *_: Any, **__: Any) -> None:
    """One pass over the tile, which allocates nothing."""
    tile.neg_()


def _add_product(total: Tensor, first: Tensor, second: Tensor) -> None:
    """CUDA adds a half-precision product straight into float32."""
    torch.as_strided(total.view(first.dtype), total.shape, (total.size(1), 1)).addmm_(first, second)
