"""A backward for `torch.sparse.mm` that builds no dense N x N matrix."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from leanstep.analysis.analysis import Analysis
from leanstep.core.figures import Numerics
from leanstep.runtime.blocks import Block, Forward
from leanstep.runtime.hooks import Hooks, Layer
from leanstep.runtime.modes import CallMode
from leanstep.strategies.base import Declined, Strategy

_ELEMENTS_AT_ONCE = 2**22


@dataclass(frozen=True)
class SparseProducts(Strategy):
    """The sampled dense product (SDDMM) of graph libraries. It gathers two rows for each entry."""

    name = "sparse_products"
    role = "boolean"
    lowers = frozenset({"pairs"})
    layer = Layer.OPERATORS

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        if not analysis.profile.sparse_products:
            raise Declined("The step has no torch.sparse.mm on a matrix that needs a gradient.")
        return [[cls()]]

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        def wrap(forward: Forward) -> Forward:
            def run(*args: Any, **kwargs: Any) -> Any:
                with _Products():
                    return forward(*args, **kwargs)

            return run

        # On the module itself, so that a recomputation takes the same path.
        for name, module in analysis.workload.model.named_modules():
            if module in analysis.profile.sparse_products:
                hooks.wrap(Block(name, module), wrap)
        if None in analysis.profile.sparse_products:
            hooks.around_forward.append(_Products)
            hooks.has_modes = True

    def describe(self, analysis: Analysis) -> str:
        return "The gradient of torch.sparse.mm is computed only where the matrix has entries."

    def numerics(self, analysis: Analysis) -> Numerics:
        return "reordered_sums"


class _Products(CallMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.sparse.mm and len(args) == 2 and not kwargs:
            matrix, dense = args
            learned = matrix.is_sparse and matrix.requires_grad and torch.is_grad_enabled()
            if learned and dense.layout == torch.strided and not dense.is_complex():
                return _Product.apply(matrix.coalesce(), dense)
        return func(*args, **(kwargs or {}))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, dense: Tensor) -> Tensor:
        ctx.save_for_backward(matrix, dense)
        return torch.sparse.mm(matrix.detach(), dense)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        matrix, dense = ctx.saved_tensors
        matrix = matrix.detach()
        indices, values = matrix.indices(), torch.empty_like(matrix.values())
        stride = max(1, _ELEMENTS_AT_ONCE // max(1, dense.size(1)))
        for start in range(0, len(values), stride):
            rows, columns = indices[:, start : start + stride]
            values[start : start + stride] = gradient[rows].to(dense.dtype).mul_(dense[columns]).sum(1)
        with warnings.catch_warnings(action="ignore"):
            sampled = torch.sparse_coo_tensor(indices, values, matrix.shape, is_coalesced=True)
        return sampled, torch.sparse.mm(matrix.t(), gradient.to(dense.dtype)) if ctx.needs_input_grad[
            1
        ] else None
