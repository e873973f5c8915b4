"""What a report says of a job with several ranks, and how many cards a model needs."""

from leanstep.analysis.ranks import rank_caveats
from leanstep.core.figures import Finding
from leanstep.core.resources import Resource
from leanstep.planner.decision import Decision
from leanstep.planner.planner import Planner
from leanstep.planner.search import NEVER
from leanstep.planner.sharding import replica_bytes
from leanstep.reporting.report import Report
from leanstep.strategies.base import Declined, Strategy
from leanstep.strategies.registry import STRATEGIES, claims, only, without
from leanstep.units import format_size

_MOST_RANKS, _MOST_GUESSES = 1024, 5


def add_ranks(report: Report, planner: Planner, decision: Decision) -> None:
    report.assumptions += [
        f"Figures are for one of {planner.options.ranks} ranks, each with a batch of this size.",
        *rank_caveats(planner.predictor.analysis),
    ]
    if planner.hardware.is_cuda:
        report.assumptions.append(
            "Collectives are timed at the speed of the host link, which NVLink beats and a network may "
            "not reach. NCCL's own buffers lie outside the allocator, and are not counted."
        )
    shards = only(decision.plan, lambda kind: Resource.RANKS in kind.claims and bool(kind.lowers)).strategies
    # A running job cannot change the number of its cards, and need not wait for the answer.
    if (
        planner.options.explains
        and (shards or not decision.fits)
        and (found := _fewest_ranks(planner, decision))
    ):
        report.findings.insert(0, found)


def _is_on_the_cards(kind: type[Strategy]) -> bool:
    """It saves memory without the host, and goes with sharded weights."""
    shards_less = Resource.RANKS in kind.claims and Resource.REDUCTION not in kind.claims
    return bool(kind.lowers - {"fragmentation"}) and not (kind.uses_host or shards_less)


def _fewest_ranks(planner: Planner, decision: Decision) -> Finding | None:
    """Trace the leanest plan that keeps everything on the cards, for other numbers of them."""
    analysis, room = planner.predictor.analysis, decision.limits.room
    plan = only(decision.plan, lambda kind: Resource.PRECISION in kind.claims)
    for name in (n for n, kind in STRATEGIES.items() if _is_on_the_cards(kind)):
        if not isinstance(offer := decision.declined.get(name) or planner.offer(name), Declined):
            plan = plan.using(name, offer[0][-1])
    if not claims(plan, Resource.REDUCTION):
        return None
    peaks: dict[int, int] = {}
    shared = replica_bytes(analysis) + analysis.state_bytes
    low, high, count = 0, None, planner.options.ranks
    try:
        while high is None or high - low > 1:
            analysis.ranks = count
            outcome = planner.predictor.variant(plan if count > 1 else without(plan, Resource.RANKS))
            peaks[count] = outcome.peak
            low, high = (low, count) if planner.fits(outcome, room) else (count, high)
            if outcome.peak == NEVER or (high is None and count >= _MOST_RANKS):
                break
            count = _next_count(peaks, shared, room, low, high)
    finally:
        analysis.ranks = planner.options.ranks
    if high is not None:
        return Finding(
            "cards_needed",
            f"This step needs {high} card{'s' * (high > 1)}",
            f"With {high}, the leanest plan that offloads nothing is predicted to peak at "
            f"{format_size(peaks[high])} on each.",
            f"Plan with --gpus {high} to see it. More cards leave room for a faster plan.",
        )
    if peaks[low] == NEVER or decision.fits:
        return None
    return Finding(
        "cards_needed",
        "More cards would not be enough on their own",
        f"With {low}, the leanest plan that offloads nothing is predicted to peak at "
        f"{format_size(peaks[low])} on each.",
        "More cards do not shrink gathered weights or activations. Use shorter rows or larger cards.",
    )


def _next_count(peaks: dict[int, int], shared: float, room: int, low: int, high: int | None) -> int:
    """Where to trace next. The peak is close to a + shared / count, and two traces correct `shared`."""
    (count, peak), *others = sorted(peaks.items(), key=lambda pair: abs(pair[1] - room))
    if others:
        shared = (peak - others[0][1]) / (1 / count - 1 / others[0][0])
    spare = 0.98 * room - (peak - shared / count)
    if shared > 0 and spare > 0 and len(peaks) < _MOST_GUESSES:
        guess = int(shared / spare) + 1
    else:
        guess = _MOST_RANKS if high is None else (low + high) // 2
    return max(low + 1, min(guess, _MOST_RANKS if high is None else high - 1))
