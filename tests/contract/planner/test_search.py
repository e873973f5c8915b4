"""The search's choice, against every setting of one strategy that also fits."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import leanstep
from benchmarks.predicted import build
from leanstep.backends.backend import Backend
from leanstep.backends.cards import find_card
from leanstep.core.options import Options
from leanstep.core.plans import Plan
from leanstep.core.trace import Allocation, Release, Trace
from leanstep.planner.budget import Limits
from leanstep.planner.planner import Planner
from leanstep.tracing.allocator import replay
from leanstep.units import GIB, MIB


@pytest.mark.parametrize(
    ("name", "gpu", "gib", "rival"),
    [
        ("resnet50", "h100", 3.5, "activation_checkpointing"),  # a sliced loss gains nothing here
        ("unet_dice", "rtx 3090", 6, "activation_offload"),  # best neither at its mildest nor in full
    ],
)
def test_no_single_strategy_is_much_faster_than_the_choice(name, gpu, gib, rival):
    card, limits = find_card(gpu), Limits(int(gib * GIB))
    planner = Planner(build(name, card), Backend(card), Options("no"))
    chosen = planner.decide(limits, {}).plan.using("expandable_segments", None)

    outcomes = [planner.predictor.outcome(Plan({rival: settings})) for settings in planner.offer(rival)[0]]
    fastest = min(outcome.seconds for outcome in outcomes if planner.fits(outcome, limits.room))
    assert planner.predictor.outcome(chosen).seconds <= 1.03 * fastest
    assert "weight_streaming" not in chosen


def classifier(rows, loss):
    model = nn.Sequential(nn.Linear(16, 512), nn.Tanh(), nn.Linear(512, 1))
    batch = torch.randn(rows, 16), torch.rand(rows)
    return model, torch.optim.AdamW(model.parameters()), loss, batch


def squeezed(model, batch):
    """A micro-batch of one row loses its batch axis, and the loss refuses it."""
    return F.binary_cross_entropy_with_logits(model(batch[0]).squeeze(), batch[1])


def with_outputs(model, batch):
    scores = model(batch[0])[:, 0]
    return F.mse_loss(scores, batch[1]), scores


@pytest.mark.parametrize(("rows", "loss"), [(2**18, with_outputs), (2**11, squeezed)])
def test_a_batch_is_cut_even_if_single_rows_cannot_be_traced(rows, loss):
    budget = rows * 512 * 4 // 2  # half of one activation
    report = leanstep.plan(*classifier(rows, loss), budget=budget, device="cpu", mixed_precision="no")
    assert report.fits
    assert rows // 16 <= report.plan["strategies"]["gradient_accumulation"]["micro_batch_size"] <= rows // 6


def test_a_step_that_cannot_be_retried_runs_whatever_the_cache_held_before():
    card, cap = find_card("h100"), int(2.5 * GIB)
    planner = Planner(build("gpt2_small", card), Backend(card), Options("bf16"))
    barred = dict.fromkeys(("cuda_graphs", "weight_streaming"), "Barred.")
    decision = planner.decide(Limits(cap), barred, Plan({"update_in_backward": {}}))

    def runs(expandable):
        cached = [Allocation(size * MIB) for size in range(200, 500, 50)]
        traces = (Trace([block, Release(block), *decision.trace.events]) for block in cached)
        return all(replay(trace, cap, expandable=expandable) for trace in traces)

    assert decision.fits and not runs(expandable=False)
    assert runs(expandable="expandable_segments" in decision.plan)
