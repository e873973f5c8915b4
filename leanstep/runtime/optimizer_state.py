"""Where an optimizer keeps things besides its `state`: in optimizers that it wraps, and in attributes."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from leanstep import _torch
from leanstep.runtime.optimizer_set import parts_of

_STANDARD = ("state", "param_groups", "defaults")
_CONTAINERS = (dict, list, tuple, set)


def members(optimizer: Optimizer) -> list[Optimizer]:
    """The user's optimizers, then those that they wrap, as Lookahead does."""
    found = list(parts_of(optimizer))
    for member in found:
        for value in _own_attributes(member):
            items = value.values() if isinstance(value, dict) else value
            for item in items if isinstance(value, _CONTAINERS) else [value]:
                if isinstance(item, Optimizer) and item not in found:
                    found.append(item)
    return found


def has_step_hooks(optimizer: Optimizer) -> bool:
    return any(map(_torch.has_step_hooks, parts_of(optimizer)))


def state_holders(optimizer: Optimizer) -> list[Optimizer]:
    """One member for each table of state, which a wrapper may share with what it wraps."""
    tables = {id(getattr(member, "state", None)): member for member in members(optimizer)}
    return [member for member in tables.values() if hasattr(member, "state")]


def extra_state(optimizer: Optimizer) -> list[Any]:
    """The members' own tensors and containers."""
    values = (value for member in members(optimizer) for value in _own_attributes(member))
    return [value for value in values if isinstance(value, (Tensor, *_CONTAINERS))]


def keep_tables(optimizer: Optimizer) -> Callable[[], None]:
    """Returns what refills the members' attributes, groups and tables of state with the same objects."""
    tables: list[Any] = [vars(member) for member in members(optimizer)]
    for holder in state_holders(optimizer):
        groups = holder.param_groups
        tables += [holder.state, groups, *groups, *(group["params"] for group in groups)]
    copies = [dict(table) if isinstance(table, Mapping) else list(table) for table in tables]

    def restore() -> None:
        for table, before in zip(tables, copies, strict=True):
            table.clear()
            (table.update if isinstance(before, dict) else table.extend)(before)

    return restore


def _own_attributes(optimizer: Optimizer) -> list[Any]:
    return [
        value
        for name, value in vars(optimizer).items()
        if name not in _STANDARD and not name.startswith("_optimizer_")  # torch's tables of hooks
    ]
