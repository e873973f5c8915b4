"""Where a analysis runs the user's step."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from leanstep.runtime.step import Step


@dataclass(frozen=True)
class DryRun:
    """A plain step and its batch. Nothing that they do outlasts the context that gave them."""

    step: Step
    batch: Any


World = Callable[[Any], AbstractContextManager[DryRun]]
