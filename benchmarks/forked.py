"""Run measurements side by side, each in a fresh process, paying for the imports once.

The allocator's history changes its figures, so a measurement needs a process of its own. The parent
must not have started CUDA, and this module must be imported before torch.
"""

import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any

# Otherwise torch.cuda.is_available(), which imports may call, leaves CUDA unusable after a fork.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")


@dataclass
class Job:
    label: dict[str, Any]  # copied into the row
    function: Callable[..., dict[str, Any]]
    args: tuple[Any, ...] = ()
    gib: float = 0.0  # of device memory, its context included
    seconds: float = 90.0
    environment: dict[str, str] = field(default_factory=dict)


def _work(job: Job, pipe: Connection) -> None:
    os.environ.update(job.environment)
    try:
        row = job.function(*job.args)
    except Exception as error:
        row = {"error": f"{type(error).__name__}: {error}"[:300], "traceback": traceback.format_exc(-6)}
    pipe.send(row)
    sys.stdout.flush()
    os._exit(0)


def run_forked(
    jobs: Iterable[Job], *, processes: int = 1, gib: float = 72.0, seconds: float = float("inf")
) -> Iterator[dict[str, Any]]:
    """Yield one row for each job as it ends. A job that fails or runs out of time gets an "error"."""
    context = multiprocessing.get_context("fork")
    waiting, end = list(jobs), time.monotonic() + seconds
    running: dict[Any, tuple[Job, Any, float]] = {}
    while waiting or running:
        for job in list(waiting):
            has_room = not running or job.gib + sum(other.gib for other, _, _ in running.values()) <= gib
            if time.monotonic() > end:
                waiting.remove(job)
                yield job.label | {"error": "not started in time"}
            elif len(running) < processes and has_room:
                waiting.remove(job)
                sys.stdout.flush()
                reader, writer = context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(job, writer))
                process.start()
                writer.close()
                running[reader] = (job, process, min(end, time.monotonic() + job.seconds))
        ready = wait(list(running), timeout=0.2)
        for reader, (job, process, deadline) in list(running.items()):
            if reader in ready or time.monotonic() > deadline:
                try:
                    row = reader.recv() if reader in ready else {"error": "ran out of time"}
                except EOFError:
                    row = {"error": "the process died"}
                process.kill()
                process.join()
                reader.close()
                del running[reader]
                yield job.label | row
