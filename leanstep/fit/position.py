"""Where `fit` is, saved with the state so that it can go on from there."""

import dataclasses
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from leanstep.core.errors import StateError

Goal = list[int | None]  # the epochs and the steps that a call to fit asked for


@dataclass
class Position:
    epoch: int = 0  # epochs finished, over all calls to fit
    batch: int = 0  # batches of this epoch that were trained on
    step: int = 0  # batches trained on, over all calls to fit
    loss_sum: float = 0.0  # over this epoch
    goals: list[Goal] = field(default_factory=list)  # one for each call to fit, the current one last
    first_epoch: int = 0  # where the current call began
    first_step: int = 0
    finished: bool = True  # the current call reached its goal, or a callback ended it
    parts: dict[str, Any] = field(default_factory=dict)  # the state of the loader and of each callback

    def __post_init__(self) -> None:
        self.unread_losses: list[torch.Tensor] = []  # reading one waits for the device
        self.losses: list[float] = []  # of the current call, in this process
        self.live_parts: dict[str, Any] = {}
        self.iterator: object = None  # the latest loader, if it can be read only once
        self.chores: deque[tuple[Any, ...]] = deque()  # left to do after the latest step or epoch
        self.reload: Callable[[], object] | None = None  # loads the state that this was loaded with
        self._calls_to_repeat: list[Goal] = []  # after loading, those that the script will make again

    def to_dict(self) -> dict[str, Any]:
        """The position as numbers, text and containers, with the tensors and arrays of its parts."""
        self.read_losses()
        self.parts.update({name: part.state_dict() for name, part in self.live_parts.items()})
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Position":
        try:
            position = cls(**data)
        except TypeError as error:
            raise StateError(
                f"The saved position of fit is unreadable ({error}). Upgrade leanstep."
            ) from None
        position.goals, position.parts = [list(goal) for goal in position.goals], dict(position.parts)
        position._calls_to_repeat = list(position.goals)
        return position

    def advance(self, loss: torch.Tensor) -> None:
        self.batch += 1
        self.step += 1
        self.unread_losses.append(loss)

    def read_losses(self) -> None:
        if self.unread_losses:
            values = torch.stack([loss.reshape(()) for loss in self.unread_losses]).tolist()
            self.unread_losses.clear()
            self.losses += values
            self.loss_sum = sum(values, self.loss_sum)

    def next_epoch(self) -> None:
        self.read_losses()
        self.epoch, self.batch, self.loss_sum = self.epoch + 1, 0, 0.0

    @property
    def just_loaded(self) -> bool:
        return bool(self._calls_to_repeat)

    def begin(self, goal: Goal) -> bool:
        """Start a call to fit, or go on with an unfinished or a loaded one. False if it is done already."""
        self.losses = []
        pending = self._calls_to_repeat
        if len(pending) == 1 and len(self.goals) > 1 and self.reload is not None:
            self.reload()  # it already holds what the script has changed between the calls that were skipped
        if pending and pending[0] == goal and (len(pending) > 1 or self.finished):
            del pending[0]
            return False
        if pending or self.chores or not self.finished:
            self.goals[-1] = goal
        else:
            if self.batch:
                self.next_epoch()
            self.goals.append(goal)
            self.parts.pop("loader", None)
            self.first_epoch, self.first_step = self.epoch, self.step
        pending.clear()
        self.finished = False
        return True
