"""The device, its host and the streams between them, real or simulated."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from leanstep import marks, trees
from leanstep.engine.pinned import Pinner
from leanstep.hardware import Hardware

Token = Any  # marks a point on a stream


class Device:
    """On the CPU and in a simulation there are no streams, and each copy happens at once."""

    def __init__(self, hardware: Hardware, where: torch.device) -> None:
        self.hardware = hardware
        self.where = where
        self.is_real_cuda = where.type == "cuda"
        self._pinner = Pinner(where)
        self._streams: dict[str, torch.cuda.Stream] = {}
        self._busy: set[str] = set()

    def place(self, batch: Any) -> Any:
        return trees.map_tensors(lambda t: t.to(self.where, non_blocking=self.is_real_cuda), batch)

    def on_host(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu if self.is_real_cuda else marks.is_on_host(tensor)

    def empty_like(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(tensor, device=self.where, requires_grad=False)

    def host_bytes(self, size: int) -> torch.Tensor:
        if self.is_real_cuda:
            return self._pinner.empty(size)
        memory = torch.empty(size, dtype=torch.uint8)
        return marks.put_on_host(memory) if self.hardware.is_cuda else memory

    def host_like(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        dtype = dtype or tensor.dtype
        return shaped_like(self.host_bytes(tensor.numel() * dtype.itemsize), tensor, dtype)

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor itself if it is in the right place already, else a copy."""
        if not self.is_real_cuda:
            return marks.put_on_host(tensor) if self.hardware.is_cuda else tensor
        if tensor.is_cpu and (self._pinner.failed or tensor.is_pinned()):
            return tensor
        return self.host_like(tensor).copy_(tensor)

    @contextmanager
    def lane(self, name: str, *, after: Token = None) -> Iterator[None]:
        """Queue the work inside on a side stream, once `after` has been reached."""
        self._busy.add(name)
        if self.is_real_cuda:
            if name not in self._streams:
                self._streams[name] = torch.cuda.Stream(self.where)
            with torch.cuda.stream(self._streams[name]):
                self.wait(after)
                yield
            return
        marks.note("lane", name)
        try:
            self.wait(after)
            yield
        finally:
            marks.note("lane", None)

    def signal(self) -> Token:
        if self.is_real_cuda:
            return torch.cuda.current_stream(self.where).record_event()
        token = object()
        marks.note("signal", token)
        return token

    def wait(self, token: Token) -> None:
        if token is None:
            return
        if self.is_real_cuda:
            torch.cuda.current_stream(self.where).wait_event(token)
        else:
            marks.note("wait", token)

    def join(self) -> None:
        """Block until the side streams are done, so that host memory can be read."""
        for name in list(self._busy):
            with self.lane(name):
                token = self.signal()
            self.wait(token)
            if self.is_real_cuda:
                token.synchronize()
        self._busy.clear()


class InFlight:
    """Keeps tensors alive while side streams use them.

    The main stream waits before it lets go, which frees memory at a fixed point of the step.
    `record_stream` would free it whenever the copy happens to end, and no prediction could hold.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._held: deque[tuple[Any, int, list[Token]]] = deque()

    def hold(self, tensors: Any, size: int, tokens: list[Token]) -> None:
        self._held.append((tensors, size, tokens))

    def trim(self, limit: int) -> None:
        """Let go of the oldest, but never the newest, until at most `limit` bytes are held."""
        while len(self._held) > 1 and sum(size for _, size, _ in self._held) > limit:
            self._release_oldest()

    def drain(self) -> None:
        while self._held:
            self._release_oldest()

    def _release_oldest(self) -> None:
        for token in self._held[0][2]:
            self._device.wait(token)
        self._held.popleft()


def shaped_like(memory: torch.Tensor, model: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The start of a byte buffer, as a tensor with the shape and memory order of `model`."""
    dtype = dtype or model.dtype
    flat = memory[: model.numel() * dtype.itemsize].view(dtype)
    if model.is_contiguous():
        return flat.view(model.shape)
    order = sorted(range(model.dim()), key=model.stride, reverse=True)
    return flat.view([model.size(d) for d in order]).permute([order.index(d) for d in range(model.dim())])


def size_of(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()
