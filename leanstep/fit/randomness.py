"""Random generators under names that are the same in the next process."""

import random
from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch import nn

from leanstep.runtime.generators import (
    RandomState,
    find_generators,
    module_attributes,
    reached_objects,
    torch_generators,
)

Generators = Mapping[str, Any]


def global_generators(device: torch.device) -> dict[str, Any]:
    named = {f"torch:{generator.device.type}": generator for generator in torch_generators(device)}
    return named | {"python": random, "numpy": numpy.random}


def module_generators(model: nn.Module) -> dict[str, Any]:
    return find_generators(module_attributes(model.named_modules()))


def reached_generators(model: nn.Module, loss_fn: Any) -> dict[str, Any]:
    """The generators that the loss or a module's forward finds by a global name or in a closure."""
    functions = {type(module).__qualname__: type(module).forward for module in model.modules()}
    return find_generators(reached_objects(functions | {"loss_fn": loss_fn}))


def capture(generators: Generators) -> dict[str, Any]:
    states = RandomState(generators.values()).states
    return {name: state for name, (_, state) in zip(generators, states, strict=True)}


def restore(generators: Generators, states: Mapping[str, Any]) -> None:
    """Set each generator's state. One that was not saved, such as CUDA's after a move, is left alone."""
    saved = RandomState([])
    saved.states = [(generators[name], state) for name, state in states.items() if name in generators]
    saved.restore()
