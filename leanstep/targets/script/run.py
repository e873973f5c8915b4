"""Run a script as `python` would, until it has made two updates."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.machinery import SourceFileLoader
from types import ModuleType

from leanstep.core.errors import UsageError
from leanstep.targets.request import Request
from leanstep.targets.script.checkpoints import Checkpoints
from leanstep.targets.script.context import ScriptContext
from leanstep.targets.script.observer import LoopProfile, ScriptObserver, Stop
from leanstep.targets.script.processes import in_one_process
from leanstep.targets.user_code import failed_line, read_source

Deadline = Callable[[float | None], None]  # how long the next sign of progress may take


def run_script(
    request: Request, context: ScriptContext, deadline: Deadline, reachable: AbstractContextManager[None]
) -> LoopProfile:
    path = request.target.path.absolute()
    code = compile(read_source(path), str(path), "exec", dont_inherit=True)
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__, main.__loader__ = str(path), SourceFileLoader("__main__", str(path))
    sys.argv = [request.target.name, *request.script_args]
    sys.path.insert(0, str(path.resolve().parent))
    observer = ScriptObserver(context, on_backward=lambda: deadline(request.timeout))
    ending = "ended"
    deadline(request.timeout)
    with in_one_process(request.target.name), Checkpoints().protected(), reachable, observer.watching():
        try:
            exec(code, vars(main))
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
