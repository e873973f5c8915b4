"""The errors that leanstep raises on purpose."""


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
