"""What a compiled block saves for backward, since the compiler does not run without data.

It saves what products read. For any other tensor that backward needs, it saves the least from which fused
kernels can make that again.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from leanstep import _torch
from leanstep.core.trees import flat_tensors
from leanstep.runtime.blocks import Forward

_UNFUSED = ("mm", "convolution", "scaled_dot_product")
_MOST_FUSED = 64  # operators in one kernel


def as_if_compiled(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    outer = _torch.saved_tensor_hooks()  # of a recomputation or an offload, which get them at the end
    graph, saved = _Graph(flat_tensors(*args, *kwargs.values())), list[_Saved]()
    siblings: list[ref[_Saved]] = []

    def pack(tensor: Tensor) -> _Saved:
        saved.append(_Saved(tensor.detach(), graph.value_of(tensor), siblings))
        return saved[-1]

    with saved_tensors_hooks(pack, _Saved.unpack), graph:
        result = forward(*args, **kwargs)
    for value in filter(None, (each.value for each in saved)):
        value.is_saved = value.is_needed
    first: dict[_Value, Any] = {}
    for each in saved:
        each.hold_the_least(first)
        if outer:
            each.hand_to(*outer)
    saved.clear()
    graph.forget_inputs()
    return result


@dataclass(eq=False)
class _Value:
    """One storage. It holds no memory, unless it is an input of the block."""

    size: int
    sources: "list[_Value] | None" = None  # of a fused kernel's result
    depth: int = 0  # the operators that it takes to make it again
    is_needed: bool = False  # in memory, by a kernel that is not fused
    is_saved: bool = False
    input: Tensor | None = None

    def least_to_save(self, known: "dict[_Value, list[_Value]]") -> "list[_Value]":
        if self not in known:
            known[self] = [] if self.is_saved else [self]
            if self.sources is not None and not self.is_saved:
                earlier = list(dict.fromkeys(v for s in self.sources for v in s.least_to_save(known)))
                if sum(value.size for value in earlier) < self.size:
                    known[self] = earlier
        return known[self]


class _Saved:
    """What backward asks for as one tensor. It goes with the node that needs it."""

    def __init__(self, tensor: Tensor, value: _Value | None, siblings: "list[ref[_Saved]]") -> None:
        self.value, self._siblings = value, siblings
        self._held: list[Any] = [tensor]
        self._remake: Callable[[], Tensor] | None = None
        self._fetch: Callable[[Any], Tensor] | None = None
        siblings.append(ref(self))

    def hold_the_least(self, first: dict[_Value, Any]) -> None:
        """`first` has the storage that stands for each value, of which eager code may make several."""
        (tensor,) = self._held
        if self.value is None or (
            self.value.is_needed
            and first.setdefault(self.value, tensor.untyped_storage()) is tensor.untyped_storage()
        ):
            return
        values = self.value.least_to_save({})
        for value in values:
            value.is_saved = True
        if values != [self.value]:
            self._remake = partial(torch.empty_strided, tensor.shape, tensor.stride(), dtype=tensor.dtype)
            self._held = [
                tensor.new_empty(v.size, dtype=torch.uint8) if v.input is None else v.input for v in values
            ]

    def hand_to(self, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> None:
        self._held, self._fetch = list(map(pack, self._held)), unpack

    def unpack(self) -> Tensor:
        for sibling in self._siblings if self._fetch else ():  # a compiled backward pass starts with them all
            if (each := sibling()) is not None and each._fetch is not None:
                each._held, each._fetch = list(map(each._fetch, each._held)), None
        return self._held[0] if self._remake is None else self._remake()  # type: ignore[no-any-return]


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


class _Graph(_torch.TorchDispatchMode):
    """Which of the block's storages is made from which. Weights are not among them."""

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        values = {
            t.untyped_storage(): _Value(t.untyped_storage().nbytes(), input=t.detach())
            for t in filter(_is_dense, inputs)
        }
        self._inputs, self._values = list(values.values()), WeakKeyDictionary(values)
        self._casts: dict[Any, _Value] = {}  # the compiler makes each once

    def value_of(self, tensor: Tensor) -> _Value | None:
        return self._values.get(tensor.untyped_storage()) if _is_dense(tensor) else None

    def forget_inputs(self) -> None:
        for value in self._inputs:
            value.input = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs or {})), _torch.op_name(op)
        sources = [value for value in map(self.value_of, flat_tensors(*args)) if value is not None]
        is_fused = not any(part in name for part in _UNFUSED)
        for value in () if is_fused else sources:
            value.is_needed = True
        depth = 1 + max((value.depth for value in sources), default=0)
        for tensor in filter(_is_dense, flat_tensors(result)):
            if (storage := tensor.untyped_storage()) not in self._values and not op.is_view:
                is_remade = is_fused and depth <= _MOST_FUSED and tensor.is_floating_point() and tensor.dim()
                value = _Value(storage.nbytes(), sources, depth) if is_remade else _Value(storage.nbytes())
                if op is torch.ops.aten._to_copy.default and sources and sources[0].size == args[0].nbytes:
                    value = self._casts.setdefault((sources[0], tensor.dtype, tensor.stride()), value)
                self._values[storage] = value
        return result
