"""Run a script to its end in this process, so that its input, output, signals and exit code are its own."""

import os
import sys
import traceback
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from leanstep.cli.arguments import checked_sizes
from leanstep.cli.commands import check_destination, present, say
from leanstep.core.errors import UsageError
from leanstep.core.imports import once_imported
from leanstep.targets.user_code import as_main


def run(options: Namespace) -> int:
    """Returns the script's exit code."""
    budget, path = checked_sizes(options), Path(options.script)
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Give the script that you would give to python.")
    check_destination(options.html, path)
    found: list[Any] = []

    def follow(_: Any, stack: ExitStack) -> None:
        from leanstep.attachment.plans import Settings
        from leanstep.integrations.unedited import Unedited

        settings = Settings(budget, options.mixed_precision, host_memory=options.host_memory)
        found.append(Unedited(settings, say))
        stack.enter_context(found[0].following())

    script, process = as_main(path, options.script, options.script_args), os.getpid()
    try:
        with once_imported("torch", follow):  # the script may set torch's variables first
            script()
        code = 0
    except SystemExit as error:
        code = _code_of(error)
    except Exception as error:
        return _failed(error, path)
    if os.getpid() == process:
        _conclude(found[0] if found else None, options)
    return code


def _code_of(error: SystemExit) -> int:
    if error.code is None or isinstance(error.code, int):
        return error.code or 0
    print(error.code, file=sys.stderr)
    return 1


def _failed(error: BaseException, path: Path) -> int:
    """End as Python does, with the traceback from the script on."""
    stack = error.__traceback__
    while stack is not None and stack.tb_frame.f_code.co_filename != str(path.absolute()):
        stack = stack.tb_next
    sys.excepthook(type(error), error.with_traceback(stack), stack)
    return 1


def _conclude(training: Any, options: Namespace) -> None:
    if training is not None and training.has_refused:
        return
    if training is None or training.loop is None:
        reason = "it did not import torch" if training is None else training.reason
        say(f"{options.script} ran as it is, because {reason}.")
        return
    try:
        present(training.loop.report(), options.html, as_json=False)
    except Exception:  # the training is done, and the exit code is the script's
        say(f"the report could not be made.\n{traceback.format_exc()}")
