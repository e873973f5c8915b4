"""Real CUDA graphs against the plain loop."""

import gc

import pytest
import torch

from leanstep import UsageError
from leanstep.strategies.graphs import passes
from tests import graph_cases as cases
from tests import hazards, models
from tests.contract.same_result import jobs, test_cases
from tests.graph_cases import GRAPHS, SPLIT, STEPS, name
from tests.plain import adamw, lean, plain

pytestmark = pytest.mark.gpu
DROPOUT = models.language(vocabulary=1031, width=128, rows=16, length=64, dropout=0.2)


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    counted, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (counted.append(1), replay(graph)))
    monkeypatch.setenv("STEP", "0")
    gc.collect()
    return counted


def distance(case, plan, steps, **options):
    options |= {"steps": steps, "device": "cuda", "optimizer": adamw}
    return plain(case, **options).error(lean(case, plan=plan, **options))


@pytest.mark.parametrize(("case", "plan"), cases.STEADY, ids=name)
def test_twenty_replayed_steps(case, plan, replays):
    assert distance(case, plan, 20) < 2e-3 and len(replays) >= 18


@pytest.mark.parametrize("plan", [GRAPHS, SPLIT], ids=name)
@pytest.mark.parametrize("case", cases.CHANGING, ids=name)
def test_a_step_that_changes(case, plan, replays):
    assert distance(case, plan, STEPS) < 2e-3 and replays


@pytest.mark.parametrize(
    "extra", [{}, {"activation_checkpointing": {}}, {"activation_checkpointing": {"keep_attention": True}}]
)
def test_dropout_draws_what_the_plain_loop_does(extra, replays):
    assert distance(DROPOUT, GRAPHS | extra, 8) < 2e-3 and len(replays) == 7


@pytest.mark.parametrize(
    "extra", [{"tiling": {"tile": 2**20}}, {"mixed_precision": {"dtype": "fp16"}} | SPLIT]
)
def test_replays_do_what_the_same_plan_does_without_them(extra, replays):
    without = {name: settings for name, settings in extra.items() if name not in GRAPHS}
    runs = [lean(DROPOUT, steps=8, device="cuda", plan=plan) for plan in (without, extra | GRAPHS)]
    assert runs[0].error(runs[1]) < 2e-2 and len(replays) >= 7


@pytest.mark.parametrize("fault", [lambda: torch.empty(2**42, device="cuda"), torch.cuda.synchronize])
def test_a_capture_that_runs_out_of_memory_or_is_broken(fault, monkeypatch, caplog):
    monkeypatch.setattr(passes.Graph, "mark", lambda graph: fault())
    assert distance(DROPOUT, GRAPHS, 4) < 2e-3 and "captur" in caplog.text


def test_evaluation_and_odd_batches_between_replays(replays):
    case = models.language(rows=15, length=lambda step: 23 if step == 4 else 24)
    run = lean(case, steps=8, device="cuda", plan=SPLIT)
    run.trainer.evaluate([case()[1](0)])
    assert plain(case, steps=8, device="cuda").error(run) < 2e-3 and len(replays) == 18


def test_on_a_full_card_the_pool_gives_way_to_the_users_own_evaluation():
    case = models.classifier(rows=2**16, width=256)
    run, (_, make_batch, loss_fn) = lean(case, steps=1, device="cuda", plan=GRAPHS), case()
    batch = [tensor.cuda() for tensor in make_batch(0)]
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**28) / total)
    try:
        losses = [run.trainer.step(batch).loss for _ in range(2)]
        with torch.no_grad():
            assert loss_fn(run.model, batch) < losses[1] < losses[0]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("case", hazards.CASES.values(), ids=hazards.CASES)
def test_the_hazards_with_graphs_wherever_they_are_accepted(case):
    options = {"steps": 5, "device": "cuda"}
    try:
        run = lean(case, plan=GRAPHS, **options)
    except (UsageError, RuntimeError) as error:
        pytest.skip(f"declined, or written for the CPU: {error}")
    assert plain(case, **options).error(run) < 2e-3


@pytest.mark.parametrize("others", [{}, jobs.SPLIT | jobs.RECOMPUTE], ids=["alone", "split"])
@pytest.mark.parametrize("case", test_cases.EVERY_CASE, ids=name)
def test_code_that_keeps_state_or_changes_is_exact_or_refused_at_once(case, others, replays):
    run = jobs.train(case, jobs.AMPLE, device="cuda", plan=GRAPHS | others)
    assert len(run.states) == (0 if run.refusal else jobs.STEPS)
    assert run.error(jobs.train(case, device="cuda")) < 1e-3
    if case.__name__.startswith("late_") and case is not test_cases.cases.late_layer_drop:
        assert replays
