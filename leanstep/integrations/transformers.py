"""transformers' `Trainer`, and its subclasses in TRL and sentence-transformers, inside a memory budget."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor, nn

from leanstep.attachment.loop import Loop, Under, without_training
from leanstep.attachment.plans import Settings
from leanstep.attachment.programs import Call
from leanstep.attachment.unwrapping import one_optimizer
from leanstep.core.errors import LeanstepError, UsageError
from leanstep.integrations.common import for_trainer, require, settings_of, several_devices
from leanstep.integrations.trl import head_within
from leanstep.reporting.report import Report

__all__ = ["lean_trainer"]

T = TypeVar("T")
# A module's flag, from transformers 5.23 on and before.
_CHECKPOINTS = [f"{kind}_checkpointing" for kind in ("activation", "gradient")]


def lean_trainer(trainer: type[T], budget: int | str = "auto", **options: Any) -> type[T]:
    """Return a subclass of a `Trainer` that trains inside a memory budget.

    It is built and used as the class that it comes from, and `trainer.lean.report()` explains its plan.

    Args:
        trainer: `transformers.Trainer`, or any subclass.
        budget: Bytes, a size such as "6GiB" or "50%", or "auto" for all that is free.
        options: Those of `leanstep.attach`. Clipping, precision and the schedule stay the trainer's own.
    """
    return subclass(trainer, partial(Driver, settings_of(budget, options)))


def subclass(trainer: Any, make_driver: Callable[[Any], "Driver"]) -> Any:
    stock = require("transformers", "transformers", (5, 17), 6).Trainer
    if not (isinstance(trainer, type) and issubclass(trainer, stock)):
        raise UsageError(
            f"lean_trainer takes a Trainer class, and not {getattr(trainer, '__name__', 'a built object')}. "
            'Write lean_trainer(Trainer, budget="8GiB")(model=model, args=args, ...).'
        )
    inner = _inner(stock)
    # A subclass's own `training_step` goes around ours, and so runs once however often ours retries.
    bases = (
        (trainer,) if is_lean(trainer) else (_Outer, inner) if trainer is stock else (_Outer, trainer, inner)
    )
    names = {"__module__": trainer.__module__, "__doc__": trainer.__doc__}
    return type(trainer)(trainer.__name__, bases, names | {"_make_driver": staticmethod(make_driver)})  # type: ignore[misc]


def is_lean(trainer: type) -> bool:
    return issubclass(trainer, _Outer)


class _Outer:
    """First in the method order."""

    _make_driver: Any
    lean: "Driver"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.lean = self._make_driver(self)
        with ExitStack() as undo:
            is_named = isinstance(args[0] if args else kwargs.get("model"), str)
            for config in (*args, *kwargs.values()) if is_named else ():
                loading: Any = getattr(config, "model_init_kwargs", False)
                named = {*(loading or ()), *(key for key, value in kwargs.items() if value is not None)}
                if loading is not False and named.isdisjoint({"device_map", "quantization_config"}):
                    on_host = {**(loading or {}), "device_map": None}  # TRL would load straight onto the card
                    undo.enter_context(patch.object(config, "model_init_kwargs", on_host))
            super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self: Any) -> None:
        super().create_accelerator_and_postprocess()  # type: ignore[misc]
        self.lean.keep_placement(self.accelerator)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not self.lean.places(model):
            super()._move_model_to_device(model, device)  # type: ignore[misc]

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self.lean.while_training:
            return super().train(*args, **kwargs)  # type: ignore[misc]

    def _load_optimizer_and_scheduler(self, *args: Any, **kwargs: Any) -> None:
        self.lean.attach()
        super()._load_optimizer_and_scheduler(*args, **kwargs)  # type: ignore[misc]

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self.lean.attach()
        return super().training_step(*args, **kwargs)  # type: ignore[misc]

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self.lean.attach_for_evaluation()
        return super().evaluate(*args, **kwargs)  # type: ignore[misc]

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        self.lean.attach_for_evaluation()
        return super().predict(*args, **kwargs)  # type: ignore[misc]


@cache
def _inner(stock: type) -> type:
    class Inner(stock):
        """Last before `Trainer` in the method order."""

        def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
            return self.lean.step(super().training_step, model, inputs, num_items_in_batch)

    return Inner


def switch_checkpoints_off(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Returns the flags that were on."""
    modules = list(model.modules())
    if any(module.training and getattr(module, "track_running_stats", False) for module in modules):
        return []  # checkpointing updates running statistics twice, and the result must stay the trainer's
    found = [(module, flag) for module in modules for flag in _CHECKPOINTS if vars(module).get(flag) is True]
    for module, flag in found:
        setattr(module, flag, False)
    return found


class Driver:
    """A trainer's `lean`. It stays attached after training, so that evaluating and saving still work."""

    def __init__(self, settings: Settings, trainer: Any) -> None:
        self._settings, self._trainer = settings, trainer
        self.loop: Loop | None = None
        self.on_refusal: Callable[[LeanstepError], None] | None = None
        self.while_training = ExitStack()
        self._optimizer: Any = None
        self._checkpointed: list[tuple[nn.Module, str]] | None = None

    def report(self) -> Report:
        """Explain the plan for the largest batch so far."""
        if self.loop is None:
            raise UsageError("There is no plan before the first step. Call train() first.")
        return self.loop.report()

    def close(self) -> None:
        """Hand the model and the optimizer back. What was offloaded returns if the device has room."""
        if self.loop is not None:
            self.loop.close()

    # Placement.

    def places(self, model: nn.Module) -> bool:
        """Whether the model's place is for the plan to decide."""
        if self.loop is not None and not self.loop.is_closed and self.loop.model is model:
            return True
        return self._settings.holds_back(model, self._trainer.args.device)

    def keep_placement(self, accelerator: Any) -> None:
        """accelerate moves the whole model and all the optimizer's state, each time it prepares them."""
        prepare_model, prepare_optimizer = accelerator.prepare_model, accelerator.prepare_optimizer

        def model(model: nn.Module, device_placement: bool | None = None, **options: Any) -> Any:
            stays = model is self._trainer.model and self.places(model)
            return prepare_model(model, False if stays else device_placement, **options)

        def optimizer(optimizer: Any, device_placement: bool | None = None) -> Any:
            return prepare_optimizer(
                optimizer, False if self.places(self._trainer.model) else device_placement
            )

        accelerator.prepare_model, accelerator.prepare_optimizer = model, optimizer

    def _on_device(self) -> Settings:
        return for_trainer(self._settings, self._trainer.args.device)

    # Training.

    def attach(self) -> None:
        trainer = self._trainer
        if self._optimizer is (optimizer := one_optimizer(trainer.optimizer)):
            return
        self.close()
        self._optimizer, self.loop = optimizer, None
        try:
            self._check_alone()
            self.loop = Loop(trainer.model, optimizer, self._on_device(), trainer)
        except LeanstepError as error:
            if self.on_refusal is None:
                self._optimizer = None
                raise
            self._refused(error)
            return
        self.loop.on_refusal = self.on_refusal and self._refused
        self.loop.on_close.callback(self._checkpoint_again)
        self.loop.plans.accumulates = trainer.args.gradient_accumulation_steps > 1

    def attach_for_evaluation(self) -> None:
        is_attached = self.loop is not None and not self.loop.is_closed
        if not is_attached and self.places(self._trainer.model):
            self._optimizer, self.loop = None, without_training(self._trainer.model, self._on_device())

    def _refused(self, error: LeanstepError) -> None:
        assert self.on_refusal is not None
        self.on_refusal(error)
        self.close()
        if next(self._trainer.model.parameters()).is_cpu:
            self._trainer.model.to(self._trainer.args.device)

    def _check_alone(self) -> None:
        trainer, wanted = self._trainer, self._settings.device
        if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
            raise several_devices("DeepSpeed" if trainer.is_deepspeed_enabled else "FSDP")
        if trainer.is_model_parallel or max(trainer.args.n_gpu, trainer.args.world_size) > 1:
            raise several_devices("several devices (CUDA_VISIBLE_DEVICES=0 gives it one)")
        if wanted is not None and torch.device(wanted).type != trainer.args.device.type:
            raise UsageError(
                f"device is {wanted}, but the trainer runs on {trainer.args.device}. Set it there."
            )

    def step(self, stock_step: Callable[..., Tensor], model: nn.Module, inputs: Any, count: Any) -> Tensor:
        """Run `Trainer.training_step` under a plan for the trainer's own `compute_loss`."""
        trainer, loop = self._trainer, self.loop
        if loop is None or loop.is_closed:
            return stock_step(model, inputs, count)
        model.train()
        inputs = trainer._prepare_inputs(inputs)  # where GRPO generates, which must happen once
        if self._checkpointed is None:
            self.while_training.enter_context(self._lean_model(loop))

        def run(under: Under, arguments: Any) -> Tensor:
            def compute_loss(*args: Any, **kwargs: Any) -> Any:
                own.close()  # so that the trainer is as it was traced
                return under(partial(trainer.compute_loss, *args, **kwargs))

            with ExitStack() as own:
                own.enter_context(patch.object(trainer, "_prepare_inputs", lambda prepared: prepared))
                own.enter_context(patch.object(trainer, "compute_loss", compute_loss))
                return stock_step(model, *arguments)

        return loop.loss_step(Call(partial(self._loss, model), (inputs, count)), run, has_backward=True)

    def _loss(self, model: nn.Module, inputs: Any, count: Any) -> Tensor:
        with self._trainer.compute_loss_context_manager():
            return self._trainer.compute_loss(model, inputs, num_items_in_batch=count)

    @contextmanager
    def _lean_model(self, loop: Loop) -> Iterator[None]:
        """Leave recomputing to the plan. If that cannot fit, the trainer's own checkpoints return."""
        self._checkpointed = switch_checkpoints_off(loop.model)
        loop.plans.before_giving_up = [self._checkpoint_again] if self._checkpointed else []
        loop.as_in_training = nullcontext
        try:
            with _head_within(loop):
                yield
        finally:
            loop.as_in_training = partial(_as_it_was, weakref.ref(loop), list(self._checkpointed or ()))
            self._checkpoint_again()
            self._checkpointed = None

    def _checkpoint_again(self) -> None:
        while self._checkpointed:
            setattr(*self._checkpointed.pop(), True)


def _head_within(loop: Loop) -> AbstractContextManager[None]:
    budget, on_cpu = loop.plans.controller.limits.budget, not loop.plans.backend.is_accelerator
    return head_within(loop.model, budget, on_cpu=on_cpu)


@contextmanager
def _as_it_was(loop: Any, checkpoints_off: list[tuple[nn.Module, str]]) -> Iterator[None]:
    """The model as the latest training ran it."""
    with ExitStack() as undo:
        for module, flag in checkpoints_off:
            undo.enter_context(patch.object(module, flag, False))
        undo.enter_context(_head_within(loop()))
        yield
