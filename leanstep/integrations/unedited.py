"""Find the training in a script that knows nothing of leanstep, and attach to it."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer

from leanstep import _torch
from leanstep.attachment.loop import Loop, without_training
from leanstep.attachment.plans import Aside, Settings
from leanstep.attachment.unwrapping import models_of, one_model
from leanstep.control.controller import Controller
from leanstep.core import tracer
from leanstep.core.errors import LeanstepError, UsageError
from leanstep.core.imports import once_imported
from leanstep.integrations import lightning, transformers
from leanstep.integrations.common import several_devices
from leanstep.runtime.optimizer_state import members
from leanstep.tracing.patching import intercepted
from leanstep.tracing.phases import this_thread


class Unedited:
    """A library's trainer gets its integration. Any other loop is attached when it first calls its model."""

    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        self._settings, self._say, self._process = settings, say, this_thread()[0]
        self._loop: Loop | None = None
        self._drivers: list[Any] = []  # each has the `loop` of a library's trainer
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._held_back: weakref.WeakKeyDictionary[nn.Module, torch.device] = weakref.WeakKeyDictionary()
        self._waiting: ExitStack | None = None  # for a model's call
        self._is_attaching = self._is_on = False
        self._taken: weakref.WeakSet[Any] = weakref.WeakSet()  # optimizers that leanstep has already
        self.has_refused = False

    @property
    def loop(self) -> Loop | None:
        """The latest that has trained."""
        loops = (self._loop, *(driver.loop for driver in reversed(self._drivers)))
        return next((loop for loop in loops if loop is not None and loop.plans.record is not None), None)

    @property
    def reason(self) -> str:
        """Why no loop has trained."""
        if self._uses_leanstep():
            return "it uses leanstep itself"
        if self._optimizers:
            return "it trained no nn.Module whose weights an optimizer holds"
        return "it built no torch.optim optimizer in this process"

    @contextmanager
    def following(self) -> Iterator[None]:
        hooks = [
            (Optimizer, "__init__", self._built),
            (Controller, "__init__", self._controlled),
            (nn.Module, "to", self._to),
            (nn.Module, "cuda", self._cuda),
        ]
        with ExitStack() as stack:
            stack.enter_context(intercepted(hooks))  # type: ignore[arg-type]
            stack.enter_context(once_imported("transformers.trainer", self._join_transformers))
            for name, package in lightning.PACKAGES.items():
                stack.enter_context(
                    once_imported(f"{package}.trainer.trainer", partial(self._join_lightning, name))
                )
            stack.callback(self._stop_waiting)
            self._is_on = True
            stack.callback(setattr, self, "_is_on", False)
            yield

    def _refused(self, error: LeanstepError) -> None:
        self.has_refused = True
        self._stop_waiting()
        self._say(f"the training runs as it is. {str(error).partition(' No weight has')[0]}")

    # Libraries.

    def _join_transformers(self, module: Any, stack: ExitStack) -> None:
        def driver(trainer: Any) -> transformers.Driver:
            self._drivers[:] = [made := transformers.Driver(self._settings, trainer)]
            made.on_refusal = self._refused
            return made

        @cache
        def lean(kind: type) -> type:
            try:
                return kind if transformers.is_lean(kind) else transformers.subclass(kind, driver)
            except UsageError as error:
                self._say(f"{error} Meanwhile the trainer is followed as any other loop.")
                return kind

        # It stays, since CPython cannot take a class's `__new__` away again.
        module.Trainer.__new__ = staticmethod(
            lambda kind, *_, **__: object.__new__(lean(kind) if self._is_on else kind)
        )

    def _join_lightning(self, name: str, module: Any, stack: ExitStack) -> None:
        def build(real: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
            real(trainer, *args, **kwargs)
            stock = trainer.strategy
            try:
                if type(stock) is not lightning.stock_strategy(name):
                    return
            except UsageError as error:
                self._say(f"{error} Meanwhile the trainer is followed as any other loop.")
                return
            lean: Any = lightning.LeanStrategy(**asdict(self._settings))
            lean.accelerator, lean.parallel_devices = stock.accelerator, [stock.root_device]
            lean.on_refusal = self._refused
            vars(lean).update(vars(stock))
            trainer._accelerator_connector.strategy = lean
            self._drivers[:] = [*[d for d in self._drivers if d.loop is not None][-1:], lean]

        stack.enter_context(intercepted([(module.Trainer, "__init__", build)]))

    # Any other loop.

    def _is_ours(self) -> bool:
        is_planning = bool(Aside.depth) or tracer.simulated()
        return self._is_attaching or is_planning or this_thread()[0] != self._process

    def _built(self, real: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        real(optimizer, *args, **kwargs)
        if not self._is_ours() and not self._uses_leanstep():
            self._optimizers.append(weakref.ref(optimizer))
            self._wait()

    def _uses_leanstep(self) -> bool:
        return bool(self._taken) and self._loop is None and not self._drivers

    def _controlled(self, real: Callable[..., None], controller: Any, workload: Any, *args: Any) -> None:
        real(controller, workload, *args)
        if not self._is_attaching:
            self._taken.update(members(workload.optimizer))
            self._held_back.pop(workload.model, None)
            self._stop_waiting()

    def _to(self, real: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        device, dtype = _torch.parse_to(*args, **kwargs)
        if device is None or not self._holds_back(module, device):
            return real(module, *args, **kwargs)
        layout = {key: value for key, value in kwargs.items() if key == "memory_format"}
        return real(module, dtype=dtype, **layout)

    def _cuda(self, real: Callable[..., Any], module: nn.Module, device: Any = None) -> Any:
        where = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cuda")
        return module if self._holds_back(module, where) else real(module, device)

    def _holds_back(self, module: nn.Module, device: torch.device) -> bool:
        if self._is_ours() or self.has_refused or device.type in ("cpu", "meta") or self._drivers:
            return False
        if self._loop is not None and not self._loop.is_closed and self._loop.model is module:
            return self._loop.plans.is_on_host()
        if holds := self._settings.holds_back(module, device):
            self._held_back[module] = device
            self._wait()
        return holds

    def _wait(self) -> None:
        if self._waiting is None:
            self._waiting = ExitStack()
            self._waiting.enter_context(intercepted([(nn.Module, "__call__", self._called)]))

    def _stop_waiting(self) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting is not None:
            waiting.close()

    def _called(self, real: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._is_ours() or not self._attaches(module):
            return real(module, *args, **kwargs)
        return nn.Module.__call__(module, *args, **kwargs)  # which the new loop now sees

    def _attaches(self, called: nn.Module) -> bool:
        if not (weights := set(called.parameters())):
            return False
        held_back = [model for model in self._held_back if not weights.isdisjoint(model.parameters())]
        if not held_back and all(weights.isdisjoint(_weights(o)) for o in self._usable_optimizers()):
            return False
        if self._drivers and not torch.is_grad_enabled():  # its trainer will attach
            return False
        self._stop_waiting()
        if self._loop is not None:
            self._loop.close()
            self._loop = None
            gc.collect()  # so that the optimizers of an earlier run are gone
        device = next(iter(self._held_back.values()), None)
        self._is_attaching = True
        try:
            self._loop = self._new_loop(called, held_back, replace(self._settings, device=device))
            self._loop.on_refusal = self._gives_up
        except LeanstepError as error:
            self._gives_up(error)
        finally:
            self._is_attaching = False
        return True

    def _new_loop(self, called: nn.Module, held_back: list[nn.Module], settings: Settings) -> Loop:
        one_model(called)
        if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
            raise several_devices(f"{distributed.get_world_size()} processes")
        optimizers = self._usable_optimizers()
        if not optimizers:
            return without_training(one_model(held_back), settings)
        models = models_of(set().union(*map(_weights, optimizers)), also=list(self._held_back))
        if _torch.compiled_by_user(called):  # so that the plan compiles its blocks
            models = [called if set(m.parameters()) == set(called.parameters()) else m for m in models]
        return Loop(models, optimizers, settings)

    def _gives_up(self, error: LeanstepError) -> None:
        self._refused(error)
        if self._loop is not None:
            self._loop.close()
        while self._held_back:
            model, device = self._held_back.popitem()
            model.to(device)

    def _usable_optimizers(self) -> list[Optimizer]:
        """Of two that hold the same weight, the later has taken the other's place."""
        alive = [
            o for reference in self._optimizers if (o := reference()) is not None and o not in self._taken
        ]
        wrapped = {inner for optimizer in alive for inner in members(optimizer)[1:]}
        found: list[Optimizer] = []
        for optimizer in reversed(alive):
            if optimizer not in wrapped and all(_weights(optimizer).isdisjoint(_weights(o)) for o in found):
                found.insert(0, optimizer)
        return found


def _weights(optimizer: Optimizer) -> set[Tensor]:
    return {weight for group in optimizer.param_groups for weight in group["params"]}
