"""The weights that make the ranks' losses add up to the joined batch's."""

from dataclasses import replace

from leanstep.analysis.analysis import Analysis
from leanstep.analysis.splits import Unsplittable, find_split, guess_axes
from leanstep.runtime.normalisers import Count
from leanstep.runtime.splitting import Split


def split_between_ranks(analysis: Analysis) -> Split | Unsplittable:
    """Find those weights, or why there are none. A guess is then given only if it beats equal weights."""
    found, workload = analysis.split, analysis.workload
    if isinstance(found, Unsplittable) and not workload.split_batch and not any(guess_axes(workload.batch)):
        for axes in guess_axes(workload.batch, single_row=True):  # the other ranks have the other rows
            with analysis.dry_run(workload.batch) as run:
                doubled = Split(axes).take(run.batch, [0, 0])
            found = find_split(replace(workload, batch=doubled), analysis.dry_run, analysis.profile)
    if isinstance(found, Split):
        return found
    guess = found.guess
    counts = guess is not None and any(isinstance(d, Count) or d == "nothing" for d in guess.divisors)
    trusted = guess is not None and counts and not guess.doubt and not analysis.profile.has_own_backward
    return Unsplittable(found.reason, replace(guess, inexact=found.reason) if guess and trusted else None)


def rank_weights(analysis: Analysis) -> Split | None:
    """The split that weights the ranks, or None if each counts the same."""
    found = analysis.fact(split_between_ranks)
    return found if isinstance(found, Split) else found.guess


def rank_caveats(analysis: Analysis) -> list[str]:
    """Say why the result may not be that of one process on the joined batch."""
    found, coupling = analysis.fact(split_between_ranks), analysis.rank_coupling
    if isinstance(found, Split) and not coupling:
        if len(found.divisors) == 1 or not any(isinstance(d, Count) for d in found.divisors):
            return []
        return [
            "The loss has terms that divide by different counts. The result equals one process on the "
            "joined batch only while those counts are in the same proportion on every rank."
        ]
    weighted = not isinstance(found, Split) and found.guess is not None
    reason = coupling if isinstance(found, Split) else found.reason
    result = "Each rank's loss is weighted by its count" if weighted else "The result is plain DDP's"
    return [
        f"{result}, and may differ from one process on the joined batch: {reason}. "
        "Each rank sees only its own rows, and rank 0's buffers are kept."
    ]
