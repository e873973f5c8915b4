"""Random generators under names that are the same in the next process."""

import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import nn

from leanstep.runtime.attributes import RandomState, torch_generators, within_reach

Generators = Mapping[str, Any]
_KINDS = (torch.Generator, random.Random, numpy.random.RandomState, numpy.random.Generator)
_PLUMBING = frozenset(vars(nn.Module()))
_DEEPEST, _LARGEST_CONTAINER = 4, 256


def global_generators(device: torch.device) -> dict[str, Any]:
    named = {f"torch:{generator.device.type}": generator for generator in torch_generators(device)}
    return named | {"python": random, "numpy": numpy.random}


def module_generators(model: nn.Module) -> dict[str, Any]:
    return {
        name: generator
        for path, module in model.named_modules()
        for key in sorted(vars(module).keys() - _PLUMBING)
        for name, generator in held_generators(vars(module)[key], f"model.{path}.{key}")
    }


def reached_generators(model: nn.Module, loss_fn: Any) -> dict[str, Any]:
    """Those that the loss or a module's forward finds by a global name or in a closure."""
    functions = {type(module).__qualname__: type(module).forward for module in model.modules()}
    return {
        name: generator
        for owner, function in (functions | {"loss_fn": loss_fn}).items()
        for number, item in enumerate(item for item in within_reach(function) if isinstance(item, _KINDS))
        for name, generator in held_generators(item, f"{owner}.{number}")
    }


def held_generators(value: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Those that an object holds in its attributes and small containers."""
    if isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom):
        # A CUDA generator's state means nothing to a CPU generator, so they never share a name.
        kind = value.device.type if isinstance(value, torch.Generator) else type(value).__name__
        yield f"{name}:{kind}", value
    elif depth < _DEEPEST and not isinstance(value, torch.Tensor | nn.Module | type(random) | type):
        parts = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", {})
        if len(parts) <= _LARGEST_CONTAINER:
            for key, part in parts.items() if isinstance(parts, Mapping) else enumerate(parts):
                yield from held_generators(part, f"{name}.{key}", depth + 1)


def capture(generators: Generators) -> dict[str, Any]:
    states = RandomState(generators.values()).states
    return {name: state for name, (_, state) in zip(generators, states, strict=True)}


def restore(generators: Generators, states: Mapping[str, Any]) -> None:
    """A generator that was not saved, such as CUDA's after a move from the CPU, is left as it is."""
    saved = RandomState([])
    saved.states = [(generators[name], state) for name, state in states.items() if name in generators]
    saved.restore()
