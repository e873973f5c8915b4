"""Skip a cast up to float32 that autocast would undo at once, as an adapter on a 16-bit layer makes."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self
from weakref import ref

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leanstep import _torch
from leanstep.analysis.analysis import Analysis
from leanstep.core import tracer
from leanstep.core.faults import PlanViolation
from leanstep.core.figures import Numerics
from leanstep.core.frames import Line, caller_line, where
from leanstep.core.resources import Resource
from leanstep.core.trees import flat_tensors
from leanstep.runtime.blocks import Block, Forward, patched, wrapped_forwards
from leanstep.runtime.hooks import Hooks, Layer
from leanstep.runtime.modes import CallMode
from leanstep.runtime.scaling import DTYPES
from leanstep.strategies.base import Declined, Strategy, counted

_CASTS = {Tensor.to, Tensor.float, Tensor.type}
_LOOKS = {
    Tensor.size,
    Tensor.dim,
    *(getattr(Tensor, name).__get__ for name in ("dtype", "shape", "device", "ndim")),
}
_MODE_SLOWDOWN = 1.5


@dataclass(frozen=True)
class DirectCasts(Strategy):
    """What a compiler would do to a cast and its inverse. It costs a look at each call of those layers."""

    name = "direct_casts"
    role = "zero_cost"
    layer = Layer.OPERATORS
    lowers = frozenset({"activations"})

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        if not analysis.fact(_layers):
            raise Declined("No layer has float32 weights beside narrower ones.")
        if not (analysis.options.mixed_precision in DTYPES or analysis.profile.has_own_autocast):
            raise Declined("Without autocast, the float32 weights compute in float32.")
        if analysis.compiles:
            raise Declined("The compiler removes such casts itself.")
        if not analysis.fact(_needless):
            raise Declined("No cast to float32 is undone at once.")
        return [[cls()]]

    def needs(self) -> Collection[Resource]:
        return {Resource.OPERATORS, Resource.OPERATOR_ORDER}

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        lines = analysis.fact(_needless)

        def run(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
            with _Casts(lines).scope():
                return forward(*args, **kwargs)

        for block in analysis.fact(_layers):
            hooks.wrap(block, lambda forward: partial(run, forward))

    def describe(self, analysis: Analysis) -> str:
        return f"Skips casts to float32 and back in {counted(len(analysis.fact(_layers)), 'layer')}."

    def numerics(self, analysis: Analysis) -> Numerics:
        return "reordered_sums"


def _layers(analysis: Analysis) -> list[Block]:
    """The innermost modules that hold a float32 matrix and a narrower one."""

    def is_mixed(module: nn.Module) -> bool:
        sizes = {p.element_size() for p in module.parameters() if p.dim() == 2}
        return 4 in sizes and min(sizes) < 4

    def find(name: str, module: nn.Module) -> list[Block]:
        prefix = f"{name}." if name else ""
        inner = [
            b for key, child in module.named_children() if is_mixed(child) for b in find(prefix + key, child)
        ]
        return inner or [Block(name, module)]

    model = analysis.workload.model
    return find("", model) if is_mixed(model) else []


class _SeenAll(BaseException):
    pass


def _needless(analysis: Analysis) -> set[Line]:
    """The lines whose cast only autocast reads, from the first call of each kind of layer."""
    layers = analysis.fact(_layers)
    found: dict[Line, bool] = {}
    unseen = {type(block.module) for block in layers}

    def run(kind: type, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        with (casts := _Casts(None)).scope():
            result = forward(*args, **kwargs)
        for cast in casts.made:
            found[cast.line] = found.get(cast.line, True) and cast.is_needless()
        unseen.discard(kind)
        if not unseen:
            raise _SeenAll
        return result

    wrappers = {block: [partial(partial, run, type(block.module))] for block in layers}
    with (
        analysis.dry_run(analysis.workload.batch) as dry,
        patched(wrapped_forwards(wrappers)),
        suppress(_SeenAll),
    ):
        dry.passes.forward(dry.batch)
    return {line for line, is_needless in found.items() if is_needless}


class _Widened(NamedTuple):
    held: Any  # a weak reference to what the user's code was given
    source: Tensor
    version: int
    line: Line
    uses: list[bool]  # for each, whether it was a product that autocast casts down for

    def is_needless(self) -> bool:
        return self.uses == [True] and self.held() is None


class _Casts(CallMode):
    def __init__(self, lines: set[Line] | None) -> None:
        """It skips the casts at `lines`. With None, it skips nothing and watches every cast."""
        super().__init__()
        self._lines = lines
        self._widened: dict[int, _Widened] = {}
        self.made: list[_Widened] = []

    @contextmanager
    def scope(self) -> Iterator[None]:
        with tracer.slower_host(_MODE_SLOWDOWN), self:
            yield
        for cast in self.made if self._lines else ():
            if not cast.is_needless():
                raise _violation(cast)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in flat_tensors(*args, *kwargs.values()) if self._widened and func not in _LOOKS else ():
            if (cast := self._widened.get(id(tensor))) is not None and cast.held() is tensor:
                cast.uses.append(func is F.linear and tensor is args[0] and _is_cast_back(cast))
                if self._lines:
                    if cast.uses != [True]:
                        raise _violation(cast)
                    args = (cast.source, *args[1:])
        if func not in _CASTS or not _widens(func, args, kwargs) or not _is_lowered(args[0]):
            return func(*args, **kwargs)
        source, line = args[0], caller_line()
        if self._lines is None:
            result = func(*args, **kwargs)
        elif line in self._lines:  # NaN, so that code which reads it unseen cannot go unnoticed
            shape, device = source.shape, source.device
            with _torch.no_function_modes():
                result = torch.full((), torch.nan, dtype=torch.float32, device=device).expand(shape)
        else:
            return func(*args, **kwargs)
        self.made.append(_Widened(ref(result), source, _version(source), line, []))
        self._widened[id(result)] = self.made[-1]
        return result


def _widens(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    wanted = [torch.float32] if func is Tensor.float and len(args) == 1 else [*args[1:], *kwargs.values()]
    is_half = args[0].dtype in DTYPES.values()
    return is_half and len(wanted) == 1 and wanted[0] is torch.float32 and not _torch.in_custom_function()


def _is_lowered(source: Tensor) -> bool:
    kind = source.device.type
    return torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == source.dtype


def _is_cast_back(cast: _Widened) -> bool:
    is_unchanged = _version(cast.source) == cast.version
    return is_unchanged and _is_lowered(cast.source) and not _torch.in_custom_function()


def _version(tensor: Tensor) -> int:
    with _torch.no_function_modes():  # a look at a tensor that is put off must not compute it
        return _torch.version(tensor)


def _violation(cast: _Widened) -> PlanViolation:
    return PlanViolation(DirectCasts.name, f"the float32 copy made {where(cast.line)} has found another use")
