"""Tells failures apart: those that a step can recover from, the user's, and leanstep's own bugs."""

import dis
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from types import CodeType, TracebackType
from typing import TypeVar

import torch

from leanstep.core.errors import LeanstepError
from leanstep.core.frames import OWN_PACKAGE, Author, author_of, frame_package
from leanstep.core.reasons import Code
from leanstep.core.resources import Resource

T = TypeVar("T")
logger = logging.getLogger("leanstep")
STRICT_VARIABLE = "LEANSTEP_STRICT"
_ALLOCATION_FAILURES = (
    "out of memory",
    "can't allocate memory",
    "_status_alloc_failed",  # cuBLAS, cuDNN, cuSPARSE and cuSOLVER
    "allocation_failed",  # cuDNN 9
    "cufft_alloc_failed",
    "out_of_device_memory",  # XPU
    "invalid buffer size",  # MPS, for one tensor larger than Metal allows
    # What cuBLAS and cuDNN say when they have no room for a handle or a workspace.
    "cublas_status_not_initialized",
    "cudnn_status_not_initialized",
    "unable to find an engine to execute this computation",
    "unable to find a valid cudnn algorithm",
)


class PlanViolation(LeanstepError):
    """This batch breaks an assumption under which a strategy is exact. No weight has changed.

    `strategy` is its name, or the resource that it claims.
    """

    def __init__(self, strategy: str | Resource, reason: str, code: Code = Code.OTHER) -> None:
        super().__init__(reason)
        self.strategy, self.code = strategy, code


@dataclass(frozen=True)
class Failure:
    """Why a plan could not be used. It holds words only: an exception would keep the step's tensors alive."""

    strategy: str | Resource = ""  # the one at fault; empty if memory ran out
    reason: str = ""
    blocks: tuple[str, ...] = ()  # if given, only these are to blame
    code: Code = Code.OTHER


def attempted(run: Callable[[], T]) -> T | Failure:
    """Return the result, or the failure if it is one that another plan may avoid."""
    try:
        return run()
    except PlanViolation as violation:
        return Failure(violation.strategy, str(violation), code=violation.code)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        logger.debug("Memory ran out: %s", first_sentence(error))
        return Failure()


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(s in str(error).lower() for s in _ALLOCATION_FAILURES)


def is_internal(error: BaseException) -> bool:
    """Whether the error is a slip in leanstep's own code, and not the model's or a kernel's answer."""
    if isinstance(error, LeanstepError | RuntimeError | MemoryError):
        return False
    entry, innermost = error.__traceback__, None
    while entry is not None:
        if frame_package(entry.tb_frame) not in ("torch", "contextlib", "functools"):
            innermost = entry
        entry = entry.tb_next
    if innermost is None or frame_package(innermost.tb_frame) != OWN_PACKAGE:
        return False
    if isinstance(error, AssertionError):  # torch's own are how it refuses some arguments
        return innermost.tb_next is None
    # Passing a call on as f(*args), or raising as the real kernel would, is no slip.
    return _opcode(innermost) not in ("CALL_FUNCTION_EX", "RAISE_VARARGS")


def raising_code(error: BaseException) -> list[CodeType]:
    """The user's function that an error came from, then those of the user's that led to it.

    Memory can run out anywhere, so that counts only if it came from a `raise` statement.
    """
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    if entries and is_out_of_memory(error) and _opcode(entries[-1]) != "RAISE_VARARGS":
        return []
    users = takewhile(lambda entry: author_of(entry.tb_frame) is Author.USER, reversed(entries))
    return [entry.tb_frame.f_code for entry in users]


def _opcode(entry: TracebackType) -> str:
    return dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]]


def tolerate(error: Exception, doing: str) -> str:
    """Log an error that leanstep will work round, and return its first sentence.

    leanstep's own bugs are named as such, and raised again if LEANSTEP_STRICT is set.
    """
    logger.debug("%s failed", doing, exc_info=error)
    if not is_internal(error):
        return first_sentence(error)
    if os.environ.get(STRICT_VARIABLE):
        raise error
    text = f"a bug in leanstep ({type(error).__name__}: {first_sentence(error)[:-1]})"
    logger.warning("leanstep: %s met %s. The debug log (-v) has the traceback.", doing, text)
    return f"{text}."


def first_sentence(error: BaseException) -> str:
    text = " ".join(str(error).split()).partition(". ")[0].rstrip(".")
    return f"{text[:200] or type(error).__name__}."
