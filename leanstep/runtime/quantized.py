"""Weights that bitsandbytes or torchao have quantized, whose data lies in several tensors."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from leanstep import _torch

_PRODUCTS = ("MatMul4Bit", "MatMul8bitLt", "MatMul8bitFp")


class Quantized(NamedTuple):
    """The plain tensors behind one weight. They move by their `.data`, so every reference follows."""

    data: list[Tensor]  # the weight itself, or what a wrapper holds
    scales: list[Tensor]  # kept beside the weight, with code books and the like
    aliases: list[Tensor]  # of the weight's own memory

    def tensors(self) -> list[Tensor]:
        return [*self.data, *self.scales, *self.aliases]


def _from_bitsandbytes(weight: Tensor) -> bool:
    layers: Any = sys.modules.get("bitsandbytes.nn")
    return layers is not None and isinstance(weight, layers.Params4bit | layers.Int8Params)


def quantized_weights(modules: Iterable[nn.Module]) -> dict[Tensor, Quantized]:
    found = {}
    for module in modules:
        for weight in _torch.own_parameters(module).values():
            if weight is None or type(weight) is nn.Parameter:
                continue
            if _torch.is_wrapper(weight):
                found[weight] = Quantized(list(_torch.dense_parts(weight)), [], [])
            elif _from_bitsandbytes(weight):
                # An 8-bit layer's first call takes the weight's attributes over into its `state`.
                held = dict.fromkeys(_attributes(weight, vars(module).get("state")))
                aliases = {
                    t for t in held if t.dtype is weight.dtype is torch.int8 and t.shape == weight.shape
                }
                found[weight] = Quantized([weight], [t for t in held if t not in aliases], list(aliases))
    return found


def _attributes(*owners: Any) -> Iterator[Tensor]:
    for owner in owners:
        for value in getattr(owner, "__dict__", {}).values():
            if isinstance(value, Tensor):
                yield value
            elif hasattr(value, "absmax") and not isinstance(value, nn.Module):  # a QuantState
                yield from _attributes(value)


def plain_tensors(model: nn.Module, weights: Sequence[Tensor]) -> list[Tensor]:
    """The weights, with each quantized one replaced by the tensors that take its memory."""
    quantized = quantized_weights(model.modules())
    return [
        t for w in weights for t in ((*quantized[w].data, *quantized[w].scales) if w in quantized else (w,))
    ]


def rejoin(model: nn.Module) -> None:
    """Point each alias at its weight again, which has moved."""
    for weight, quantized in quantized_weights(model.modules()).items():
        for alias in quantized.aliases:
            alias.data = weight.data


def awaits_quantization(weight: Tensor) -> bool:
    """Whether it is a frozen weight of bitsandbytes that has never been moved, which is what quantizes it."""
    if not _from_bitsandbytes(weight) or getattr(weight, "has_fp16_weights", False):
        return False
    return not getattr(weight, "bnb_quantized", weight.dtype is torch.int8)


@contextmanager
def saves_made_visible() -> Iterator[None]:
    """Make bitsandbytes save for backward in the way that hooks on saved tensors see.

    Its products keep their weight and input as attributes, which no recomputation could let go.
    """
    functions = sys.modules.get("bitsandbytes.autograd._functions")
    with ExitStack() as stack:
        for product in {getattr(functions, name, None) for name in _PRODUCTS} - {None}:
            if not hasattr(product.forward, "saves_visibly"):  # type: ignore[union-attr]
                for name, wrap in (("forward", _saving), ("backward", _restoring)):
                    stack.enter_context(_torch.patched(product, name, _method(wrap, getattr(product, name))))
        yield


@cache
def _method(wrap: Callable[..., Any], function: Callable[..., Any]) -> Any:
    """The same object on every step, or each block would take it for new state and look for more."""
    return staticmethod(wrap(function))


def _saving(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(ctx: Any, *args: Any) -> Tensor:
        result = forward(ctx, *args)
        if not torch.compiler.is_compiling() and _torch.saved_tensor_hooks() and hasattr(ctx, "state"):
            ctx.state = copy.copy(ctx.state)
            held = [getattr(ctx, "A", None), getattr(ctx.state, "CB", None), *getattr(ctx, "tensors", ())]
            ctx.save_for_backward(*held)
            ctx.emptied = [None] * len(held)
            _hold(ctx, ctx.emptied)
        return result

    run.saves_visibly = True  # type: ignore[attr-defined]
    return run


def _restoring(backward: Callable[..., Any]) -> Callable[..., Any]:
    def run(ctx: Any, *gradients: Tensor) -> Any:
        if torch.compiler.is_compiling() or not hasattr(ctx, "emptied"):
            return backward(ctx, *gradients)
        _hold(ctx, ctx.saved_tensors)
        try:
            return backward(ctx, *gradients)
        finally:
            _hold(ctx, ctx.emptied)

    return run


def _hold(ctx: Any, tensors: Sequence[Tensor | None]) -> None:
    ctx.A, ctx.state.CB, *ctx.tensors = tensors
