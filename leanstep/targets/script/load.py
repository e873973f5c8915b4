"""An unmodified script as a target: its own loop is the baseline, and a replay of it is what is planned."""

import contextlib
import functools
import json
import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from leanstep.attachment.programs import needing_the_step, run_program
from leanstep.attachment.unwrapping import models_of, one_model
from leanstep.backends.select import backend_for
from leanstep.core import tracer
from leanstep.core.errors import TraceTooLongError, UsageError
from leanstep.core.figures import Footprint
from leanstep.core.hardware import Hardware
from leanstep.core.trace import Trace
from leanstep.core.trees import tensors_in
from leanstep.integrations.transformers import switch_checkpoints_off
from leanstep.integrations.trl import head_within
from leanstep.planner.budget import resolve_limits
from leanstep.runtime.optimizer_set import joined, parts_of
from leanstep.runtime.workload import LossFn, Workload, checked
from leanstep.targets.loaded import Loaded, loop_advice
from leanstep.targets.request import Request
from leanstep.targets.script.context import CountingContext, HostContext, ScriptContext
from leanstep.targets.script.mock_cuda import mocked_device
from leanstep.targets.script.observer import LoopProfile
from leanstep.targets.script.run import Deadline, run_script
from leanstep.targets.script.tidy import evaluation_bytes, lasting_bytes, training_only
from leanstep.tracing.fakes import fake_like, is_fake
from leanstep.tracing.footprint import footprint
from leanstep.tracing.recorder import record
from leanstep.tracing.simulation import simulate, simulate_script
from leanstep.units import MIB, format_size

_LEFT_OUT = {
    "compile": "torch.compile was left out: the figures are for eager mode. Compiled code often needs less.",
    "DataParallel": "nn.DataParallel was given one device.",
    "DistributedDataParallel": "DistributedDataParallel was left out, and with it a second copy of the "
    "gradients. --gpus N counts that in the plan.",
}
_ONE_LINE = {
    "": ("import leanstep", "leanstep.attach(model, optimizer{options})"),
    "transformers": (
        "from leanstep.integrations.transformers import lean_trainer",
        "trainer = lean_trainer(Trainer{options})(...)  # or your subclass",
    ),
    "lightning": (
        "from leanstep.integrations.lightning import LeanStrategy",
        "trainer = Trainer(strategy=LeanStrategy({bare}))",
    ),
}
_LASTING = contextlib.ExitStack()  # for as long as this child process plans


class _UnsupportedError(Exception):
    pass


def load_script(
    request: Request, hardware: Hardware, deadline: Deadline, *, real: bool, fill: bool = False
) -> Loaded:
    """Watch a script and record its loop. `fill` gives its tensors made-up values, to run it for real."""
    left_out: set[str] = set()
    loop_profile, whole, context = _watch(request, hardware, deadline, real, left_out)
    baseline = training_only(whole)
    assumptions = [_describe(request, loop_profile), *(_LEFT_OUT[feature] for feature in sorted(left_out))]
    if hardware.is_cuda and not real and not context.named_cuda:
        assumptions.append(
            f"The script put nothing on a GPU. The figures are as if it ran on {hardware.name}."
        )
    loaded = Loaded(
        None, functools.partial(_advice, request, loop_profile.library), assumptions, "no", baseline
    )
    loaded.evaluation_bytes, more = evaluation_bytes(whole), []
    try:
        workload = _workload(loop_profile)
        if loop_profile.library == "transformers":
            _as_the_integration_has_it(loaded, workload.model, request, hardware)
        if not real:
            _try_out(workload, hardware)
    except _UnsupportedError as error:
        loaded.reason = f"No plan can be attached to this loop: {str(error).rstrip('.')}."
        return loaded
    outside: list[object] = list(loop_profile.others)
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
    loaded.workload, loaded.barred = workload, needing_the_step()
    loaded.may_lower = not (loop_profile.precision or loop_profile.library)
    loaded.assumptions += more
    return loaded


def _workload(loop_profile: LoopProfile) -> Workload:
    if loop_profile.obstacle or loop_profile.batch is None:
        raise _UnsupportedError(loop_profile.obstacle or "it calls no backward() of torch's")
    try:
        optimizer = joined(list(loop_profile.optimizers))
        if not (models := models_of({p for group in optimizer.param_groups for p in group["params"]})):
            raise _UnsupportedError("its weights are in no nn.Module")
        loss_fn = functools.partial(run_program, list(loop_profile.others))
        workload = checked(Workload(one_model(models), optimizer, loss_fn, loop_profile.batch))
    except UsageError as error:
        raise _UnsupportedError(str(error)) from None
    for part in parts_of(optimizer):
        part.register_step_post_hook(lambda *_: None)  # as under `attach`, gradients outlast the update
    return workload


def _as_the_integration_has_it(
    loaded: Loaded, model: nn.Module, request: Request, hardware: Hardware
) -> None:
    budget = resolve_limits(request.budget, None, backend_for(hardware)).budget
    _LASTING.enter_context(head_within(model, budget, on_cpu=not hardware.is_gpu))
    loaded.own_checkpoints = switch_checkpoints_off(model)


def _advice(request: Request, library: str, options: dict[str, Any]) -> str:
    if request.gpus > 1:
        return "# Several GPUs take LeanTrainer.\n" + loop_advice(["loss_fn"])(options)
    options = {name: value for name, value in options.items() if name != "device"}  # which is the script's
    flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
    arguments = ["--", *request.script_args] if request.script_args else []
    command = shlex.join(["leanstep", "run", request.target.name, *flags, *arguments]).replace("\n", "\n# ")
    listed = "".join(f", {name}={json.dumps(value)}" for name, value in options.items())
    imports, line = _ONE_LINE[library]
    return (
        f"# With no edit:\n#   {command}\n# Or in the script:\n"
        f"{imports}\n{line.format(options=listed, bare=listed[2:])}"
    )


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
        "clipping" if loop_profile.clips else "",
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
        raise _UnsupportedError(f"it cannot be replayed ({cause})") from None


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
