"""A trainer that is in no job. `Member` overrides what differs when it is."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from leanstep.control.controller import Runner
from leanstep.distributed import state
from leanstep.runtime.step import StepResult


class Solo:
    is_main = True

    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def run(self, batch: Any, *, train: bool = True) -> StepResult:
        return self.runner.run(batch, train=train)

    def share_of(self, batch: Any, loader: Any) -> Any:
        return batch

    @property
    def is_idle(self) -> bool:
        """The latest step ran on a borrowed row."""
        return False

    def rows_in_step(self, own: int) -> int:
        return own

    def any_rank(self, flag: bool) -> bool:
        return flag

    def as_planned(self) -> AbstractContextManager[None]:
        """Inside, the model can be traced."""
        return nullcontext()

    def whole_model(self) -> AbstractContextManager[None]:
        return nullcontext()

    def save(self, directory: Path, stateful: state.Stateful, extra: Mapping[str, Any]) -> None:
        state.save(directory, stateful, extra, None)

    def load(self, directory: Path, stateful: state.Stateful) -> dict[str, Any]:
        return state.load(directory, stateful, None)

    @property
    def is_sharded(self) -> bool:
        return False

    def release(self) -> None:
        """Undo whatever ties the model and the optimizer to other ranks."""
