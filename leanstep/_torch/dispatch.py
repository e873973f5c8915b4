"""Operators, their schemas and kernels, and the modes that see them."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.utils import _device, _python_dispatch
from torch.utils._device import DeviceContext as DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_C: Any = torch._C
_KEYS = _C.DispatchKey
_AUTOCAST_CPU = _C.DispatchKeySet(_KEYS.AutocastCPU)

aten: Any = torch.ops.aten
no_dispatch_modes: Callable[[], Any] = _C._DisableTorchDispatch
no_function_modes: Callable[[], Any] = _C.DisableTorchFunction
plain_tensor_functions: Callable[[], Any] = _C.DisableTorchFunctionSubclass
no_autocast: Callable[[], Any] = _C._DisableAutocast
HIGHER_ORDER_CALL = torch._ops.HigherOrderOperator.__call__.__code__


class unobserved:
    """No mode sees what runs inside. It is entered for each tensor, where a generator would be slow."""

    def __enter__(self) -> None:
        self._functions, self._operators = no_function_modes(), no_dispatch_modes()
        self._functions.__enter__()
        self._operators.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._operators.__exit__(*error)
        self._functions.__exit__(*error)


def below_autocast() -> Any:
    return _C._ExcludeDispatchKeyGuard(_AUTOCAST_CPU)


def function_modes() -> list[Any]:
    return list(torch.overrides._get_current_function_mode_stack())


def dispatch_modes() -> list[Any]:
    return list(_python_dispatch._get_current_dispatch_mode_stack())


def function_mode_is_active(mode: Any) -> bool:
    return mode in torch.overrides._get_current_function_mode_stack()


@contextmanager
def function_mode_lifted(is_unneeded: Callable[[Any], bool]) -> Iterator[None]:
    """Leave the innermost function mode for a while, if it is not needed."""
    if not is_unneeded(torch.overrides._get_current_function_mode()):
        yield
        return
    with torch.overrides._pop_mode_temporarily():
        yield


def has_default_device() -> bool:
    """Whether `torch.set_default_device` has set one."""
    return _device.CURRENT_DEVICE is not None


def schema(operator: Any) -> Any:
    """An operator's schema; None for a higher-order operator, such as flex_attention."""
    return getattr(operator, "_schema", None)


@cache
def op_name(op: Any) -> str:
    return op._schema.name.partition("::")[2]


@cache
def argument_names(op: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


@cache
def has_tag(op: Any, name: str) -> bool:
    return getattr(torch.Tag, name) in op.tags


@cache
def _defaults(op: Any) -> dict[str, Any]:
    return {a.name: a.default_value for a in op._schema.arguments if a.has_default_value()}


@cache
def _written_names(op: Any) -> list[str]:
    return [a.name for a in op._schema.arguments if a.alias_info is not None and a.alias_info.is_write]


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An operator's arguments by name, defaults included."""
    return _defaults(op) | dict(zip(argument_names(op), args, strict=False)) | kwargs


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """What an operator changes in place. Batch norm does so without declaring it."""
    name = op_name(op)
    if "batch_norm" in name and "backward" not in name:
        named = named_arguments(op, args, kwargs)
        statistics = [named.get("running_mean"), named.get("running_var")]
        return statistics if named.get("training", "no_" not in name) else []
    written = _written_names(op)
    return list(map(named_arguments(op, args, kwargs).get, written)) if written else []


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


def convolves_with_onednn(source: torch.Tensor, weight: torch.Tensor, *geometry: Any) -> bool:
    backend = _C._select_conv_backend(source, weight, None, *geometry)
    return not backend.name.startswith("Slow")  # not every oneDNN backend has a name


def finished_collective() -> Any:
    """A finished piece of work, as a c10d operator returns."""
    return _C._distributed_c10d.FakeWork().boxed()


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def attention_kernel(device: torch.device, *args: Any, enable_gqa: bool) -> str:
    """The kernel that torch picks on a device for tensors laid out like these, none of which is read."""
    with unobserved(), no_autocast():
        anchor = torch.empty(1, device=device)

        def laid_out(tensor: torch.Tensor) -> torch.Tensor:
            size = tensor.untyped_storage().nbytes()
            storage = _C._construct_storage_from_data_pointer(anchor.data_ptr(), anchor.device, size)
            copy = torch.empty(0, dtype=tensor.dtype, device=device)
            copy.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
            return copy.requires_grad_(tensor.requires_grad)

        moved = [laid_out(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
        choice = aten._fused_sdp_choice(*moved, enable_gqa=enable_gqa)
    return str(_C._SDPBackend(choice).name).lower().removesuffix("_attention")
