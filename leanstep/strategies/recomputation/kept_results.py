"""Keep the results of the dearest operators from a block's first run, so that its second can skip them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from leanstep import _torch
from leanstep.analysis.profile import ForwardProfile
from leanstep.core import tracer
from leanstep.core.resources import Resource
from leanstep.core.trees import flat_tensors
from leanstep.runtime.generators import RandomState

MODE_SLOWDOWN = 3.0
ATTENTION = "scaled_dot_product"
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution"}
_ATTENTION_SHARE = 0.15  # of the forward pass


def keeps_attention(profile: ForwardProfile, claims: frozenset[Resource]) -> bool:
    """Whether it is kept unasked: rows are so long that it pays, and its result can wait on the host."""
    is_long = profile.attention_seconds > _ATTENTION_SHARE * profile.elapsed[-1]
    return is_long and Resource.SAVED_TENSORS in claims and Resource.OPERATOR_ORDER not in claims


class KeptResults(_torch.TorchDispatchMode):
    """Of attention, and of matrix products too if asked. Offloading reaches them as it does any tensor."""

    def __init__(self, generators: list[Any], *, products: bool) -> None:
        super().__init__()
        self._generators, self._products = generators, _PRODUCTS if products else ()
        self._outer = _torch.saved_tensor_hooks()
        self._kept: list[tuple[Callable[[], Any], RandomState | None] | None] = []
        self._by_storage: dict[Any, int] = {}
        self._next: int | None = None  # None while recording

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled code still runs, and calls attention as an operator."""
        return True

    @contextmanager
    def recording(self) -> Iterator[None]:
        with tracer.slower_host(MODE_SLOWDOWN), self:
            yield

    def replaying(self) -> AbstractContextManager[None]:
        self._next = 0
        return self.recording()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _torch.op_name(op)
        attention = ATTENTION in name
        if not (attention or name in self._products) or "out" in kwargs:
            if self._next is None and self._by_storage:
                for tensor in flat_tensors(*_torch.written_arguments(op, args, kwargs)):
                    if (index := self._by_storage.get(_storage(tensor))) is not None:
                        self._kept[index] = None  # changed in place, so it is no longer the result
            return op(*args, **kwargs)
        if self._next is None:
            result = op(*args, **kwargs)
            self._by_storage |= {_storage(tensor): len(self._kept) for tensor in flat_tensors(result)}
            # Skipping attention must leave the generator where its dropout left it.
            self._kept.append((self._saved(result), RandomState(self._generators) if attention else None))
            return result
        self._next += 1
        kept = self._kept[self._next - 1] if self._next <= len(self._kept) else None
        if kept is None:
            return op(*args, **kwargs)
        self._kept[self._next - 1] = None
        if kept[1] is not None:
            kept[1].restore()
        return kept[0]()

    def _saved(self, result: Any) -> Callable[[], Any]:
        if isinstance(result, tuple):
            parts = list(map(self._saved, result))
            return lambda: tuple(part() for part in parts)
        if not isinstance(result, Tensor):
            return lambda: result
        alias = result.detach()  # autograd is about to attach its graph to the original
        return partial(self._outer[1], self._outer[0](alias)) if self._outer else lambda: alias


def _storage(tensor: Tensor) -> int:
    return 0 if tensor.is_sparse else id(tensor.untyped_storage())
