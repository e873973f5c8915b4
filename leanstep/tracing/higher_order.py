"""Refuses operators that take functions, such as `torch.cond` and `flex_attention`.

torch compiles those functions to find the tensors that they close over. Under a dispatch mode it does not,
and then either fails or silently gives those tensors no gradient.
"""

import functools
import traceback
import types
from collections.abc import Sequence
from typing import Any

from leanstep import _torch
from leanstep.core.errors import LeanstepError, UsageError


def check_call(operator: Any, args: Sequence[Any], cause: BaseException | None = None) -> None:
    if not any(isinstance(arg, types.FunctionType | types.MethodType | functools.partial) for arg in args):
        return
    name = operator.name()
    instead = "scaled_dot_product_attention with a mask" if "attention" in name else "Python's `if` or `for`"
    raise UsageError(
        f"The step calls torch's {name}, which leanstep cannot follow: while a step is observed, torch "
        f"loses the gradients of tensors that its functions use. Write it with {instead}."
    ) from cause


def check_failure(error: BaseException) -> None:
    """Explain a failure inside such an operator, which often comes before the mode sees it."""
    if isinstance(error, Exception) and not isinstance(error, LeanstepError):
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code is _torch.HIGHER_ORDER_CALL:
                check_call(frame.f_locals["self"], frame.f_locals["args"], error)
