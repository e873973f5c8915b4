"""The debug log that `-v` shows."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("leanstep")


@contextmanager
def debug_log() -> Iterator[None]:
    """Send leanstep's whole log to standard error, and to none of the handlers that a script sets up."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("leanstep [%(relativeCreated)6d ms] %(message)s"))
    level, handlers, propagates = logger.level, logger.handlers, logger.propagate
    logger.setLevel(logging.DEBUG)
    logger.handlers, logger.propagate = [handler], False
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.handlers, logger.propagate = handlers, propagates
