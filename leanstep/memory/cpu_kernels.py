"""What CPU kernels allocate besides their results."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from leanstep.memory.calls import Call
from leanstep.memory.scratch import Scratch
from leanstep.memory.target import Target

ESTIMATES: dict[str, str] = {}
SHAPES: dict[str, Callable[[Call], Any]] = {}


def scratch_of(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    return []
