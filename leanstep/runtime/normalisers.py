"""Read what a loss divides by, while it runs. That number is a micro-batch's weight."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from leanstep import _torch
from leanstep.core.frames import Line, caller_line
from leanstep.runtime.code_path import CodePath
from leanstep.runtime.modes import CallMode, Watcher

Site = tuple[Any, int, int]  # the calling code, its line, and which visit this is

LABEL_LOSSES = frozenset({F.cross_entropy, F.nll_loss})
SUMS = frozenset({torch.sum, Tensor.sum, torch.count_nonzero, Tensor.count_nonzero})
_PLAIN_MEANS = frozenset({torch.mean, Tensor.mean})
_NAN_MEANS = frozenset({torch.nanmean, Tensor.nanmean})
_MEANS = {*_PLAIN_MEANS, *_NAN_MEANS, F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.kl_div}
_REDUCTIONS = frozenset(
    {*LABEL_LOSSES, *SUMS, *_MEANS, *(getattr(F, n) for n in dir(F) if n.endswith("_loss"))}
)
DECISIONS = frozenset(
    {Tensor.__bool__, Tensor.item, Tensor.__int__, Tensor.__float__, Tensor.__index__, Tensor.is_nonzero}
    | {torch.equal, Tensor.equal, torch.allclose, Tensor.allclose}
)
_LOSS_DEFAULTS = {"weight": None, "ignore_index": -100, "reduction": "mean", "label_smoothing": 0.0}


@dataclass(frozen=True)
class Count:
    """A denominator that depends on the data: max(counted, floor) + offset."""

    site: Site
    floor: float = 0.0
    offset: float = 0.0

    def denominator(self, counted: float) -> float:
        return max(counted, self.floor) + self.offset


def summed(site: Site) -> Site:
    """Names the sum behind the mean at `site`. The site itself names how many elements it has."""
    return site[0], site[1], -site[2]


def loss_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `cross_entropy` or `nll_loss`, by name."""
    names = (
        "input",
        "target",
        "weight",
        "size_average",
        "ignore_index",
        "reduce",
        "reduction",
        "label_smoothing",
    )
    return _LOSS_DEFAULTS | dict(zip(names, args, strict=False)) | kwargs


def label_count(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """What a mean over class labels divides by."""
    counted = target != ignore_index
    return counted.sum() if weight is None else (weight[target.long() * counted] * counted).sum()


class Beneath(Protocol):
    """Makes the calls that a watcher has seen, and may give other results."""

    def enter(self) -> None: ...

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...


class NormaliserCapture(CallMode):
    """Numbers each reduction by where it is called from, and keeps the counts made at `sites`."""

    def __init__(
        self,
        sites: Collection[Site] | None,
        branches: Collection[Line] = (),
        divisions: Collection[Line] = (),
        path: CodePath | None = None,
    ) -> None:
        super().__init__()
        self.branches = branches  # where Python decides on a statistic of the batch
        self.decisions: dict[Line, list[Any]] = {}
        self.numbers: dict[Line, list[float]] = {line: [] for line in divisions}  # by a count, in Python
        self.path = path
        self.sites = sites  # None keeps the count of every reduction to a scalar
        self.counts: dict[Site, Tensor | int] = {}
        self.current: Site | None = None
        self.in_plain_mean = False
        self.latest: Site | None = None
        self._visits: Counter[tuple[Any, int]] = Counter()
        self.beneath: Beneath | None = None

    def __enter__(self) -> Any:
        if self.beneath is not None:
            self.beneath.enter()
        return super().__enter__()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self.path is None:
            return self._watch(func, args, kwargs)
        return self.path.run(partial(self._watch, func, args, kwargs), func, args, kwargs)

    def _watch(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.branches and func in DECISIONS and (line := caller_line()) in self.branches:
            decision = func(*args, **kwargs or {})
            self.decisions.setdefault(line, []).append(decision)
            return decision
        if self.numbers and len(args) == 2 and isinstance(args[1], int | float):
            self.numbers.get(caller_line(), []).append(args[1])
        if func not in _REDUCTIONS:
            if self.beneath is not None:
                return self.beneath.run(func, args, kwargs or {})
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs, caller = kwargs or {}, caller_line()
        self.current = self.latest = site = (*caller, self._visits[caller] + 1)
        self.in_plain_mean = func in _PLAIN_MEANS
        result = func(*args, **kwargs) if self.beneath is None else self.beneath.run(func, args, kwargs)
        self.current, self.in_plain_mean = None, False
        if isinstance(result, Tensor) and not result.dim():
            self._visits[caller] += 1
            if self.sites is None or site in self.sites:
                self.keep(site, func, args, kwargs, result)
            if self.sites and func in _PLAIN_MEANS and summed(site) in self.sites:
                self.counts[summed(site)] = _operand(args, kwargs).detach().sum()
        return result

    def keep(
        self, site: Site, func: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: Tensor
    ) -> None:
        if func in SUMS:
            self.counts[site] = result.detach().clone()  # it may be clamped in place next
            return
        named = loss_arguments(args, kwargs)
        if func in LABEL_LOSSES and not named["target"].is_floating_point():
            self.counts[site] = label_count(named["target"], named["weight"], named["ignore_index"])
        elif func in _NAN_MEANS:
            self.counts[site] = (~_operand(args, kwargs).isnan()).sum()
        else:
            self.counts[site] = _operand(args, kwargs).numel()


def _operand(args: Any, kwargs: dict[str, Any]) -> Tensor:
    return next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))


def unwatched(forward: Callable[..., Any], *, always: bool = False) -> Callable[..., Any]:
    """For a block that reduces nothing to a scalar. Watching costs microseconds on each call into torch.

    A pass whose path is followed is watched all the same, unless `always` is set.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        with (
            _torch.function_mode_lifted(
                lambda mode: isinstance(mode, NormaliserCapture) and (always or mode.path is None)
            ),
            _torch.function_mode_lifted(lambda mode: always and isinstance(mode, Watcher)),
        ):
            return forward(*args, **kwargs)

    return run
