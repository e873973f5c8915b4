"""Run the same PyTorch training inside a memory budget."""

import random
from importlib import import_module
from typing import TYPE_CHECKING, Any

from leanstep.core.errors import LeanstepError, RankError, StateError, UpdateInterruptedError, UsageError
from leanstep.core.plans import Plan
from leanstep.reporting.report import DoesNotFitError, Report

if TYPE_CHECKING:
    from leanstep.api import plan
    from leanstep.attachment import attach
    from leanstep.fit.callbacks import EMA, Callback, TensorBoard
    from leanstep.fit.fit import FitResult
    from leanstep.fit.store import has_state
    from leanstep.runtime.step import StepResult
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
    "attach",
    "has_state",
    "plan",
    "watch",
]

# These import torch, which `leanstep --help` must not wait for.
_LAZY = {
    "attach": "leanstep.attachment",
    "Callback": "leanstep.fit.callbacks",
    "EMA": "leanstep.fit.callbacks",
    "FitResult": "leanstep.fit.fit",
    "TensorBoard": "leanstep.fit.callbacks",
    "has_state": "leanstep.fit.store",
    "LeanTrainer": "leanstep.trainer",
    "StepResult": "leanstep.runtime.step",
    "plan": "leanstep.api",
    "watch": "leanstep.watcher",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'leanstep' has no attribute {name!r}")
    state = random.getstate()  # the script may have set its seed by now, and importing rich draws
    try:
        return getattr(import_module(_LAZY[name]), name)
    finally:
        random.setstate(state)
