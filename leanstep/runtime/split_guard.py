"""Checks on each step that what made a split exact still holds."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from leanstep import _torch
from leanstep.core.faults import PlanViolation
from leanstep.core.frames import Line, where
from leanstep.core.resources import Resource
from leanstep.runtime.bytecode import is_users
from leanstep.runtime.code_path import CodePath, KnownPaths
from leanstep.runtime.generators import RandomState, outside_torch
from leanstep.runtime.normalisers import NormaliserCapture
from leanstep.runtime.passes import Passes
from leanstep.runtime.python_state import Change, Follower, PythonState
from leanstep.runtime.splitting import Split


class SplitGuard:
    """The micro-batches of a step must run known code, and leave Python's state as one pass would.

    A plan's first step is the one that was traced, so its calls become the known ones.
    """

    def __init__(self, split: Split, *, compiles: bool) -> None:
        self.split, self.known = split, KnownPaths()
        self._compiles, self._has_run = compiles, False
        self._follower: Follower | None = None
        self._state: PythonState | None = None
        self._tensors: list[Tensor] = []
        self._versions: list[int] = []
        self._buffers: list[Tensor] = []
        self._buffer_versions: list[int] = []
        self._has_passed = self._is_settled = False  # the latest step, and nothing has changed since
        self._random = RandomState([])
        self._graphs, self._has_functions, self._has_set = 0, False, False
        self._numbers: dict[int, list[tuple[Line, float]]] = {}  # by the number of rows

    def skip(self) -> None:
        """A step has run whole. The next may not be the one that was traced."""
        self._has_run = True

    def begin(self, passes: Passes) -> None:
        self._follower = self._follower or Follower(passes.reach)
        moved = self._take_state() or list(map(_torch.version, self._buffers)) != self._buffer_versions
        reach = self._follower.reach
        # Code that sets attributes may do so for the length of one call.
        self._is_settled = self._has_passed and not (moved or reach.sets_attributes)
        self._has_passed = False
        self._buffers = list(reach.tensors)
        self._buffer_versions = list(map(_torch.version, self._buffers))
        if _torch.has_backward_hooks(reach.modules, passes.hooks.parameters):
            raise _violation("a gradient hook would see each micro-batch on its own")
        self._tensors = [*reach.tensors, *(reach.weights if reach.has_weights else ())]
        self._versions = list(map(_torch.version, self._tensors))
        self._random = RandomState(outside_torch(reach.generators))
        self._graphs = _torch.compiled_graphs() if self._compiles else 0
        self._numbers, self._has_functions = {}, reach.has_functions

    def _take_state(self) -> bool:
        """Returns whether it differs from the one before."""
        assert self._follower is not None
        moved = self._follower.catch_up()
        self._state = self._follower.state()
        return moved

    def path(self, index: int, micro_batch: Any) -> CodePath | None:
        """What follows this micro-batch. One stands for all, unless values of the batch reach Python."""
        split, learns = self.split, not self._has_run
        if index > learns and not split.reads_values:  # the second may find caches that the first has filled
            return None
        path = CodePath(
            self.known, micro_batch, split.rows(micro_batch), learns=learns, probed=bool(split.doubt)
        )
        path.is_settled = self._is_settled and not (split.reads_values or split.doubt)
        return path

    def after_forward(
        self, index: int, path: CodePath | None, loss: Tensor, rows: int, *, last: bool
    ) -> None:
        if path is not None:
            path.end(loss)
            if self._has_functions and not last:
                _follow_backward(loss, path)
            if self.split.reads_values:
                self._compare_numbers(path, rows)
            if not index and (changes := self._changes()):
                for change in changes:
                    path.require(("sets", change.name), (None, 0))
                self._take_state()
                self._has_set = True
        if last:
            self._end()

    def _compare_numbers(self, path: CodePath, rows: int) -> None:
        counts = {line for line, _ in self.split.read_counts}
        numbers = [(line, number) for line, number in path.numbers if line not in counts]
        for (line, first), (other, second) in zip(
            self._numbers.setdefault(rows, numbers), numbers, strict=False
        ):
            if line == other and first != second and self.split.axes:
                raise _violation(f"a number {where(line)} differs from one micro-batch to the next")

    def _end(self) -> None:
        """After the last forward pass, and so before any weight can change."""
        for change in self._changes():
            if change.name not in self.split.rebinds or not isinstance(change.after, Tensor):
                raise _violation(f"{change.name} changes in each forward pass")
        if list(map(_torch.version, self._tensors)) != self._versions:
            raise _violation("the forward pass changes a buffer or a weight")
        if self._random.advanced():
            raise _violation("the step draws from Python's or NumPy's generator")
        if self._has_run and self._compiles and _torch.compiled_graphs() != self._graphs:
            raise _violation("compiled code takes a path that has not been traced")
        self._has_run, self._has_passed, self._has_set = True, not self._has_set, False

    def _changes(self) -> list[Change]:
        assert self._state is not None
        reach = self._state.reach
        return [c for c in self._state.changes() if not (self.split.logs and reach.is_log(c.home))]


def as_one_call(forward: Callable[..., Any]) -> Callable[..., Any]:
    """For a block with no code of the user's, whose path follows from its arguments and its state."""

    def run(*args: Any, **kwargs: Any) -> Any:
        mode = next((m for m in _torch.function_modes() if isinstance(m, NormaliserCapture)), None)
        if mode is None or (path := mode.path) is None:
            return forward(*args, **kwargs)
        mode.path = None if path.is_settled else path
        try:
            return path.run_block(partial(forward, *args, **kwargs), args, kwargs)
        finally:
            mode.path = path

    return run


def _follow_backward(loss: Tensor, path: CodePath) -> None:
    """The backward pass of a function of the user's own is part of the path."""
    mode = NormaliserCapture((), path=path)

    def enter(_: Any) -> None:
        mode.__enter__()

    for node, kind in _torch.custom_nodes(loss):
        if is_users(kind.__module__):
            node.register_prehook(enter)
            node.register_hook(lambda *_: mode.__exit__(None, None, None))


def _violation(reason: str) -> PlanViolation:
    return PlanViolation(Resource.BATCH, reason)
