"""Lightning's `Trainer` inside a memory budget, under either of its package names."""

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, cast

import torch

from leanstep.attachment.loop import Loop, without_training
from leanstep.core.errors import LeanstepError, UsageError
from leanstep.core.frames import package_of
from leanstep.integrations.common import for_trainer, require, settings_of, several_devices
from leanstep.reporting.report import Report

__all__ = ["LeanStrategy"]

PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}


class LeanStrategy:
    """A strategy for one device that trains inside a memory budget.

    `training_step` runs once for each batch, as without it, so logs, hooks and counters are Lightning's own.

    Args:
        budget: Bytes, a size such as "6GiB" or "50%", or "auto" for all that is free.
        options: Those of `leanstep.attach`. Clipping, precision and the schedule stay the trainer's own.
    """

    strategy_name = "leanstep"
    loop: Loop | None = None
    on_refusal: Callable[[LeanstepError], None] | None = None
    parallel_devices: list[torch.device] | None = None  # the trainer fills it in

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Until a trainer takes it, it is a strategy of each package that may.
        imported = [name for name in PACKAGES if sys.modules.get(name) is not None]
        names = imported or [name for name in PACKAGES if find_spec(name)] or ["lightning"]
        return super().__new__(cls if hasattr(cls, "_declared") else _within(cast(type, cls), *names))

    def __init__(self, budget: int | str = "auto", **options: Any) -> None:
        self._settings = settings_of(budget, options)
        super().__init__()

    def report(self) -> Report:
        """Explain the plan for the largest batch so far."""
        if self.loop is None:
            raise UsageError("There is no plan before the first step. Call fit() first.")
        return self.loop.report()

    @property
    def accelerator(self) -> Any:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        packages = (package_of(kind.__module__) for kind in type(accelerator).__mro__)
        if name := next((name for name in packages if name in PACKAGES), None):
            self.__class__ = _within(self._declared, name)  # type: ignore[attr-defined]

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[0] if self.parallel_devices else torch.device("cpu")

    def model_to_device(self: Any) -> None:
        if len(self.parallel_devices or ()) > 1:
            raise several_devices(f"{len(self.parallel_devices)} devices (devices=1 gives it one)")
        wanted, device = self._settings.device, self.root_device
        if wanted is not None and torch.device(wanted).type != device.type:
            raise UsageError(
                f"device is {wanted}, but the trainer runs on {device}. Choose it by `accelerator`."
            )
        if not self._settings.holds_back(self.model, device):
            self.model.to(device)
            return
        for module in self.model.modules():
            if next(module.parameters(), None) is None:
                module.to(device)  # a metric
            elif "_device" in vars(module):
                module._device = device  # what `self.device` answers

    def setup(self: Any, trainer: Any) -> None:
        super().setup(trainer)  # type: ignore[misc]
        module, settings = self.lightning_module, for_trainer(self._settings, self.root_device)
        own = set(module.parameters())
        trained = [o for o in self.optimizers if any(p in own for g in o.param_groups for p in g["params"])]
        try:
            if trainer.state.fn == "fit" and trained:
                self._attached = self.loop = Loop(module, trained, settings)
                self.loop.plans.accumulates = trainer.accumulate_grad_batches > 1
            elif settings.holds_back(module, self.root_device):
                self._attached = without_training(module, settings)
        except LeanstepError as error:
            if self.on_refusal is None:
                raise
            self._refused(error)
        if self.loop is not None and self.on_refusal is not None:
            self.loop.on_refusal = self._refused

    def _refused(self: Any, error: LeanstepError) -> None:
        self.on_refusal(error)
        self._detach()
        self.model.to(self.root_device)

    def _detach(self) -> None:
        if (attached := vars(self).pop("_attached", None)) is not None:
            attached.close()

    def load_optimizer_state_dict(self: Any, checkpoint: Any) -> None:
        if "_attached" not in vars(self):
            super().load_optimizer_state_dict(checkpoint)  # type: ignore[misc]
            return
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)  # and the plan places it

    def teardown(self) -> None:
        self._detach()
        super().teardown()  # type: ignore[misc]


def stock_strategy(name: str) -> Any:
    require(name, "lightning", (2, 2), 3)
    return import_module(f"{PACKAGES[name]}.strategies").SingleDeviceStrategy


@cache
def _within(kind: type, *names: str) -> Any:
    bases = (kind, *map(stock_strategy, names))
    return type(bases[1])(kind.__name__, bases, {"_declared": kind, "__module__": kind.__module__})
