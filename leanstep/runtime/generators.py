"""Random generators of every kind: their states, and their names in a saved state."""

import functools
import inspect
import random
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import nn

from leanstep import _torch

GENERATOR_TYPES = (torch.Generator, random.Random, numpy.random.RandomState, numpy.random.Generator)
_MODULE_PLUMBING = frozenset(vars(nn.Module())) - {"training"}
_CONTAINERS = (list, dict, set, deque)
_DEEPEST = 3
_LARGEST_CONTAINER = 4096  # larger ones are data, such as a vocabulary


_latest = [torch.empty(0, dtype=torch.uint8, device="cpu")]


def _generator_state(generator: Any) -> Any:
    if generator is torch.default_generator:  # 5 KB that no trace counts, so equal states are shared
        with _torch.unobserved():
            if not _same_state(state := generator.get_state(), _latest[0]):
                _latest[0] = state
        return _latest[0]
    if isinstance(generator, numpy.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _same_state(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor):
        return first.numpy().tobytes() == second.numpy().tobytes()
    if isinstance(first, tuple) and isinstance(first[1], numpy.ndarray):
        return first[2:] == second[2:] and numpy.array_equal(first[1], second[1])
    return bool(first == second) if isinstance(first, tuple) else repr(first) == repr(second)


def torch_generators(device: torch.device) -> list[Any]:
    return [torch.default_generator, *([] if device.type == "cpu" else [_torch.default_generator(device)])]


def global_generators(device: torch.device) -> list[Any]:
    """torch's, then the `random` and `numpy.random` modules, which act as generators."""
    return [*torch_generators(device), random, numpy.random]


def outside_torch(generators: Iterable[Any]) -> list[Any]:
    """Python's and NumPy's global generators, and those of their kinds among these."""
    return [random, numpy.random, *(g for g in generators if not isinstance(g, torch.Generator))]


class RandomState:
    def __init__(self, generators: Iterable[Any]) -> None:
        self.states = [(generator, _generator_state(generator)) for generator in generators]

    def restore(self) -> None:
        for generator, state in self.states:
            _set_generator_state(generator, state)

    def advanced(self) -> list[Any]:
        """The generators that have been drawn from since."""
        return [g for g, state in self.states if not _same_state(state, _generator_state(g))]


def _named_by(function: Any, depth: int = 2) -> Iterator[Any]:
    """What a function names directly, in an order on which the names in saved states depend."""
    if isinstance(function, functools.partial):
        found = [function.func, *function.args, *function.keywords.values()]
    elif isinstance(function, types.MethodType):
        found = [function.__func__, function.__self__]
    elif isinstance(function, types.FunctionType):
        yield function
        found = [function.__globals__.get(name) for name in function.__code__.co_names]
        for cell in function.__closure__ or ():
            try:
                found.append(cell.cell_contents)
            except ValueError:  # not assigned yet
                continue
    elif isinstance(function, nn.Module):
        found = []
        yield function
    elif callable(function) and not isinstance(function, type) and hasattr(function, "__dict__"):
        found = []
        yield vars(function)
    else:
        found = []
        if not isinstance(function, types.ModuleType | type):
            yield function
    for item in found if depth else ():
        yield from _named_by(item, depth - 1)


_NOT_SEARCHED = (
    type(None),
    int,
    float,
    str,
    torch.Tensor,
    nn.Module,
    types.ModuleType,
    type,
    types.FunctionType,
)


def find_generators(roots: Mapping[str, Any]) -> dict[str, Any]:
    """The random generators that these objects hold in attributes and containers, by path.

    Saved states store these names, so they must be the same in the next process and the next release.
    """
    found: dict[str, Any] = {}
    barren: dict[int, int] = {}  # by id: the least depth from which an object led to none

    def visit(value: Any, name: str, depth: int) -> None:
        if isinstance(value, GENERATOR_TYPES) and not isinstance(value, random.SystemRandom):
            # A CUDA generator's state means nothing to a CPU generator, so they never share a name.
            kind = value.device.type if isinstance(value, torch.Generator) else type(value).__name__
            found[f"{name}:{kind}"] = value
        elif not isinstance(value, _NOT_SEARCHED) and depth < barren.get(id(value), _DEEPEST + 1):
            before = len(found)
            parts = value if isinstance(value, (*_CONTAINERS, tuple)) else getattr(value, "__dict__", {})
            if len(parts) <= _LARGEST_CONTAINER:
                for key, part in list(parts.items() if isinstance(parts, Mapping) else enumerate(parts)):
                    visit(part, f"{name}.{key}", depth + 1)
            if len(found) == before:
                barren[id(value)] = depth

    for name, root in roots.items():
        visit(root, name, 0)
    return found


def module_attributes(modules: Iterable[tuple[str, nn.Module]], prefix: str = "model") -> dict[str, Any]:
    """What these modules hold besides parameters, buffers and children, as roots for `find_generators`."""
    return {
        f"{prefix}.{path}.{key}": vars(module)[key]
        for path, module in modules
        for key in vars(module).keys() - _MODULE_PLUMBING
    }


def reached_objects(functions: Mapping[str, Any]) -> dict[str, Any]:
    """What these functions find by a global name or in a closure, as roots for `find_generators`."""
    roots: dict[str, Any] = {}
    for owner, function in functions.items():
        reached = list(_named_by(function))
        direct = [item for item in reached if isinstance(item, GENERATOR_TYPES)]
        roots |= {f"{owner}.{number}": item for number, item in enumerate(direct)}
        if (bare := inspect.unwrap(function)) is not function:
            reached += _named_by(bare)
        for number, item in enumerate(reached):
            if isinstance(item, nn.Module):
                roots |= module_attributes(item.named_modules(), f"{owner}.reached.{number}")
            else:
                roots[f"{owner}.reached.{number}"] = item
    return roots
