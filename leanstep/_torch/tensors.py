"""Storages, versions, sparse parts and multi-tensor kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from leanstep._torch.dispatch import _C, aten, unobserved

Tensors = Sequence[torch.Tensor]
storage_at: Callable[[int, torch.device, int], torch.UntypedStorage] = _C._construct_storage_from_data_pointer
storage_id: Callable[[torch.Tensor], int] = _C._storage_address
storage_users: Callable[[int], int] = _C._storage_Use_Count


def version(tensor: torch.Tensor) -> int:
    """The count of in-place changes to a tensor and its views."""
    return 0 if tensor.is_inference() else tensor._version


@contextmanager
def versions_kept(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Undo the count of in-place writes, so that a graph which saved these tensors stays valid."""
    counted = tuple(t for t in tensors if not t.is_inference())
    versions = tuple(t._version for t in counted)
    try:
        yield
    finally:
        _C._autograd._unsafe_set_version_counter(counted, versions)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor runs operators the usual way, unlike a subclass with its own dispatch."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def by_kind(tensors: Tensors) -> list[list[torch.Tensor]]:
    """Group tensors so that one multi-tensor kernel can take each group."""
    groups: dict[Any, list[torch.Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.device, tensor.dtype, tensor.layout), []).append(tensor)
    return list(groups.values())


def copy_all(targets: Tensors, sources: Tensors) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def _values(tensors: Tensors) -> list[torch.Tensor]:
    return [tensor._values() if tensor.is_sparse else tensor for tensor in tensors]


def scale_all(tensors: Tensors, factor: float) -> None:
    for group in by_kind(tensors):
        torch._foreach_mul_(_values(group), factor)


def zero_all(tensors: Tensors) -> None:
    for group in by_kind(tensors):
        torch._foreach_zero_(group)


def unscale_all(tensors: Tensors, factor: float) -> list[torch.Tensor]:
    """Scale in place. Returns flags that are nonzero if anything was infinite or NaN."""
    flags = []
    for group in by_kind(_values(tensors)):
        flags.append(torch.zeros((), device=group[0].device))
        scale = torch.full((), factor, device=group[0].device)
        torch._amp_foreach_non_finite_check_and_unscale_(group, flags[-1], scale)
    return flags


def dense_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The strided tensors that hold a tensor's data. For a sparse one the values come last."""
    layout = tensor.layout
    if layout is torch.strided:
        if type(tensor) is not torch.Tensor and hasattr(tensor, "__tensor_flatten__"):
            inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            return tuple(part for t in inner if isinstance(t, torch.Tensor) for part in dense_parts(t))
        return (tensor,) if _C._has_storage(tensor) and not tensor.is_meta else ()
    with unobserved(), torch.no_grad():
        if layout is torch.sparse_coo:
            return tensor._indices(), tensor._values()
        if layout in (torch.sparse_csr, torch.sparse_bsr):
            return tensor.crow_indices(), tensor.col_indices(), tensor.values()
        if layout in (torch.sparse_csc, torch.sparse_bsc):
            return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    return ()


def sparse_from_parts(
    layout: torch.layout, shape: Sequence[int], parts: Sequence[torch.Tensor], coalesced: bool = False
) -> torch.Tensor:
    """A sparse tensor over these very parts, which are not read."""
    values = parts[-1]
    options = {"dtype": values.dtype, "layout": layout, "device": values.device}
    if layout is not torch.sparse_coo:
        return aten._sparse_compressed_tensor_unsafe(*parts, shape, **options)
    sparse_dims = parts[0].shape[0]
    return aten._sparse_coo_tensor_with_dims_and_tensors(
        sparse_dims, len(shape) - sparse_dims, shape, *parts, is_coalesced=coalesced, **options
    )


def default_generator(device: torch.device) -> torch.Generator:
    """The generator that a GPU's random operators draw from."""
    if device.type == "mps":
        return torch.mps._get_default_mps_generator()
    module = getattr(torch, device.type)
    module.init()
    return module.default_generators[module.current_device() if device.index is None else device.index]


def is_wrapper(tensor: object) -> bool:
    """Whether it is a subclass that keeps its data in other tensors, as torchao's do. DTensor is left out."""
    is_subclass = type(tensor) is not torch.Tensor and hasattr(tensor, "__tensor_flatten__")
    return is_subclass and not hasattr(tensor, "_local_tensor") and not getattr(tensor, "is_nested", True)


def map_parts(tensor: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Convert a plain tensor, or make a wrapper anew around its converted parts."""
    if not is_wrapper(tensor):
        return convert(tensor)
    names, context = tensor.__tensor_flatten__()
    parts = {name: map_parts(getattr(tensor, name), convert) for name in names}
    return type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())


def set_wrapper_device(wrapper: torch.Tensor, device: torch.device) -> None:
    """Change the device that a wrapper reports, in place. Its parts are the caller's care."""
    with unobserved():
        if wrapper.device != device:
            layout = wrapper.shape, wrapper.stride(), wrapper.storage_offset()
            make: Any = torch.Tensor._make_wrapper_subclass
            wrapper.data = make(type(wrapper), *layout, dtype=wrapper.dtype, device=device)
