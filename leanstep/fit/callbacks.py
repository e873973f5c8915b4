"""Code that `fit` calls as it goes."""

from typing import TYPE_CHECKING, Any

import torch

from leanstep.core.errors import StateError, UsageError
from leanstep.runtime.optimizer_set import parts_of

if TYPE_CHECKING:
    from leanstep.runtime.step import StepResult


class Callback:
    """Code that `fit` calls as it goes. Override what you need; a hook that returns True ends the call."""

    def on_step(self, trainer: Any, batch: Any, result: "StepResult") -> bool | None:
        """Called after every step, with this rank's part of the batch."""

    def on_validation_batch(self, trainer: Any, batch: Any, outputs: Any) -> None:
        """Called with the outputs that `loss_fn` returned for one validation batch."""

    def on_validation(self, trainer: Any, loss: float) -> bool | None:
        """Called after every pass over the validation loader, with its mean loss."""

    def on_epoch(self, trainer: Any, metrics: dict[str, Any]) -> bool | None:
        """Called after every epoch. What it adds to `metrics` is shown, returned and passed on."""

    def state_dict(self) -> dict[str, Any]:
        """What to save with the training state, and to get back in `load_state_dict` on resuming."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class EMA(Callback):
    """An exponential moving average of the trained weights, kept on the host and so outside the budget.

    Args:
        decay: The share of the average that each update keeps.
        every: Average once in this many updates, with the decay raised to match.
    """

    def __init__(self, decay: float = 0.999, *, every: int = 1) -> None:
        if not 0 <= decay < 1 or not isinstance(every, int) or every < 1:
            raise UsageError(
                "EMA needs a decay from 0 to below 1 and a positive whole `every`, "
                f"not {decay!r} and {every!r}."
            )
        self.decay, self.every = decay, every
        self.weights: dict[str, torch.Tensor] = {}
        self._updates = 0

    @torch.no_grad()
    def on_step(self, trainer: Any, batch: Any, result: "StepResult") -> None:
        if not result.updated:
            return
        self._updates += 1
        if (self._updates - 1) % self.every:
            return
        for name, parameter in trainer.model.named_parameters():
            if not parameter.requires_grad:
                continue
            whole = parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter
            # In half precision, a step of one part in a thousand rounds to nothing.
            dtype = torch.promote_types(whole.dtype, torch.float32)
            if name in self.weights:
                self.weights[name].lerp_(whole.cpu().to(dtype), 1 - self.decay**self.every)
            else:
                self.weights[name] = whole.cpu().to(dtype, copy=True)

    @torch.no_grad()
    def copy_to(self, model: torch.nn.Module) -> None:
        """Overwrite the trained weights of `model`, or of a copy of it, with their averages."""
        parameters = dict(model.named_parameters())
        if not self.weights:
            raise UsageError("This EMA has seen no update yet. Pass it to fit(callbacks=[...]) first.")
        for name, average in self.weights.items():
            if name not in parameters or parameters[name].shape != average.shape:
                raise UsageError(
                    f"The model has no {name} of shape {list(average.shape)}. Give the trained one."
                )
        for name, average in self.weights.items():
            parameters[name].copy_(average)

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights, "updates": self._updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weights, self._updates = dict(state["weights"]), state["updates"]


class TensorBoard(Callback):
    """Logs losses, the learning rate and peak memory.

    Args:
        writer: A `torch.utils.tensorboard.SummaryWriter`, or anything with `add_scalar` and `flush`.
        every: Log once in this many steps, since reading a loss waits for the device.
    """

    def __init__(self, writer: Any, *, every: int = 10) -> None:
        if not hasattr(writer, "add_scalar") or not isinstance(every, int) or every < 1:
            raise UsageError(
                "TensorBoard needs a writer and a positive whole `every`, as in "
                "TensorBoard(SummaryWriter('runs/first'), every=10)."
            )
        self.writer, self.every = writer, every

    def on_step(self, trainer: Any, batch: Any, result: "StepResult") -> None:
        if trainer.position.step % self.every == 0:
            scalars = {
                "train/loss": result.loss,
                "train/grad_norm": result.grad_norm,
                "train/learning_rate": trainer.optimizer.param_groups[0].get("lr"),
                "memory/peak_bytes": trainer.peak_bytes,
            }
            self._log(trainer, scalars)

    def on_validation(self, trainer: Any, loss: float) -> None:
        self._log(trainer, {"validation/loss": loss})

    def on_epoch(self, trainer: Any, metrics: dict[str, Any]) -> None:
        self._log(trainer, {f"epoch/{name}": value for name, value in metrics.items()})
        self.writer.flush()

    def _log(self, trainer: Any, scalars: dict[str, Any]) -> None:
        for name, value in scalars.items() if trainer.is_main else ():
            if isinstance(value, int | float) or getattr(value, "ndim", None) == 0:
                self.writer.add_scalar(name, float(value), trainer.position.step)


class EpochScheduler(Callback):
    """Steps a scheduler after each epoch; one that waits for a plateau, after each validation if any."""

    def __init__(self, scheduler: Any, optimizer: torch.optim.Optimizer, *, validates: bool) -> None:
        if getattr(scheduler, "optimizer", optimizer) not in (optimizer, *parts_of(optimizer)) or not hasattr(
            scheduler, "step"
        ):
            raise UsageError("epoch_scheduler must be a scheduler built on the trainer's own optimizer.")
        self._scheduler, self._optimizer, self._validates = scheduler, optimizer, validates
        self._on_plateau = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)

    def on_validation(self, trainer: Any, loss: float) -> None:
        if self._on_plateau:
            self._scheduler.step(loss)

    def on_epoch(self, trainer: Any, metrics: dict[str, Any]) -> None:
        if not self._on_plateau:
            self._scheduler.step()
        elif not self._validates:
            self._scheduler.step(metrics["loss"])

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self._optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        kind = type(self._scheduler).__name__
        return {"type": kind, "scheduler": self._scheduler.state_dict(), "rates": self._rates()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["type"] != type(self._scheduler).__name__:
            raise StateError(
                f"The saved run's epoch_scheduler was {state['type']}. Resume with the same kind."
            )
        # A scheduler built after load_state has just put its first rates over the loaded ones.
        own_rates: list[Any] = getattr(self._scheduler, "get_last_lr", list)()
        if not self._on_plateau and [float(rate) for rate in own_rates] == self._rates():
            for group, rate in zip(self._optimizer.param_groups, state["rates"], strict=True):
                group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], torch.Tensor) else rate
        self._scheduler.load_state_dict(dict(state["scheduler"]))
