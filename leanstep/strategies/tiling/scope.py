"""Decide, call by call, whether to put a computation off or to run it."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import lru_cache, partial
from itertools import count
from typing import Any, TypeVar
from weakref import WeakSet, WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from leanstep import _torch
from leanstep.core import tracer, trees
from leanstep.core.faults import PlanViolation
from leanstep.core.frames import caller_line
from leanstep.core.trees import flat_tensors
from leanstep.runtime.modes import CallMode
from leanstep.strategies.recomputation.blocks import without_autocast_cache
from leanstep.strategies.tiling.deferred import Deferred, computed, deferred_in, replaced, with_values
from leanstep.strategies.tiling.graph import NAME, Graph, Node, OnRegion, fetched, kept
from leanstep.strategies.tiling.operations import signature
from leanstep.strategies.tiling.partition import Sizes
from leanstep.strategies.tiling.recorder import NeedsData, Recorder, is_ordinary
from leanstep.strategies.tiling.regions import new_seed

T = TypeVar("T")


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_METADATA = _names(
    "size dim ndimension numel nelement __len__ stride is_contiguous is_floating_point is_complex "
    "element_size get_device shape dtype device ndim layout itemsize nbytes requires_grad is_cuda is_cpu "
    "is_meta is_mps is_xpu is_sparse is_sparse_csr is_nested is_quantized is_mkldnn"
)
_ARITHMETIC = "add sub mul div truediv floordiv mod pow matmul and or xor"
_IN_PLACE = _names("__setitem__") | {f"__i{name}__" for name in _ARITHMETIC.split()}
# Besides these, whatever has an operator's name or belongs to torch.nn.functional is only operators.
_ONLY_OPERATORS = (
    _names("float double half bfloat16 long int bool type T mT data __getitem__ __neg__ __abs__ __invert__")
    | {f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge")}
    | {f"__{side}{name}__" for name in _ARITHMETIC.split() for side in ("", "r")}
    | _IN_PLACE
)
_NEEDS_VALUES = _names(
    "backward retain_grad retains_grad requires_grad_ detach_ item is_leaf output_nr _version record_stream "
    "pin_memory is_pinned is_set_to storage_offset set_ resize_ cpu cuda tolist numpy grad format copy"
)
_WATCHES_GRADIENT = _names("register_hook retain_grad grad")
_ADDS_TO_SELF = _names("index_add_ scatter_add_ scatter_reduce_ index_put_")
_SECONDS_TO_RECORD = 9e-5  # one operator
_MOST_REMEMBERED = 8192


class _Kind(Enum):
    METADATA = auto()
    OPERATORS = auto()
    OTHER = auto()


@lru_cache(maxsize=2048)
def _classified(func: Any) -> tuple[str, _Kind]:
    name = getattr(func, "__name__", "")
    if name == "__get__":
        name = getattr(func.__self__, "__name__", "")
    if name in _METADATA:
        return name, _Kind.METADATA
    is_torch = any(getattr(home, name, None) is func for home in (torch, Tensor, torch.linalg, torch.special))
    is_torch &= name[:1] != "_" or name[:2] == "__"  # a private one may read the memory of what it makes
    is_known = name in _ONLY_OPERATORS or getattr(F, name, None) is func
    is_known |= (is_torch or name.startswith(("linalg_", "special_"))) and hasattr(_torch.aten, name)
    return name, _Kind.OPERATORS if is_known and name not in _NEEDS_VALUES else _Kind.OTHER


class Tiler:
    """What the scopes of one plan share."""

    def __init__(self, sizes: Sizes, on_region: OnRegion | None = None, *, keeps_draws: bool = False) -> None:
        self._planned = self.sizes = sizes
        self._on_region, self.keeps_draws = on_region, keeps_draws
        self._most_elements = 1
        self.on_whole: Callable[[str, int], None] = lambda name, size: None  # a call needs a large tensor
        self.innermost: Scope | None = None
        self.unfinished: WeakSet[Graph] = WeakSet()  # a loop of the user's may hold results from these
        self.small_calls: set[Any] = set()  # were recorded once, and made nothing large

    def adapt(self, batch: Any) -> None:
        """Tile in a smaller batch all that is tiled in the largest, or it might take more memory."""
        elements = max(1, trees.elements(batch))
        self._most_elements = max(self._most_elements, elements)
        # Matrices of pairs shrink with the square. Powers of two keep the caches useful.
        halvings = math.ceil(2 * math.log2(self._most_elements / elements))
        planned = self._planned
        self.sizes = planned._replace(large=planned.large >> halvings, whole=planned.whole >> halvings)

    @contextmanager
    def scope(self) -> Iterator["Scope"]:
        """Inside, an operator that makes a large tensor is put off, and so is whatever follows from it."""
        outer, self.innermost = self.innermost, Scope(self, Graph(self.sizes, self._on_region))
        self.unfinished.add(self.innermost.graph)
        try:
            with _torch.function_mode_beneath(self.innermost, lambda mode: isinstance(mode, CallMode)):
                yield self.innermost
        finally:
            self.innermost = outer

    def finish(self, result: T) -> T:
        assert self.innermost is not None
        return self.innermost.finish(result)


class Scope(TorchFunctionMode):
    def __init__(self, tiler: Tiler, graph: Graph) -> None:
        super().__init__()
        self._tiler, self.graph = tiler, graph
        self._alive: WeakValueDictionary[int, Deferred] = WeakValueDictionary()
        self._numbers = count()
        self._is_finished = False  # the user may keep one of its tensors, which must start no new region

    def finish(self, result: T) -> T:
        """Compute the result, and whatever else is still held: the weights will not stay as they are."""
        wanted = deferred_in(trees.tensors_in(result))
        known = set(map(id, wanted))
        if any(id(t) not in known and t.node().layout.bytes > self.graph.sizes.large for t in self._held()):
            gc.collect(1)  # it may be held by a cycle only
        computed([*wanted, *self._held()])
        self._tiler.unfinished.discard(self.graph)
        self._is_finished = True
        return settled(result)

    def _held(self) -> list[Deferred]:
        with _torch.no_function_modes():
            alive = list(self._alive.values())
            bases = {id(base) for tensor in alive if (base := _torch.base_of(tensor)) is not tensor}
            return [t for t in alive if id(t) not in bases and t.memory.root.value is None]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._tiler.innermost is not self:
            return func(*args, **kwargs)
        return self.call(func, args, kwargs)

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name, kind = _classified(func)
        waiting = deferred_in(args, kwargs)
        if kind is _Kind.METADATA:
            if not waiting:
                return func(*args, **kwargs)
            with _torch.plain_tensor_functions():
                return func(*replaced(_value_if_known, args), **kwargs)
        if waiting and _torch.in_custom_function():
            if deferred_in(_written(name, args, kwargs)):
                raise PlanViolation(NAME, "a custom function changes a large tensor in place")
            self._note_whole("a custom function", waiting)
            return func(
                *replaced(Deferred.value_for_own_graph, args),
                **replaced(Deferred.value_for_own_graph, kwargs),
            )
        if waiting:
            computed([tensor for tensor in waiting if tensor.owner is not self])
            args, kwargs = replaced(_value_if_known, args), replaced(_value_if_known, kwargs)
            waiting = deferred_in(args, kwargs)
        written = _written(name, args, kwargs)
        self._before_write(written)
        if kind is _Kind.OPERATORS and self._can_defer(args, kwargs):
            if waiting and name in _ADDS_TO_SELF and type(args[0]) is not Deferred:
                return args[0].copy_(
                    with_values(self.call(getattr(Tensor, name[:-1]), (args[0].clone(), *args[1:]), kwargs))
                )
            if waiting and name == "fill_diagonal_" and len(args) == 2 and not kwargs and args[0].dim() == 2:
                diagonal = self.call(
                    torch.eye, tuple(args[0].shape), {"dtype": torch.bool, "device": args[0].device}
                )
                return self.call(Tensor.masked_fill_, (args[0], diagonal, args[1]), {})
            if waiting or not (written or self._is_finished):
                try:
                    return self._deferred(name, func, args, kwargs, is_start=not waiting)
                except NeedsData:
                    pass
        if not waiting:
            return func(*args, **kwargs)
        watched = deferred_in(args[1:] if name == "grad" else args[:1]) if name in _WATCHES_GRADIENT else []
        if any(tensor.node().passes for tensor in watched):
            raise PlanViolation(NAME, "the gradient of a tensor is asked for after its tiles have run")
        self._note_whole(name.strip("_"), waiting)
        for tensor in deferred_in(written):
            tensor.owner.graph.compute([tensor.memory.root])  # all its views must see the change
        args, kwargs = with_values((args, kwargs))
        self._before_write(_written(name, args, kwargs))
        return func(*args, **kwargs)

    def _note_whole(self, name: str, tensors: list[Deferred]) -> None:
        size = max((tensor.node().layout.bytes for tensor in tensors if tensor.value() is None), default=0)
        if size > self.graph.sizes.tile:
            self._tiler.on_whole(name, size)

    def _before_write(self, written: list[Tensor]) -> None:
        with _torch.no_function_modes():
            for tensor in filter(is_ordinary, written):
                self.graph.before_write(tensor)

    def _can_defer(self, args: Any, kwargs: dict[str, Any]) -> bool:
        if _torch.in_custom_function() or _torch.in_transform() or _torch.in_forward_mode():
            return False
        # A checkpoint of the user's will run the code again without us, and expect the same saves.
        if _torch.saved_tensor_hooks() != self.graph.hooks or torch.is_inference_mode_enabled():
            return False
        with _torch.no_function_modes():
            return all(type(t) is Deferred or is_ordinary(t) for t in flat_tensors(*args, *kwargs.values()))

    def _deferred(self, name: str, func: Any, args: Any, kwargs: dict[str, Any], *, is_start: bool) -> Any:
        key = _key(func, args, kwargs, self.graph.sizes.large) if is_start else None
        if key is not None and key in self._tiler.small_calls:
            raise NeedsData
        if len(self._tiler.small_calls) > _MOST_REMEMBERED:
            self._tiler.small_calls.clear()
        recorder = Recorder(self, self.graph.sizes.large, keeps_draws=self._tiler.keeps_draws)
        try:
            with (
                _torch.plain_tensor_functions(),
                without_autocast_cache(),
                saved_tensors_hooks(_saved, fetched),
                recorder,
            ):
                result = func(*args, **kwargs)
            # Such as `contiguous`, which has nothing to do.
            if not (recorder.made or is_start or isinstance(result, Tensor | tuple | str)):
                raise NeedsData
            if is_start and not any(tensor.node().is_large for tensor in recorder.made):
                self._tiler.small_calls.add(key)
                if recorder.made:
                    raise NeedsData
        except NeedsData:
            recorder.undo()
            self._tiler.small_calls.add(key)
            raise
        tracer.note("host", _SECONDS_TO_RECORD * len(recorder.made))
        line = caller_line()
        for tensor in recorder.made:
            tensor.node().line = line
        for draw in recorder.draws:
            draw.seed = new_seed(recorder.made[0].node().device)
        del recorder
        results = deferred_in(result)
        self._alive.update(zip(self._numbers, results, strict=False))
        # Outside its scope, nothing would see to it that a loss or a metric is computed in time.
        is_open = self._tiler.innermost is self
        if any(t.node().is_large and (is_open or t.node().layout.shape) for t in results):
            return result
        return with_values(result)


def settled(node: T) -> T:
    """With an ordinary tensor for each deferred one, inside other objects too."""
    if not computed(deferred_in(trees.tensors_in(node))):
        return node
    return trees.map_tensors(lambda tensor: tensor.value() if type(tensor) is Deferred else tensor, node)


def _value_if_known(tensor: Deferred) -> Tensor:
    value = tensor.value()
    return tensor if value is None else value


def _written(name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace"):
        return flat_tensors(*args[:1])
    if name == "batch_norm" and kwargs.get("training"):
        return flat_tensors(*args[1:3])
    return flat_tensors(kwargs["out"]) if "out" in kwargs else []


def _key(func: Any, args: Any, kwargs: dict[str, Any], large: int) -> Any:
    """Equal for calls that make tensors of the same sizes; None if that cannot be told."""
    with _torch.no_function_modes():
        key = func, signature(args), signature(tuple(kwargs.items())), torch.is_autocast_enabled(), large
    try:
        hash(key)
    except TypeError:
        return None
    return key


def _saved(tensor: Tensor) -> Callable[[], Tensor]:
    with _torch.no_function_modes():
        if type(tensor) is not Deferred:
            return kept(tensor)
        return partial(_computed, tensor.owner.graph, tensor.node())


def _computed(graph: Graph, node: Node) -> Tensor:
    graph.compute([node])
    return node.current().detach()
