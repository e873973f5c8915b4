"""Estimates and the search on real models, against traces of the plans."""

from itertools import product

import pytest
import torch
from torch import nn

from leanstep.backends.backend import Backend
from leanstep.backends.cards import find_card
from leanstep.core.options import Options
from leanstep.core.plans import Plan
from leanstep.planner.budget import Limits
from leanstep.planner.fingerprint import fingerprint_of
from leanstep.planner.planner import Planner
from leanstep.planner.reference import run_by_blocks
from leanstep.runtime.placement import Placement
from leanstep.runtime.workload import Workload
from leanstep.strategies.build import build_step
from leanstep.tracing.simulation import without_data

CARD = find_card("h100")
GRADED = ["gradient_accumulation", "activation_checkpointing", "update_in_backward", "optimizer_offload"]


def workload(width, rows):
    blocks = [
        nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(3)
    ]
    model = nn.Sequential(*blocks)
    loss = lambda model, x: model(x).square().mean()  # noqa: E731
    return Workload(model, torch.optim.AdamW(model.parameters()), loss, torch.randn(rows, 8, width))


@pytest.fixture(scope="module")
def planner():
    with without_data(CARD):
        large = workload(2048, 2048)
    planner = Planner(large, Backend(CARD), Options("no"))
    assert planner.baseline is not None
    return planner


@pytest.mark.parametrize("name", [*GRADED, "activation_offload", "weight_streaming", "lean_update"])
def test_an_estimate_is_close_to_the_trace(planner, name):
    family = planner.offer(name)[0]
    plan = Plan({name: family[len(family) // 2]})
    planner.estimator.sharpen(plan)
    estimate, traced = planner.estimator.estimate(plan), planner.predictor.read(planner.predictor.trace(plan))
    assert estimate.peak == pytest.approx(traced.peak, rel=0.1)
    assert estimate.seconds == pytest.approx(traced.seconds, rel=0.25)


def test_a_budget_that_some_plan_fits_is_never_refused(planner):
    names = [*GRADED, "weight_streaming"]
    plans = [
        Plan(
            {"lean_update": {"fused": True}}
            | {n: planner.offer(n)[0][-1] for n, on in zip(names, used, strict=True) if on}
        )
        for used in product([False, True], repeat=len(names))
    ]
    best = min(plans, key=lambda plan: planner.estimator.outcome(plan).peak)
    budget = Limits(int(planner.judge(best, Limits(1)).need * 1.02))
    assert planner.judge(best, budget).fits
    assert Planner(planner.predictor.workload, Backend(CARD), Options("no")).decide(budget, {}).fits


def test_the_reference_that_runs_block_by_block_gives_the_plain_gradients():
    small = workload(16, 4)
    small.model.insert(1, nn.Dropout(0.3))
    planner = Planner(small, Backend(CARD), Options("no"))
    analysis, found = planner.predictor.analysis, []
    blocks = {analysis.block(name): list(analysis.block(name).module.parameters()) for name in "03"}
    for by_blocks in (False, True):
        step = build_step(small, Plan(), analysis, planner.backend)
        if by_blocks:
            run_by_blocks(step.hooks, Placement({p for own in blocks.values() for p in own}), blocks)
        found.append(fingerprint_of(step, small.batch, random=True, passes=2, changed=()))
    assert len(found[1].gradients) == 12 and found[0].difference(found[1])[0] < 1e-6


@pytest.mark.parametrize(
    "plan",
    [
        *({"tiling": {"tile": 2**power}} for power in (25, 27, 31)),
        {"tiling": {"tile": 2**27}, "activation_checkpointing": {}},
        {"tiling": {"tile": 2**28, "across_blocks": True}},
        *({"activation_checkpointing": {"segment_ratio": 2, "share": share}} for share in (0.25, 0.75)),
    ],
    ids=str,
)
def test_other_settings_are_estimated_from_one_recording(planner, plan):
    estimate = planner.estimator.estimate(Plan(plan))
    traced = planner.predictor.read(planner.predictor.trace(Plan(plan)))
    assert estimate.trace is None
    assert estimate.peak == pytest.approx(traced.peak, rel=0.1)
    assert estimate.seconds == pytest.approx(traced.seconds, rel=0.25)


def test_offloading_is_not_credited_with_what_code_between_the_blocks_saves():
    class Chain(nn.ModuleList):
        def forward(self, x):
            for block in self:
                x = block(x).tanh()
            return x

    with without_data(CARD):
        model = Chain(nn.Sequential(nn.Linear(2048, 256), nn.GELU(), nn.Linear(256, 2048)) for _ in range(12))
        batch = torch.randn(2**15, 2048)
    work = Workload(model, torch.optim.SGD(model.parameters()), lambda model, x: model(x).sum(), batch)
    planner = Planner(work, Backend(CARD), Options("no"))
    plan = Plan({"activation_offload": {"blocks": [str(index) for index in range(11)]}})
    traced = planner.predictor.read(planner.predictor.trace(plan))
    assert planner.estimator.estimate(plan).peak == pytest.approx(traced.peak, rel=0.15)
