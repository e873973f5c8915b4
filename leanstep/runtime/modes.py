"""The base of the function modes that look at the user's own calls into torch."""

from torch.overrides import TorchFunctionMode


class CallMode(TorchFunctionMode):
    """It sees a call before any mode that would put the call off, whichever was entered first."""


class Watcher(TorchFunctionMode):
    """It only looks out for a few calls, none of which compiled code makes. So compiled blocks leave it."""
