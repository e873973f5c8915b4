"""Save and load under any number of ranks, one included.

Sharded tensors go into a folder of their own first. The main rank then saves the rest as one process
would, with empty tensors in their places. Only that makes the new folder current, so a kill loses nothing.
"""

import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from leanstep.backends.backend import HOST
from leanstep.core.errors import RankError, StateError
from leanstep.fit import randomness, state
from leanstep.fit.packing import unpack
from leanstep.fit.store import TRAINING, read_state

if TYPE_CHECKING:
    from leanstep.distributed.layout import JobLayout
    from leanstep.distributed.process_group import ProcessGroup

_FOLDER = re.compile(r"leanstep-shards-[0-9a-f]{12}")
Stateful = Mapping[str, Any]  # the keywords that `leanstep.fit.state` takes


def save(directory: Path, stateful: Stateful, extra: Mapping[str, Any], layout: "JobLayout | None") -> None:
    if layout is None:
        state.save_state(directory, **stateful, extra=extra)
        _remove_folders(directory, lambda name: True)
        return
    job = layout.job
    own = {
        "random": randomness.capture(_generators(layout)),
        "loader": extra["position"]["parts"].get("loader"),
    }
    extra = {**extra, "ranks": job.gather("saving", own)}
    with _together(job, "saving"):
        folder = directory / job.gather("saving", f"leanstep-shards-{secrets.token_hex(6)}")[0]
        try:
            shards = _write_shards(folder, stateful["model"], layout) if layout.shards.states else None
            if job.rank == 0:
                with layout.replaced(lambda rows, shape: rows.new_empty(0)):
                    state.save_state(directory, **stateful, extra={**extra, "shards": shards})
        except StateError:
            if job.rank == 0:
                shutil.rmtree(folder, ignore_errors=True)
            raise
        if job.rank == 0:
            _remove_folders(directory, lambda name: name != folder.name)


def _write_shards(folder: Path, model: nn.Module, layout: "JobLayout") -> dict[str, Any]:
    from leanstep.distributed import shard_files
    from leanstep.distributed.shards import by_rows

    shards, originals = layout.shards, layout.workload.originals
    names = {originals.get(parameter, parameter): name for name, parameter in model.named_parameters()}
    parts = {_key(names[p]): (p.data, shape) for p, shape in shards.weights.items()}
    for parameter, shape in shards.states.items():
        entries = shards.optimizer.state.get(parameter, {})
        parts |= {_key(names[parameter], key): (entries[key], shape) for key in by_rows(entries)}
    if layout.job.where.type == "cuda":
        torch.cuda.synchronize(layout.job.where)  # copies to the host may be under way
    return {
        "folder": folder.name,
        "checksums": shard_files.write(folder, parts, layout.job),
        "tensors": {
            key: (list(shape), rows.new_empty(0, device=HOST)) for key, (rows, shape) in parts.items()
        },
    }


def _key(parameter: str, entry: str = "") -> str:
    return f"{parameter}/{entry}" if entry else parameter


def _folders(directory: Path) -> list[Path]:
    return [path for path in directory.glob("leanstep-shards-*") if _FOLDER.fullmatch(path.name)]


def _remove_folders(directory: Path, is_stale: Callable[[str], bool]) -> None:
    for folder in _folders(directory):
        if is_stale(folder.name):
            shutil.rmtree(folder, ignore_errors=True)


def load(directory: Path, stateful: Stateful, layout: "JobLayout | None") -> dict[str, Any]:
    """Load a state, and return its `extra`. Weights come back whole, sharded state as this rank's rows."""
    with _together(layout.job, "loading") if layout else nullcontext():
        if layout is not None:
            layout.make_whole(with_state=False)
        parameters: dict[str, Tensor] = dict(stateful["model"].named_parameters())
        found = _read_shards(directory, parameters, layout.job if layout else None)
        with _emptied([parameters[key] for key in found if key in parameters]):
            extra = state.load_state(directory, **stateful)
        if layout is not None:
            layout.shards.states.clear()
        for key, tensor in found.items():
            if key in parameters:
                parameters[key].data.copy_(tensor)
                continue
            name, _, entry = key.rpartition("/")
            stateful["optimizer"].state[parameters[name]][entry] = tensor
            if layout is not None:
                layout.shards.states[parameters[name]] = parameters[name].shape
    if layout is not None and len(extra.get("ranks", ())) == layout.job.count:  # or all take the main rank's
        own = extra["ranks"][layout.job.rank]
        randomness.restore(_generators(layout), own["random"])
        if own["loader"] is not None:
            extra["position"]["parts"]["loader"] = own["loader"]
    return extra


def _generators(layout: "JobLayout") -> dict[str, Any]:
    return randomness.global_generators(layout.job.where) | randomness.module_generators(
        layout.workload.model
    )


def _read_shards(
    directory: Path, parameters: Mapping[str, Tensor], job: "ProcessGroup | None"
) -> dict[str, Tensor]:
    if not _folders(directory):
        return {}
    with read_state(directory) as files:
        shards = unpack(torch.load(files[TRAINING], map_location=HOST, weights_only=True))["extra"].get(
            "shards"
        )
    if shards is None:
        return {}
    from leanstep.distributed import shard_files

    parts: dict[str, tuple[Tensor, torch.Size | None]] = {}
    for key, (shape, like) in shards["tensors"].items():
        name = key if key in parameters else key.rpartition("/")[0] or key
        if name not in parameters or list(parameters[name].shape) != shape:
            raise StateError(
                f"The state in {directory} is from another set-up: the model has no {name} of shape {shape}. "
                "Nothing was loaded. Build the model as the saved run did."
            )
        if job is None or key in parameters:
            parts[key] = like.new_empty(shape), None
        else:
            parts[key] = like.new_empty(job.own_rows(parameters[name]).shape), torch.Size(shape)
    shard_files.read(directory / Path(shards["folder"]).name, shards["checksums"], parts, job)
    return {key: tensor for key, (tensor, _) in parts.items()}


@contextmanager
def _emptied(parameters: list[Tensor]) -> Iterator[None]:
    with ExitStack() as stack:
        for parameter in parameters:
            stack.callback(setattr, parameter, "data", parameter.data)
            parameter.grad, parameter.data = None, parameter.new_empty(0)
        yield


@contextmanager
def _together(job: "ProcessGroup", topic: str) -> Iterator[None]:
    """One rank's StateError is every rank's, so that all can catch it and go on."""
    try:
        with job.together(topic):
            yield
    except RankError:
        if job.faults and job.faults[0].state_error:
            raise StateError(job.faults[0].state_error) from None
        raise
