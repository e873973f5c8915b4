"""Turn a script's own accumulation into one optimisation batch, if that is the same training."""

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from leanstep.engine.cutting import Cut
from leanstep.engine.device import Device
from leanstep.engine.optimizers import OptimizerTraits
from leanstep.engine.step import Step
from leanstep.hardware import Hardware
from leanstep.memory.simulation import simulate, without_data
from leanstep.survey.cuts import Uncut
from leanstep.survey.survey import Survey
from leanstep.survey.world import DryRun
from leanstep.targets.script.capture import Captured
from leanstep.targets.script.slicing import UnsupportedError
from leanstep.workload import Workload


def join_pieces(step: Captured, hardware: Hardware) -> tuple[Captured, list[str]]:
    """Also for one piece, if the script has a setting for more: the advice should outlive a change of it."""
    joined = replace(step, statements=list(step.statements), joins=True)
    divisor = joined.take_divisor()
    if step.pieces == 1 and (divisor is None or divisor.isdecimal()):
        return step, []
    try:
        cut = _exact_cut(joined, hardware)
    except UnsupportedError:
        if step.pieces == 1:
            return step, []
        raise
    if "nothing" in cut.divisors:  # sums add up by themselves, and any division stays
        joined = replace(step, joins=True)
    elif divisor is None and not step.habits.uses_accelerate:  # which divides in its backward()
        joined.loss = ast.BinOp(joined.loss, ast.Mult(), ast.Constant(step.pieces))
        joined.loss_suffix = f" / {step.pieces}"
    joined.notes, assumptions = list(step.notes), []
    if cut.draws_random:
        joined.notes.append("Random draws, such as dropout's, may come in another order than before.")
        assumptions.append(
            "The step draws random numbers. After the change it runs once all its micro-batches are fetched, "
            "so one seed may give other draws, from the same distribution, and so other losses."
        )
    if step.pieces == 1:
        return joined, assumptions
    rows = joined.rows = cut.rows(joined.piece())
    assumptions.append(
        f"The script's {step.pieces} micro-batches of {rows} rows become one batch of {step.pieces * rows}, "
        "which LeanTrainer cuts as it needs."
    )
    if joined.loss_name:
        assumptions.append(
            f"After the change `{joined.loss_name}` covers all of them, and not only the last."
        )
    if not all(isinstance(divisor, str) for divisor in cut.divisors):
        assumptions.append(
            "If labels are ignored or weighted unevenly between micro-batches, the result differs a little: "
            "the script averages their means, and LeanTrainer takes the mean over the whole batch."
        )
    if step.habits.shapes_vary:
        joined.notes.append("The micro-batches differ in shape: pad them to one length, or torch.cat fails.")
        assumptions.append("Its micro-batches differ in shape, and all were taken as the largest seen.")
    return joined, assumptions


def _exact_cut(step: Captured, hardware: Hardware) -> Cut:
    start = f"it accumulates {step.pieces} micro-batches, and joining them would not be the same training"
    if carried := sorted(set(step.outputs) & step.inputs.batch.keys()):
        raise UnsupportedError(f"{start}: each reads the {carried[0]} of the one before")
    with without_data(hardware):
        workload = replace(step, pieces=max(step.pieces, 2)).workload()
    cut = survey_of(workload, hardware).cut
    if isinstance(cut, Uncut):
        raise UnsupportedError(f"{start}: {cut.reason}")
    if any(cut.axes.values()):
        raise UnsupportedError(f"{start}: its batches do not have their rows first")
    return cut


def survey_of(workload: Workload, hardware: Hardware) -> Survey:
    traits = OptimizerTraits("it is not stepped here")

    @contextmanager
    def world(batch: Any) -> Iterator[DryRun]:
        with simulate(replace(workload, batch=batch), hardware) as simulation:
            yield DryRun(Step(workload, Device(hardware, torch.device("cpu")), traits), simulation.batch)

    return Survey(workload, hardware, world, traits, can_probe=False)
