"""Save and load everything that training needs to go on."""

import copy
import os
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from leanstep.core.errors import StateError
from leanstep.fit import loss_modules, randomness
from leanstep.fit.packing import pack, unpack
from leanstep.fit.store import OPTIMIZER, TRAINING, WEIGHTS, read_state, write_state
from leanstep.fit.weights_file import WeightsReader, can_hold, write_weights
from leanstep.runtime.optimizer_set import OptimizerSet, parts_of

# These say how an update runs on this device, and not what it computes.
_KERNEL_CHOICES = ("foreach", "fused", "capturable")
_EXTRA_STATE = "_extra_state"


def save_state(
    directory: str | os.PathLike[str],
    *,
    model: nn.Module,
    optimizer: Optimizer,
    scheduler: Any,
    device: torch.device,
    extra: Mapping[str, Any],
    loss_fn: Any = None,
) -> None:
    """Write the training state, and `extra`: numbers, text, containers, tensors and NumPy arrays."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # copies to the host may be under way
    weights, tied, others = _split(model.state_dict())
    training = {
        "tied": tied,
        "model": others,
        "loose_parameters": _loose_parameters(model, optimizer),
        "loss_modules": loss_modules.state_of(model, loss_fn),
        "optimizer": _outline(model, optimizer),
        "scheduler_type": _type_name(scheduler),
        "scheduler": None if scheduler is None else scheduler.state_dict(),
        "random": randomness.capture(_generators(model, loss_fn, device)),
        "extra": dict(extra),
    }
    writers = {
        WEIGHTS: lambda file: write_weights(file, weights),
        OPTIMIZER: lambda file: _write_plain(optimizer.state_dict(), file),
        TRAINING: lambda file: _write_plain(training, file),
    }
    write_state(Path(directory), writers, _check_loadable)


def load_state(
    directory: str | os.PathLike[str],
    *,
    model: nn.Module,
    optimizer: Optimizer,
    scheduler: Any,
    device: torch.device,
    loss_fn: Any = None,
) -> dict[str, Any]:
    """Fill the weights in where they are, leave the optimizer's state on the CPU, and return `extra`."""
    with read_state(Path(directory)) as files:
        training = _read_plain(files[TRAINING])
        _read_plain(files[OPTIMIZER], outline=True)
        reader = WeightsReader(files[WEIGHTS])
        targets = model.state_dict()
        loose = _loose_parameters(model, optimizer)
        problems = [
            *_model_problems(targets, reader, training),
            *loss_modules.problems(model, loss_fn, training.get("loss_modules", {})),
            *_optimizer_problems(_outline(model, optimizer), training["optimizer"]),
        ]
        if training["scheduler_type"] != _type_name(scheduler):
            saved, given = training["scheduler_type"] or "none", _type_name(scheduler) or "none"
            problems.append(f"the scheduler is {given}, and was {saved}")
        if problems:
            more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
            raise StateError(
                f"The state in {directory} is from another set-up: {'; '.join(problems[:3])}{more}. "
                "Nothing was loaded. Build the model, optimizer and scheduler as the saved run did."
            )
        _load_scheduler(scheduler, training["scheduler"])
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        with torch.no_grad():
            _load_model(model, targets, reader, training)
            loss_modules.load(model, loss_fn, training.get("loss_modules", {}), device)
            for parameter, value in zip(loose, training["loose_parameters"], strict=True):
                parameter.copy_(value)
        _load_optimizer(optimizer, files[OPTIMIZER])
    randomness.restore(_generators(model, loss_fn, device), training["random"])
    return training["extra"]


def _generators(model: nn.Module, loss_fn: Any, device: torch.device) -> dict[str, Any]:
    own = randomness.module_generators(model) | randomness.reached_generators(model, loss_fn)
    return randomness.global_generators(device) | own


def _type_name(thing: Any) -> str | None:
    if isinstance(thing, OptimizerSet):
        return " and ".join(type(part).__name__ for part in thing.parts)
    return None if thing is None else type(thing).__name__


def _split(state: Mapping[str, Any]) -> tuple[dict[str, torch.Tensor], dict[str, str], dict[str, Any]]:
    """Dense tensors, each once; the other names of tied ones; and whatever safetensors cannot hold."""
    weights, tied, others = {}, {}, {}
    first_names: dict[tuple[Any, ...], str] = {}
    for name, value in state.items():
        if is_lazy(value):
            raise StateError(f"{name} has no shape yet. Run one forward pass before saving.")
        if name.endswith(_EXTRA_STATE) or not can_hold(value):
            others[name] = value
            continue
        memory = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
        if first_names.setdefault(memory, name) == name or not value.numel():
            weights[name] = value
        else:
            tied[name] = first_names[memory]
    return weights, tied, others


def _optimized(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _loose_parameters(model: nn.Module, optimizer: Optimizer) -> list[torch.Tensor]:
    """The parameters that only the optimizer knows, such as a loss's temperature."""
    in_model = set(model.parameters())
    return [parameter for parameter in _optimized(optimizer) if parameter not in in_model]


def _outline(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    names: dict[torch.Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    groups = [
        [names.get(p) or f"a parameter of shape {list(p.shape)}" for p in group["params"]]
        for group in optimizer.param_groups
    ]
    return {"type": _type_name(optimizer), "groups": groups}


def _write_plain(state: Any, file: IO[bytes]) -> None:
    try:
        torch.save(pack(state), file)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise _not_plain(str(error)) from None


def _check_loadable(folder: Path) -> None:
    """Refuse a state that would not load, now and not on the day that it is needed."""
    for name in (OPTIMIZER, TRAINING):
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(folder / name):
            raise _not_plain(", ".join(sorted(unsafe)))


def _not_plain(what: str) -> StateError:
    return StateError(
        f"The state holds something that cannot be loaded without running code: {what}. Nothing was saved. "
        "Keep state_dict() and get_extra_state() to tensors, numbers, text and containers, or allow the "
        "class with torch.serialization.add_safe_globals."
    )


def _read_plain(file: IO[bytes], *, outline: bool = False) -> Any:
    """Load a file without running code. With `outline` it is only mapped, and no tensor is read."""
    try:
        if outline:
            return torch.load(file.name, map_location="cpu", weights_only=True, mmap=True)
        return unpack(torch.load(file, map_location="cpu", weights_only=True))
    except pickle.UnpicklingError:
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(file.name)
        raise StateError(
            f"{file.name} cannot be loaded without running code ({', '.join(unsafe)}). Nothing was loaded. "
            "If the saved run allowed that with torch.serialization.add_safe_globals, do the same here."
        ) from None


def _model_problems(targets: Mapping[str, Any], reader: WeightsReader, training: Any) -> Iterator[str]:
    saved = reader.outlines() | training["model"]
    saved |= {name: saved[first] for name, first in training["tied"].items()}
    yield from (f"the model has no {name}" for name in saved if name not in targets)
    for name, target in targets.items():
        if name not in saved:
            yield f"{name} was not saved"
        elif isinstance(target, torch.Tensor) and not is_lazy(target) and not name.endswith(_EXTRA_STATE):
            now, before = (f"{list(t.shape)} {t.dtype}" for t in (target, saved[name]))
            if now != before:
                yield f"{name} is {now}, and was {before}"
    if not any(is_lazy(target) for target in targets.values()):
        for name, first in _split(targets)[1].items():
            if training["tied"].get(name, name) != training["tied"].get(first, first):
                yield f"{name} is tied to {first}, and was not"


def _optimizer_problems(now: Mapping[str, Any], before: Mapping[str, Any]) -> Iterator[str]:
    if now["type"] != before["type"]:
        yield f"the optimizer is {now['type']}, and was {before['type']}"
    sizes = [[len(group) for group in outline["groups"]] for outline in (now, before)]
    if sizes[0] != sizes[1]:
        yield f"the optimizer's groups have {sizes[0]} parameters, and had {sizes[1]}"
    elif now["groups"] != before["groups"]:
        yield "the optimizer has other parameters, or has them in another order"


def _load_scheduler(scheduler: Any, state: Any) -> None:
    """Load the scheduler, or leave it as it was. Only trying shows whether a nested one's state suits it."""
    if scheduler is None:
        return
    before = copy.copy(scheduler.state_dict())
    try:
        scheduler.load_state_dict(state)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        scheduler.load_state_dict(before)
        raise StateError(
            f"The saved state does not suit this {_type_name(scheduler)} ({error!r}). Nothing was loaded. "
            "Build the scheduler as the saved run did."
        ) from None


def _load_model(model: nn.Module, targets: dict[str, Any], reader: WeightsReader, training: Any) -> None:
    for name, outline in reader.outlines().items():
        if not can_hold(targets[name]):
            targets[name] = torch.empty_like(outline, device="cpu")
        reader.read_into(name, targets[name])
    targets.update({name: targets[first] for name, first in training["tied"].items()} | training["model"])
    # Mostly copies of tensors onto themselves, which cost nothing. It runs the model's own loading hooks.
    model.load_state_dict(targets)


def _load_optimizer(optimizer: Optimizer, file: IO[bytes]) -> None:
    parts = parts_of(optimizer)
    for part in parts:
        if not _has_own_loading(part):
            part.state.clear()  # before reading, so that the state is never held twice
    saved = _read_plain(file)
    for part, state in zip(parts, saved["parts"] if len(parts) > 1 else [saved], strict=True):
        _load_part(part, state)


def _has_own_loading(optimizer: Optimizer) -> bool:
    return type(optimizer).load_state_dict is not Optimizer.load_state_dict


def _load_part(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    for group, now in zip(saved.get("param_groups", []), optimizer.param_groups, strict=False):
        group.update({key: now[key] for key in _KERNEL_CHOICES if key in now})
        for key, value in group.items():
            if isinstance(value, torch.Tensor) and isinstance(now.get(key), torch.Tensor):
                group[key] = value.to(now[key].device)  # a learning rate given as a tensor
    if _has_own_loading(optimizer):
        optimizer.load_state_dict(saved)
        return
    # Given the state, load_state_dict would move it to each parameter's device and cast it to its type.
    optimizer.load_state_dict(saved | {"state": {}})
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    parameters = dict(zip(numbers, _optimized(optimizer), strict=True))
    optimizer.state.update({parameters.get(key, key): state for key, state in saved["state"].items()})
