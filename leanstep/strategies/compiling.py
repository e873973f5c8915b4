"""Compile the repeated blocks, which share one compilation, and the sliced loss's kernels."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Self
from weakref import WeakSet

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from leanstep import _torch
from leanstep.analysis.analysis import Analysis
from leanstep.core import tracer
from leanstep.core.figures import Numerics
from leanstep.core.resources import Resource
from leanstep.core.trees import flat_tensors
from leanstep.runtime.blocks import Block, Forward
from leanstep.runtime.hooks import Hooks, Layer
from leanstep.runtime.normalisers import unwatched
from leanstep.strategies.base import Declined, Strategy, counted

_UNFUSED = ("mm", "convolution", "scaled_dot_product")


@dataclass(frozen=True)
class Compile(Strategy):
    """torch's regional compilation. It costs a compilation at the start, and one for each new shape."""

    name = "compile"
    role = "fixed"
    claims = frozenset({Resource.OPERATORS})
    layer = Layer.MODEL
    touches_gradients = False  # verifying it would take a second compilation, for the sample's shapes

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        if not analysis.compiles:
            raise Declined("It takes compile=True.")
        if not compiled_blocks(analysis):
            raise Declined("The model has no repeated block to compile.")
        return [[cls()]]

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        def wrap(reduces: bool, forward: Forward) -> Forward:
            if reduces and (Resource.BATCH in hooks.claims or hooks.reducer.count > 1):
                return forward  # the split may need what it counts, which compiling would hide
            compiled = cache(lambda: hooks.eager.exempt(torch.compile(forward)))

            def run(*args: Any, **kwargs: Any) -> Any:
                return (partial(_as_if_compiled, forward) if tracer.simulated() else compiled())(
                    *args, **kwargs
                )

            return unwatched(run, always=True)

        for block in compiled_blocks(analysis):
            hooks.wrap(block, partial(wrap, analysis.reduces_to_scalar(block)))
        hooks.around_step.append(_noted)

    def describe(self, analysis: Analysis) -> str:
        blocks = counted(len(compiled_blocks(analysis)), "repeated block")
        return f"Compiles {blocks}. Its figures are estimates."

    def numerics(self, analysis: Analysis) -> Numerics:
        return "other_random_draws" if analysis.profile.draws_random else "reordered_sums"


def compiled_blocks(analysis: Analysis) -> list[Block]:
    modules = [block for block in analysis.blocks if block.span is None and any(block.module.children())]
    kinds = Counter(type(block.module) for block in modules)
    return [block for block in modules if kinds[type(block.module)] > 1]


@contextmanager
def _noted() -> Iterator[None]:
    tracer.note("fused")
    yield


def _as_if_compiled(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """The compiler does not run without data. It saves what products read and write, and redoes the rest."""
    saved: list[list[Any]] = []
    if _torch.saved_tensor_hooks() or not torch.is_grad_enabled():
        return forward(*args, **kwargs)  # a recomputation or an offload decides what is kept

    def pack(tensor: Tensor) -> list[Any]:
        saved.append([tensor.detach()])
        return saved[-1]

    def unpack(slot: list[Any]) -> Tensor:
        return slot[0] if isinstance(slot[0], Tensor) else slot[0]()

    with saved_tensors_hooks(pack, unpack), _Operands() as operands:
        result = forward(*args, **kwargs)
    kept = operands.storages | {t.untyped_storage() for t in flat_tensors(*args, *kwargs.values())}
    for slot in saved:
        tensor = slot[0]
        if tensor.is_floating_point() and tensor.dim() and tensor.untyped_storage() not in kept:
            slot[0] = partial(torch.empty_strided, tensor.shape, tensor.stride(), dtype=tensor.dtype)
    saved.clear()
    return result


class _Operands(_torch.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.storages: Any = WeakSet()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs or {})), _torch.op_name(op)
        if any(part in name for part in _UNFUSED):
            self.storages.update(tensor.untyped_storage() for tensor in flat_tensors(*args, result))
        elif "norm" in name:
            self.storages.update(tensor.untyped_storage() for tensor in flat_tensors(*args))
        return result
