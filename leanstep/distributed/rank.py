"""One rank of a real job: the `Job` that the controller and the trainer work through."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from leanstep.analysis.analysis import Analysis
from leanstep.analysis.splits import guess_axes
from leanstep.backends.backend import Backend
from leanstep.core.errors import TraceError, UpdateInterruptedError, UsageError
from leanstep.core.faults import Failure, PlanViolation, attempted, logger
from leanstep.core.options import Options
from leanstep.core.plans import Plan
from leanstep.distributed.layout import JobLayout
from leanstep.distributed.process_group import ProcessGroup
from leanstep.distributed.replicas import Replicas
from leanstep.distributed.sharing import Sharer
from leanstep.runtime.hooks import Hooks
from leanstep.runtime.optimizer_traits import OptimizerTraits
from leanstep.runtime.splitting import Split
from leanstep.runtime.step import StepResult
from leanstep.runtime.workload import Workload
from leanstep.tracing.context import TracingContext

T = TypeVar("T")


class Rank:
    def __init__(self, workload: Workload, backend: Backend, options: Options, given: Plan | None) -> None:
        if backend.is_accelerator:
            torch.cuda.set_device(backend.device)
        self.group = ProcessGroup(backend.hardware, backend.device)
        self.layout = JobLayout(workload, self.group)
        self.is_main = self.group.rank == 0
        self._options = replace(options, verify=True, ranks=1)
        self._sharer = Sharer(self.group, self._find_split)
        self._borrowed: Any = None  # the latest share, if it stands in for rows that this rank did not get
        self._inside_whole = False
        self._resident_buckets = 0
        self._start_alike(workload, given)

    def _start_alike(self, workload: Workload, given: Plan | None) -> None:
        """As DDP does, every rank starts from the main rank's weights and buffers."""
        job, tensors = self.group, [*workload.parameters(), *workload.model.buffers()]
        with job.together("making the trainer"):
            if any(map(torch.nn.parameter.is_lazy, tensors)):
                raise UsageError(
                    "The model has lazy layers with no shapes yet. Run one batch through it first."
                )
            outline = repr([(t.shape, t.dtype, t.requires_grad, t.device.type) for t in tensors])
            if len(set(job.gather("making the trainer", (outline, given)))) > 1:
                raise UsageError(
                    "The ranks have different models or plans. Build the same ones on every rank."
                )
            for tensor in tensors:
                if tensor.layout == torch.strided and tensor.numel() and 0 not in tensor.stride():
                    job.copy_from_main(tensor.data)

    def gather(self, topic: str, value: T) -> list[T]:
        return self.group.gather(topic, value)

    def together(self, topic: str) -> AbstractContextManager[None]:
        return self.group.together(topic)

    @contextmanager
    def around_batch(self, batch: Any) -> Iterator[None]:
        self.check_outside()
        self.layout.follow_user()
        group = self.group
        group.idle, self._borrowed = self._borrowed is not None and batch is self._borrowed, None
        before = logger.disabled
        logger.disabled |= not self.is_main  # which has the same to say
        try:
            yield
        finally:
            logger.disabled = before

    def as_whole(self) -> AbstractContextManager[None]:
        self.check_outside()
        return self.layout.as_whole()

    def connect(self, hooks: Hooks) -> None:
        if isinstance(hooks.reducer, Replicas):
            hooks.reducer.group, hooks.reducer.layout = self.group, self.layout

    def attempt(
        self, run: Callable[[bool], StepResult], hooks: Hooks, *, rearranges: bool
    ) -> StepResult | Failure:
        group, layout = self.group, self.layout
        # One rank alone may have made a report, which takes DDP and FSDP2 apart.
        idle, stale, moved = zip(
            *group.gather("a step", (group.idle, not layout.is_arranged, rearranges)), strict=True
        )
        group.working = idle.count(False)
        if any(stale):
            layout.drop_buckets()
        hooks.progress.updater, self._resident_buckets = None, self.layout.bucket_bytes
        try:
            with group.together("a step"):
                result = attempted(
                    partial(run, any(stale + moved))
                )  # which lets go of a failed step's tensors
                if not isinstance(result, Failure):
                    return result
                raise (
                    PlanViolation(result.strategy, result.reason)
                    if result.strategy
                    else torch.OutOfMemoryError("out of memory")
                )
        except Exception:
            faults = group.faults
            self.layout.reset()
            if not faults or not all(fault.can_replan for fault in faults):
                raise
        if any(group.gather("a failed step", hooks.progress.has_updated)):
            raise UpdateInterruptedError(
                f"Rank {faults[0].rank} ran out of memory in the update, after other weights had changed, so "
                "every rank stops. Resume from the last saved state, with a lower budget."
            )
        return Failure(faults[0].strategy, faults[0].text if faults[0].strategy else "")

    def unseen_bytes(self) -> int:
        return self._resident_buckets

    def has_sharded_weights(self) -> bool:
        return bool(self.layout.shards.weights)

    @contextmanager
    def around_verification(self) -> Iterator[None]:
        """Hide sharded state: while planning it has no data, and verification would move it to the device."""
        states = self.layout.workload.optimizer.state
        hidden = {
            parameter: states.pop(parameter) for parameter in self.layout.shards.states if parameter in states
        }
        try:
            yield
        finally:
            states.update(hidden)

    def check_outside(self) -> None:
        if self._inside_whole:
            raise UsageError(
                "The trainer cannot be used inside `with trainer.whole_model()`. Leave it first."
            )

    def share_of(self, batch: Any, loader: Any) -> Any:
        share, idle = self._sharer.share(batch, loader)
        self._borrowed = share if idle else None
        return share

    def _find_split(self, batch: Any) -> Split | None:
        workload = replace(self.layout.workload, batch=batch)
        if workload.split_batch is not None:
            return Split({}, splitter=workload.split_batch)
        with self.layout.as_whole(), suppress(TraceError):
            found = Analysis(
                workload, TracingContext(self.group.hardware), OptimizerTraits(""), self._options
            ).split
            if split := found if isinstance(found, Split) else found.guess:
                return split
        return next(map(Split, guess_axes(batch, single_row=True)), None)

    def is_idle(self) -> bool:
        return self.group.idle

    @contextmanager
    def whole_model(self) -> Iterator[None]:
        self.check_outside()
        with self.layout.whole_weights():
            self._inside_whole = True
            try:
                yield
            finally:
                self._inside_whole = False

    def release(self, *, after_error: bool) -> bool:
        self.check_outside()
        if after_error and self.layout.shards.states:
            return False
        self.layout.drop_buckets()
        if self.layout.shards.states:
            with self.group.together("closing the trainer"):
                self.layout.make_whole()
        return True
