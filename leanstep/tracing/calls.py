"""One call of an operator, with what its schema says and a key for caching what follows from it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.backends.backend import size_of as size_of
from leanstep.core.trees import flat_tensors


def names(*lines: str) -> frozenset[str]:
    """A set of operators' names, from text."""
    return frozenset(" ".join(lines).split())


UNINITIALIZED = names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
# Operators whose schemas keep quiet about what they alias or write.
_SILENT_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"}
_SILENT_WRITES = {
    "native_batch_norm": ("running_mean", "running_var"),
    "cudnn_batch_norm": ("running_mean", "running_var"),
    "batch_norm_update_stats": ("running_mean", "running_var"),
    "batch_norm_gather_stats_with_counts": ("running_mean", "running_var"),
}
_METADATA_ONLY = names(
    "_coalesced_ _sparse_coo_tensor_with_dims_and_tensors _sparse_coo_tensor_with_dims",
    "sparse_compressed_tensor",
)
_RESIZES = {"resize_", "resize_as_"}
_PLAIN = frozenset(
    {int, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format, complex}
)
_PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter})
_ORDINARY_DISPATCH = Tensor.__torch_dispatch__


class Signature:
    """What an operator does to memory, as far as its schema tells."""

    def __init__(self, operator: Any) -> None:
        schema = _torch.schema(operator)
        namespace, _, self.name = schema.name.partition("::")
        if namespace != "aten":
            self.name = f"{namespace}.{self.name}"
        self.operator = operator
        self.positions = {argument.name: index for index, argument in enumerate(schema.arguments)}
        self.defaults = {argument.name: argument.default_value for argument in schema.arguments}
        written = [a.name for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write]
        self.written = (*written, *_SILENT_WRITES.get(self.name, ()))
        self.outs = tuple(a.name for a in schema.arguments if a.is_out)
        self.returns = len(schema.returns)
        self.reads_values = torch.Tag.data_dependent_output in operator.tags
        self.is_composite = _torch.is_composite(operator)
        self.is_collective = namespace == "c10d"
        self.reshapes_in_place = torch.Tag.inplace_view in operator.tags or self.name in ("set_", *_RESIZES)
        self.is_resize = self.name in _RESIZES
        self.is_in_place = bool(written) and all(r.alias_info is not None for r in schema.returns)
        self.is_like = self.name.endswith("_like") or self.name.startswith("new_")
        self.is_pointwise = torch.Tag.pointwise in operator.tags
        gives_tensors = any("Tensor" in str(r.type) for r in schema.returns)
        asks_metadata = bool(self.returns) and not (gives_tensors or written or self.reads_values)
        self.is_view = not self.is_resize and (
            operator.is_view
            or self.reshapes_in_place
            or self.name in _SILENT_VIEWS | _METADATA_ONLY
            or (asks_metadata and namespace in ("aten", "prim"))
            or namespace == "profiler"
        )
        # Elsewhere a float, such as a learning rate, changes no shape and would defeat the cache.
        self.floats_matter = not (
            self.is_pointwise or self.is_in_place or self.name.startswith(("_foreach", "full", "scalar_"))
        )


signatures: dict[int, Signature] = {}


def signature_of(operator: Any) -> Signature:
    signature = signatures.get(id(operator))
    if signature is None:
        signature = signatures[id(operator)] = Signature(operator)
    return signature


def has_own_dispatch(types: tuple[type, ...]) -> bool:
    """Whether a tensor subclass among the arguments unwraps itself into plain operators."""
    return any(getattr(kind, "__torch_dispatch__", None) is not _ORDINARY_DISPATCH for kind in types)


class Call:
    __slots__ = ("args", "is_sparse", "key", "kwargs", "name", "signature", "tensors")

    def __init__(self, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.signature, self.name, self.args, self.kwargs = signature, signature.name, args, kwargs
        self.tensors: list[Tensor] = []
        self.is_sparse = False
        key = (signature, self._describe(args))
        self.key = (*key, *kwargs, self._describe(kwargs.values())) if kwargs else key

    def _describe(self, values: Any) -> tuple[Any, ...]:
        parts: list[Any] = []
        for value in values:
            kind = type(value)
            if kind in _PLAIN_TENSORS or (kind not in _PLAIN and isinstance(value, Tensor)):
                self.tensors.append(value)
                if value.layout is torch.strided and not value.is_nested:
                    parts.append((value.shape, value.stride(), value.dtype))
                else:
                    self.is_sparse = True
                    parts.append(self._describe_sparse(value))
            elif kind is bool:
                parts.append("true" if value else "false")  # True == 1, yet they promote differently
            elif kind in _PLAIN:
                parts.append(value)
            elif kind is list or kind is tuple:
                parts.append(self._describe(value))
            else:
                parts.append((kind, value) if kind is float and self.signature.floats_matter else kind)
        return tuple(parts)

    @staticmethod
    def _describe_sparse(tensor: Tensor) -> tuple[Any, ...]:
        if tensor.is_nested:
            return ("nested", tensor.numel(), tensor.dtype)
        sizes = [part.shape for part in _torch.dense_parts(tensor)]
        return (tensor.layout, tensor.shape, tensor.dtype, tensor.is_sparse and tensor.is_coalesced(), *sizes)

    def __getitem__(self, name: str) -> Any:
        position = self.signature.positions[name]
        if position < len(self.args):
            return self.args[position]
        return self.kwargs.get(name, self.signature.defaults[name])

    def get(self, name: str) -> Any:
        return self[name] if name in self.signature.positions else None

    def written(self) -> list[Tensor]:
        return flat_tensors([self[name] for name in self.signature.written])

    def run(self) -> Any:
        return self.signature.operator(*self.args, **self.kwargs)

    def run_on(self, convert: Any, **overrides: Any) -> Any:
        """Run with each tensor argument converted."""
        kwargs = {name: mapped(convert, value) for name, value in self.kwargs.items()}
        return self.signature.operator(*mapped(convert, self.args), **(kwargs | overrides))


def mapped(convert: Any, value: Any) -> Any:
    if isinstance(value, Tensor):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)([mapped(convert, item) for item in value])
    return value


def meta_tensor(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def dense_meta(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else meta_tensor(tensor.shape, tensor.dtype)


def masked(call: Call, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    """The gradients that a backward operator's `output_mask` asks for, and None for the rest."""
    return tuple(
        made if wanted else None for made, wanted in zip(gradients, call["output_mask"], strict=True)
    )
