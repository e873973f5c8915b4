"""Where the user's code branches on a tensor, a graph goes the way that the latest real pass went.

The tensor is kept, and read after the replay. If it would have gone the other way, the step is run again.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from leanstep.core.frames import Line, caller_line, where
from leanstep.runtime.modes import CallMode, Watcher
from leanstep.runtime.normalisers import DECISIONS
from leanstep.strategies.graphs.calls import Decisions, Unrepeatable

_CONSTRUCTORS = {torch.tensor, torch.as_tensor}


class Observed(Watcher, CallMode):
    """Notes the way that a real pass goes at each line."""

    def __init__(self) -> None:
        super().__init__()
        self._ways: dict[Line, set[Any]] = defaultdict(set)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs) if kwargs else func(*args)
        if func in DECISIONS and isinstance(result, bool):
            self._ways[caller_line()].add(result)
        return result

    def decisions(self) -> Decisions | None:
        """None if it went both ways somewhere."""
        is_steady = all(len(ways) == 1 for ways in self._ways.values())
        return {line: min(ways) for line, ways in self._ways.items()} if is_steady else None


class Assumed(Watcher, CallMode):
    """Keeps a capture from waiting for the device."""

    def __init__(self, decisions: Decisions) -> None:
        super().__init__()
        self._decisions = decisions
        self.checks: list[tuple[Tensor, bool]] = []  # each tensor, and the truth that was assumed of it

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _CONSTRUCTORS and len(args) == 1 and isinstance(args[0], int | float):
            return torch.full((), args[0], **kwargs)  # a kernel, in place of a copy from the host
        if func not in DECISIONS or (line := caller_line())[0] is None:
            return func(*args, **kwargs)
        if line not in self._decisions:
            raise Unrepeatable(f"Python reads a tensor's value {where(line)}")
        truth = args[0]
        if len(args) > 1:
            compare = torch.eq if func.__name__ == "equal" else torch.isclose
            truth = compare(*args, **kwargs).all() & (args[0].shape == args[1].shape)
        self.checks.append((truth.detach().reshape(()) != 0, self._decisions[line]))
        return self._decisions[line]
