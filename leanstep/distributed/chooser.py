"""Every rank proposes a plan, and all take the first that suits them all."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from leanstep.backends.backend import size_of
from leanstep.control.chooser import Chooser
from leanstep.control.plan_cache import Shape
from leanstep.core.errors import UsageError
from leanstep.core.figures import Verification
from leanstep.core.plans import Plan
from leanstep.core.reasons import Code
from leanstep.distributed.layout import JobLayout
from leanstep.distributed.planner import SharedPlanner
from leanstep.distributed.process_group import ProcessGroup
from leanstep.distributed.routes import grown
from leanstep.distributed.step import split_between_ranks
from leanstep.planner.budget import Limits
from leanstep.planner.planner import Decision, Planner
from leanstep.planner.verify import Fault
from leanstep.runtime.splitting import Split
from leanstep.strategies.accumulation import GradientAccumulation
from leanstep.strategies.base import Declined
from leanstep.strategies.ddp import DDP
from leanstep.strategies.fsdp import FSDP
from leanstep.strategies.registry import ACROSS_RANKS, STRATEGIES

_SPLIT = GradientAccumulation.name


class _JobPlanner(SharedPlanner):
    counts_cards = False


class SharedChooser(Chooser):
    planner_type = _JobPlanner

    def __init__(self, layout: JobLayout, *arguments: Any) -> None:
        super().__init__(layout.workload, *arguments)
        self.layout = layout
        self.job: ProcessGroup = layout.job
        self.shape: Shape | None = None  # the largest that any rank's batch has, axis by axis
        self.weighs_ranks = True  # otherwise each rank's loss counts the same
        self._coupling: str | None = None  # what the probe said of a split that the trace could not prove
        self._agreed_limits: Limits | None = None

    def agree_on_limits(self, batch: Any) -> None:
        """The least room of any rank, and all that any has learned."""
        self._agreed_limits = None
        own = self.limits_now(batch)
        everyone = self.job.gather("planning", (own.room, own.host, self.ceiling, self.given, self._barred))
        rooms, hosts, ceilings, given, barred = zip(*everyone, strict=True)
        host = min((size for size in hosts if size is not None), default=None)
        self._agreed_limits = Limits(own.budget, host, own.budget - min(rooms))
        self.ceiling = min((size for size in ceilings if size is not None), default=None)
        self.given = None if None in given else given[0]
        for reasons in barred:
            self._barred.update(reasons)

    def limits_now(self, batch: Any = None) -> Limits:
        return self._agreed_limits or super().limits_now(batch)

    def end_planning(self) -> None:
        self._agreed_limits = None

    def choose(self, batch: Any, planned_for: Any, *, train: bool, first: bool) -> tuple[Planner, Decision]:
        floor = self.floor
        if self.layout.shards.weights:  # there are no whole weights to probe with any more
            self.options = replace(self.options, can_probe=self._coupling == "")
        with self.job.together("planning"):
            try:
                planner, own = self._propose(batch, planned_for, train, first)
            finally:
                self.floor = floor
            decision = self._agree(planner, own)
            self._agree_on_weights(planner, own, batch, train)
            self.needs_values = any(self.job.gather("planning", self.needs_values))
        if decision.fits:
            strategies = decision.plan.strategies
            self.floor = Plan({n: s for n, s in strategies.items() if STRATEGIES[n].places_state})
            if train and DDP.name not in decision.plan:  # or shorter batches would rebuild it, time and again
                self._barred.setdefault(DDP.name, "An earlier batch had no room or no use for its buckets.")
        return planner, decision

    def _propose(self, batch: Any, planned_for: Any, train: bool, first: bool) -> tuple[Planner, Decision]:
        if planned_for is batch and not self.needs_values and self.shape is not None:
            largest = grown(batch, self.shape)
            if largest is not batch:
                with suppress(Exception):  # the model may not take that mix of sizes
                    planner, decision = super().choose(batch, largest, train=train, first=first)
                    if not self.needs_values:
                        return planner, decision
        return super().choose(batch, planned_for, train=train, first=first)

    def _agree(self, planner: Planner, own: Decision) -> Decision:
        proposals = self.job.gather("planning", (own.fits, own.need, own.plan, self.verification))
        if all(fits for fits, *_ in proposals):
            # Nearly always they are one and the same.
            for plan, verification in {plan: found for _, _, plan, found in reversed(proposals)}.items():
                decision = own if plan == own.plan else self._judged(planner, plan, own)
                if all(self.job.gather("planning", decision is not None and decision.fits)):
                    self.verification = verification
                    assert decision is not None
                    return decision
        need = max(need for _, need, _, _ in proposals)
        return replace(own, fits=False, need=max(need, own.limits.room + own.fits))

    def _judged(self, planner: Planner, plan: Plan, own: Decision) -> Decision | None:
        barred = set(self._barred_blocks)
        for name, settings in plan.strategies.items():
            if name in self._barred or barred.intersection(settings.get("blocks", ())):
                return None
        try:
            return planner.judge(plan, own.limits, own.declined)
        except (Declined, UsageError):
            return None

    def _agree_on_weights(self, planner: Planner, own: Decision, batch: Any, train: bool) -> None:
        """A split that the trace could not prove is probed, as it would be for accumulation."""
        found = planner.predictor.analysis.fact(split_between_ranks)
        split = found if isinstance(found, Split) else found.guess
        reason = self._barred.get(_SPLIT, "") if split is None or not split.inexact else ""
        if (
            split is not None
            and split.doubt
            and not reason
            and self._verifies
            and self._coupling is None
            and train
        ):
            self._coupling = self._probe(planner, own, batch, split)
        if split is not None and split.doubt and (self._verifies or split.splitter is None):
            reason = reason or (split.doubt if self._coupling is None else self._coupling)
        everyone = self.job.gather("planning", (split is not None, reason))
        reason = next((text for _, text in everyone if text), "")
        if not all(has_cut for has_cut, _ in everyone):
            reason = reason or "another rank's batch has no rows that can be told apart"
        self.weighs_ranks = not reason
        assert isinstance(planner, SharedPlanner)
        planner.coupling = reason.rstrip(".")

    def _probe(self, planner: Planner, own: Decision, batch: Any, split: Split) -> str | None:
        """Empty if the split is exact, and None if this batch cannot show it."""
        if isinstance(planner.offer(_SPLIT), Declined) or len(split.parts(batch, 2)) < 2:
            return None
        trial = replace(own, plan=planner.options.base.using(_SPLIT, {"pieces": 2}))
        result = self._compare(planner, trial, batch, sharded=FSDP.name in own.plan)
        if isinstance(result, Fault):
            return result.reason if result.code is Code.SPLIT_DIFFERS else None
        return "" if result.status == "verified" else None

    def _verify(self, planner: Planner, decision: Decision, batch: Any) -> Verification | Fault:
        """Each rank checks the rest of the plan on its own, with whole weights."""
        local = Plan({n: s for n, s in decision.plan.strategies.items() if n not in ACROSS_RANKS})
        result = self._compare(
            planner, replace(decision, plan=local), batch, sharded=FSDP.name in decision.plan
        )
        if isinstance(result, Fault):
            return result
        split = planner.predictor.analysis.split
        if _SPLIT in local and isinstance(split, Split) and split.doubt:
            if result.status == "verified":
                self._coupling = ""
            elif self._coupling != "":
                return Fault(_SPLIT, f"Nothing shows that a split is exact: {split.doubt}.")
        if result.status == "unverified":
            return result
        return replace(result, detail=f"On one rank, leaving out what ranks exchange. {result.detail}")

    def _compare(
        self, planner: Planner, decision: Decision, batch: Any, *, sharded: bool
    ) -> Verification | Fault:
        if self.layout.shards.weights:
            return Verification("unverified", "The weights were sharded already when this plan was made.")
        parameters = self.workload.parameters()
        whole = sum(size_of(p) * (1 + p.requires_grad) for p in parameters)
        if sharded and whole > decision.limits.room:
            return Verification(
                "unverified", "One rank has no room for the whole weights and their gradients."
            )
        with self._without_sharded_state():
            return super()._verify(planner, decision, batch)

    @contextmanager
    def _without_sharded_state(self) -> Iterator[None]:
        """While planning it has no data, and verification would move it to the device."""
        states = self.workload.optimizer.state
        hidden = {
            parameter: states.pop(parameter) for parameter in self.layout.shards.states if parameter in states
        }
        try:
            yield
        finally:
            states.update(hidden)
