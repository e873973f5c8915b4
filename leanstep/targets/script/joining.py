"""Turn a script's own accumulation into one optimisation batch, if that is the same training."""

import ast
from dataclasses import replace

from leanstep.analysis.analysis import Analysis
from leanstep.analysis.splits import Unsplittable
from leanstep.core.hardware import Hardware
from leanstep.core.options import Options
from leanstep.runtime.optimizer_traits import OptimizerTraits
from leanstep.runtime.splitting import Split
from leanstep.targets.script.capture import Captured
from leanstep.targets.script.slicing import UnsupportedError
from leanstep.tracing.context import TracingContext
from leanstep.tracing.simulation import without_data


def join_pieces(step: Captured, hardware: Hardware) -> tuple[Captured, list[str]]:
    """Find the script's own accumulation, even at one micro-batch if a setting allows more."""
    joined = replace(step, statements=list(step.statements), joins=True)
    divisor = joined.take_divisor()
    if step.pieces == 1 and (divisor is None or divisor.isdecimal()):
        return step, []
    try:
        split = _exact_split(joined, hardware)
    except UnsupportedError:
        if step.pieces == 1:
            return step, []
        raise
    if "nothing" in split.divisors:  # sums add up by themselves, and any division stays
        joined = replace(step, joins=True)
    elif divisor is None and not step.loop_profile.uses_accelerate:  # which divides in its backward()
        joined.loss = ast.BinOp(joined.loss, ast.Mult(), ast.Constant(step.pieces))
        joined.loss_suffix = f" / {step.pieces}"
    joined.notes, assumptions = list(step.notes), []
    if split.draws_random:
        joined.notes.append("Random draws, such as dropout's, may come in another order than before.")
        assumptions.append(
            "The step draws random numbers. After the change it runs once all its micro-batches are fetched, "
            "so one seed may give other draws, from the same distribution, and so other losses."
        )
    if step.pieces == 1:
        return joined, assumptions
    rows = joined.rows = split.rows(joined.piece())
    assumptions.append(
        f"The script's {step.pieces} micro-batches of {rows} rows become one batch of {step.pieces * rows}, "
        "which LeanTrainer cuts as it needs."
    )
    if joined.loss_name:
        assumptions.append(
            f"After the change `{joined.loss_name}` covers all of them, and not only the last."
        )
    if not all(isinstance(divisor, str) for divisor in split.divisors):
        assumptions.append(
            "If labels are ignored or weighted unevenly between micro-batches, the result differs a little: "
            "the script averages their means, and LeanTrainer takes the mean over the whole batch."
        )
    if step.loop_profile.shapes_vary:
        joined.notes.append("The micro-batches differ in shape: pad them to one length, or torch.cat fails.")
        assumptions.append("Its micro-batches differ in shape, and all were taken as the largest seen.")
    return joined, assumptions


def _exact_split(step: Captured, hardware: Hardware) -> Split:
    start = f"it accumulates {step.pieces} micro-batches, and joining them would not be the same training"
    if carried := sorted(set(step.outputs) & step.inputs.batch.keys()):
        raise UnsupportedError(f"{start}: each reads the {carried[0]} of the one before")
    with without_data(hardware):
        workload = replace(step, pieces=max(step.pieces, 2)).workload()
    traits = OptimizerTraits("it is not stepped here")
    split = Analysis(workload, TracingContext(hardware), traits, Options()).split
    if isinstance(split, Unsplittable):
        raise UnsupportedError(f"{start}: {split.reason}")
    if any(split.axes.values()):
        raise UnsupportedError(f"{start}: its batches do not have their rows first")
    return split
