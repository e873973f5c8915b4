"""Keep the head's weights for logits that a loop holds across its update, and may still read."""

from weakref import WeakSet

from torch import Tensor

from leanstep import _torch
from leanstep.backends.backend import Backend, Event
from leanstep.core import tracer
from leanstep.strategies.sliced_loss.logits import HeadCall


class OldWeights:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._calls: WeakSet[HeadCall] = WeakSet()
        self._copies: dict[Tensor, tuple[int, Tensor, Event]] = {}
        self._is_expected = False  # the last update needed them

    def note(self, call: HeadCall) -> None:
        self._calls.add(call)
        if self._is_expected and self._backend.is_accelerator and not tracer.simulated():
            for weight in call.trained():
                self._copy(weight)  # so that it crosses the link during the backward pass

    def before_update(self) -> None:
        held = [call for call in self._calls if call.is_held()]
        for call in held:
            call.keep({weight: self._copy(weight) for weight in call.trained()})
        for _, _, event in self._copies.values():
            self._backend.wait(event)
        self._is_expected, self._calls, self._copies = bool(held), WeakSet(), {}

    def _copy(self, weight: Tensor) -> Tensor:
        backend, version = self._backend, _torch.version(weight)
        if weight not in self._copies or self._copies[weight][0] != version:
            with backend.stream("head", after=backend.record_event()), _torch.no_function_modes():
                copy = weight.detach().to("cpu", non_blocking=backend.is_accelerator, copy=True)
                self._copies[weight] = version, copy, backend.record_event()
        return self._copies[weight][1]
