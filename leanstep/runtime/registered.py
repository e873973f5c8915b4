"""What is registered on a module and its weights: hooks, submodules and, if asked, parameters.

A forward pass may change these: transformers adds hooks for `output_hidden_states`, say.
"""

from typing import Any

from torch import nn

_HOOKS = [name for name, table in vars(nn.Module()).items() if "hook" in name and isinstance(table, dict)]
_TABLES = [*_HOOKS, "_modules"]
_GRADIENT_HOOKS = ["_backward_hooks", "_post_accumulate_grad_hooks"]


class Registered:
    def __init__(self, module: nn.Module, *, parameters: bool) -> None:
        names, own = [*_TABLES, "_parameters"] if parameters else _TABLES, vars(module)
        # A TorchScript module has only views of some tables.
        self._own = [table for table in map(own.get, names) if isinstance(table, dict)]
        self._weights = [weight for weight in module._parameters.values() if weight is not None]

    def _tables(self) -> list[Any]:
        """A tensor's table is None before its first hook."""
        return self._own + [getattr(weight, name) for weight in self._weights for name in _GRADIENT_HOOKS]

    def read(self) -> dict[Any, Any]:
        tables = enumerate(self._tables())
        return {(index, key): value for index, table in tables if table for key, value in table.items()}

    def write(self, values: dict[Any, Any]) -> None:
        for index, table in enumerate(self._tables()):
            if table is not None:
                table.clear()  # in place, since handles and autograd refer to the table itself
                table.update({key: value for (home, key), value in values.items() if home == index})
