"""Capture and restore what a forward pass may change besides its outputs."""

import dis
import functools
import inspect
import random
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy
import torch
from torch import nn

from leanstep import _torch
from leanstep.runtime.registered import Registered

_GENERATORS = (torch.Generator, random.Random, numpy.random.RandomState, numpy.random.Generator)
_MODULE_PLUMBING = frozenset(vars(nn.Module())) - {"training"}
_CONTAINERS = (list, dict, set, deque)
_DEEPEST = 3
_LARGEST_CONTAINER = 4096  # larger ones are data, such as a vocabulary


def _generator_state(generator: Any) -> Any:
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


class Variables:
    """What a function can rebind through `nonlocal` or `global`."""

    def __init__(self, function: types.FunctionType) -> None:
        stores = [i for i in dis.get_instructions(function) if i.opname in ("STORE_DEREF", "STORE_GLOBAL")]
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self._cells = {i.argval: cells[i.argval] for i in stores if i.argval in cells}
        self._names = [i.argval for i in stores if i.opname == "STORE_GLOBAL"]
        self._globals = function.__globals__

    def read(self) -> dict[str, Any]:
        values = {name: self._globals[name] for name in self._names if name in self._globals}
        for name, cell in self._cells.items():
            with suppress(ValueError):  # not assigned yet
                values[name] = cell.cell_contents
        return values

    def write(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if name in self._cells:
                self._cells[name].cell_contents = value
            else:
                self._globals[name] = value


def within_reach(function: Any, depth: int = 2) -> Iterator[Any]:
    """What a loss function can change or use besides its arguments: a teacher, a queue, a counter."""
    if isinstance(function, functools.partial):
        found = [function.func, *function.args, *function.keywords.values()]
    elif isinstance(function, types.MethodType):
        found = [function.__func__, function.__self__]
    elif isinstance(function, types.FunctionType):
        yield Variables(function)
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
        yield from within_reach(item, depth - 1)


_NOT_SEARCHED = (type(None), int, float, str, torch.Tensor, nn.Module, types.ModuleType, type, Variables)


def find_generators(roots: Mapping[str, Any]) -> dict[str, Any]:
    """The random generators that these objects hold in attributes and containers, by path.

    Saved states store these names, so they must be the same in the next process and the next release.
    """
    found: dict[str, Any] = {}
    barren: dict[int, int] = {}  # by id: the least depth from which an object led to none

    def visit(value: Any, name: str, depth: int) -> None:
        if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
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
        reached = list(within_reach(function))
        direct = [item for item in reached if isinstance(item, _GENERATORS)]
        roots |= {f"{owner}.{number}": item for number, item in enumerate(direct)}
        if (bare := inspect.unwrap(function)) is not function:
            reached += within_reach(bare)
        for number, item in enumerate(reached):
            if isinstance(item, nn.Module):
                roots |= module_attributes(item.named_modules(), f"{owner}.reached.{number}")
            else:
                roots[f"{owner}.reached.{number}"] = item
    return roots


def reachable_generators(functions: Iterable[Any]) -> list[Any]:
    distinct = {getattr(function, "__func__", function) for function in functions}
    return list(find_generators(reached_objects({str(id(f)): f for f in distinct})).values())


class RandomState:
    def __init__(self, generators: Iterable[Any]) -> None:
        self.states = [(generator, _generator_state(generator)) for generator in generators]

    def restore(self) -> None:
        for generator, state in self.states:
            _set_generator_state(generator, state)

    def advanced(self) -> list[Any]:
        """The generators that have been drawn from since."""
        return [g for g, state in self.states if not _same_state(state, _generator_state(g))]


class Attributes:
    """The attributes of modules, and the containers and plain objects that those hold.

    Tensors are held by reference, so a rebound buffer is restored and one changed in place is not.
    """

    def __init__(
        self,
        modules: Iterable[tuple[str, nn.Module]],
        others: Iterable[Any] = (),
        *,
        parameters: bool = False,
    ) -> None:
        """Leave `parameters` out during a step: sharding swaps them as it goes."""
        self._modules, self._others = list(modules), list(others)
        self.tensors: dict[torch.Tensor, str] = {}  # buffers and plain tensor attributes
        self._copies: list[tuple[str, Any, Any]] = []
        self._seen: set[int] = set()
        for name, module in self._modules:
            prefix, attributes = f"{name}." if name else "", vars(module)
            self._copies.append((prefix, attributes, attributes.copy()))
            registered = Registered(module, parameters=parameters)
            self._copies.append((prefix, registered, registered.read()))
            buffers: Any = _torch.own_buffers(module)  # of a TorchScript module, only a view of its table
            self._visit(prefix, buffers if isinstance(buffers, dict) else dict(buffers.items()), 0)
            for key in attributes.keys() - _MODULE_PLUMBING:
                self._visit(prefix + key, attributes[key], 0)
        for other in self._others:
            self._visit(type(other).__name__, other, 0)

    @functools.cached_property
    def generators(self) -> list[Any]:
        roots = module_attributes((str(n), module) for n, (_, module) in enumerate(self._modules))
        found = find_generators(roots | {str(n): other for n, other in enumerate(self._others)})
        return list({id(generator): generator for generator in found.values()}.values())

    def _visit(self, name: str, value: Any, depth: int) -> None:
        if value is None or isinstance(value, (int, float, str, *_GENERATORS)) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, torch.Tensor):
            if not isinstance(value, nn.Parameter):
                self.tensors[value] = name
        elif isinstance(value, Variables):
            self._copies.append(("", value, value.read()))
        elif depth > _DEEPEST:
            return
        elif isinstance(value, (*_CONTAINERS, tuple)):
            self._visit_container(name, value, depth)
        elif not callable(value) and type(getattr(value, "__dict__", None)) is dict and _is_data(value):
            self._visit(name + ".", vars(value), depth)

    def _visit_container(self, name: str, value: Any, depth: int) -> None:
        if len(value) > _LARGEST_CONTAINER:
            return
        if not isinstance(value, tuple):
            self._copies.append((name, value, dict(value) if isinstance(value, dict) else list(value)))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            self._visit(_child_name(name, key), item, depth + 1)

    def restore(self) -> None:
        for _, container, before in self._copies:
            if not _changed_keys(container, before):
                continue
            if isinstance(container, Variables | Registered):
                container.write(before)
            else:
                container.clear()
                refill: Callable[[Any], None] = getattr(container, "extend", None) or container.update
                refill(before)

    def changes(self) -> list[tuple[str, Any, Any]]:
        """Whatever was rebound, added or removed since: its name, its old value and its new one."""
        return [
            (_child_name(name, key), _entries(before).get(key), _entries(container).get(key))
            for name, container, before in self._copies
            for key in _changed_keys(container, before)
        ]

    def changed(self) -> list[str]:
        return [name for name, _, _ in self.changes()]


def _entries(container: Any) -> dict[Any, Any]:
    if isinstance(container, Variables | Registered):
        return container.read()
    return container if isinstance(container, dict) else dict(enumerate(container))


def _is_data(value: Any) -> bool:
    """Loggers, loaders, threads and the like have lives of their own, and must not be rewound."""
    package = type(value).__module__.partition(".")[0]
    return package not in {"builtins", "logging", "threading", "queue", "torch", "leanstep", "tqdm", "rich"}


def _child_name(name: str, key: Any) -> str:
    return f"{name}{key}" if not name or name.endswith(".") else f"{name}[{key!r}]"


def _changed_keys(container: Any, before: Any) -> list[Any]:
    now, before = _entries(container), _entries(before)
    if len(now) == len(before) and all(k in before and before[k] is v for k, v in now.items()):
        return []
    keys = now.keys() | before.keys()
    return [k for k in keys if k not in now or k not in before or not _same_value(now[k], before[k])]


def _same_value(first: Any, second: Any) -> bool:
    plain = type(first) is type(second) and type(first) in (int, float, str, torch.Size)
    return first is second or (plain and first == second)
