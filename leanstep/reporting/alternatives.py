"""What quantized weights and smaller optimizers would give. They change the training, so are never picked."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from leanstep.backends.backend import size_of
from leanstep.core.figures import Finding
from leanstep.core.plans import Plan
from leanstep.planner.decision import Decision
from leanstep.planner.planner import Planner
from leanstep.planner.selection import Selection
from leanstep.runtime.layers import hidden_matrices
from leanstep.strategies.base import Declined
from leanstep.strategies.registry import STRATEGIES
from leanstep.units import format_seconds, format_size

# Bytes for each weight, with the scales, as bitsandbytes stores them.
_QUANTIZED = {"nf4": 1 / 2 + 1 / 64 + 4 / 64 / 256, "int8": 1.0}
_EIGHT_BIT_STATE = 2 * (1 + 4 / 256)
_WORTH_SAYING = 0.05  # of the budget
_NEVER_CHOSEN = "It changes the training, so leanstep never picks it."


def alternatives(planner: Planner, decision: Decision) -> Iterator[Finding]:
    for rule in (_quantized_weights, _smaller_optimizer):
        if finding := rule(planner, decision):
            yield finding


def _quantized_weights(planner: Planner, decision: Decision) -> Finding | None:
    workload, traits = planner.predictor.workload, planner.predictor.analysis.traits
    model: Any = workload.model
    matrices = [weight for weight in hidden_matrices(model) if type(weight) is nn.Parameter]
    frozen = [weight for weight in matrices if not weight.requires_grad]
    # Training adapters in place of the weights makes sense only for a pretrained model.
    adapts = 2 * _bytes(frozen) < _bytes(matrices) and hasattr(model, "from_pretrained")
    weights = matrices if adapts else frozen
    state = adapts * traits.state_copies * _bytes([p for p in workload.parameters() if p.requires_grad])
    now, count = _bytes(weights) + state, sum(map(Tensor.numel, weights))
    sizes = {f"--quantize {name}": count * each for name, each in _QUANTIZED.items()}
    if not (effects := _effects(planner, decision, now, sizes, is_same_step=not adapts)):
        return None
    freed = format_size(int(now - min(sizes.values())))
    if adapts:
        title = f"Adapters on quantized weights (QLoRA) would free up to {freed}, and the gradients"
        held = "The layers' matrices and the optimizer's state"
    else:
        title, held = f"Quantizing the frozen weights would free up to {freed}", "The frozen matrices"
    return Finding(
        "quantized_weights",
        title,
        f"{held} take {format_size(int(now))}. {effects}",
        f"{_NEVER_CHOSEN} Load the model with bitsandbytes or torchao, and plan again for a traced figure. "
        "The flags are for Hugging Face targets.",
    )


def _smaller_optimizer(planner: Planner, decision: Decision) -> Finding | None:
    workload, traits = planner.predictor.workload, planner.predictor.analysis.traits
    if type(workload.optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return None
    trained = [p for group in workload.optimizer.param_groups for p in group["params"] if p.requires_grad]
    now, matrices = traits.state_copies * _bytes(trained), set(hidden_matrices(workload.model))
    sizes = {
        "--optimizer adamw8bit": _EIGHT_BIT_STATE * sum(map(Tensor.numel, trained)),
        "--optimizer muon": sum(size_of(p) * (1 if p in matrices else 2) for p in trained),
    }
    if not (effects := _effects(planner, decision, now, sizes, is_same_step=True)):
        return None
    return Finding(
        "smaller_optimizer",
        f"Another optimizer would free up to {format_size(int(now - min(sizes.values())))}",
        f"{type(workload.optimizer).__name__}'s state takes {format_size(int(now))}. {effects}",
        f"{_NEVER_CHOSEN} Use bitsandbytes' or torchao's AdamW8bit, or torch's Muon for the hidden matrices, "
        "and plan again for a traced figure. The flags are for bare models and Hugging Face targets.",
    )


def _bytes(weights: list[Any]) -> int:
    return sum(map(size_of, weights))


def _effects(
    planner: Planner, decision: Decision, now: float, sizes: dict[str, float], *, is_same_step: bool
) -> str:
    """A sentence for each change that matters. If the step is not the same, it would be a lighter one."""
    sentences = []
    for flag, size in sizes.items():
        if now - size < _WORTH_SAYING * decision.limits.room:
            continue
        verdict = ""
        if planner.estimator.is_usable and (is_same_step or not decision.fits):
            if (seconds := _seconds_with(planner, decision, int(now - size))) is None:
                verdict = ", which would not be enough (estimated)" * (is_same_step and not decision.fits)
            elif is_same_step:
                verdict = f", and the step would fit at about {format_seconds(seconds)} (estimated)"
            else:
                verdict = ", and the step would fit (estimated)"
        sentences.append(f"With {flag}: {format_size(int(size))}{verdict}.")
    return " ".join(sentences)


def _seconds_with(planner: Planner, decision: Decision, freed: int) -> float | None:
    """The best plan's time if so many lasting bytes were gone, without the new kernels' own cost.

    That is a search with more room. But the bytes that are gone cannot be sent to the host as well.
    """
    if decision.need - freed > decision.limits.room:
        return None
    limits, declined = (
        replace(decision.limits, budget=decision.limits.budget + freed),
        dict(decision.declined),
    )
    selection = Selection(planner, limits, declined, Plan())
    plan = selection.search(planner.base, declined)
    used = most = planner.base
    for name, kind in STRATEGIES.items():
        if kind.places_state and kind.uses_host:
            offer = declined.get(name) or planner.offer(name)
            used = used.using(name, plan.strategies.get(name))
            most = most if isinstance(offer, Declined) else most.using(name, offer[0][-1])
    moved, movable = (planner.estimator.estimate(placed).host_bytes for placed in (used, most))
    if not selection.score(plan).fits or (used != planner.base and moved > movable - freed):
        return None
    return planner.estimator.outcome(plan).seconds
