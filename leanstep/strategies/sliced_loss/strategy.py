"""Finds the head from the operators that the step calls, and swaps in lazy logits there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from leanstep import _torch
from leanstep.analysis.analysis import Analysis
from leanstep.core import tracer
from leanstep.core.faults import PlanViolation
from leanstep.core.figures import Numerics
from leanstep.core.frames import where
from leanstep.core.resources import Resource
from leanstep.core.trees import flat_tensors, map_tensors
from leanstep.runtime.blocks import Block, Forward, patched, wrapped_forwards
from leanstep.runtime.hooks import Hooks, Layer
from leanstep.runtime.modes import CallMode
from leanstep.runtime.normalisers import LABEL_LOSSES
from leanstep.runtime.weak import weakly
from leanstep.strategies.base import Declined, Strategy
from leanstep.strategies.host_tables import HostTables, is_plain_lookup
from leanstep.strategies.sliced_loss.kernel import Slices
from leanstep.strategies.sliced_loss.logits import HeadCall, LazyLogits, autocast_now
from leanstep.strategies.sliced_loss.old_weights import OldWeights
from leanstep.strategies.sliced_loss.results import Head, Logits
from leanstep.strategies.tiling.deferred import Deferred, with_values
from leanstep.units import format_size

_FEWEST_CLASSES = 128
_LARGEST_TILE, _SMALLEST_TILE = 2**25, 2**14
_NORMALISING = {"log_softmax", "logsumexp"}
_MATMULS = {torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm}


@dataclass
class Pattern:
    weights: set[Tensor] = field(default_factory=set)
    # The innermost module around each use of those weights; None is loss_fn itself.
    users: set[nn.Module | None] = field(default_factory=set)
    logits: int = 0
    obstacle: str = ""


@dataclass(frozen=True)
class SlicedLoss(Strategy):
    """Chunked cross-entropy, as in Liger and Cut Cross-Entropy. Backward makes the logits again."""

    name = "sliced_loss"
    role = "boolean"
    claims = frozenset({Resource.LOGITS})
    lowers = frozenset({"logits"})
    layer = Layer.OPERATORS
    helps_evaluation = True

    tile: int | None = None  # logits held at once

    def __post_init__(self) -> None:
        if self.tile is not None and self.tile < 1:
            raise ValueError("tile must be positive")

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        if "float64" in analysis.hardware.lacks:
            raise Declined(f"It sums in float64, which the {analysis.hardware.name} lacks.")
        pattern = analysis.fact(find_heads)
        if not pattern.weights:
            raise Declined("The loss takes no log-softmax over a wide linear head.")
        if pattern.obstacle:
            raise Declined(f"The logits are needed whole: {pattern.obstacle}.", "rejected")
        tile = _default_tile(pattern)
        usual = min(tile, _LARGEST_TILE)
        # A GPU's allocator would not notice a smaller one than the smallest.
        least = usual if usual == _SMALLEST_TILE and analysis.hardware.is_gpu else usual // 8
        return [[cls(size) for size in dict.fromkeys((tile, usual, least))]]

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        pattern = analysis.fact(find_heads)
        hooks.placement.weights_kept |= pattern.weights  # heads are told by their weight
        hooks.added_in_place |= pattern.weights
        _install(hooks, pattern, self.tile or _default_tile(pattern), analysis.profile.looked_up)

    def describe(self, analysis: Analysis) -> str:
        pattern = analysis.fact(find_heads)
        held = min(self.tile or _default_tile(pattern), pattern.logits)
        return f"Holds {format_size(4 * held)} of {format_size(4 * pattern.logits)} of logits at a time."

    def numerics(self, analysis: Analysis) -> Numerics:
        return "reordered_sums"


def _default_tile(pattern: Pattern) -> int:
    # A frozen head's tiles hold whole rows, and want enough of them.
    largest = _LARGEST_TILE * (1 if any(weight.requires_grad for weight in pattern.weights) else 4)
    return min(largest, max(_SMALLEST_TILE, pattern.logits // 6))


def _linear(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """(input, weight, bias), if the call is a linear layer with a parameter for its weight."""
    if func is F.linear:
        named = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        hidden, weight, bias = named["input"], named["weight"], named.get("bias")
    elif func in _MATMULS and len(args) == 2 and not kwargs and _torch.base_of(args[1]) is not args[1]:
        hidden, weight, bias = args[0], _torch.base_of(args[1]), None
        same = args[1].shape == weight.shape[::-1] and args[1].stride() == weight.stride()[::-1]
        if not same or args[1].requires_grad != weight.requires_grad:
            return None
    else:
        return None
    plain = type(weight) is nn.Parameter and weight.dim() == 2 and weight.is_floating_point()
    wide = plain and len(weight) >= _FEWEST_CLASSES and (bias is None or bias.dim() == 1)
    return (
        (hidden, weight, bias) if wide and type(hidden) in (Tensor, Deferred) and hidden.dim() > 1 else None
    )


class _Heads(CallMode):
    def __init__(
        self, weights: set[Tensor], slices: Slices, tables: HostTables, note: Callable[[HeadCall], None]
    ) -> None:
        super().__init__()
        self._weights, self._slices, self._tables, self._note = weights, slices, tables, note

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tables = self._tables
        is_tied = is_plain_lookup(func, args, kwargs) and args[1] in self._weights and args[1].requires_grad
        if is_tied and not tables.holds(args[1]):
            return self._slices.lookup(args[1], args[0], kwargs.get("padding_idx"))
        found = _linear(func, args, kwargs)
        if found is None or found[1] not in self._weights:
            return tables.call(func, args, kwargs)
        (hidden, weight, bias), args, kwargs = with_values((found, args, kwargs))
        kind, scope = hidden.device.type, autocast_now(hidden.device.type)
        casts = torch.is_autocast_enabled(kind) and weight.dtype != torch.float64
        dtype = torch.get_autocast_dtype(kind) if casts else weight.dtype
        on_host = tables.holds(weight)
        head = Head(weight, bias, replace(self._slices, dtype=dtype, tables=tables if on_host else None))
        call = HeadCall(head, [(x, _torch.version(x)) for x in (hidden, weight, bias) if x is not None])
        self._note(call)

        def fetched(tensor: Tensor) -> Tensor:
            return tables.whole(tensor) if on_host and _torch.base_of(tensor) is weight else tensor

        def compute() -> Tensor:
            with scope(), _torch.no_function_modes():
                return func(*map_tensors(fetched, args), **map_tensors(fetched, kwargs))

        return LazyLogits.make(call, Logits(head, hidden, hidden.dim() - 1, dtype), compute)


def _gradient_sink(hooks: Hooks, tied: set[Tensor], weight: Tensor) -> Tensor | None:
    """A tied table gets one gradient that the head and the embedding both add to."""
    if not hooks.progress.own_backward or hooks.reducer.count > 1 or _torch.has_gradient_hooks(weight):
        return None
    if weight.grad is None and weight in tied:
        weight.grad = tracer.label(torch.zeros_like(weight), "gradients")
    return weight.grad


def _install(
    hooks: Hooks, pattern: Pattern, tile: int, tied: set[Tensor], heads: list[HeadCall] | None = None
) -> None:
    sink = weakly(_gradient_sink, hooks, tied)
    fuse = hooks.eager.compiled if Resource.OPERATORS in hooks.claims else None
    may_wait = Resource.LAUNCHES not in hooks.claims
    slices = Slices(tile, torch.float32, hooks.backend.hardware, sink, fuse=fuse, may_wait=may_wait)
    old, tables = OldWeights(hooks.backend), HostTables(hooks, pattern.weights)
    hooks.before_own_update.append(old.before_update)

    def mode() -> _Heads:
        note = old.note if heads is None else heads.append
        return _Heads(hooks.reducer.in_use(pattern.weights), slices, tables, note)

    def run(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        with mode():
            return forward(*args, **kwargs)

    for name, module in hooks.model.named_modules():
        if module in pattern.users:
            hooks.wrap(Block(name, module), lambda forward: partial(run, forward))
    if None in pattern.users:
        hooks.around_forward.append(mode)
        hooks.has_modes = True


class _Search(TorchFunctionMode):
    """Notes every wide linear layer, and which of them lead to a softmax over their classes."""

    def __init__(self) -> None:
        super().__init__()
        self.stack: list[nn.Module | None] = [None]
        self.users: dict[Tensor, set[nn.Module | None]] = {}
        self.pattern = Pattern()
        self._made_by: WeakIdKeyDictionary = WeakIdKeyDictionary()  # the weight behind each tensor of logits

    def inside(self, module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        self.stack.append(module)
        try:
            return forward(*args, **kwargs)
        finally:
            self.stack.pop()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if found := _linear(func, args, kwargs):
            self.users.setdefault(found[1], set()).add(self.stack[-1])
            self._made_by[result] = found[1]
        elif func is F.embedding and len(args) == 2:
            self.users.setdefault(args[1], set()).add(self.stack[-1])
        elif logits := [x for x in flat_tensors(*args[:2], kwargs.get("input")) if x in self._made_by]:
            weight = self._made_by[logits[0]]
            if func in LABEL_LOSSES or getattr(func, "__name__", "") in _NORMALISING:
                self.pattern.weights.add(weight)
                self.pattern.logits = max(self.pattern.logits, logits[0].numel())
            elif _is_still_logits(result, len(weight), flat_tensors(*args)):
                self._made_by[result] = weight
        return result


def _is_still_logits(result: Any, classes: int, operands: list[Tensor]) -> bool:
    """A view, a cast or a function of each logit is. A sum with the residual stream, say, is not."""
    alone = sum(x.is_floating_point() for x in operands) == 1
    return alone and isinstance(result, Tensor) and classes in result.shape


def find_heads(analysis: Analysis) -> Pattern:
    workload, search = analysis.workload, _Search()
    pattern = search.pattern
    if not analysis.profile.operators & {"_log_softmax", "logsumexp"}:
        return pattern
    wrappers = {
        Block(name, module): [lambda forward, module=module: partial(search.inside, module, forward)]
        for name, module in workload.model.named_modules()
    }
    with (
        analysis.dry_run(workload.batch) as run,
        torch.enable_grad(),
        analysis.profile.sparing(),
        patched(wrapped_forwards(wrappers)),
    ):
        run.passes.forward(run.batch, search)
    if not pattern.weights:
        return pattern
    pattern.users = set().union(*(search.users[weight] for weight in pattern.weights))
    heads: list[HeadCall] = []
    with analysis.dry_run(workload.batch) as run, torch.enable_grad(), analysis.profile.sparing():
        _install(run.hooks, pattern, _LARGEST_TILE, set(), heads)
        with patched(wrapped_forwards(run.hooks.wrappers)):
            try:
                run.passes.forward(run.batch)
            except PlanViolation as violation:
                pattern.obstacle = str(violation)
    needed = {call.head.weight: call for call in heads if call.computed_for}
    if pattern.weights - needed.keys():
        pattern.weights.difference_update(needed)
    elif (call := next(iter(needed.values()))).line[0] is None and call.computed_for == "detach":
        pattern.obstacle = "loss_fn returns them. Return what you need of them, such as their argmax"
    else:
        pattern.obstacle = f"they also go into {call.computed_for.strip('_')} {where(call.line)}"
    return pattern
