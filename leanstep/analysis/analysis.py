"""What strategies know about a workload. Each fact is found when it is first asked for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, TypeVar

import torch

from leanstep import _torch
from leanstep.analysis.dry_run import DryRun
from leanstep.analysis.partition import Partitioner
from leanstep.analysis.profile import ForwardProfile, profile_forward
from leanstep.analysis.splits import Unsplittable, find_split
from leanstep.backends.backend import size_of
from leanstep.core.options import Options
from leanstep.runtime.blocks import Block
from leanstep.runtime.hooks import Hooks
from leanstep.runtime.optimizer_traits import OptimizerTraits
from leanstep.runtime.passes import Passes
from leanstep.runtime.scaling import DTYPES
from leanstep.runtime.snapshot import Effects
from leanstep.runtime.splitting import Split
from leanstep.runtime.workload import Workload
from leanstep.tracing.context import TracingContext
from leanstep.tracing.footprint import peak_bytes

T = TypeVar("T")


class Analysis:
    def __init__(
        self, workload: Workload, context: TracingContext, traits: OptimizerTraits, options: Options
    ) -> None:
        self.workload, self.context, self.traits, self.options = workload, context, traits, options
        self.hardware, self.ranks = context.hardware, options.ranks
        self.compiles = options.compile or any(map(_torch.compiled_by_user, workload.model.modules()))
        self.barred_blocks: dict[str, str] = {}  # failed verification, and how
        self.rank_coupling = ""  # why real data showed that the ranks' rows cannot be weighted
        self._facts: dict[Any, Any] = {}
        self.block = cache(partial(Block.find, workload.model))
        self.effects = cache(self._effects)

    @contextmanager
    def dry_run(self, batch: Any) -> Iterator[DryRun]:
        """Open a plain pass over `batch`, in the precision that the user asked for."""
        hooks = Hooks(self.workload, self.context.backend, self.traits)
        if dtype := DTYPES.get(self.options.mixed_precision):
            hooks.around_forward.append(partial(torch.autocast, hooks.backend.device.type, dtype))
        with self.context.traced(replace(self.workload, batch=batch)) as traced:
            yield DryRun(
                self.workload, hooks, Passes(hooks, self.workload.loss_fn), traced.batch, traced.trace
            )

    @cached_property
    def profile(self) -> ForwardProfile:
        try:
            return self._profile(sees_saves=True)
        except Exception as error:
            if not _torch.refuses_saved_tensor_hooks(error):
                raise
        return self._profile(sees_saves=False)

    def _profile(self, *, sees_saves: bool) -> ForwardProfile:
        with self.dry_run(self.workload.batch) as run:
            profile = profile_forward(run, sees_saves=sees_saves)
            trace = run.trace()
        profile.peak_bytes = peak_bytes(trace, self.hardware) + trace.uncertain_bytes
        return profile

    @cached_property
    def trained_bytes(self) -> int:
        """Of the weights that get a gradient."""
        return sum(map(size_of, self.profile.gradient_order))

    @property
    def state_bytes(self) -> float:
        """Of the optimizer's state for those weights."""
        return self.trained_bytes * self.traits.state_copies

    @cached_property
    def partitioner(self) -> Partitioner:
        return Partitioner(self.workload.model, self.profile, self.barred_blocks)

    @cached_property
    def blocks(self) -> list[Block]:
        return self.partitioner.activation_blocks()

    @cached_property
    def split(self) -> Split | Unsplittable:
        return find_split(self.workload, self.dry_run, self.profile, is_alone=self.ranks == 1)

    @cached_property
    def step_effects(self) -> Effects:
        """What must be saved to take a whole step back."""
        return self.profile.effects()

    def _effects(self, block: Block) -> Effects:
        effects = self.profile.effects(self.partitioner.calls_of(block))
        return replace(effects, is_partial=not self.options.owns_loop)

    def reduces_to_scalar(self, block: Block) -> bool:
        calls = self.partitioner.calls_of(block)
        return any(call.start <= time < call.end for call in calls for time in self.profile.scalar_reductions)

    def fact(self, find: Callable[["Analysis"], T]) -> T:
        """A strategy's own finding, made once."""
        if find not in self._facts:
            self._facts[find] = find(self)
        return self._facts[find]
