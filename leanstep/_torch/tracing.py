"""The private parts of torch that memory/ relies on. tests/contract/tracing/test_internals.py guards each."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._device import DeviceContext as DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_C: Any = torch._C
_KEYS = _C.DispatchKey
_AUTOCAST_CPU = _C.DispatchKeySet(_KEYS.AutocastCPU)

aten: Any = torch.ops.aten
storage_at: Callable[[int, torch.device, int], torch.UntypedStorage] = _C._construct_storage_from_data_pointer
storage_id: Callable[[torch.Tensor], int] = _C._storage_address
storage_users: Callable[[int], int] = _C._storage_Use_Count
backward_id: Callable[[], int] = _C._current_graph_task_id  # -1 outside a backward pass
running_node: Callable[[], Any] = _C._current_autograd_node
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
no_dispatch_modes: Callable[[], Any] = _C._DisableTorchDispatch
no_function_modes: Callable[[], Any] = _C.DisableTorchFunction

MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
HIGHER_ORDER_CALL = torch._ops.HigherOrderOperator.__call__.__code__
RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__
# As (owner, attribute), for patching.
BACKWARD_ENTRY = (torch.autograd, "_engine_run_backward")
FOREACH_DEVICES = (sys.modules["torch.optim.optimizer"], "_get_foreach_kernels_supported_devices")


@contextmanager
def unobserved() -> Iterator[None]:
    with no_function_modes(), no_dispatch_modes():
        yield


def below_autocast() -> Any:
    return _C._ExcludeDispatchKeyGuard(_AUTOCAST_CPU)


def node_number(node: Any) -> int:
    return node._sequence_nr()


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def convolves_with_onednn(source: torch.Tensor, weight: torch.Tensor, *geometry: Any) -> bool:
    backend = _C._select_conv_backend(source, weight, None, *geometry)
    return not backend.name.startswith("Slow")  # not every oneDNN backend has a name


def finished_collective() -> Any:
    """What a c10d operator returns."""
    return _C._distributed_c10d.FakeWork().boxed()


def schema(operator: Any) -> Any:
    """None for a higher-order operator, such as flex_attention."""
    return getattr(operator, "_schema", None)


def is_composite(operator: Any) -> bool:
    """Whether the operator is only a recipe of other operators."""
    name = operator.name()
    if not _C._dispatch_has_kernel(name):
        return False
    has = _C._dispatch_has_kernel_for_dispatch_key
    return has(name, "CompositeImplicitAutograd") and not has(name, "CPU")


def run_composite(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return operator._op_dk(_KEYS.CompositeImplicitAutograd, *args, **kwargs)


def registered_at(key: str) -> set[str]:
    names = _C._dispatch_get_registrations_for_dispatch_key(key)
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def find_operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


@contextmanager
def kernels_replaced(key: str, kernels: Mapping[str, Callable[..., Any] | None]) -> Iterator[None]:
    """Replace aten kernels at one dispatch key. None makes an operator skip the key."""
    library = _C._dispatch_library("IMPL", "aten", "")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of every override
            for name, kernel in kernels.items():
                library.impl(name, key, kernel or torch.library.fallthrough_kernel, False)
        yield
    finally:
        library.reset()


def function_mode_is_active(mode: Any) -> bool:
    return mode in torch.overrides._get_current_function_mode_stack()


@contextmanager
def versions_kept(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Undo the count of in-place writes, so that a graph which saved these tensors stays valid."""
    counted = tuple(t for t in tensors if not t.is_inference())
    versions = tuple(t._version for t in counted)
    try:
        yield
    finally:
        _C._autograd._unsafe_set_version_counter(counted, versions)


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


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
