"""Parts of a model that strategies wrap, and the patches that last only as long as one step."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

from torch import nn

from leanstep import _torch
from leanstep.core.errors import UsageError
from leanstep.core.hardware import Hardware

Forward = Callable[..., Any]
Wrapper = Callable[[Forward], Forward]
Patches = dict[nn.Module, Forward]
CALL_SECONDS = 3e-4  # of Python, for each call of a recomputed block
_OPERATORS_PER_CALL = 75  # the same on a GPU's host, with the hooks of what a usual block saves
_SPAN = re.compile(r"(.*)\[(\d+):(\d+)\]")
_ABSENT = object()


@dataclass(frozen=True)
class Block:
    """A module, or a run of an `nn.Sequential`'s children, named like "features[2:5]"."""

    path: str
    module: nn.Module
    span: tuple[int, int] | None = None

    @property
    def name(self) -> str:
        return self.path if self.span is None else f"{self.path}[{self.span[0]}:{self.span[1]}]"

    def named_modules(self) -> list[tuple[str, nn.Module]]:
        if self.span is None:
            return list(self.module.named_modules(prefix=self.path))
        parts = list(_torch.named_children(self.module).items())[slice(*self.span)]
        prefix = f"{self.path}." if self.path else ""
        return [
            pair
            for key, part in parts
            if part is not None
            for pair in part.named_modules(prefix=prefix + key)
        ]

    def modules(self) -> set[nn.Module]:
        return {module for _, module in self.named_modules()}

    @classmethod
    def find(cls, model: nn.Module, name: str) -> "Block":
        match = _SPAN.fullmatch(name)
        try:
            module = model.get_submodule(match[1] if match else name)
        except AttributeError:
            raise UsageError(
                f"The plan names the block {name!r}, which this model does not have. Plan again."
            ) from None
        if not match:
            return cls(name, module)
        start, stop = int(match[2]), int(match[3])
        if not is_chain(module) or not start < stop <= len(module):  # type: ignore[arg-type]
            raise UsageError(f"The plan's block {name!r} is not a run of an nn.Sequential's children.")
        return cls(match[1], module, (start, stop))


def is_chain(module: nn.Module) -> bool:
    return inspect.getattr_static(module, "forward", None) is nn.Sequential.forward


def _chain(stages: Sequence[Forward], input: Any) -> Any:
    for stage in stages:
        input = stage(input)
    return input


def wrapped_forwards(wrappers: Mapping[Block, Sequence[Wrapper]]) -> Patches:
    """The forward that each module should have. The first wrapper is the innermost."""

    def wrap(forward: Forward, block: Block) -> Forward:
        for wrapper in wrappers[block]:
            forward = wrapper(forward)
        return forward

    # Each stage of a chain, by the run of children that it stands for. Short runs nest in long ones.
    chains: dict[nn.Module, dict[tuple[int, int], Forward]] = {}
    spans = [(block, block.span) for block in wrappers if block.span is not None]
    for block, (start, stop) in sorted(spans, key=lambda pair: pair[1][1] - pair[1][0]):
        children: Any = block.module
        stages = chains.setdefault(children, {(i, i + 1): child for i, child in enumerate(children)})
        inside = sorted(run for run in stages if run[0] < stop and run[1] > start)
        if (inside[0][0], inside[-1][1]) != (start, stop):
            raise UsageError(f"The plan's block {block.name!r} overlaps another run of the same children.")
        stages[start, stop] = wrap(partial(_chain, [stages.pop(run) for run in inside]), block)
    forwards: Patches = {
        module: partial(_chain, [stages[run] for run in sorted(stages)]) for module, stages in chains.items()
    }
    for block in wrappers:
        if block.span is None:
            forward = wrap(forwards.get(block.module, block.module.forward), block)
            # transformers reads a forward's signature.
            forwards[block.module] = update_wrapper(partial(forward), block.module.forward, updated=())
    return forwards


@contextmanager
def patched(patches: Patches) -> Iterator[Patches]:
    """Between steps the model is the user's own, so that it pickles and copies as before.

    Yields the patches that undo these.
    """
    before = {module: vars(module).get("forward", _ABSENT) for module in patches}
    _set_forwards(patches)
    try:
        yield before
    finally:
        _set_forwards(before)


def _set_forwards(patches: Patches) -> None:
    for module, forward in patches.items():
        if forward is _ABSENT:
            vars(module).pop("forward", None)
        else:
            vars(module)["forward"] = forward


def recomputation_seconds(hardware: Hardware) -> float:
    """What the host spends on one call of a recomputed block, besides its operators."""
    return _OPERATORS_PER_CALL * hardware.seconds_per_operator if hardware.is_gpu else CALL_SECONDS
