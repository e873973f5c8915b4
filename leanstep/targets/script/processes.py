"""The processes that a watched script starts. They cannot be watched, so they must not train or save."""

import functools
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from leanstep.core.errors import UsageError
from leanstep.targets.script.checkpoints import Checkpoints
from leanstep.targets.script.mock_cuda import AS_ONE_PROCESS
from leanstep.tracing.patching import intercepted


@contextmanager
def in_one_process(script: str) -> Iterator[None]:
    """Run a lone rank in place. Any other process keeps its checkpoints, and ends at its first backward."""
    with ExitStack() as stack:
        sign = Path(stack.enter_context(tempfile.TemporaryDirectory()), "trained")
        stack.enter_context(intercepted([(BaseProcess, "start", functools.partial(_start, sign))]))
        stack.enter_context(
            intercepted((torch.multiprocessing, n, _spawn) for n in ("spawn", "start_processes"))
        )
        try:
            yield
        finally:
            if sign.exists():  # whatever else went wrong followed from this
                raise UsageError(f"{script} trains in another process. {AS_ONE_PROCESS}") from None


def _spawn(
    real: Any, fn: Any, args: Any = (), nprocs: int = 1, join: bool = True, *more: Any, **options: Any
) -> Any:
    if nprocs > 1:
        raise UsageError(f"The script starts {nprocs} ranks. {AS_ONE_PROCESS}")
    if nprocs < 1 or not join:
        return real(fn, args, nprocs, join, *more, **options)
    fn(0, *args)
    return None


def _start(sign: Path, real: Any, process: Any) -> None:
    process.run = functools.partial(_run_guarded, process, sign)
    real(process)


def _run_guarded(process: BaseProcess, sign: Path) -> None:
    def backward(*args: Any, **kwargs: Any) -> None:
        sign.touch()
        os._exit(1)

    with ExitStack() as stack:
        stack.enter_context(patch.object(torch.autograd, "backward", backward))
        if not Checkpoints.are_protected():  # a forked process has inherited the guards
            stack.enter_context(Checkpoints().protected())
            stack.enter_context(intercepted([(BaseProcess, "start", functools.partial(_start, sign))]))
        type(process).run(process)
