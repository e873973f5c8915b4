"""A plain pass that leaves no mark, which is how an analysis sees the user's code."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from leanstep.core.trace import Trace
from leanstep.runtime.hooks import Hooks
from leanstep.runtime.passes import Passes
from leanstep.runtime.workload import Workload


@dataclass(frozen=True)
class DryRun:
    """Nothing that `passes` does to `batch` or the model outlasts the context that gave them."""

    workload: Workload
    hooks: Hooks
    passes: Passes
    batch: Any
    trace: Callable[[], Trace]


DryRuns = Callable[[Any], AbstractContextManager[DryRun]]  # opens one for a batch
