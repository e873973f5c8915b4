"""Sparse operators without data. A result holds as many entries as its inputs allow."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.core.errors import TraceError
from leanstep.tracing import shapes
from leanstep.tracing.calls import Call, names, size_of
from leanstep.tracing.fakes import CPU, new_fake
from leanstep.tracing.target import Target
from leanstep.tracing.values import INTEGER_LIMIT, Values

_CONVERSIONS = {
    "_to_sparse": torch.sparse_coo,
    "_to_sparse_csr": torch.sparse_csr,
    "_to_sparse_csc": torch.sparse_csc,
}
_PRODUCTS = {"mm", "addmm", "_sparse_addmm", "bmm", "mv", "addmv", "_sparse_mm_reduce_impl"}
_SAME_PATTERN = names(
    "clone _to_copy empty_like _sparse_softmax _sparse_log_softmax _sparse_softmax_backward_data",
    "_sparse_log_softmax_backward_data",
)
_MASKED = {
    "sparse_mask": "mask",
    "_sparse_mask_projection": "mask",
    "sparse_sampled_addmm": "self",
    "_sparse_sum_backward": "self",
}
_HALF = (torch.float16, torch.bfloat16)


def is_sparse(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is not torch.strided


def entries(tensor: Tensor) -> int:
    """How many stored entries a sparse tensor has."""
    return _torch.dense_parts(tensor)[-2].shape[-1]


def _sparse_dims(tensor: Tensor) -> int:
    return len(_torch.dense_parts(tensor)[0]) if tensor.is_sparse else 2


def _is_coalesced(tensor: Tensor) -> bool:
    return not tensor.is_sparse or tensor.is_coalesced()


def _fake(
    layout: torch.layout,
    shape: Sequence[int],
    dtype: torch.dtype,
    count: int,
    sparse_dims: int,
    coalesced: bool,
) -> Tensor:
    if layout is torch.sparse_coo:
        indices = [new_fake((sparse_dims, count), torch.int64)]
    else:
        lines = shape[0 if layout is torch.sparse_csr else 1]
        indices = [new_fake((lines + 1,), torch.int64), new_fake((count,), torch.int64)]
    values = new_fake((count, *shape[sparse_dims:]), dtype)
    return _torch.sparse_from_parts(layout, shape, [*indices, values], coalesced)


class SparseRules:
    def __init__(self, values: Values, target: Target, assume: Callable[[str, int], None]) -> None:
        self._values, self._target, self._assume = values, target, assume

    @staticmethod
    def makes_sparse(call: Call) -> bool:
        return call.name in _CONVERSIONS or call.kwargs.get("layout", torch.strided) not in (
            torch.strided,
            None,
        )

    def run(self, call: Call) -> Any:
        name, first = call.name, call.tensors[0] if call.tensors else None
        if first is None:
            return call.run()  # an empty sparse tensor
        if any(t.is_nested or t.is_mkldnn for t in call.tensors):
            raise TraceError(
                f"{name} on nested or oneDNN tensors cannot run without data. Plan on the device itself."
            )
        if name in _PRODUCTS:
            self._refuse_half_precision(call)
        if call.signature.written:
            return self._in_place(call)
        if not call.signature.returns:
            return None
        if name == "clone" and hasattr(_torch.running_node(), "variable"):
            # Unobserved, autograd takes a sparse gradient over without this copy.
            return _torch.sparse_from_parts(first.layout, first.shape, _torch.dense_parts(first))
        if name in _CONVERSIONS:
            return self._converted(call)
        if name == "_coalesce":
            return self._coalesced(first)
        if name in _MASKED:
            return self._same_pattern(call[_MASKED[name]], first.dtype)
        if name == "zeros_like" or (self.makes_sparse(call) and name not in _SAME_PATTERN):
            like = call.run_on(shapes.meta_like, layout=torch.strided, device="meta")
            dims = _sparse_dims(first) if is_sparse(first) else like.dim()
            return _fake(call.kwargs.get("layout") or first.layout, like.shape, like.dtype, 0, dims, True)
        if name in _SAME_PATTERN:
            return self._same_pattern(first, call.get("dtype") or first.dtype)
        if call.signature.is_pointwise:
            return self._pointwise(call)
        return self._other(call)

    def _refuse_half_precision(self, call: Call) -> None:
        matrix = next(t for t in call.tensors if is_sparse(t))
        if self._target.is_cuda and matrix.is_sparse and matrix.dtype in _HALF:
            kind = "Half" if matrix.dtype is torch.float16 else "BFloat16"
            raise NotImplementedError(f"\"addmm_sparse_cuda\" not implemented for '{kind}'")

    def _same_pattern(self, pattern: Tensor, dtype: torch.dtype) -> Tensor:
        *indices, values = _torch.dense_parts(pattern)
        copies = [
            self._values.own(self._values.readable(part).clone())
            if self._values.known(part) and size_of(part) <= INTEGER_LIMIT
            else new_fake(part.shape, part.dtype)
            for part in indices
        ]
        parts = [*copies, new_fake(values.shape, dtype)]
        return _torch.sparse_from_parts(pattern.layout, pattern.shape, parts, _is_coalesced(pattern))

    def _distinct(self, tensor: Tensor) -> int:
        count, dims = entries(tensor), _sparse_dims(tensor)
        if _is_coalesced(tensor):
            return count
        indices = _torch.dense_parts(tensor)[0]
        if not self._values.known(indices) or size_of(indices) > INTEGER_LIMIT:
            self._assume("A sparse tensor's indices are not known, so all were taken to differ", 0)
            return min(count, math.prod(tensor.shape[:dims]))
        flat = torch.zeros(count, dtype=torch.int64, device=CPU)
        for size, row in zip(tensor.shape, self._values.readable(indices), strict=False):
            flat.mul_(size).add_(row)
        return len(flat.unique())

    def _coalesced(self, tensor: Tensor) -> Tensor:
        count, dims = self._distinct(tensor), _sparse_dims(tensor)
        # The kernels make room for every entry's values before they know how many are distinct.
        values = new_fake(_torch.dense_parts(tensor)[-1].shape, tensor.dtype)
        parts = [new_fake((dims, count), torch.int64), values[:count]]
        return _torch.sparse_from_parts(torch.sparse_coo, tensor.shape, parts, True)

    def _converted(self, call: Call) -> Tensor:
        tensor = call.args[0]
        layout = call.get("layout") or _CONVERSIONS[call.name]
        if {tensor.layout, layout} == {torch.sparse_coo, torch.sparse_csr} and _is_coalesced(tensor):
            return self._reindexed(tensor, layout)
        if is_sparse(tensor):
            count, dims = self._distinct(tensor), _sparse_dims(tensor)
        else:
            dims = call.get("sparse_dim") or tensor.dim() - (call.get("dense_dim") or 0)
            count = math.prod(tensor.shape[:dims])
            if self._values.known(tensor):
                rows = self._values.readable(tensor).reshape(count, -1)
                count = int(torch.count_nonzero(rows if rows.shape[1] == 1 else rows.any(1)))
            else:
                self._assume("A tensor made sparse holds values that are not known, so none was zero", 0)
        return _fake(layout, tensor.shape, tensor.dtype, count, dims, True)

    @staticmethod
    def _reindexed(tensor: Tensor, layout: torch.layout) -> Tensor:
        """Entries are in the same order either way, so the values are shared."""
        *indices, values = _torch.dense_parts(tensor)
        if layout is torch.sparse_csr:
            indices = [new_fake((len(tensor) + 1,), torch.int64), indices[0][1]]
        else:
            indices = [new_fake((2, len(values)), torch.int64)]
        return _torch.sparse_from_parts(layout, tensor.shape, [*indices, values], True)

    def _pointwise(self, call: Call) -> Tensor:
        dense = shapes.run_on_meta(call)
        operands = [t for t in call.tensors if is_sparse(t)]
        if call.name not in ("add", "sub"):
            return self._same_pattern(min(operands, key=entries), dense.dtype)
        if len(operands) < len(call.tensors):
            return new_fake(dense.shape, dense.dtype)
        return self._joined(operands, dense.shape, dense.dtype)

    @staticmethod
    def _joined(operands: list[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        first = max(operands, key=entries)
        return _fake(first.layout, shape, dtype, sum(map(entries, operands)), _sparse_dims(first), False)

    def _in_place(self, call: Call) -> Any:
        written = call.written()
        for tensor in written:
            if not is_sparse(tensor):
                self._values.forget(tensor)
                continue
            self._values.forget(values := _torch.dense_parts(tensor)[-1])
            others = [t for t in call.tensors if is_sparse(t) and t is not tensor]
            if others and tensor.is_sparse and call.name.startswith(("add", "sub", "copy")):
                operands = others if call.name.startswith("copy") else [tensor, *others]
                if not self._values.is_foreign(values.untyped_storage()) or not self._values.known(tensor):
                    tensor.data = self._joined(operands, tensor.shape, tensor.dtype)
        return call[call.signature.written[0]] if call.signature.returns else None

    def _other(self, call: Call) -> Any:
        name, first = call.name, call.tensors[0]
        if name == "_sparse_sparse_matmul" or (name == "mm" and all(map(is_sparse, call.tensors))):
            return self._sparse_product(*call.tensors)
        if name in ("_to_dense", "_sparse_addmm"):
            shape = first.shape if name == "_to_dense" else (call["mat1"].shape[0], call["mat2"].shape[1])
            return new_fake(shape, call.get("dtype") or first.dtype)
        if name in ("_sparse_sum", "_sparse_csr_sum") or (name == "sum" and call.get("dim")):
            return self._summed(call)
        try:
            dense = shapes.run_on_meta(call)
        except NotImplementedError as error:
            raise TraceError(
                f"{name} on sparse tensors cannot run without data. Plan on the device itself."
            ) from error
        if name in ("t", "transpose", "permute"):
            parts = _torch.dense_parts(self._same_pattern(first, first.dtype))
            return _torch.sparse_from_parts(first.layout, dense.shape, parts)
        if name in ("cat", "index_select", "narrow_copy"):
            return self._joined([t for t in call.tensors if is_sparse(t)], dense.shape, dense.dtype)
        return shapes.fakes_for(shapes.describe(dense, []), [])

    def _summed(self, call: Call) -> Tensor:
        tensor = call.args[0]
        dims = {dim % tensor.dim() for dim in call["dim"]}
        shape = list(shapes.meta_like(tensor).sum(list(dims), keepdim=bool(call.get("keepdim"))).shape)
        left = _sparse_dims(tensor) - (
            0 if call.get("keepdim") else sum(d < _sparse_dims(tensor) for d in dims)
        )
        if not left:
            return new_fake(shape, tensor.dtype)
        count = min(entries(tensor), math.prod(shape[:left]))
        return _fake(tensor.layout, shape, tensor.dtype, count, left, True)

    def _sparse_product(self, left: Tensor, right: Tensor) -> Tensor:
        shape = (left.shape[0], right.shape[1])
        count = min(math.prod(shape), entries(left) * -(-entries(right) // max(right.shape[0], 1)))
        self._assume("Entries were taken as evenly spread in a product of two sparse matrices", 20 * count)
        return _fake(left.layout, shape, left.dtype, count, 2, True)
