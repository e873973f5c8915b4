"""Put state into the few types that `torch.load(weights_only=True)` reads, and take it out again."""

import functools
import inspect
from collections import Counter, deque
from typing import Any

import numpy
import torch

from leanstep.tracing.fakes import span

_ARRAY, _DEQUE = "__ndarray__", "__deque__"


def pack(value: Any) -> Any:
    """Convert a value to plain types. Functions in a mapping are left out: the script builds them again."""
    if isinstance(value, torch.Tensor):
        return _with_own_storage(value.detach())
    if isinstance(value, numpy.generic):
        return value.item()
    if isinstance(value, numpy.ndarray):
        return {_ARRAY: torch.from_numpy(value.copy())}
    if isinstance(value, deque):
        return {_DEQUE: [pack(item) for item in value], "maxlen": value.maxlen}
    if isinstance(value, dict):
        packed = {pack(key): pack(item) for key, item in value.items() if not _is_function(item)}
        return Counter(packed) if isinstance(value, Counter) else packed
    if type(value) in (list, tuple):
        return type(value)(pack(item) for item in value)
    return value


def unpack(value: Any) -> Any:
    if type(value) is dict:
        if _ARRAY in value:
            return value[_ARRAY].numpy()
        if _DEQUE in value:
            return deque(unpack(value[_DEQUE]), value["maxlen"])
        return {key: unpack(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(unpack(item) for item in value)
    return value


def _with_own_storage(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, less the rest of any buffer it is a view into, which torch.save would write too."""
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_quantized:
        return tensor
    if not tensor.numel():
        return tensor.clone()
    storage, item = tensor.untyped_storage(), tensor.element_size()
    size = item * span(tensor.shape, tensor.stride())
    if size == storage.nbytes():
        return tensor
    start = int(tensor.storage_offset()) * item
    return tensor.new_empty(0).set_(storage[start : start + size], 0, tensor.shape, tensor.stride())


def _is_function(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, functools.partial)
