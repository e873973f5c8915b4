"""Run a script as `python` would, until it has made two updates."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from leanstep.core.errors import UsageError
from leanstep.targets.request import Request
from leanstep.targets.script.checkpoints import Checkpoints
from leanstep.targets.script.context import ScriptContext
from leanstep.targets.script.observer import LoopProfile, ScriptObserver, Stop
from leanstep.targets.script.processes import in_one_process
from leanstep.targets.user_code import as_main, failed_line

Deadline = Callable[[float | None], None]  # how long the next sign of progress may take


def run_script(
    request: Request, context: ScriptContext, deadline: Deadline, reachable: AbstractContextManager[None]
) -> LoopProfile:
    script = as_main(request.target.path, request.target.name, request.script_args)
    observer = ScriptObserver(context, on_backward=lambda: deadline(request.timeout))
    ending = "ended"
    deadline(request.timeout)
    with in_one_process(request.target.name), Checkpoints().protected(), reachable, observer.watching():
        try:
            script()
        except Stop:
            pass
        except SystemExit as error:
            line = failed_line(error)
            ending = f"exited ({error.code!r}){' at' + line + chr(10) if line else ''}"
        except Exception:
            if not observer.done:  # otherwise it only failed to clean up after being stopped
                raise
        observer.finish()
    deadline(None)
    if not observer.done:
        raise _ended_early(request, observer.loop_profile, ending)
    return observer.loop_profile


def _ended_early(request: Request, loop_profile: LoopProfile, ending: str) -> UsageError:
    start = f"{request.target.name} {ending}" + ("" if ending.endswith("\n") else " ")
    if not loop_profile.backward_passes:
        return UsageError(
            f"{start}before it called backward(), so there is no training to plan. Give the arguments that "
            f"make it train after `--`. For a model alone, write {request.target.name}:ClassName."
        )
    if not loop_profile.passes_per_update:
        return UsageError(f"{start}with no update after backward(). Check that it calls optimizer.step().")
    return UsageError(
        f"{start}after one update. leanstep needs two, since optimizer state appears in the first. "
        "Give it more batches, and leave out any dry-run option."
    )
