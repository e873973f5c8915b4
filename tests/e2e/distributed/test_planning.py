"""One plan for all ranks, and its memory per rank."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import leanstep
from leanstep.backends.backend import Backend
from leanstep.backends.cards import find_card
from leanstep.core.options import Options
from leanstep.planner.budget import Limits
from leanstep.planner.planner import Planner
from leanstep.runtime.workload import Workload
from leanstep.tracing.simulation import without_data
from leanstep.units import GIB, MIB
from tests.e2e.distributed.cases import LAYOUTS, assert_same, outcome, plain_steps, share


def wide(rows=64, width=256, depth=10, steps=3):
    """Its weights outweigh its activations, so sharding is what helps."""
    torch.manual_seed(0)
    blocks = (
        nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        for _ in range(depth)
    )
    model = nn.Sequential(nn.Linear(16, width), *blocks, nn.Linear(width, 9))
    batches = [(torch.randn(rows, 16), torch.randint(9, (rows,))) for _ in range(steps)]
    return model, torch.optim.AdamW(model.parameters(), eps=1e-3), classify, batches


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def peaks(plan, rows):
    model, optimizer, loss_fn, batches = wide(rows)
    with leanstep.LeanTrainer(model, optimizer, loss_fn, "1GiB", plan=plan, verify=False) as trainer:
        for batch in batches:
            trainer.step(batch)
        return trainer._controller.record.prediction().peak_allocated_bytes, trainer.peak_bytes


LEAN = {
    "lean_update": {"fused": True},
    "gradient_accumulation": {"pieces": 2},
    "activation_checkpointing": {},
}


@pytest.mark.parametrize(("extra", "rows"), [({}, 512), (LEAN, 64)], ids=["plain", "lean"])
@pytest.mark.parametrize("layout", ["ddp", "sharded_optimizer", "fsdp"])
def test_predicted_memory_is_within_five_percent(two, layout, extra, rows):
    for predicted, measured in two.run(peaks, LAYOUTS[layout] | extra, rows):
        print(f"{layout}: predicted {predicted / MIB:.2f} MiB, measured {measured / MIB:.2f} MiB")
        assert predicted == pytest.approx(measured, rel=0.05)


def train_within(budgets, reports):
    model, optimizer, loss_fn, batches = wide(depth=5)
    with leanstep.LeanTrainer(
        model, optimizer, loss_fn, budgets[dist.get_rank()], mixed_precision="no"
    ) as trainer:
        losses = [trainer.step(share(batch)).loss.item() for batch in batches[:-1]]
        # Only one rank asks, as a script that prints it would.
        report = trainer.report().to_dict() if trainer.is_main and reports else None
        losses.append(trainer.step(share(batches[-1])).loss.item())
        plan, peak = trainer._controller.record.decision.plan, trainer.peak_bytes
    return outcome(model, optimizer, losses) | {"plan": plan, "peak": peak, "report": report}


@pytest.mark.parametrize(("smallest", "needed"), [(19, "sharded_optimizer"), (15, "fsdp")])
def test_the_smallest_budget_decides(two, smallest, needed):
    results = two.run(train_within, ["1GiB", smallest * MIB], needed == "fsdp")
    assert results[0]["plan"] == results[1]["plan"]
    assert needed in results[0]["plan"]
    assert max(result["peak"] for result in results) <= smallest * MIB
    assert_same(results, plain_steps(*wide(depth=5)))
    if needed == "fsdp":
        report = results[0]["report"]
        assert report["ranks"] == 2
        assert next(row for row in report["strategies"] if row["name"] == needed)["status"] == "chosen"


def refused():
    model, optimizer, loss_fn, batches = wide(depth=2)
    trainer = leanstep.LeanTrainer(
        model, optimizer, loss_fn, ["1GiB", "2MiB"][dist.get_rank()], mixed_precision="no"
    )
    with pytest.raises(leanstep.DoesNotFitError) as caught:
        trainer.step(share(batches[0]))
    return caught.value.report.shortfall_bytes


def test_all_ranks_refuse_when_one_has_no_room(two):
    assert all(shortfall > 0 for shortfall in two.run(refused))


def test_planning_for_several_ranks_needs_no_other_process():
    model, optimizer, loss_fn, batches = wide(rows=8, depth=6, width=512)

    def report(gpus):
        return leanstep.plan(
            model,
            optimizer,
            loss_fn,
            batches[0],
            budget=48 * MIB,
            gpus=gpus,
            mixed_precision="no",
            device="cpu",
        )

    first = report(2)
    needed = int(next(f for f in first.findings if f.kind == "cards_needed").title.split()[-2])
    assert not first.fits and needed > 2
    assert report(needed).fits
    assert not dist.is_initialized()


def test_weights_that_the_loss_holds_itself_are_never_sharded():
    model, optimizer, loss_fn, batches = wide(rows=4, depth=5)
    held = model[2][0].weight

    def penalised(model, batch):
        return loss_fn(model, batch) + held.square().sum()

    workload = Workload(model, optimizer, penalised, batches[0])
    planner = Planner(workload, Backend(find_card("h100")), Options("no", ranks=4))
    assert "reference of its own" in planner.predictor.outcome(leanstep.Plan({"fsdp": {}})).error


def test_with_room_to_spare_gradients_are_sent_during_backward():
    hardware = find_card("h100")
    with without_data(hardware):
        model, optimizer, loss_fn, batches = wide(rows=4096, width=4096, depth=3, steps=1)
    planner = Planner(
        Workload(model, optimizer, loss_fn, batches[0]), Backend(hardware), Options("no", ranks=4)
    )
    assert set(planner.decide(Limits(70 * GIB), {}).plan.strategies) == {"lean_update", "ddp"}
