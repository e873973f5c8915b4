"""Find the whole models in a file, and guess how to call and feed them."""

import ast
import inspect
import math
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from leanstep.targets.request import InputSpec
from leanstep.targets.syntax import last_name, read_names

# For constructor arguments with no default, by name. The first match wins.
_ARGUMENT_GUESSES = (
    (r"vocab|n_?tokens?|num_(tokens|embeddings|words)", 10_000),
    (r"class|labels|^(n_?|num_|d_)?out", 10),
    (r"chan|^nc$", 3),
    (r"dropout|^p$", 0.1),
    (r"layers|depth|blocks", 2),
    (r"head", 4),
    (r"patch", 16),
    (r"(image|img)_?size", 224),
    (r"gpu", 1),
    (r"dim|size|hid|width|features|emb|d_model|len|inp", 256),
)
_IMAGE_SIDES = (224, 32, 28, 64, 256, 128, 96, 299, 512)
_SEQUENCE = 512
_LENGTH_SETTINGS = ("block_size", "max_seq_len", "max_position_embeddings", "context_length", "max_len")


def candidate_names(tree: ast.Module) -> list[str]:
    """Classes with a forward, and functions that return one, less those that are parts of another."""
    definitions = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    found: dict[str, ast.stmt] = {}
    for _ in definitions:  # a factory may stand above its class
        found |= {name: node for name, node in definitions.items() if _builds_model(node, {*found})}
    parts = {used for name, node in found.items() for used in read_names(node) if used != name}
    return [name for name in definitions if name in found and name not in parts and name[0] != "_"]


def _builds_model(node: ast.ClassDef | ast.FunctionDef, known: set[str]) -> bool:
    known = known | {"Sequential"}
    if isinstance(node, ast.ClassDef):
        has_forward = any(isinstance(item, ast.FunctionDef) and item.name == "forward" for item in node.body)
        bases = {last_name(base) for base in node.bases}
        return (has_forward and bool(bases) and "Function" not in bases) or bool(bases & known)

    def is_model(value: ast.expr | None) -> bool:
        return isinstance(value, ast.Call) and last_name(value.func) in known

    nodes = list(ast.walk(node))
    held = {last_name(n.targets[0]) for n in nodes if isinstance(n, ast.Assign) and is_model(n.value)}
    returned = [n.value for n in nodes if isinstance(n, ast.Return) and n.value is not None]
    return any(is_model(value) or (isinstance(value, ast.Name) and value.id in held) for value in returned)


def required_arguments(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [p.name for p in parameters if p.default is p.empty and p.kind not in variadic]


def guess_call(name: str, factory: Any, namespace: dict[str, Any]) -> str | None:
    """Source text that calls `factory`; None if an argument cannot be guessed."""
    values = {argument: _guess_argument(argument, namespace) for argument in required_arguments(factory)}
    if None in values.values():
        return None
    return f"{name}({', '.join(f'{argument}={value}' for argument, value in values.items())})"


def _guess_argument(name: str, namespace: dict[str, Any]) -> str | None:
    if re.search(r"config|cfg|args|params", name):
        configs = (key for key, value in namespace.items() if _is_config(key, value, namespace))
        return next((f"{key}()" for key in configs), None)
    return next((str(value) for pattern, value in _ARGUMENT_GUESSES if re.search(pattern, name)), None)


def _is_config(name: str, value: Any, namespace: dict[str, Any]) -> bool:
    is_own_class = isinstance(value, type) and value.__module__ == namespace["__name__"]
    return is_own_class and bool(re.search("Config|Args|Params", name)) and not required_arguments(value)


def first_layer(model: nn.Module) -> nn.Module | None:
    with_weights = (module for module in model.modules() if list(module.parameters(recurse=False)))
    return next((module for module in with_weights if type(module).__module__.startswith("torch.")), None)


def guess_inputs(model: nn.Module, rows: int) -> Iterator[InputSpec]:
    """Inputs to try, likeliest first. The layer that is defined first need not be the one that runs first."""
    first, embedding = first_layer(model), first_embedding(model)
    yield from (InputSpec((rows, *shape)) for shape in _shapes_for(first, model))
    if embedding is not first:
        yield from (InputSpec((rows, *shape), "int64") for shape in _shapes_for(embedding, model))


def first_embedding(model: nn.Module) -> nn.Embedding | None:
    return next((module for module in model.modules() if isinstance(module, nn.Embedding)), None)


def _shapes_for(layer: nn.Module | None, model: nn.Module) -> list[tuple[int, ...]]:
    shapes: list[tuple[int, ...]] = []
    if isinstance(layer, nn.Embedding):
        holders = (getattr(model, "config", None), model)
        stated = (getattr(holder, name, None) for holder in holders for name in _LENGTH_SETTINGS)
        lengths = [length for length in stated if isinstance(length, int)]
        shapes = [(length,) for length in (*lengths, _SEQUENCE, 128, 32)]
    elif isinstance(layer, nn.ConvTranspose2d):
        shapes = [(layer.in_channels, 1, 1)]
    elif isinstance(layer, nn.Conv2d):
        shapes = [(layer.in_channels, side, side) for side in _IMAGE_SIDES]
    elif isinstance(layer, nn.Conv1d):
        shapes = [(layer.in_channels, length) for length in (1024, 16_000)]
    elif isinstance(layer, nn.Conv3d):
        shapes = [(layer.in_channels, 64, 64, 64), (layer.in_channels, 16, 112, 112)]
    elif isinstance(layer, nn.RNNBase):
        shapes = [(128, layer.input_size)]
    elif isinstance(layer, nn.Linear):
        side = math.isqrt(layer.in_features)
        shapes = [(layer.in_features,), (128, layer.in_features), (1, side, side)]
    return shapes
