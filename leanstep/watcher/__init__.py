"""Account for the memory of any loop, with no trainer."""

from leanstep.watcher.watching import watch

__all__ = ["watch"]
