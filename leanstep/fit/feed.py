"""Batches from the user's loader, from the middle of an epoch if need be.

A loader cannot be asked where it is. It is brought there again: its random state is put back as it
was when the epoch began, and the batches already trained on are read and dropped.
"""

import warnings
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from leanstep._torch import version
from leanstep.core.errors import UsageError
from leanstep.core.trees import tensors_in
from leanstep.fit import randomness
from leanstep.runtime.generators import RandomState, find_generators

END: Any = object()
# A loader shares the global generators with dropout, so their state is kept for the reads that drew from
# them: the epoch's first, and the latest few, since an endless iterator reshuffles as it goes.
_DRAWS_KEPT = 4
_FINGERPRINT_ELEMENTS = 4096


class Feed:
    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self.one_shot = isinstance(loader, Iterator)
        # accelerate's loaders have these methods even when they keep no state.
        self._stateful = hasattr(loader, "load_state_dict") and getattr(
            loader, "use_stateful_dataloader", True
        )
        self._globals = randomness.global_generators(torch.device("cpu"))
        self._own = find_generators({"loader": loader})
        self._iterator: Iterator[Any] | None = None
        self._count = 0  # batches handed out in this epoch
        self._ended = False  # the latest read found the epoch's end
        self._loaded: dict[str, Any] | None = None
        self._own_at_start = randomness.capture(self._own)
        self._draws: dict[int, dict[str, Any]] = {}
        self._last: list[tuple[torch.Tensor, int]] = []

    @property
    def length(self) -> int | None:
        try:
            return len(self.loader)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            return None

    def state_dict(self) -> dict[str, Any]:
        if self._loaded is not None:
            return self._loaded
        if self._stateful:
            return {"loader": self.loader.state_dict()}  # type: ignore[attr-defined]
        return {"own": self._own_at_start, "draws": dict(self._draws), "last": self._last_fingerprint()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state

    def next(self, epoch: int, batch: int) -> Any:
        """The batch with that number, or END."""
        if self._loaded is not None:
            self._ended = bool(batch and self._loaded.get("ended"))
            self._catch_up(self._loaded, epoch, 0 if self._ended else batch)
            self._loaded, self._count = None, 0 if self._ended else batch
            if self._ended:
                return END
        before = RandomState(self._globals.values())
        try:
            item = self._read(epoch)
        except BaseException:
            before.restore()
            raise
        self._ended = item is END
        if self._ended:
            self._iterator, self._count, self._draws, self._last = None, 0, {}, []
            self._own_at_start = randomness.capture(self._own)
            return END
        self._count = batch + 1
        if drawn := before.advanced():
            states = zip(self._globals, before.states, strict=True)
            self._draws[batch] = {name: state for name, (generator, state) in states if generator in drawn}
            if len(self._draws) > _DRAWS_KEPT + 1:
                del self._draws[list(self._draws)[1]]
        return item

    def _start(self, epoch: int) -> Iterator[Any]:
        parts = [getattr(self.loader, name, None) for name in ("sampler", "dataset", "batch_sampler")]
        for part in (self.loader, *parts, getattr(parts[-1], "sampler", None)):
            if set_epoch := getattr(part, "set_epoch", None):
                set_epoch(epoch)
        self._iterator = iter(self.loader)
        return self._iterator

    def _read(self, epoch: int) -> Any:
        item = next(self._start(epoch) if self._iterator is None else self._iterator, END)
        if item is not END:
            self._last = [(t, version(t)) for t in tensors_in(item) if _can_fingerprint(t)]
        return item

    def _catch_up(self, state: dict[str, Any], epoch: int, batch: int) -> None:
        now = randomness.capture(self._globals)
        try:
            if "loader" in state:
                if not self._stateful:
                    raise UsageError("The saved run's loader kept its own state. Resume with the same kind.")
                self.loader.load_state_dict(state["loader"])  # type: ignore[attr-defined]
                if batch:
                    self._start(epoch)
                return
            if epoch and getattr(self.loader, "persistent_workers", False):
                iter(self.loader)  # starting the workers draws a seed, which a later epoch does not
                randomness.restore(self._globals, now)
            self._own_at_start, self._draws = (
                state["own"],
                {k: v for k, v in state["draws"].items() if k < batch},
            )
            randomness.restore(self._own, self._own_at_start)
            for number in range(batch):
                randomness.restore(self._globals, self._draws.get(number, {}))
                if self._read(epoch) is END:
                    raise UsageError(
                        f"Training had reached batch {batch} of this epoch, "
                        f"but the loader ends after {number}. "
                        "Resume with the same data and batch size."
                    )
        finally:
            randomness.restore(self._globals, now)
        if state["last"] is not None and state["last"] != self._last_fingerprint():
            warnings.warn(
                f"Read again, batch {batch} of this epoch is not the one that was trained on, "
                "so the run will "
                "differ from an uninterrupted one. Either the data changed, or the loader has random state "
                "that leanstep cannot reach, as in persistent workers or a shuffle buffer.",
                stacklevel=2,
            )

    def _last_fingerprint(self) -> int | None:
        """A checksum of a sample of the latest batch; None if training has since changed it in place."""
        if not self._last or any(version(tensor) != before for tensor, before in self._last):
            return None
        flat = (tensor.detach().flatten() for tensor, _ in self._last)
        samples = [values[:: len(values) // _FINGERPRINT_ELEMENTS + 1].tolist() for values in flat]
        return zlib.crc32(repr(samples).encode())

    def close(self, trained: int) -> dict[str, Any]:
        """Let go of the workers and the latest batch. Returns the state."""
        if self._count != trained:  # the step on the latest batch failed
            self._last = []
        state = self.state_dict() | ({"ended": True} if self._ended and trained else {})
        self._iterator, self._last = None, []
        return state


def _can_fingerprint(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_inference() and not tensor.is_nested
