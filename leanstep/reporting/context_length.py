"""The longest context that fits, for a step that reads tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from leanstep.core import trees
from leanstep.core.figures import Finding
from leanstep.core.resources import Resource
from leanstep.core.trace import Allocation, Release, Trace
from leanstep.planner.all_on import all_on
from leanstep.planner.decision import Decision
from leanstep.planner.planner import Planner
from leanstep.planner.predictor import Outcome
from leanstep.planner.search import NEVER
from leanstep.planner.selection import gaps
from leanstep.runtime.splitting import Split
from leanstep.strategies.registry import claims, without
from leanstep.tracing.context import resized
from leanstep.tracing.footprint import safety_margin
from leanstep.units import format_seconds, format_size

_SHORTEST = 16
_FURTHEST = 16  # times the batch's length, for a model that names no limit
_MOST_TRACES = 5
_FILL = 0.96
_NEAR = 1.1  # a length that could grow by no more than this is long enough


class _Attempt(NamedTuple):
    length: int
    fits: bool
    share: float  # of the device's room or of the host's, whichever is fuller
    fixed_share: float  # which no length changes


def longest_context(planner: Planner, decision: Decision) -> Finding | None:
    """Every length that is reported has been traced."""
    workload, limits = planner.predictor.workload, decision.limits
    if planner.is_measured or (found := _tokens(planner)) is None:
        return None
    rows, length, with_length = found
    plan, outcomes = all_on(planner, planner.base, decision.declined, limits), dict[int, Outcome]()
    if claims(plan, Resource.BATCH):  # earlier passes hold every gradient, so this would only add a pass
        plan = without(plan, Resource.UPDATE_ORDER)
    room = limits.room - gaps(planner.hardware, limits)  # one step is traced, and a plan is judged by two

    def attempt(size: int) -> _Attempt:
        outcome = outcomes[size] = planner.predictor.variant(plan, batch=with_length(size))
        if outcome.trace is None:
            return _Attempt(size, False, 2.0, 0.0)
        device = outcome.peak / max(1, room - safety_margin(outcome.trace, planner.hardware, room))
        host = outcome.host_bytes / (limits.host or NEVER)
        lasting = _lasting_bytes(outcome.trace, on_host=host > device)
        share = max(device, host)
        fixed = share * lasting / (outcome.host_bytes if host > device else outcome.peak)
        return _Attempt(size, host <= 1 and planner.fits(outcome, room), share, fixed)

    limit = _limit_of(workload.model)
    high = (limit or _FURTHEST * length) if decision.fits else length
    if decision.fits and high <= length:
        return None
    longest = _longest(attempt, length if decision.fits else 0, high)
    if longest == length:
        return None
    if longest not in outcomes:
        if decision.fits or _SHORTEST not in outcomes or outcomes[_SHORTEST].error:
            return None
        peak = format_size(outcomes[_SHORTEST].peak)
        evidence = (
            f"With {_SHORTEST} tokens a row, in place of {length:,}, the smallest plan peaks at {peak}."
        )
        return Finding("longest_context", "A shorter context will not help", evidence, "")
    outcome = outcomes[longest]
    host = f" and {format_size(outcome.host_bytes)} on the host" * (outcome.host_bytes > outcome.peak / 100)
    bound = "" if longest < high else " That is the model's own limit." if limit else " No more were tried."
    return Finding(
        "longest_context",
        f"The longest context that fits is about {longest:,} tokens",
        f"Traced on {rows} x {longest:,} tokens with every strategy on, the step takes "
        f"{format_size(outcome.peak)}{host}, and {format_seconds(outcome.seconds)}.{bound}",
        "" if decision.fits else "Cut the sequences to that length (--seq-len), which changes the training.",
    )


def _tokens(planner: Planner) -> tuple[int, int, Callable[[int], Any]] | None:
    """The rows, their length, and the batch at another length. Tokens are a matrix of integers."""
    analysis = planner.predictor.analysis
    batch, model = analysis.workload.batch, analysis.workload.model
    matrices = {
        path: leaf
        for path, leaf in trees.leaves(batch).items()
        if isinstance(leaf, Tensor) and leaf.dim() == 2 and not leaf.is_floating_point()
    }
    if not matrices or not any(isinstance(module, nn.Embedding) for module in model.modules()):
        return None
    path = max(matrices, key=lambda path: matrices[path].numel())
    split = analysis.split if isinstance(analysis.split, Split) else analysis.split.guess
    axes = split.axes if split and path in split.axes else {}
    rows, length = matrices[path].size(axes.get(path, 0)), matrices[path].size(1 - axes.get(path, 0))

    def with_length(size: int) -> Any:
        def change(at: trees.Path, leaf: Any) -> Any:
            for axis, own in enumerate(leaf.shape if isinstance(leaf, Tensor) else ()):
                if own == length and (rows != length or axis != axes.get(at, 0)):
                    leaf = resized(leaf, axis, size)
            return leaf

        return trees.map_leaves(change, batch)

    return (rows, length, with_length) if length > _SHORTEST else None


def _limit_of(model: Any) -> int | None:
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    limit = getattr(config, "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def _lasting_bytes(trace: Trace, *, on_host: bool) -> int:
    released = {event.allocation for event in trace.events if type(event) is Release}
    kept = (e for e in trace.events if type(e) is Allocation and e.on_host == on_host and e not in released)
    return sum(a.bytes for a in kept if a.category in ("parameters", "optimizer_state", "workspaces"))


def _longest(attempt: Callable[[int], _Attempt], low: int, high: int) -> int:
    """The longest length up to `high` that fits, by the secant method. `low` is known to, or else 0."""
    size, last = high, None
    for _ in range(_MOST_TRACES):
        now = attempt(size)
        low, high = (size, high) if now.fits else (low, size)
        before, share = (last.length, last.share) if last else (0, now.fixed_share)
        slope = (now.share - share) / (size - before)
        guess = size + (_FILL - now.share) / slope if slope > 0 else high * now.fits
        size, last = _rounded(max(min(guess, high / _NEAR), _SHORTEST)), now
        if not _NEAR * low < size < high:
            break
    return low


def _rounded(length: float) -> int:
    """Down, to five binary digits."""
    unit = max(_SHORTEST, 1 << max(0, int(length).bit_length() - 5))
    return int(length) // unit * unit
