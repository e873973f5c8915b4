"""The errors that leanstep raises on purpose."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from leanstep.report import Report


class LeanstepError(Exception):
    """The base of every error whose message is written for the user."""


class UsageError(LeanstepError, ValueError):
    """Bad input. The message names the cause and the way out."""


class TraceError(LeanstepError):
    """The step cannot run on tensors without data."""


class TraceTooLongError(UsageError):
    """The step runs more operators than the stated limit."""


class StateError(LeanstepError):
    """Training state could not be saved or loaded. The last good state is untouched."""


class UpdateInterruptedError(LeanstepError):
    """An update stopped after it had changed some weights, so the step cannot be retried."""


class RankError(LeanstepError):
    """Another rank of the job failed, left or went another way, so every rank stops."""


class DoesNotFitError(LeanstepError):
    """No plan fits the budget. `report` says what holds the memory, unless no step could be measured."""

    def __init__(self, message: str, report: "Report | None") -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.report)
