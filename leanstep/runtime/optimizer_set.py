"""Several optimizers that are stepped together, seen as one."""

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from leanstep.core.errors import UsageError


class OptimizerSet(Optimizer):
    """Its groups and its state are views of its parts', so that nothing is held twice."""

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        self.parts, self.defaults = list(parts), {}
        owned = [{p for group in part.param_groups for p in group["params"]} for part in parts]
        if len(set().union(*owned)) < sum(map(len, owned)):
            raise UsageError(
                "Two of the optimizers hold the same parameter. Give each parameter to just one."
            )
        self.state = _States(self.parts)  # type: ignore[assignment]

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for part in self.parts for group in part.param_groups]

    def step(self) -> None:  # type: ignore[override]
        for part in self.parts:
            part.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for part in self.parts:
            part.zero_grad() if set_to_none else part.zero_grad(set_to_none)

    def __getitem__(self, index: int) -> Optimizer:
        return self.parts[index]

    def __len__(self) -> int:
        return len(self.parts)

    def __repr__(self) -> str:
        return repr(self.parts)

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for part, state in zip(self.parts, state_dict["parts"], strict=True):
            part.load_state_dict(state)


class SchedulerSet(list[Any]):
    """Several schedulers that are stepped together."""

    def step(self) -> None:
        for scheduler in self:
            scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [(type(scheduler).__name__, scheduler.state_dict()) for scheduler in self]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for scheduler, (name, state) in zip(self, state_dict["parts"], strict=True):
            if name != type(scheduler).__name__:
                raise ValueError(f"a {name} was saved in the place of the {type(scheduler).__name__}")
            scheduler.load_state_dict(state)


class _States(MutableMapping[Tensor, Any]):
    def __init__(self, parts: list[Optimizer]) -> None:
        self._parts = parts
        self._owners: dict[Tensor, Optimizer] = {}

    def _table(self, parameter: Tensor) -> Any:
        if parameter not in self._owners:
            self._owners = {p: part for part in self._parts for g in part.param_groups for p in g["params"]}
        return self._owners[parameter].state

    def __contains__(self, parameter: object) -> bool:
        return any(parameter in part.state for part in self._parts)

    def get(self, parameter: Tensor, default: Any = None) -> Any:  # type: ignore[override]
        return next((part.state[parameter] for part in self._parts if parameter in part.state), default)

    def __getitem__(self, parameter: Tensor) -> Any:
        return self._table(parameter)[parameter]

    def __setitem__(self, parameter: Tensor, state: Any) -> None:
        self._table(parameter)[parameter] = state

    def __delitem__(self, parameter: Tensor) -> None:
        del self._table(parameter)[parameter]

    def __iter__(self) -> Iterator[Tensor]:
        return (parameter for part in self._parts for parameter in part.state)

    def __len__(self) -> int:
        return sum(len(part.state) for part in self._parts)


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    """The user's own optimizers."""
    return optimizer.parts if isinstance(optimizer, OptimizerSet) else [optimizer]


def joined(optimizers: Any) -> Any:
    """One optimizer for a list of them. Anything else is returned as it is."""
    if not isinstance(optimizers, list | tuple):
        return optimizers
    if not optimizers:
        raise UsageError("The list of optimizers is empty. Pass one or more.")
    for other in (part for part in optimizers if not isinstance(part, Optimizer)):
        raise UsageError(
            f"The list of optimizers holds a {type(other).__name__}. "
            "Pass built ones, such as torch.optim.AdamW(model.parameters())."
        )
    parts = [part for optimizer in optimizers for part in parts_of(optimizer)]
    return parts[0] if len(parts) == 1 else OptimizerSet(parts)
