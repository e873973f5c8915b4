"""Run the same PyTorch training inside a memory budget."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from leanstep.errors import (
    DoesNotFitError,
    LeanstepError,
    RankError,
    StateError,
    UpdateInterruptedError,
    UsageError,
)
from leanstep.plans import Plan
from leanstep.report import Report

if TYPE_CHECKING:
    from leanstep.api import plan
    from leanstep.engine.step import StepResult
    from leanstep.loop.callbacks import EMA, Callback, TensorBoard
    from leanstep.loop.fit import FitResult
    from leanstep.loop.store import has_state
    from leanstep.trainer import LeanTrainer
    from leanstep.watcher import watch

__version__ = "0.1.0"
__all__ = [
    "EMA",
    "Callback",
    "DoesNotFitError",
    "FitResult",
    "LeanTrainer",
    "LeanstepError",
    "Plan",
    "RankError",
    "Report",
    "StateError",
    "StepResult",
    "TensorBoard",
    "UpdateInterruptedError",
    "UsageError",
    "has_state",
    "plan",
    "watch",
]

# These import torch, which `leanstep --help` must not wait for.
_LAZY = {
    "Callback": "leanstep.loop.callbacks",
    "EMA": "leanstep.loop.callbacks",
    "FitResult": "leanstep.loop.fit",
    "TensorBoard": "leanstep.loop.callbacks",
    "has_state": "leanstep.loop.store",
    "LeanTrainer": "leanstep.trainer",
    "StepResult": "leanstep.engine.step",
    "plan": "leanstep.api",
    "watch": "leanstep.watcher",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'leanstep' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
