"""Make a simulated script take the path it would take on the planned device."""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from leanstep.core.errors import UsageError
from leanstep.core.frames import Author, author_of
from leanstep.core.hardware import Hardware
from leanstep.targets.script.answers import answering_as
from leanstep.tracing.patching import Interception, intercepted

AS_ONE_PROCESS = (
    "leanstep watches one process: give the script the arguments for that after `--`, "
    "and leanstep --gpus N to plan for several cards."
)


class _OneRank(DistributedDataParallel):
    """What is left of the wrapper with nobody to exchange gradients with."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def no_sync(self) -> Any:
        return contextlib.nullcontext()

    def register_comm_hook(self, *args: Any, **kwargs: Any) -> None:
        return

    __getstate__: Any = torch.nn.Module.__getstate__
    __setstate__: Any = torch.nn.Module.__setstate__


def _join_alone(
    folder: str,
    real: Any,
    backend: Any = None,
    init_method: Any = None,
    timeout: Any = None,
    world_size: int = -1,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Start a group of one rank with no network, whatever backend and address the script names."""
    ranks = world_size if world_size > 0 else int(os.environ.get("WORLD_SIZE", "1"))
    if ranks > 1:
        raise UsageError(f"The script would wait for {ranks} ranks. {AS_ONE_PROCESS}")
    store = torch.distributed.FileStore(os.path.join(folder, "store"), 1)  # Windows has no HashStore
    real("gloo", store=store, rank=0, world_size=1)


@contextlib.contextmanager
def mocked_device(hardware: Hardware, seen: set[str], *, real_gpu: bool) -> Iterator[None]:
    """Answer as the planned device. `seen` collects the features that were asked for and left out."""

    def compile_nothing(model: Any = None, *args: Any, **kwargs: Any) -> Any:
        # bitsandbytes and others compile small functions of their own as they are imported.
        if isinstance(model, torch.nn.Module) or author_of(sys._getframe(1)) is Author.USER:
            seen.add("compile")
        return (lambda model: model) if model is None else model

    def loader(real: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        real(self, *args, **kwargs)
        self.pin_memory = False

    def scaler(real: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        real(self, "cpu", enabled=False)  # it holds two numbers, and nothing overflows here

    def load(real: Any, file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        return real(file, "cpu", *args, **kwargs)

    def one_replica(real: Any, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        seen.add("DataParallel")
        torch.nn.Module.__init__(self)
        self.module, self.device_ids = module, []

    def one_rank(real: Any, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        seen.add("DistributedDataParallel")
        torch.nn.Module.__init__(self)
        self.module, self.__class__ = module, _OneRank

    hooks: list[Interception] = [
        (DataLoader, "__init__", loader),
        (torch.amp.GradScaler, "__init__", scaler),
        (torch, "load", load),
        (torch.nn.DataParallel, "__init__", one_replica),
        (DistributedDataParallel, "__init__", one_rank),
    ]
    with contextlib.ExitStack() as stack:
        if torch.distributed.is_available():
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            hooks.append((torch.distributed, "init_process_group", functools.partial(_join_alone, folder)))
        stack.enter_context(patch.object(torch, "compile", compile_nothing))
        stack.enter_context(patch.object(torch.nn.Module, "compile", compile_nothing))
        if not real_gpu:
            stack.enter_context(answering_as(hardware))
        stack.enter_context(intercepted([] if real_gpu else hooks))
        yield
