"""Find the state that a step can get at: through modules, closures, globals, classes and what they hold."""

import functools
import io
import random
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import filterfalse
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from leanstep import _torch
from leanstep.core import trees
from leanstep.core.frames import OWN_PACKAGE, package_of
from leanstep.runtime.bytecode import is_users, mentions
from leanstep.runtime.generators import GENERATOR_TYPES
from leanstep.runtime.holders import (
    Cells,
    ClassAttributes,
    Fields,
    Globals,
    Holder,
    Position,
    WeightSettings,
    get_item,
    holder_of,
    put_item,
)
from leanstep.runtime.iterators import Place, Replay
from leanstep.runtime.kinds import (
    holds_state,
    is_input,
    is_librarys,
    is_opaque_iterator,
    makes_its_values,
    slots_of,
    users_bases,
)
from leanstep.runtime.quantized import quantized_weights

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})
MEMO: Any = type(functools.cache(id))
_BOUND = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_READS = frozenset({"read", "readline", "readlines", "readinto", "next", "load", "fromfile"})
_ALWAYS_CALLED = {"forward", "backward", "setup_context", "__call__", "__getattr__", "__getitem__"}
_ALWAYS_CALLED |= {"__setitem__", "__iter__", "__next__", "__enter__", "__exit__", "__iadd__"}
_DEEPEST, _DEEPEST_IN_A_LIBRARY = 8, 3
_MOST_ENTERED = 1024  # items of one container. Larger ones are data, such as a vocabulary or a data set
_MOST_COPIED = 4096


class Reach:
    """Every container, variable, tensor, array, generator and iterator that some code can get at.

    The user's own code is followed by the names that it mentions. An installed library's objects are
    entered, but its globals are not.
    """

    def __init__(
        self, modules: Iterable[tuple[str, nn.Module]], others: Iterable[Any] = (), *, parameters: bool = True
    ) -> None:
        """Without `parameters`, the modules' tables of weights are left out: sharding swaps those."""
        self.modules = {module: name for name, module in modules}
        self.has_weights = parameters
        self.dicts: list[dict[Any, Any]] = []
        self.holders: list[Holder] = []
        self.sequences: list[Any] = []
        self.empty: list[Any] = []  # mostly tables of hooks
        self.large: list[Any] = []
        self.tensors: dict[Tensor, str] = {}  # all but the modules' weights
        self.held: set[Tensor] = set()  # those that modules hold, and that need no code to be found
        self.weights: dict[Tensor, str] = {}
        self.arrays: dict[str, Any] = {}
        self.generators: list[Any] = []
        self.iterators: list[Place] = []
        self.memos: list[Any] = []  # functions under `functools.lru_cache`
        self.labels: dict[int, str] = {}  # of each container and holder
        self.names = set(_ALWAYS_CALLED)
        self.writes = False  # some of the code could change a tensor in place
        self.has_users_code = self.sets_attributes = False
        self.has_functions = False  # some of it is a `torch.autograd.Function`
        self._stored: set[str] = set()
        self._waiting: list[tuple[str, Any, int]] = []  # entered only if the code turns out to use them
        self._appended: set[str] = set()
        self._used: set[str] = set()
        self._seen: dict[int, Any] = {id(module): module for module in self.modules}
        self._queue: deque[tuple[str, Any, int]] = deque()
        self._globals: dict[int, Globals] = {}
        self._namespaces: list[tuple[str, Any, set[str], int]] = []  # followed as their names come up
        for module, name in list(self.modules.items()):
            self._module(name, module, 0)
        self._follow_data()
        self._trained = set(self.weights)
        for other in others:
            if isinstance(function := getattr(other, "__func__", other), types.FunctionType):
                self._seen[id(function)] = function
                self._function(function.__name__, function, 0, is_root=True)
            self._add(type(other).__name__, other, 0)
        for _, _, hook in _torch.gradient_hooks(self.weights):
            self._add("a gradient hook", hook, 0)
        self._walk()
        self._enter_used()
        if parameters and self.weights:
            self.holders.append(settings := WeightSettings(self.weights))
            self.labels[id(settings)] = ""
        del self._seen, self._namespaces, self._waiting, self._trained

    def is_log(self, container: Any) -> bool:
        """Whether it is a list that the code only ever appends to."""
        key = self.labels.get(id(container), "").rpartition(".")[2]
        return type(container) is list and key in self._appended and key not in self._used

    def stored(self) -> set[str]:
        """The last names of the arrays and large containers whose items some code sets."""
        names = (*self.arrays, *(self.labels[id(container)] for container in self.large))
        return self._stored.intersection(map(last_name, names))

    def without_stock_layers(self) -> "Reach":
        """Leave out the tables of torch's own layers and of the weights, where no code sets anything."""
        if not self.sets_attributes:
            layers = [m for m in self.modules if type(m).__module__.startswith("torch.nn.modules")]
            layers = [m for m in layers if not (_torch.own_children(m) or _torch.forward_hooks(m))]
            tables = {id(vars(layer)) for layer in layers}
            tables |= {id(vars(layer).get(key)) for layer in layers for key in _torch.MODULE_TABLES}
            self.dicts = [table for table in self.dicts if id(table) not in tables]
            self.empty = [table for table in self.empty if id(table) not in tables]
            self.holders = [holder for holder in self.holders if type(holder) is not WeightSettings]
        return self

    def _enter_used(self) -> None:
        """Enter the attributes of tensors, files and optimizers, where the code could be changing them."""
        # A block may only read what the rest of the step sets.
        is_open = self.sets_attributes or not self.names.isdisjoint(("getattr", "hasattr"))
        for tensor, name in (*self.weights.items(), *self.tensors.items()) if self.has_users_code else ():
            if type(tensor) in (Tensor, nn.Parameter) and (
                is_open or not self.names.isdisjoint(vars(tensor))
            ):
                self._add(f"{name}.", vars(tensor), _DEEPEST - 1)
        for name, value, depth in self._waiting:
            if isinstance(value, io.IOBase):
                if not _READS.isdisjoint(self.names) and is_input(value):
                    self._holder(f"{name}.", Position(value), depth)
            elif self.has_users_code:
                groups = getattr(value, "param_groups", ())
                self.dicts.append(vars(value))
                self.labels[id(vars(value))] = f"{name}."
                for group in groups:
                    self.dicts.append(group)
                    self.labels[id(group)] = f"{name}.param_groups"
                weights = tuple(weight for group in groups for weight in group["params"])
                if "step" in self.names and self._trained.isdisjoint(weights):
                    self._add(f"{name}.state", getattr(value, "state", None), 0)
                    self._add(name, weights, 0)
        self._walk()

    def _follow_data(self) -> None:
        code = []
        while self._queue:
            entry = self._queue.popleft()
            code.append(entry) if type(entry[1]) is types.FunctionType else self._visit(*entry)
        self.held.update(self.tensors)
        self._queue.extend([*code, ("", (), 0)])

    def _walk(self) -> None:
        while self._queue:
            while self._queue:
                self._visit(*self._queue.popleft())
            for prefix, owner, done, depth in list(self._namespaces):
                keys = sorted((vars(owner).keys() & self.names) - done)
                done.update(keys)
                if isinstance(owner, type):
                    holder = ClassAttributes(owner)
                    self._entries(prefix, {key: vars(owner)[key] for key in keys}, depth, holder.put, holder)
                else:
                    self._variables(prefix, vars(owner), [key for key in keys if key[:2] != "__"], depth)

    def _add(self, name: str, value: Any, depth: int) -> None:
        if type(value) not in ATOMS and id(value) not in self._seen and depth <= _DEEPEST:
            self._seen[id(value)] = value
            self._queue.append((name, value, depth))

    def _entries(
        self, name: str, entries: dict[Any, Any], depth: int, put: Callable[[Any, Any], None], home: Any
    ) -> None:
        for key, value in entries.items():
            if type(value) not in ATOMS:
                if type(value) is tuple or is_opaque_iterator(type(value)):
                    self._places(
                        value, Place(functools.partial(get_item, home, key), functools.partial(put, key))
                    )
                if id(value) not in self._seen:
                    self._add(child_name(name, key), value, depth + 1)

    def _places(self, value: Any, place: Place) -> None:
        if type(value) is not tuple:
            self.iterators.append(place)
            return
        for index, item in enumerate(value[:_MOST_ENTERED]):
            if is_opaque_iterator(type(item)):
                self.iterators.append(place.item(index))

    def _holder(self, name: str, holder: Holder, depth: int) -> None:
        self.holders.append(holder)
        self.labels[id(holder)] = name
        self._entries(name, holder.copy(), depth, holder.put, holder)

    def _visit(self, name: str, value: Any, depth: int) -> None:
        kind = type(value)
        if issubclass(kind, Tensor):
            self.tensors[value] = name
        elif issubclass(kind, dict | list | set | deque):
            self._container(name, value, depth)
            self._instance(name, value, depth)
        elif issubclass(kind, nn.Module):
            self.modules[value] = name
            self._module(name, value, min(depth, _DEEPEST // 2))
        elif issubclass(kind, tuple | frozenset):
            for index, item in enumerate(value if len(value) <= _MOST_ENTERED else ()):
                self._add(f"{name}[{index}]", item, depth + 1)
        elif issubclass(kind, GENERATOR_TYPES):
            self.generators += [] if kind is random.SystemRandom else [value]
        elif issubclass(kind, numpy.ndarray):
            if value.flags.writeable and not value.dtype.hasobject:
                self.arrays[name if name not in self.arrays else f"{name}[{len(self.arrays)}]"] = value
        elif kind is Replay:
            self._container(f"{name}.", value.cursor, _DEEPEST)
        elif issubclass(kind, torch.optim.Optimizer | io.IOBase):
            self._waiting.append((name, value, depth))
        elif holder := holder_of(value):
            self._holder(f"{name}.", holder, depth)
            self._class(kind, depth)
        elif not self._code(name, value, depth):
            self._instance(name, value, depth)

    def _module(self, name: str, module: nn.Module, depth: int) -> None:
        prefix, attributes = f"{name}." if name else "", vars(module)
        self._class(type(module), depth)
        self.dicts.append(attributes)
        self.labels[id(attributes)] = prefix
        weights = _torch.own_parameters(module)
        for key, weight in weights.items():
            if weight is not None and id(weight) not in self._seen:
                self._seen[id(weight)] = weight
                self.weights[weight] = prefix + key
        for weight, quantized in quantized_weights([module]).items() if weights else ():
            # Its scales are as constant as it is, though its first call may hand them to the module.
            self._seen |= {id(tensor): tensor for tensor in quantized.tensors() if not weight.requires_grad}
            self._container(f"{self.weights.get(weight, name)}.", vars(weight), _DEEPEST)
        tables = [_torch.own_buffers(module), _torch.named_children(module)]
        for table in [weights, *tables] if self.has_weights else tables:
            if isinstance(table, dict):
                self._container(prefix, table, depth - 1, most=sys.maxsize)
            else:  # of a TorchScript module, only a view
                for key, value in table.items():
                    self._add(prefix + key, value, depth)
        self.held.update(buffer for buffer in tables[0].values() if buffer is not None)
        for key in _torch.HOOK_TABLES:
            if isinstance(hooks := attributes.get(key), dict):
                self._container(prefix + "hooks", hooks, depth)
        others = filterfalse(_torch.MODULE_TABLES.__contains__, attributes)
        if own := {key: attributes[key] for key in others if type(attributes[key]) not in ATOMS}:
            self._entries(prefix, own, depth - 1, attributes.__setitem__, attributes)

    def _container(self, name: str, value: Any, depth: int, most: int = _MOST_ENTERED) -> None:
        is_dict = isinstance(value, dict)
        size = dict.__len__(value) if is_dict else len(value)
        self.labels[id(value)] = name
        if not size:
            self.empty.append(value)
        elif is_dict and size <= max(most, _MOST_COPIED) and makes_its_values(value):
            return
        elif size > max(most, _MOST_COPIED):
            self.large.append(value)
        else:
            (self.dicts if is_dict else self.sequences).append(value)
            if size <= most:
                entries = dict.copy(value) if is_dict else dict(enumerate(value))
                self._entries(name, entries, depth, functools.partial(put_item, value), value)

    def _instance(self, name: str, value: Any, depth: int) -> None:
        kind: Any = type(value)
        if issubclass(kind, torch.utils.data.Sampler):
            self._add(name, vars(value).get("generator"), depth)
        if not holds_state(kind) or (depth > _DEEPEST_IN_A_LIBRARY and is_librarys(kind)):
            return
        attributes: Any = None
        with suppress(AttributeError):
            attributes = object.__getattribute__(value, "__dict__")
        if type(attributes) is dict and id(attributes) not in self._seen:
            if any(issubclass(type(item), threading.Thread) for item in attributes.values()):
                return  # another thread changes it, and must not be undone
            self._seen[id(attributes)] = attributes
            self._container(f"{name}.", attributes, depth)
        if slots := slots_of(kind):
            self._holder(f"{name}.", Fields(value, slots), depth)
        self._class(kind, depth)

    def _class(self, kind: type, depth: int) -> None:
        for base in users_bases(kind):
            if (key := -id(base)) not in self._seen:
                self._seen[key] = base
                self.has_functions |= issubclass(base, torch.autograd.Function)
                self.holders.append(holder := ClassAttributes(base))
                self.labels[id(holder)] = f"{base.__name__}."
                self._namespaces.append((f"{base.__name__}.", base, set(), min(depth, 1) - 1))
                self._queue.append(("", (), 0))  # so that the walk goes on

    def _code(self, name: str, value: Any, depth: int) -> bool:
        """Follow something that is called or imported. False if it is neither."""
        kind = type(value)
        if kind is types.FunctionType:
            self._function(name, value, depth)
        elif issubclass(kind, type):
            self._class(value, depth)
        elif issubclass(kind, types.ModuleType):
            if is_users(vars(value).get("__name__")):
                self._namespaces.append((f"{name}.", value, set(), depth))
        elif issubclass(kind, functools.partial):
            self._add(name, value.func, depth)
            self._add(name, value.args, depth)
            self._places(value.args, Place(lambda: value.args, functools.partial(_set_arguments, value)))
            self._add(f"{name}.", value.keywords, depth)
        elif kind is MEMO:
            self.memos.append(value)
            self._add(name, value.__wrapped__, depth)
        elif kind in _BOUND:
            self._add(name, getattr(value, "__func__", None), depth)
            self._add(type(value.__self__).__name__, value.__self__, depth)
        elif kind in (staticmethod, classmethod):
            self._add(name, value.__func__, depth)
        elif kind in (property, functools.cached_property):
            self._add(name, value.fget if kind is property else value.func, depth)
        else:
            return False
        return True

    def _function(self, name: str, function: types.FunctionType, depth: int, is_root: bool = False) -> None:
        self._add(name, vars(function).get("__wrapped__"), depth)
        module = function.__globals__.get("__name__")
        if not (is_users(module) or (is_root and package_of(module) != OWN_PACKAGE)):
            return
        self.has_users_code = True
        found, depth = mentions(function.__code__), min(depth, 1)
        self.names |= found.names
        self.writes |= found.writes
        self.sets_attributes |= found.sets_attributes
        self._appended |= found.appended
        self._used |= found.used
        self._stored |= found.stored
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        if unseen := {key: cell for key, cell in cells if id(cell) not in self._seen}:
            self._seen |= {id(cell): cell for cell in unseen.values()}
            self._holder("", Cells(unseen), depth - 1)
        keys = [key for key in found.globals if key in function.__globals__ or key in found.assigned]
        self._variables("", function.__globals__, keys, depth - 1)
        self._add(f"{name}.", vars(function), depth)
        self._add(f"{name}.", function.__kwdefaults__, depth)
        if function.__defaults__:
            defaults = Fields(function, ["__defaults__"])
            self._entries(f"{name}.", defaults.copy(), depth, defaults.put, defaults)

    def _variables(self, prefix: str, variables: dict[str, Any], keys: list[str], depth: int) -> None:
        if (holder := self._globals.get(id(variables))) is None:
            holder = self._globals[id(variables)] = Globals(variables)
            self.holders.append(holder)
            self.labels[id(holder)] = prefix
        keys = [key for key in keys if key not in holder.keys]
        holder.keys += keys
        self._entries(
            prefix, {key: variables[key] for key in keys if key in variables}, depth, holder.put, holder
        )


def objects_in(batch: Any) -> list[Any]:
    """The arrays and other objects in a batch, which a step could change."""
    leaves = trees.leaves(batch).values()
    return [leaf for leaf in leaves if type(leaf) not in ATOMS and not isinstance(leaf, Tensor)]


def child_name(name: str, key: Any) -> str:
    shown = key if type(key) in ATOMS else type(key).__name__
    return f"{name}{shown}" if not name or name.endswith(".") else f"{name}[{shown!r}]"


def last_name(name: str) -> str:
    """The variable or attribute that a name such as `a.b[0]` ends in."""
    return name.partition("[")[0].rpartition(".")[2]


def _set_arguments(partial: Any, args: tuple[Any, ...]) -> None:
    partial.__setstate__((partial.func, args, partial.keywords, vars(partial)))
