"""Compile the repeated blocks, which share one compilation, and the sliced loss's kernels."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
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
from leanstep.runtime.snapshot import Effects
from leanstep.strategies.base import Declined, Strategy, counted
from leanstep.strategies.compiled_blocks import Compiler

_UNFUSED = ("mm", "convolution", "scaled_dot_product")


@dataclass(frozen=True)
class Compile(Strategy):
    """torch's regional compilation. It costs a compilation at the start, and one for each new shape."""

    name = "compile"
    role = "fixed"
    claims = frozenset({Resource.OPERATORS})
    layer = Layer.MODEL
    touches_gradients = False  # each kind of block is compared on its first real call instead

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        if not analysis.compiles:
            raise Declined("It takes compile=True.")
        if not compiled_blocks(analysis):
            raise Declined("The model has no repeated block to compile.")
        return [[cls()]]

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        compiler = Compiler(hooks, self.name)

        def wrap(block: Block, effects: Effects | None, forward: Forward) -> Forward:
            compiled, simulated = compiler.wrap(block, effects, forward), partial(_as_if_compiled, forward)
            return unwatched(
                lambda *a, **k: (simulated if tracer.simulated() else compiled)(*a, **k), always=True
            )

        for block in compiled_blocks(analysis):
            if analysis.reduces_to_scalar(block) and (
                Resource.BATCH in hooks.claims or hooks.reducer.count > 1
            ):
                hooks.wrap(block, lambda forward: forward)  # the split needs counts that compiling would hide
                continue
            effects = analysis.effects(block)
            can_repeat = analysis.options.verify and analysis.ranks == 1 and not effects.inputs
            can_repeat &= not (analysis.profile.has_backward_hooks or analysis.partitioner.obstacle(block))
            hooks.wrap(block, partial(wrap, block, effects if can_repeat else None))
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
    outer = _torch.saved_tensor_hooks()  # of a recomputation or an offload, which get them at the end
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)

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
        elif outer:
            slot[0] = partial(outer[1], outer[0](tensor))
    saved.clear()
    return result


class _Operands(_torch.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.storages: Any = WeakSet()
        self._results: Any = WeakSet()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs or {})), _torch.op_name(op)
        if any(part in name for part in _UNFUSED):
            self.storages.update(tensor.untyped_storage() for tensor in flat_tensors(*args, result))
            self._results.update(tensor.untyped_storage() for tensor in flat_tensors(result))
        elif name == "add" and any(
            tensor.untyped_storage() in self._results for tensor in flat_tensors(*args)
        ):
            self.storages.add(result.untyped_storage())  # an adapter's sum is saved in its terms' place
        elif "norm" in name:
            self.storages.update(tensor.untyped_storage() for tensor in flat_tensors(*args))
        return result
