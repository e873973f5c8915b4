"""Run blocks compiled: compared with themselves once, and within a bound on the time spent compiling."""

import time
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from leanstep import _torch
from leanstep.core import trees
from leanstep.core.faults import PlanViolation, is_out_of_memory, logger, tolerate
from leanstep.core.reasons import Code
from leanstep.core.resources import Resource
from leanstep.runtime.blocks import Block, Forward
from leanstep.runtime.generators import RandomState, torch_generators
from leanstep.runtime.hooks import Hooks
from leanstep.runtime.reach import Reach
from leanstep.runtime.samples import is_like, sample_of
from leanstep.runtime.snapshot import Effects, Snapshot, SnapshotScope

MOST_SECONDS = 90  # in calls that compiled. After that, what is not compiled yet runs as it is
_MOST_VARIANTS = 32  # of one block's code: each stage of a convolutional model is one
_TOLERANCE, _HALF_TOLERANCE = (
    1e-2,
    0.1,
)  # TF32 and fused kernels round otherwise. A wrong kernel gives about 1


class Compiler:
    """Serves the blocks of one plan."""

    def __init__(self, hooks: Hooks, strategy: str) -> None:
        self._hooks, self._strategy = hooks, strategy
        self._seconds = 0.0
        self._compared: set[type] = set()
        # A CUDA graph has one shape, for which kernels of fixed sizes are faster.
        self._options: Any = {"dynamic": False} if Resource.LAUNCHES in hooks.claims else {}

    def wrap(self, block: Block, effects: Effects | None, forward: Forward) -> Forward:
        """Without `effects`, the block cannot be run twice, and so is not compared."""
        compiled = cache(
            lambda: self._hooks.eager.exempt(self._bounded(torch.compile(forward, **self._options)))
        )

        def run(*args: Any, **kwargs: Any) -> Any:
            if effects is not None and type(block.module) not in self._compared and torch.is_grad_enabled():
                self._compared.add(type(block.module))
                self._compare(block, effects, (forward, compiled()), args, kwargs)
            return compiled()(*args, **kwargs)

        return run

    def _bounded(self, compiled: Forward) -> Forward:
        def run(*args: Any, **kwargs: Any) -> Any:
            graphs, start, is_late = (
                _torch.compiled_graphs(),
                time.perf_counter(),
                self._seconds > MOST_SECONDS,
            )
            stance = torch.compiler.set_stance("eager_on_recompile") if is_late else nullcontext()
            try:
                with stance, _torch.recompile_limit(_MOST_VARIANTS):
                    return compiled(*args, **kwargs)
            except Exception as error:
                if not _torch.is_compilers(error) or is_out_of_memory(error):
                    raise
                reason = f"compiling failed: {tolerate(error, 'Compiling')[:-1]}"
            finally:
                if _torch.compiled_graphs() != graphs:
                    self._seconds += time.perf_counter() - start
                    if self._seconds > MOST_SECONDS:
                        logger.warning(
                            "leanstep: compiling has taken %d s, so no more is compiled.", self._seconds
                        )
            raise PlanViolation(self._strategy, reason, Code.LASTING)

        return run

    def _compare(self, block: Block, effects: Effects, forms: Any, args: Any, kwargs: Any) -> None:
        """On the real inputs, so that it takes no second compilation."""
        device, found = self._hooks.backend.device, []
        scope = SnapshotScope(lambda: Reach(block.named_modules(), parameters=False), effects, device)
        objects = [leaf for leaf in trees.leaves((args, kwargs)).values() if not isinstance(leaf, Tensor)]
        for forward in forms:
            snapshot, draws = Snapshot(scope, objects), RandomState(torch_generators(device))
            try:
                found.append(_results(block, forward, args, kwargs))
                if draws.advanced():  # compiled code draws other numbers
                    return
            except torch.OutOfMemoryError:
                logger.warning("leanstep: there is no room to compare %s with its compiled form.", block.name)
                return
            finally:
                snapshot.restore()
        is_half = torch.is_autocast_enabled(device.type) or any(
            p.element_size() < 4 for p in block.module.parameters()
        )
        for expected, actual in zip(*found, strict=True):
            if not is_like(actual, expected, _HALF_TOLERANCE if is_half else _TOLERANCE):
                raise PlanViolation(
                    self._strategy, f"{block.name} gives another result when compiled", Code.LASTING
                )


def _results(block: Block, forward: Forward, args: Any, kwargs: Any) -> tuple[Tensor, Tensor]:
    """Some elements of the outputs, and of the gradients for a fixed one of theirs."""
    leaves = {t: t.detach().requires_grad_(t.requires_grad) for t in trees.tensors_in((args, kwargs))}
    args, kwargs = trees.map_tensors(leaves.__getitem__, (args, kwargs))
    sources = [tensor for tensor in (*leaves.values(), *block.module.parameters()) if tensor.requires_grad]
    with saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        outputs = [t for t in trees.tensors_in(forward(*args, **kwargs)) if t.requires_grad]
        slopes = [torch.arange(t.numel(), device=t.device).view(t.shape).sin().to(t.dtype) for t in outputs]
        gradients = torch.autograd.grad(outputs, sources, slopes, materialize_grads=True) if outputs else ()
    torch.clear_autocast_cache()  # its casts belong to the graph that has just been freed
    return sample_of(outputs), sample_of(gradients)
