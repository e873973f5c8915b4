"""Sharded tensors on disk, in torch's distributed checkpoint format. Any number of ranks can read them."""

import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.device_mesh import DeviceMesh

from leanstep.core.errors import StateError
from leanstep.distributed.fsdp import as_dtensor
from leanstep.distributed.process_group import ProcessGroup
from leanstep.units import MIB

Parts = Mapping[
    str, tuple[Tensor, torch.Size | None]
]  # this rank's rows and the whole shape, or a whole tensor


def write(folder: Path, parts: Parts, job: ProcessGroup) -> dict[str, int]:
    """Every rank calls this at once. Returns each file's checksum."""
    tensors = _distributed(parts, job)
    job.meet("writing the shards")
    with _as_state_error(f"Cannot save to {folder.parent}", "Any state saved there before is intact."):
        dcp.save(tensors, checkpoint_id=folder, process_group=job.host_group)
    names = job.gather("writing the shards", sorted(path.name for path in folder.iterdir()))
    if any(found != names[0] for found in names):
        raise StateError(
            f"The ranks see different files in {folder.parent}. Save to storage that they share."
        )
    own = {name: _checksum(folder / name) for name in names[0][job.rank :: job.count]}
    return {name: value for sums in job.gather("writing the shards", own) for name, value in sums.items()}


def read(folder: Path, checksums: Mapping[str, int], parts: Parts, job: ProcessGroup | None) -> None:
    """Fills in `parts`, which are on the host."""
    for name in sorted(checksums)[slice(job.rank, None, job.count) if job else slice(None)]:
        if not (folder / name).is_file() or _checksum(folder / name) != checksums[name]:
            raise StateError(
                f"The state in {folder.parent} is damaged: {name} is missing or does not match its checksum. "
                "Nothing was loaded. If it is a copy, copy the whole directory again."
            )
    if job is not None:
        job.meet("reading the shards")
    with (
        _as_state_error(f"Cannot read the state in {folder.parent}", "Nothing was loaded."),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "torch.distributed is")  # that each process reads on its own
        dcp.load(_distributed(parts, job), checkpoint_id=folder, no_dist=True)


def _distributed(parts: Parts, job: ProcessGroup | None) -> dict[str, Any]:
    mesh = None if job is None else DeviceMesh.from_group(job.host_group, "cpu")
    return {
        name: tensor if mesh is None or shape is None else as_dtensor(tensor.cpu(), shape, mesh)
        for name, (tensor, shape) in parts.items()
    }


def _checksum(path: Path) -> int:
    found = 0
    with path.open("rb") as file:
        while data := file.read(MIB):
            found = zlib.crc32(data, found)
    return found


@contextmanager
def _as_state_error(start: str, end: str) -> Iterator[None]:
    try:
        yield
    except CheckpointException as error:  # which is no Exception
        cause, _ = next(iter(error.failures.values()))
        raise StateError(f"{start}: {cause}. {end}") from None
