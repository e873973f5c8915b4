"""Puts FSDP2 around weights that are sharded already, and takes it off again. Neither needs another rank."""

import warnings
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

from leanstep._torch import fsdp as internals
from leanstep.core.errors import UsageError
from leanstep.distributed.process_group import ProcessGroup
from leanstep.distributed.shards import Shards
from leanstep.distributed.units import Unit, homes_of, install
from leanstep.runtime.weak import weakly

T = TypeVar("T")


def as_dtensor(rows: Tensor, shape: torch.Size, mesh: DeviceMesh) -> DTensor:
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(rows, mesh, [Shard(0)], run_check=False, shape=shape, stride=stride)


class _Root(nn.Module):
    """Its forward is the whole loss, so loss_fn may call any method and read the root's weights."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, loss: Callable[[], Tensor]) -> Tensor:
        return loss()


class _Collective:
    """FSDP2 calls this for a unit's gather or its reduction. The ranks meet first."""

    def __init__(self, run: Callable[[Tensor, Tensor], None]) -> None:
        self._run = run

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self._run(output_tensor, input_tensor)


class _Before:
    """A module as it was. FSDP2 changes its class, adds attributes and hooks, and has no undo."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._class = module, type(module)
        self._names = set(vars(module))
        self._hooks = {n: set(table) for n, table in vars(module).items() if _is_hook_table(n, table)}

    def note_changes(self) -> None:
        self._names = vars(self._module).keys() - self._names
        self._hooks = {name: vars(self._module)[name].keys() - keys for name, keys in self._hooks.items()}

    def restore(self) -> None:
        attributes = vars(self._module)
        self._module.__class__ = self._class
        internals.forget_fsdp(self._module)
        for name in self._names:
            attributes.pop(name, None)
        for name, keys in self._hooks.items():
            for key in keys:
                attributes[name].pop(key, None)


def _is_hook_table(name: str, value: Any) -> bool:
    return name.startswith("_") and "hooks" in name and isinstance(value, dict)


class FullySharded:
    def __init__(self, model: nn.Module, units: Sequence[Unit], shards: Shards, job: ProcessGroup) -> None:
        self.units, self._job, self._root = units, job, _Root(model)
        self._homes = homes_of(model, [weight for unit in units for weight in unit.weights])
        self._fired: dict[Unit, list[int]] = {unit: [] for unit in units}  # weights with a gradient waiting
        self._watched: set[Tensor] = set()
        self._counts, self._running = True, False
        self._before = [_Before(module) for module in model.modules()]
        self.sharded: dict[Tensor, Tensor] = {}  # the model's parameter, by the optimizer's
        try:
            self._wrap(model, shards.weights)
        except BaseException:
            self._note_changes()
            self.remove()
            raise
        self._note_changes()

    def _note_changes(self) -> None:
        for before in self._before:
            before.note_changes()

    def _wrap(self, model: nn.Module, shapes: dict[Tensor, torch.Size]) -> None:
        job = self._job
        # The trace has shown that no unit's output is changed in place, which is what this warns of.
        warnings.filterwarnings("ignore", r"FSDP2-wrapped module .* returned a view")
        mesh = DeviceMesh.from_group(job.device_group, job.where.type)
        whole = {parameter for parameter in model.parameters() if parameter not in self._homes}
        # FSDP2 is shown the shapes only, and then takes up the rows that this rank holds.
        install(self._homes, lambda p: nn.Parameter(p.new_empty(shapes[p], device="meta"), p.requires_grad))
        for unit in reversed(self.units):
            module = self._root if unit.module is None else unit.module
            wrapped: Any = fully_shard(
                module, mesh=mesh, reshard_after_forward=unit.module is not None, ignored_params=whole
            )
            if unit.weights and job.count > 1:
                wrapped.set_gradient_divide_factor(1.0)  # the losses carry their weights already
                wrapped.set_force_sum_reduction_for_comms(True)
                wrapped.set_custom_all_gather(_Collective(partial(self._gather, unit)))
                wrapped.set_custom_reduce_scatter(_Collective(partial(self._scatter, unit)))
            module.register_forward_pre_hook(partial(self._watch, unit))
        self.sharded = {
            p: nn.Parameter(as_dtensor(p.data, shapes[p], mesh), p.requires_grad) for p in self._homes
        }
        install(self._homes, self.sharded.__getitem__)
        model.register_forward_pre_hook(self._refuse_stray_call, prepend=True)
        internals.start_fsdp(self._root)
        with torch.no_grad():
            for parameter, sharded in self.sharded.items():
                parameter.data = sharded.to_local()  # type: ignore[attr-defined]  # it may have been padded

    def remove(self) -> None:
        install(self._homes, lambda parameter: parameter)
        for before in self._before:
            before.restore()
        for sharded in self.sharded.values():
            sharded.grad = None
        self.sharded, self._watched = {}, set()

    def _refuse_stray_call(self, *_: Any) -> None:
        if not self._running:
            raise UsageError(
                "The model's weights are sharded between the ranks, so it runs only inside step() and "
                "evaluate(). To call it yourself, use `with trainer.whole_model():` or close() the trainer."
            )

    def _gather(self, unit: Unit, whole: Tensor, _: Tensor) -> None:
        self._job.meet(f"gathering {unit.name or 'the root'}")
        self._job.join_rows(whole)

    def _scatter(self, unit: Unit, own: Tensor, whole: Tensor) -> None:
        # FSDP2 packs whichever gradients there are, and would add up those of different weights.
        which, self._fired[unit] = zlib.crc32(repr(sorted(set(self._fired[unit]))).encode()), []
        self._job.meet(f"reducing the gradients ({which:08x}) of {unit.name or 'the root'}")
        self._job.add_up_rows(own, whole)

    def _watch(self, unit: Unit, *_: Any) -> None:
        for index, weight in enumerate(map(self.gathered, unit.weights)):
            if weight.requires_grad and weight not in self._watched:
                self._watched.add(weight)
                hook = weakly(FullySharded._on_gradient, self, self.units.index(unit), index)
                weight.register_post_accumulate_grad_hook(hook)

    def _on_gradient(self, unit: int, index: int, weight: Tensor) -> None:
        if self._job.count > 1:
            self._fired[self.units[unit]].append(index)
        if not self._counts and weight.grad is not None:
            weight.grad.zero_()

    def gathered(self, parameter: Tensor) -> Tensor:
        table, name = self._homes[parameter][0]
        return table[name]

    def micro_batch(self) -> AbstractContextManager[None]:
        return nullcontext()

    def around(self, forward: Callable[[], Any]) -> Any:
        outputs = []

        def loss() -> Tensor:
            result, rest = forward()
            outputs.append(rest)
            return result.clone()  # FSDP2 hooks it, and warns about views

        self._running = True
        return self._root(loss), outputs.pop()

    @torch.no_grad()
    def backward(self, loss: Tensor, *, counts: bool) -> None:
        self._counts = counts
        loss.backward()
        for parameter, sharded in self.sharded.items():
            if parameter.grad is None and sharded.grad is not None:
                parameter.grad = sharded.grad.to_local()  # type: ignore[attr-defined]

    def end_step(self) -> None:
        self._running = False
        self._root.reshard()  # type: ignore[operator]
        for sharded in self.sharded.values():
            sharded.grad = None
