"""Each rank's share of a loader's batch. No row is padded, repeated or dropped."""

import logging
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler, RandomSampler

from leanstep.core import trees
from leanstep.core.errors import UsageError
from leanstep.distributed.process_group import ProcessGroup
from leanstep.runtime.generators import RandomState, global_generators
from leanstep.runtime.splitting import Split

logger = logging.getLogger("leanstep")
_SAMPLED_ELEMENTS = 512
_MOST_LOADERS = 4  # that are remembered, and so kept alive


class Sharer:
    def __init__(self, job: ProcessGroup, find_split: Callable[[Any], Split | None]) -> None:
        self._job, self._find_split = job, find_split
        self._loaders: dict[int, tuple[Any, bool]] = {}  # with whether all ranks read the same batches
        self._splits: dict[Any, Split] = {}

    def share(self, batch: Any, loader: Any) -> tuple[Any, bool]:
        """This rank's rows, and whether it is idle: it then gets a row that will not count."""
        job = self._job
        with job.together("sharing out a batch"):
            if id(loader) not in self._loaders:
                self._loaders[id(loader)] = loader, self._is_common(loader, batch)
                if len(self._loaders) > _MOST_LOADERS:
                    del self._loaders[next(iter(self._loaders))]
            if not self._loaders[id(loader)][1]:
                return batch, False
            if (
                len(set(job.gather("reading a batch", _fingerprint(batch)))) > 1
            ):  # shuffled or augmented apart
                batch = job.gather("reading a batch", _compact(batch) if job.rank == 0 else None)[0]
            split = self._split(batch)
            parts = split.parts(batch, job.count)
            if len(parts) > job.count:
                raise UsageError(f"split_batch gave {len(parts)} micro-batches when asked for {job.count}.")
            return split.micro_batch(batch, parts[min(job.rank, len(parts) - 1)]), job.rank >= len(parts)

    def _is_common(self, loader: Any, batch: Any) -> bool:
        samplers = [
            getattr(part, "sampler", None) for part in (loader, getattr(loader, "batch_sampler", None))
        ]
        if any(isinstance(s, DistributedSampler) for s in samplers) or _is_prepared(loader):
            return False
        shuffles = any(isinstance(sampler, RandomSampler) for sampler in samplers)
        mark = _ends_of(loader.dataset) if shuffles else _fingerprint(batch)
        common = len(set(self._job.gather("reading a batch", mark))) == 1
        if not common and self._job.rank == 0:
            logger.warning(
                "leanstep: each rank's loader has other data, so its batches are taken as they are"
            )
        return common

    def _split(self, batch: Any) -> Split:
        kind = tuple((p, leaf.dim()) for p, leaf in trees.leaves(batch).items() if isinstance(leaf, Tensor))
        if kind not in self._splits:
            split = self._find_split(batch)
            if split is None:
                raise UsageError(
                    "The batch has no rows that could be shared between the ranks. Pass split_batch, or "
                    "give each rank its own batches, as a DistributedSampler does."
                )
            if split.splitter is None and split.rows(batch) == 1:
                return split  # one row does not show which axis the rows are on
            self._splits[kind] = split
        return self._splits[kind]


def _is_prepared(loader: Any) -> bool:
    return type(loader).__module__.startswith("accelerate.") or hasattr(loader, "total_batch_size")


def _ends_of(dataset: Any) -> int:
    """Tells a shared data set from a sharded one, whatever each rank's shuffle and augmentation."""
    generators = global_generators(torch.device("cpu"))
    before = RandomState(generators)
    try:
        for generator in generators:
            (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(0)
        return _fingerprint([len(dataset), dataset[0], dataset[len(dataset) - 1]])
    finally:
        before.restore()


def _fingerprint(batch: Any) -> int:
    def sample(tensor: Tensor) -> Any:
        flat = tensor.detach().flatten() if tensor.layout == torch.strided else torch.empty(0)
        total = None if flat.is_floating_point() else flat.sum().item()  # rounding differs between machines
        return tensor.shape, flat[:: len(flat) // _SAMPLED_ELEMENTS + 1].tolist(), total

    leaves = trees.leaves(batch).values()
    plain = [leaf for leaf in leaves if isinstance(leaf, str | bytes | int | float)]
    arrays = [zlib.crc32(leaf.tobytes()) for leaf in leaves if hasattr(leaf, "tobytes")]
    return zlib.crc32(repr((plain, arrays, list(map(sample, trees.tensors_in(batch))))).encode())


def _compact(batch: Any) -> Any:
    """A view would be sent with the whole data set behind it."""
    return trees.map_tensors(lambda tensor: tensor.to("cpu", copy=True), batch)
