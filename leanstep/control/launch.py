"""Finds out whether this process is one rank of a job, and joins it."""

import os
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from leanstep.core.errors import UsageError
from leanstep.planner.budget import Limits, is_auto

_UNSUPPORTED = {"DEEPSPEED", "MEGATRON_LM", "XLA"}


def join(accelerator: Any, device: torch.device | str | None) -> tuple[int, torch.device | str | None]:
    """The number of ranks, 0 if there is no job, and this rank's device."""
    if accelerator is not None:
        _check(accelerator)
        device = accelerator.device if device is None else device
    elif dist.is_available() and not dist.is_initialized() and _is_launched():
        from accelerate import PartialState

        on_cpu = not torch.cuda.is_available() or str(device) == "cpu"
        PartialState(cpu=on_cpu)
    if not (dist.is_available() and dist.is_initialized()):
        if accelerator is not None and _is_launched():
            raise UsageError(
                f"The launcher started {os.environ['WORLD_SIZE']} processes, but the Accelerator has not "
                "joined them. Without GPUs, make it with Accelerator(cpu=True)."
            )
        return 0, device
    if torch.cuda.is_available() and str(device) in ("None", "cuda") and "LOCAL_RANK" in os.environ:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return dist.get_world_size(), device


def _is_launched() -> bool:
    size = os.environ.get("WORLD_SIZE", "")
    return size.isdigit() and int(size) > 1 and "RANK" in os.environ


def _check(accelerator: Any) -> None:
    if not all(hasattr(accelerator, name) for name in ("device", "num_processes", "distributed_type")):
        raise UsageError(f"accelerator is a {type(accelerator).__name__}. Pass an accelerate.Accelerator.")
    kind = accelerator.distributed_type.value
    if kind in _UNSUPPORTED:
        raise UsageError(f"accelerate is set up for {kind}, which runs the step itself. Launch without it.")
    if accelerator.gradient_accumulation_steps != 1:
        raise UsageError(
            "The Accelerator has gradient_accumulation_steps, but each call of step() is one update. "
            "Leave it at 1 and pass the whole batch, which is split up as needed."
        )


def precision_of(accelerator: Any, asked: str) -> str:
    own = getattr(accelerator, "mixed_precision", "no")
    if own != "no" and asked not in ("auto", own):
        raise UsageError(f"The Accelerator has {own}, but mixed_precision is {asked!r}. Change one of them.")
    return asked if own == "no" else own


def check_unprepared(model: Any, optimizer: Any) -> None:
    """The plan decides how the model is wrapped, so nothing else may have."""
    wrapped = isinstance(model, nn.parallel.DistributedDataParallel) or any(
        type(thing).__name__.startswith(("FSDP", "FullySharded", "AcceleratedOptimizer"))
        for thing in (
            *(optimizer if isinstance(optimizer, list | tuple) else [optimizer]),
            *(model.modules() if isinstance(model, nn.Module) else ()),
        )
    )
    if wrapped:
        raise UsageError(
            "The model or the optimizer has been through accelerator.prepare, DDP or FSDP. Pass the plain "
            "ones: the trainer wraps them as its plan needs. If another trainer holds them, close() it first."
        )


def shared_limits(limits: Limits, budget: object, host_memory: object, *, on_cpu: bool) -> Limits:
    """What was taken from the machine's free memory is divided between its ranks."""
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if on_cpu and is_auto(budget):
        limits = replace(limits, budget=limits.budget // neighbours)
    if host_memory is None and limits.host is not None:
        limits = replace(limits, host=limits.host // neighbours)
    return limits
