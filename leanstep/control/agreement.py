"""How the ranks of a job come to one plan, and to one way of weighting their losses."""

from dataclasses import replace
from typing import Any

from leanstep.analysis.ranks import rank_weights
from leanstep.backends.backend import size_of
from leanstep.control.job import Job
from leanstep.control.lessons import Lessons
from leanstep.core.errors import UsageError
from leanstep.core.faults import Failure
from leanstep.core.figures import Verification
from leanstep.core.plans import Plan
from leanstep.core.reasons import Code
from leanstep.core.resources import Resource
from leanstep.planner.decision import Decision
from leanstep.planner.planner import Planner
from leanstep.planner.verify import verify
from leanstep.runtime.splitting import Split
from leanstep.strategies.base import Declined
from leanstep.strategies.registry import claimant, claims, halved, without

_SPLIT = claimant(Resource.BATCH)


def common_plan(job: Job, planner: Planner, own: Decision) -> Decision:
    """Every rank proposes a plan, and all take the first that suits them all."""
    proposals = job.gather("planning", (own.fits, own.need, own.plan))
    if all(fits for fits, _, _ in proposals):
        for plan in dict.fromkeys(plan for _, _, plan in proposals):  # nearly always there is just one
            decision = own if plan == own.plan else _judged(planner, plan, own)
            if all(job.gather("planning", decision is not None and decision.fits)) and decision is not None:
                return decision
    need = max(need for _, need, _ in proposals)
    return replace(own, fits=False, need=max(need, own.limits.room + 1) if own.fits else need)


def _judged(planner: Planner, plan: Plan, own: Decision) -> Decision | None:
    try:
        return planner.judge(plan, own.limits, own.declined)
    except (Declined, UsageError):
        return None


def verify_on_rank(
    job: Job, lessons: Lessons, planner: Planner, decision: Decision, batch: Any
) -> Verification | Failure:
    """Each rank checks the rest of the plan on its own, with whole weights."""
    result = _compare(job, planner, decision, without(decision.plan, Resource.RANKS), batch)
    if isinstance(result, Failure):
        return result
    split = planner.predictor.analysis.split
    if _SPLIT in decision.plan and isinstance(split, Split) and split.doubt:
        if result.status == "verified":
            lessons.rank_coupling = ""
        elif lessons.rank_coupling != "":
            return Failure(_SPLIT, f"Nothing shows that a split is exact: {split.doubt}.")
    if result.status == "unverified":
        return result
    return replace(result, detail=f"On one rank, leaving out what ranks exchange. {result.detail}")


def settle_weights(
    job: Job, lessons: Lessons, planner: Planner, decision: Decision, batch: Any, *, probes: bool
) -> None:
    """Decide whether the ranks' losses can be weighted. A split that no trace proves is probed."""
    analysis = planner.predictor.analysis
    split = rank_weights(analysis)
    reason = lessons.excluded.get(_SPLIT, "") if split is None or not split.inexact else ""
    if split is not None and split.doubt and not reason and (probes or split.splitter is None):
        if probes and lessons.rank_coupling is None and planner.options.train:
            lessons.rank_coupling = _probe(job, planner, decision, batch, split)
        reason = split.doubt if lessons.rank_coupling is None else lessons.rank_coupling
    everyone = job.gather("planning", (split is not None, reason))
    reason = next((text for _, text in everyone if text), "")
    if not all(has_split for has_split, _ in everyone):
        reason = reason or "another rank's batch has no rows that can be told apart"
    analysis.rank_coupling = reason.rstrip(".")
    if planner.options.train and not claims(decision.plan, Resource.BUCKETS):
        # Or shorter batches would rebuild them, time and again.
        lessons.excluded.setdefault(
            claimant(Resource.BUCKETS), "An earlier batch had no room or no use for its buckets."
        )


def _probe(job: Job, planner: Planner, decision: Decision, batch: Any, split: Split) -> str | None:
    """Empty if the split is exact, and None if this batch cannot show it."""
    if isinstance(planner.offer(_SPLIT), Declined) or len(split.parts(batch, 2)) < 2:
        return None
    result = _compare(job, planner, decision, halved(planner.base), batch)
    if isinstance(result, Failure):
        return result.reason if result.code is Code.SPLIT_DIFFERS else None
    return "" if result.status == "verified" else None


def _compare(
    job: Job, planner: Planner, decision: Decision, trial: Plan, batch: Any
) -> Verification | Failure:
    if job.has_sharded_weights():
        return Verification("unverified", "The weights were sharded already when this plan was made.")
    whole = sum(size_of(p) * (1 + p.requires_grad) for p in planner.predictor.workload.parameters())
    if claims(decision.plan, Resource.REDUCTION) and whole > decision.limits.room:
        return Verification("unverified", "One rank has no room for the whole weights and their gradients.")
    with job.around_verification():
        return verify(planner, replace(decision, plan=trial), batch)
