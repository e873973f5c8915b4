"""What a trainer does differently as one rank of a job."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from leanstep.analysis.splits import guess_axes
from leanstep.backends.backend import Backend
from leanstep.control.controller import logger
from leanstep.core.errors import TraceError, UsageError
from leanstep.core.plans import Plan
from leanstep.distributed import state
from leanstep.distributed.chooser import SharedChooser
from leanstep.distributed.layout import JobLayout, SharedWorkload
from leanstep.distributed.process_group import ProcessGroup
from leanstep.distributed.runner import SharedRunner
from leanstep.distributed.sharing import Sharer
from leanstep.distributed.solo import Solo
from leanstep.fit import randomness
from leanstep.planner.budget import Limits
from leanstep.planner.planner import Options
from leanstep.planner.predictor import Predictor
from leanstep.runtime.optimizer_traits import OptimizerTraits
from leanstep.runtime.splitting import Split
from leanstep.runtime.step import StepResult
from leanstep.runtime.workload import Workload
from leanstep.tracing.context import TracingContext


class Member(Solo):
    runner: SharedRunner

    def __init__(
        self,
        workload: Workload,
        backend: Backend,
        limits: Limits,
        options: Options,
        given: Plan | None,
        verifies: bool,
    ) -> None:
        if backend.is_accelerator:
            torch.cuda.set_device(backend.device)
        self.job = ProcessGroup(backend.hardware, backend.device)
        self.layout = JobLayout(SharedWorkload(**vars(workload)), self.job)
        options = replace(options, ranks=self.job.count)
        self.runner = SharedRunner(SharedChooser(self.layout, backend, limits, options, given, verifies))
        self.is_main = self.job.rank == 0
        self._sharer = Sharer(self.job, self._find_split)
        self._borrowed: Any = None  # the latest share, if it stands in for rows that this rank did not get
        self._inside_whole = False
        self._start_alike(workload, given)

    def _start_alike(self, workload: Workload, given: Plan | None) -> None:
        """As DDP does, every rank starts from the main rank's weights and buffers."""
        job, tensors = self.job, [*workload.parameters(), *workload.model.buffers()]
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

    def run(self, batch: Any, *, train: bool = True) -> StepResult:
        self._check_outside()
        self.job.idle = self._borrowed is not None and batch is self._borrowed
        self._borrowed = None
        with nullcontext() if self.is_main else _silenced():
            return super().run(batch, train=train)

    def _check_outside(self) -> None:
        if self._inside_whole:
            raise UsageError(
                "The trainer cannot be used inside `with trainer.whole_model()`. Leave it first."
            )

    def share_of(self, batch: Any, loader: Any) -> Any:
        share, idle = self._sharer.share(batch, loader)
        self._borrowed = share if idle else None
        return share

    def _find_split(self, batch: Any) -> Split | None:
        workload, chooser = replace(self.layout.workload, batch=batch), self.runner.chooser
        if workload.split_batch is not None:
            return Split({}, splitter=workload.split_batch)
        self.runner.forget_placement()
        with self.layout.as_whole(), suppress(TraceError):
            context, traits = TracingContext(chooser.backend.hardware), OptimizerTraits("")
            found = Predictor(workload, context, traits, chooser.options.base, can_probe=True).analysis.split
            if split := found if isinstance(found, Split) else found.guess:
                return split
        return next(map(Split, guess_axes(batch, single_row=True)), None)

    @property
    def is_idle(self) -> bool:
        return self.job.idle

    def rows_in_step(self, own: int) -> int:
        return sum(self.job.gather("counting rows", 0 if self.job.idle else own))

    def any_rank(self, flag: bool) -> bool:
        return any(self.job.gather("the end of a step of fit", flag))

    def as_planned(self) -> AbstractContextManager[None]:
        self._check_outside()
        return self.layout.as_whole()

    @contextmanager
    def whole_model(self) -> Iterator[None]:
        self._check_outside()
        self.runner.forget_placement()
        with self.layout.whole_weights():
            self._inside_whole = True
            try:
                yield
            finally:
                self._inside_whole = False

    def save(self, directory: Path, stateful: state.Stateful, extra: Mapping[str, Any]) -> None:
        self._check_outside()
        self.runner.forget_placement()
        own = {
            "random": randomness.capture(self._generators()),
            "loader": extra["position"]["parts"].get("loader"),
        }
        state.save(directory, stateful, {**extra, "ranks": self.job.gather("saving", own)}, self.layout)

    def load(self, directory: Path, stateful: state.Stateful) -> dict[str, Any]:
        self._check_outside()
        self.runner.forget_placement()
        extra = state.load(directory, stateful, self.layout)
        if len(extra.get("ranks", ())) == self.job.count:  # otherwise all go on from the main rank's
            own = extra["ranks"][self.job.rank]
            randomness.restore(self._generators(), own["random"])
            if own["loader"] is not None:
                extra["position"]["parts"]["loader"] = own["loader"]
        return extra

    def _generators(self) -> dict[str, Any]:
        return randomness.global_generators(self.job.where) | randomness.module_generators(
            self.layout.workload.model
        )

    @property
    def is_sharded(self) -> bool:
        return bool(self.layout.shards.states)

    def release(self) -> None:
        self._check_outside()
        self.layout.drop_buckets()
        if self.is_sharded:
            with self.job.together("closing the trainer"):
                self.layout.make_whole()


@contextmanager
def _silenced() -> Iterator[None]:
    """The main rank has the same to say."""
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before
