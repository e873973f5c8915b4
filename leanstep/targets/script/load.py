"""An unmodified script as a target: its own loop is the baseline, and its step becomes a workload."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from leanstep.core import tracer
from leanstep.core.errors import TraceTooLongError
from leanstep.core.figures import Footprint
from leanstep.core.hardware import Hardware
from leanstep.core.trace import Trace
from leanstep.core.trees import tensors_in
from leanstep.runtime.workload import LossFn, Workload
from leanstep.targets.loaded import Loaded
from leanstep.targets.request import Request
from leanstep.targets.script.advice import advise
from leanstep.targets.script.capture import capture
from leanstep.targets.script.context import CountingContext, HostContext, ScriptContext
from leanstep.targets.script.joining import join_pieces
from leanstep.targets.script.mock_cuda import mocked_device
from leanstep.targets.script.observer import LoopProfile
from leanstep.targets.script.run import Deadline, run_script
from leanstep.targets.script.slicing import UnsupportedError
from leanstep.targets.script.tidy import evaluation_bytes, lasting_bytes, training_only
from leanstep.tracing.fakes import fake_like, is_fake
from leanstep.tracing.footprint import footprint
from leanstep.tracing.recorder import record
from leanstep.tracing.simulation import simulate, simulate_script, without_data
from leanstep.units import MIB, format_size

_LEFT_OUT = {
    "compile": "torch.compile was left out: the figures are for eager mode. Compiled code often needs less.",
    "DataParallel": "nn.DataParallel was given one device.",
    "DistributedDataParallel": "DistributedDataParallel was left out, and with it a second copy of the "
    "gradients. --gpus N counts that in the plan.",
}


def load_script(
    request: Request, hardware: Hardware, deadline: Deadline, *, real: bool, fill: bool = False
) -> Loaded:
    """Watch a script and capture its step. `fill` gives its tensors made-up values, to run it for real."""
    left_out: set[str] = set()
    loop_profile, whole, context = _watch(request, hardware, deadline, real, left_out)
    baseline = training_only(whole)
    assumptions = [_describe(request, loop_profile), *(_LEFT_OUT[feature] for feature in sorted(left_out))]
    if hardware.is_cuda and not real and not context.named_cuda:
        assumptions.append(
            f"The script put nothing on a GPU. The figures are as if it ran on {hardware.name}."
        )
    loaded = Loaded(None, lambda options: "", assumptions, loop_profile.precision, baseline)
    loaded.evaluation_bytes = evaluation_bytes(whole)
    try:
        step, more = join_pieces(capture(loop_profile), hardware)
        with contextlib.nullcontext() if real else without_data(hardware):
            workload = step.workload()
        if not real:
            _try_out(workload, hardware)
    except UnsupportedError as error:
        loaded.reason = f"LeanTrainer cannot run this loop: {error}."
        return loaded
    outside = list(step.inputs.constants.values())
    own = {
        t.untyped_storage() for t in _tensors_held([workload.model, *outside]) if t.layout is torch.strided
    }
    if hardware.is_cuda and not real and (rest := lasting_bytes(baseline) - sum(map(len, own))) > MIB:
        outside.append(ballast := fake_like(torch.empty(rest, dtype=torch.uint8, device="meta")))
        workload = replace(workload, loss_fn=functools.partial(_holding, ballast, workload.loss_fn))
        more.append(
            f"The script keeps {format_size(rest)} more on the GPU, such as data or a copy of the model. "
            "The plan leaves room for it, under buffers."
        )
    if fill:
        _fill(workload, outside, torch.device(request.device or hardware.device_type))
    loaded.workload, loaded.advise = workload, functools.partial(advise, step)
    loaded.micro_batch_size = step.rows
    loaded.assumptions += more
    return loaded


def measure_script(
    request: Request, hardware: Hardware, device: torch.device, cap: int | None, deadline: Deadline
) -> Footprint:
    """The script's own first two updates, for real."""
    if not hardware.is_cuda:
        whole = _watch(request, hardware, deadline, True, set())[1]
        return footprint(training_only(whole), hardware, source="measured")
    if cap is not None:
        index = torch.cuda.current_device() if device.index is None else device.index
        torch.cuda.set_per_process_memory_fraction(min(1.0, cap / hardware.capacity_bytes), index)
    context = CountingContext(device)
    run_script(request, context, deadline, contextlib.nullcontext())
    return Footprint("measured", context.peak_bytes, torch.cuda.max_memory_reserved(device))


def _watch(
    request: Request, hardware: Hardware, deadline: Deadline, real: bool, left_out: set[str]
) -> tuple[LoopProfile, Trace, ScriptContext]:
    on_real_gpu = real and hardware.is_gpu
    with record(request.device or hardware.device_type) if real else simulate_script(hardware) as tracker:
        context = ScriptContext(tracker) if on_real_gpu else HostContext(tracker, is_cuda=hardware.is_cuda)
        loop_profile = run_script(
            request, context, deadline, mocked_device(hardware, left_out, real_gpu=on_real_gpu)
        )
    assert context.trace is not None
    return loop_profile, context.trace, context


def _describe(request: Request, loop_profile: LoopProfile) -> str:
    passes = max(loop_profile.passes_per_update)
    own = [
        f"{loop_profile.precision} autocast" if loop_profile.precision else "",
        f"{passes} backward passes per update" if passes > 1 else "",
        "clipping" if loop_profile.max_grad_norm is not None else "",
        *dict.fromkeys(type(optimizer).__name__ for optimizer in loop_profile.optimizers),
    ]
    listed = f" ({', '.join(filter(None, own))})" if any(own) else ""
    return (
        f"The baseline is the first two updates of {request.target.name}'s own loop{listed}, "
        "without evaluation. Later batches are taken to be no larger."
    )


def _try_out(workload: Workload, hardware: Hardware) -> None:
    try:
        with simulate(workload, hardware) as simulation, torch.enable_grad():
            tracer.note("step")
            workload.loss_fn(workload.model, simulation.batch)
    except TraceTooLongError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        raise UnsupportedError(f"its loss statements fail outside the loop ({cause})") from None


def _holding(ballast: Tensor, loss_fn: LossFn, model: nn.Module, batch: Any) -> Any:
    ballast.view(-1)  # a trace counts every tensor that the step touches
    return loss_fn(model, batch)


def _fill(workload: Workload, outside: list[object], device: torch.device) -> None:
    """Give fake tensors small values, which keep the arithmetic finite. Memory and time depend on shapes."""
    workload.optimizer.state.clear()
    own = {*workload.parameters(), *workload.model.buffers(), *tensors_in(workload.batch)}
    for tensor in dict.fromkeys([*own, *_tensors_held([workload.model, *outside])]):
        if tensor.is_leaf:
            tensor.grad = None
        if is_fake(tensor):
            values = torch.zeros_like(tensor)
            tensor.data = values.uniform_(0, 0.01) if tensor.is_floating_point() else values
        if tensor not in own:  # the trainer places only the model and the batch
            tensor.data = tensor.data.to(device)


def _tensors_held(values: list[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, nn.Module):
            for module in value.modules():
                yield from tensors_in({**vars(module), "_modules": None})
        elif isinstance(value, Tensor | list | tuple | dict):
            yield from tensors_in(value)
