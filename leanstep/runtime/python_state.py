"""What the containers, variables and arrays within reach hold at one moment, and the way back to it."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import compress, count, islice, repeat
from operator import and_, eq, is_, not_
from typing import Any

import numpy
from torch import Tensor

from leanstep.runtime.holders import ABSENT, put_item
from leanstep.runtime.iterators import Replay
from leanstep.runtime.reach import ATOMS, Reach, child_name, last_name
from leanstep.units import MIB

# What is copied on each step, and what is copied before a trial. Anything larger is taken for data,
# unless some code sets its items.
_ARRAY_BYTES, _ARRAY_BYTES_IN_A_TRIAL = MIB // 4, 32 * MIB
_MOST_ITEMS_IN_A_TRIAL = 250_000
_MOST_GROWTH = 4096  # items, before a container that keeps growing is looked at afresh


@dataclass(frozen=True)
class Change:
    """One entry that was rebound, added or removed. A value that is missing is ABSENT."""

    name: str
    home: Any  # the container, holder or array
    before: Any
    after: Any


class PythonState:
    """Shallow copies of all that a `Reach` has found. Tensors are held by reference."""

    def __init__(self, reach: Reach, *, trial: bool = False, also: Collection[str] = ()) -> None:
        """A `trial` affords larger copies. What is named in `also` is copied whatever its size."""
        self.reach, also = reach, {*also, *reach.stored()} if reach.arrays or reach.large else ()
        self._dicts = list(map(dict.copy, reach.dicts))
        self._held = [holder.copy() for holder in reach.holders]
        self._sequences = list(map(list, reach.sequences))
        self._others = {id(c): (c, _copied(c)) for c in filter(None, reach.empty)}
        self._lengths = [(container, len(container)) for container in reach.large]
        for container, length in self._lengths:
            if (trial and length <= _MOST_ITEMS_IN_A_TRIAL) or last_name(reach.labels[id(container)]) in also:
                self._others[id(container)] = container, _copied(container)
        self._arrays: list[tuple[str, Any, Any]] = []
        room = _ARRAY_BYTES_IN_A_TRIAL if trial else _ARRAY_BYTES
        for name, array in sorted(reach.arrays.items(), key=lambda item: item[1].nbytes):
            if (room := room - array.nbytes) >= 0 or name in also or last_name(name) in also:
                self._arrays.append((name, array, numpy.array(array)))

    def size(self) -> int:
        others = (copy for _, copy in self._others.values())
        return sum(map(len, self._dicts)) + sum(map(len, self._sequences)) + sum(map(len, others))

    def _suspects(self) -> Iterator[tuple[Any, Any, Any]]:
        """Each home that no longer holds the very same objects, with a copy from then and one from now."""
        reach = self.reach
        for index in _differing(reach.dicts, self._dicts, dict.values):
            yield reach.dicts[index], self._dicts[index], dict.copy(reach.dicts[index])
        held = [holder.copy() for holder in reach.holders]
        for index in _differing(held, self._held, dict.values):
            yield reach.holders[index], self._held[index], held[index]
        for index in _differing(reach.sequences, self._sequences, iter):
            yield reach.sequences[index], self._sequences[index], list(reach.sequences[index])
        for container in list(filter(None, reach.empty)):
            if id(container) not in self._others:
                yield container, type(now := _copied(container))(), now
        for container, before in self._others.values():
            if _differing([container], [before], dict.values if isinstance(before, dict) else iter):
                yield container, before, _copied(container)

    def changes(self) -> list[Change]:
        found, labels = [], self.reach.labels
        for home, before, now in self._suspects():
            before, now = (v if isinstance(v, dict) else dict(enumerate(v)) for v in (before, now))
            for key in dict.fromkeys((*before, *now)):
                old, new = before.get(key, ABSENT), now.get(key, ABSENT)
                if not _is_same(old, new):
                    label = labels[id(home)]
                    name = child_name(label, key) if label.endswith(".") or not label else label
                    found.append(Change(name, home, old, new))
        found += [Change(labels[id(c)], c, n, len(c)) for c, n in self._lengths if len(c) != n]
        for name, array, before in self._arrays:
            if numpy.asarray(array).tobytes() != before.tobytes():
                found.append(Change(name, array, before, array))
        return found

    def restore(self, but: Collection[str] = ()) -> None:
        """Put everything back, `but` for the variables, attributes and containers of these names."""
        for home, before, now in list(self._suspects()):
            label = self.reach.labels[id(home)] if but else ""
            if last_name(label) in but:
                continue
            if but and isinstance(before, dict):
                kept = (key for key, value in now.items() if key in but and not isinstance(value, Tensor))
                before = before | {key: now[key] for key in kept}
            _refill(home, before, now)
        for container, length in self._lengths:
            while len(container) > length and not isinstance(container, set):
                container.popitem() if isinstance(container, dict) else container.pop()
        for _, array, before in self._arrays:
            if array.shape == before.shape and numpy.asarray(array).tobytes() != before.tobytes():
                array[...] = before

    def can_restore(self) -> bool:
        """False if items have been taken from a container that was too large to copy."""
        return all(len(c) >= length or id(c) in self._others for c, length in self._lengths)


class Follower:
    """Takes the state of the same code again and again, and looks for it afresh only when it has moved."""

    def __init__(
        self, find: Callable[[], Reach], also: Collection[str] = (), *, thorough: bool = False
    ) -> None:
        """If `thorough`, each state copies as much as a trial's."""
        self._find, self._also, self._thorough = find, also, thorough
        self.reach = find()
        self._last: PythonState | None = None
        self._size: int | None = None
        self._is_current = False  # the latest state has just been found to hold

    def refresh(self) -> None:
        self.reach, self._last, self._size = self._find(), None, None

    def catch_up(self) -> bool:
        """Look afresh if anything but plain values has changed. Returns whether anything at all has."""
        changes = [] if self._last is None else self._last.changes()
        if any(map(_leads_elsewhere, changes)):
            self.refresh()
        self._is_current = self._last is not None and not changes
        return not self._is_current

    def state(self, *, remember: bool = True) -> PythonState:
        """What is `remember`ed for `catch_up` keeps replaced tensors alive until then."""
        is_current, self._is_current = self._is_current, False
        if is_current and self._last is not None and not self.reach.iterators:  # which get stand-ins
            return self._last
        state = PythonState(self.reach, trial=self._thorough, also=self._also)
        size = state.size()
        self._size = size if self._size is None else self._size
        if size > self._size + _MOST_GROWTH:
            self.refresh()
            return self.state(remember=remember)
        self._last = state if remember else None
        return state


def _leads_elsewhere(change: Change) -> bool:
    if change.after is change.home or (
        type(change.before) is Replay and change.before.source is change.after
    ):
        return False
    return any(type(value) not in ATOMS and value is not ABSENT for value in (change.before, change.after))


def _differing(now: list[Any], before: list[Any], values: Callable[[Any], Iterable[Any]]) -> list[int]:
    """The places at which two lists of containers differ. It runs on each step, so it has no Python loop."""
    alike = map(all, map(map, repeat(is_), map(values, now), map(values, before)))
    equally_long = map(eq, map(len, now), map(len, before))
    return list(compress(count(), map(not_, map(and_, equally_long, alike))))


def _copied(container: Any) -> Any:
    return dict.copy(container) if isinstance(container, dict) else list(container)


def _is_same(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if type(first) is tuple:
        return len(first) == len(second) and all(map(_is_same, first, second))
    return type(first) in ATOMS and bool(first == second)


def _refill(home: Any, before: Any, now: Any) -> None:
    if isinstance(before, list):
        home.clear()
        (home.update if isinstance(home, set) else home.extend)(before)
    elif not isinstance(home, dict):
        for key in dict.fromkeys((*before, *now)):
            if before.get(key, ABSENT) is not now.get(key, ABSENT):
                home.put(key, before.get(key, ABSENT))
    else:
        # Entries stay in place as far as the order allows: another thread may be reading the model.
        kept = next((n for n, (a, b) in enumerate(zip(before, now, strict=False)) if a is not b), len(before))
        for key in islice(now, kept, None):
            put_item(home, key, ABSENT)
        for key, value in before.items():
            put_item(home, key, value)
