"""The processes that train together. One alone is the plain case."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeVar

from leanstep.core.faults import Failure, attempted
from leanstep.runtime.hooks import Hooks
from leanstep.runtime.step import StepResult

T = TypeVar("T")


class Job(Protocol):
    """What the controller and the trainer ask of a job. The defaults are those of one process."""

    is_main: bool = True

    def gather(self, topic: str, value: T) -> list[T]:
        """Every rank's value. All must have come to the same topic."""
        return [value]

    def together(self, topic: str) -> AbstractContextManager[None]:
        """If the inside raises on one rank, it raises on all."""
        return nullcontext()

    def around_batch(self, batch: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def as_whole(self) -> AbstractContextManager[None]:
        """Inside, the model is a plain one that can be traced."""
        return nullcontext()

    def connect(self, hooks: Hooks) -> None:
        """Make a plan's collectives real."""
        return

    def attempt(
        self, run: Callable[[bool], StepResult], hooks: Hooks, *, rearranges: bool
    ) -> StepResult | Failure:
        """Call `run(rearranges)`. A failure that another plan may avoid is returned, on every rank."""
        return attempted(lambda: run(rearranges))

    def unseen_bytes(self) -> int:
        """What the job held through the latest step, besides weights and state."""
        return 0

    def has_sharded_weights(self) -> bool:
        return False

    def around_verification(self) -> AbstractContextManager[None]:
        return nullcontext()

    def share_of(self, batch: Any, loader: Any) -> Any:
        return batch

    def is_idle(self) -> bool:
        """The latest step ran on a borrowed row, which did not count."""
        return False

    def whole_model(self) -> AbstractContextManager[None]:
        return nullcontext()

    def release(self, *, after_error: bool) -> bool:
        """Undo whatever ties the model to other ranks. False if that would need ranks that may be gone."""
        return True


class SingleProcess(Job):
    pass
