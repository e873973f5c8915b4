"""Guesses at results that depend on values which a fake tensor does not hold."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from leanstep.tracing.calls import Call, mapped, size_of
from leanstep.tracing.fakes import CPU, new_fake
from leanstep.tracing.shapes import run_on_meta
from leanstep.tracing.values import INTEGER_LIMIT, Values

_LIKELY = "_leanstep_likely"
# Finite, positive and below one, so that checks for NaN, sign and probability all pass.
_LIKELY_FLOAT = 0.5
_RANKINGS = {"topk", "sort", "argmax", "argmin", "max", "min"}
_MOST_SCORES = 2**21
_TRUTH_KEEPERS = {"any", "all", "_is_all_true", "_is_any_true", "_to_copy", "clone"}
_LARGEST_CACHE = 64
_rankings: dict[Any, Tensor] = {}
_truths: dict[Any, bool] = {}


def likely_value(tensor: Tensor) -> bool | int | float:
    if tensor.is_floating_point() or tensor.is_complex():
        return _LIKELY_FLOAT
    value = tensor.untyped_storage().__dict__.get(_LIKELY, 1)
    return bool(value) if tensor.dtype is torch.bool else int(value)


def pass_on_likely_value(call: Call, result: Tensor) -> None:
    """Follow conditions, so that `isnan(x).any()` comes out false and `isfinite(x).all()` true."""
    first = call.tensors[0]
    if result.dtype is torch.bool and call.signature.is_pointwise:
        setattr(result.untyped_storage(), _LIKELY, _likely_truth(call))
    elif call.name in _TRUTH_KEEPERS and not first.is_floating_point():
        setattr(result.untyped_storage(), _LIKELY, likely_value(first))
    elif call.name == "sum" and first.dtype is torch.bool:
        count = likely_value(first) * first.numel() // max(result.numel(), 1)
        setattr(result.untyped_storage(), _LIKELY, count)


def _likely_truth(call: Call) -> bool:
    operands = mapped(lambda tensor: (likely_value(tensor), tensor.dtype), call.args)
    key = (call.signature, operands)
    if key not in _truths:
        if len(_truths) > 64 * _LARGEST_CACHE:
            _truths.clear()
        _truths[key] = bool(call.run_on(lambda t: torch.tensor(likely_value(t), device=CPU).to(t.dtype)))
    return _truths[key]


def ranks_few_scores(call: Call) -> bool:
    if call.name not in _RANKINGS or len(call.tensors) != 1:
        return False
    scores = call.tensors[0]
    return scores.is_floating_point() and 0 < scores.numel() <= _MOST_SCORES


def invented_ranking(call: Call, indices: Tensor) -> Tensor | None:
    """Indices for uniformly random scores. The same call gets the same ones, as recomputation needs."""
    if indices.dtype is not torch.int64 or size_of(indices) > INTEGER_LIMIT:
        return None
    if call.key not in _rankings:
        if len(_rankings) > _LARGEST_CACHE or sum(map(size_of, _rankings.values())) > INTEGER_LIMIT:
            _rankings.clear()
        generator = torch.Generator().manual_seed(0)
        result = call.run_on(lambda scores: torch.rand(scores.shape, generator=generator, device=CPU))
        _rankings[call.key] = result if isinstance(result, Tensor) else result[-1]
    return _rankings[call.key].clone()


class Guesses:
    """Results whose shape depends on values. What is known is used, and the rest is the worst case."""

    def __init__(self, values: Values, assume: Callable[[str, int], None]) -> None:
        self._values, self._assume = values, assume

    def rule_for(self, call: Call) -> Callable[[Call], Any] | None:
        name = call.name
        if call.signature.reads_values:
            return self._scalar
        if name == "index":
            has_mask = any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in call.args[1])
            return self._masked_index if has_mask else None
        if name not in _SHAPED_BY_VALUES or call.signature.outs:
            return None
        return getattr(self, _SHAPED_BY_VALUES[name])

    def _scalar(self, call: Call) -> Any:
        if call.name != "_local_scalar_dense":
            self._assume(f"torch.{call.name} compared values that are not known, and was taken as false", 0)
            return False
        value = likely_value(call.args[0])
        kind = "condition" if isinstance(value, bool) else "number"
        self._assume(f"A {kind} read from a tensor is not known, and was taken as {value}", 0)
        return value

    def _selected(self, mask: Tensor, what: str) -> int:
        if self._values.known(mask):
            return int(torch.count_nonzero(self._values.readable(mask)))
        self._assume(f"{what} depends on values that are not known, so every element was taken", 0)
        return mask.numel()

    def _nonzero(self, call: Call) -> Tensor:
        tensor = call.args[0]
        return new_fake((self._selected(tensor, "nonzero"), tensor.dim()), torch.int64)

    def _masked_select(self, call: Call) -> Tensor:
        tensor, mask = call.args
        repeats = math.prod(torch.broadcast_shapes(tensor.shape, mask.shape)) // max(mask.numel(), 1)
        return new_fake((repeats * self._selected(mask, "masked_select"),), tensor.dtype)

    def _masked_index(self, call: Call) -> Tensor:
        indices: list[Tensor | None] = []
        for index in call.args[1]:
            if index is not None and index.dtype in (torch.bool, torch.uint8):
                rows = new_fake((self._selected(index, "Indexing by a mask"),), torch.int64)
                indices += [rows] * index.dim()
            else:
                indices.append(index)
        result = run_on_meta(Call(call.signature, (call.args[0], indices), {}))
        return new_fake(result.shape, result.dtype, result.stride())

    def _unique(self, call: Call) -> tuple[Tensor, ...]:
        tensor, dim = call.args[0], call.get("dim")
        self._assume("unique depends on values that are not known, so all were taken to differ", 0)
        count = tensor.numel() if dim is None else tensor.shape[dim]
        inverse = (tensor.shape if dim is None else (count,)) if call["return_inverse"] else (0,)
        results = (
            new_fake((count,) if dim is None else tensor.shape, tensor.dtype),
            new_fake(inverse, torch.int64),
            new_fake((count if call.get("return_counts") else 0,), torch.int64),
        )
        return results[: call.signature.returns]

    def _bincount(self, call: Call) -> Tensor:
        tensor, weights, bins = call["self"], call["weights"], call["minlength"]
        if self._values.known(tensor) and tensor.numel():
            bins = max(bins, int(self._values.readable(tensor).max()) + 1)
        elif not bins:
            bins = tensor.numel()
            self._assume("bincount depends on values that are not known, so each got one bin", 8 * bins)
        return new_fake((bins,), torch.int64 if weights is None else weights.dtype)

    def _repeat_interleave(self, call: Call) -> Tensor:
        repeats, length = call["repeats"], call["output_size"]
        if length is None and self._values.known(repeats):
            length = int(self._values.readable(repeats).sum())
        elif length is None:
            length = repeats.numel()
            self._assume(
                "repeat_interleave depends on counts that are not known, and each was taken as 1. "
                "Pass output_size to it for a true figure",
                size_of(repeats),
            )
        return new_fake((length,), repeats.dtype)

    def _lengths(self, lengths: Tensor | list[int], longest: int, what: str) -> list[int]:
        if not isinstance(lengths, Tensor):
            return lengths
        if self._values.known(lengths):
            return self._values.readable(lengths).flatten().tolist()
        self._assume(f"The lengths given to {what} are not known, so all were taken as the longest", 0)
        return [longest] * lengths.numel()

    def _ctc_loss(self, call: Call) -> tuple[Tensor, Tensor]:
        scores, targets = call["log_probs"], call["targets"]
        steps, rows, _ = scores.shape
        longest = targets.shape[1] if targets.dim() == 2 else -(-targets.numel() // rows)
        longest = max(self._lengths(call["target_lengths"], longest, "ctc_loss"))
        return new_fake((rows,), scores.dtype), new_fake((rows, steps, 2 * longest + 1), scores.dtype)

    def _pack(self, call: Call) -> tuple[Tensor, Tensor]:
        padded = call["input"]
        longest = padded.shape[1 if call["batch_first"] else 0]
        lengths = torch.tensor(self._lengths(call["lengths"], longest, "pack_padded_sequence"), device=CPU)
        rows_per_step = (torch.arange(int(lengths.max()), device=CPU)[:, None] < lengths).sum(1)
        packed = new_fake((int(lengths.sum()), *padded.shape[2:]), padded.dtype)
        return packed, self._values.own(rows_per_step)


_SHAPED_BY_VALUES = {
    "nonzero": "_nonzero",
    "masked_select": "_masked_select",
    "_unique": "_unique",
    "_unique2": "_unique",
    "unique_dim": "_unique",
    "unique_consecutive": "_unique",
    "unique_dim_consecutive": "_unique",
    "bincount": "_bincount",
    "repeat_interleave": "_repeat_interleave",
    "_ctc_loss": "_ctc_loss",
    "_pack_padded_sequence": "_pack",
}
