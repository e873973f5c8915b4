"""Iterators that the step reads from, made rewindable: a second loader, say, inside the loss."""

import multiprocessing.queues
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.core import frames, trees
from leanstep.runtime.generators import RandomState, global_generators
from leanstep.runtime.normalisers import NormaliserCapture

SOURCES = (Iterator, queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue)


@dataclass(frozen=True)
class Place:
    """Where an iterator is held: a variable, an attribute or an item."""

    get: Callable[[], Any]
    put: Callable[[Any], None]

    def item(self, index: int) -> "Place":
        """The place of one item in the tuple that is held here."""

        def get() -> Any:
            items = self.get()
            return items[index] if type(items) is tuple and index < len(items) else None

        return Place(get, lambda value: self.put((*self.get()[:index], value, *self.get()[index + 1 :])))


@dataclass(frozen=True)
class _Read:
    item: Any
    error: Exception | None
    before: RandomState  # reading may shuffle or augment
    after: RandomState


class Replay:
    """Stands in for an iterator or a queue, and keeps what it gave until the step that read it is over.

    `cursor` is ordinary state, so whatever rewinds a step's variables rewinds the iterator.
    """

    def __init__(self, source: Any) -> None:
        self.source = source
        self._thread = threading.get_ident()
        self.cursor = {"position": 0, "reads": 0, "pass": -1}
        self.places: list[Place] = []
        self.users = 0
        self.is_trial = False
        self._reads: list[_Read] = []

    def __iter__(self) -> Self:
        return self

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.source, name)
        is_step = self._thread == threading.get_ident() or _torch.in_backward()
        if is_step and name in ("send" if isinstance(self.source, Iterator) else "get", "get_nowait"):
            return lambda *args, **kwargs: self._next(partial(found, *args, **kwargs))
        return found

    def __next__(self) -> Any:
        return self._next(partial(next, self.source))

    def _next(self, take: Callable[[], Any]) -> Any:
        cursor = self.cursor
        if self.is_trial and cursor["pass"] != frames.user_calls():
            # Every trial gets the items of the next real step, so that none is read before its time.
            cursor["position"], cursor["pass"] = 0, frames.user_calls()
        if cursor["position"] == len(self._reads):
            self._reads.append(self._read(take))
        elif not (read := self._reads[cursor["position"]]).before.advanced():
            read.after.restore()
        read = self._reads[cursor["position"]]
        cursor["position"] += 1
        cursor["reads"] += 1
        if not self.users:
            self.settle()
        if read.error is not None:
            raise read.error
        return trees.map_tensors(Tensor.clone, read.item) if self.is_trial else read.item

    def _read(self, take: Callable[[], Any]) -> _Read:
        generators, item, error = global_generators(torch.device("cpu")), None, None
        # A check that raised in here would end a generator for good.
        with _torch.unobserved() if self.is_trial else _torch.function_mode_lifted(_is_check):
            before = RandomState(generators)
            try:
                item = take()
            except Exception as raised:  # the end, or the loader's own error: the real step gets it too
                error = raised
            return _Read(item, error, before, RandomState(generators))

    def settle(self) -> None:
        """Forget what has been used. With nothing left to replay, the user's iterator is put back."""
        del self._reads[: self.cursor["position"]]
        self.cursor["position"] = 0
        while self.places and not self._reads:
            if (place := self.places.pop()).get() is self:
                place.put(self.source)


def _is_check(mode: Any) -> bool:
    return isinstance(mode, NormaliserCapture)


@contextmanager
def rewindable(
    places: Iterable[Place], known: dict[int, Replay] | None = None, *, trial: bool = False
) -> Iterator[None]:
    """Inside, each of these iterators can be rewound. After a `trial` or an error, it has lost no item.

    `known` keeps the stand-ins from one step to the next.
    """
    replays: dict[int, Replay] = {}
    known = {} if known is None else known
    for place in places:
        held = place.get()
        if isinstance(held, Replay):
            replays[id(held.source)] = held
        elif isinstance(held, SOURCES):
            replay = replays.setdefault(id(held), known.get(id(held)) or Replay(held))
            replay.places.append(place)
            place.put(replay)
    known.clear()
    known.update(replays)
    before = [(replay, replay.is_trial, dict(replay.cursor)) for replay in replays.values()]
    for replay, _, _ in before:
        replay.users += 1
        replay.is_trial |= trial
    kept = False
    try:
        yield
        kept = not trial
    finally:
        for replay, was_trial, cursor in before:
            replay.users, replay.is_trial = replay.users - 1, was_trial
            if not kept:
                replay.cursor.update(cursor)
            if not replay.users:
                replay.settle()
