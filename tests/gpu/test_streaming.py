"""Tables that stay on the host, and updates that the host makes."""

import pytest
import torch

from leanstep import LeanTrainer
from tests import models
from tests.gpu.test_training import MIB, clean_device, on_gpu  # noqa: F401
from tests.plain import adamw, lean, plain

pytestmark = pytest.mark.gpu
FUSED = {"lean_update": {"fused": True}}
STREAMED = FUSED | {"weight_streaming": {}, "sliced_loss": {}}
BY_HOST, EARLY = {"update_on_host": True}, {"update_in_backward": {}}
PIECES = {"gradient_accumulation": {"micro_batch_size": 3}}


def language(*, tied=True, frozen=False, dtype=torch.float32):
    def case():
        model, make_batch, loss_fn = models.language(50_003, 256, depth=4, rows=8, length=64, tied=tied)()
        for part in (model.embed, model.head) if frozen else ():
            part.requires_grad_(False)
        return model.to(dtype), make_batch, loss_fn

    return case


def truth_of(case, **options):
    run = on_gpu(plain, case, steps=4, **options)
    run.model.cpu()
    run.optimizer = None
    return run


def check_peak(run):
    predicted = run.trainer._controller.record.prediction().peak_allocated_bytes
    # cuBLAS's workspaces were there before the step.
    assert run.peak == pytest.approx(predicted - 65 * MIB, rel=0.05, abs=6 * MIB)


@pytest.mark.parametrize(
    ("tied", "frozen", "more", "clip"),
    [
        (True, False, EARLY, None),
        (True, False, PIECES, 0.3),
        (False, False, PIECES | EARLY, None),
        (True, True, {}, None),
        (False, True, PIECES, 0.3),
    ],
)
def test_tables_stay_on_the_host(tied, frozen, more, clip):
    case = language(tied=tied, frozen=frozen)
    truth = truth_of(case, clip=clip)
    run = on_gpu(lean, case, steps=4, plan=STREAMED | more, max_grad_norm=clip, measure=True)
    assert truth.error(run) < 1e-3
    assert run.model.embed.weight.is_cpu and run.model.head.weight.is_cpu
    assert run.trainer._controller.record.verification.status == "verified"
    check_peak(run)


@pytest.mark.parametrize(
    ("plan", "clip"),
    [
        ({"optimizer_offload": BY_HOST}, None),
        ({"optimizer_offload": BY_HOST} | EARLY, None),
        ({"optimizer_offload": BY_HOST, "gradient_offload": {}}, 0.3),
        ({"weight_streaming": BY_HOST} | EARLY | PIECES, None),
        ({"weight_streaming": BY_HOST}, 0.3),
    ],
)
def test_the_host_makes_the_same_update(plan, clip):
    case, plan = language(), FUSED | {"sliced_loss": {}} | plan
    truth = truth_of(case, clip=clip)
    run = on_gpu(lean, case, steps=4, plan=plan, max_grad_norm=clip, measure=True, verify=False)
    assert truth.error(run) < 1e-3
    assert all(value.is_cpu for value in run.optimizer.state[run.model.embed.weight].values())
    check_peak(run)
    run.trainer.close()
    case()[2](run.model, {key: value.cuda() for key, value in case()[1](0).items()}).backward()
    run.optimizer.step()  # the user's own again


def test_the_host_rounds_bf16_weights_as_the_cards_fused_kernel_does():
    def fused(model):
        return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4, fused=True)

    case = language(dtype=torch.bfloat16)
    run = on_gpu(lean, case, steps=4, optimizer=fused, plan={"optimizer_offload": BY_HOST}, verify=False)
    assert truth_of(case, optimizer=fused).error(run) < 0.05


def test_a_model_whose_tables_pass_the_budget_is_never_whole_on_the_card():
    def case():
        return models.language(400_003, 256, depth=2, rows=4, length=32, tied=False)()

    truth = on_gpu(plain, case, steps=2)
    truth.model.cpu()
    truth.optimizer = None
    torch.manual_seed(0)
    model, make_batch, loss_fn = case()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    budget = torch.cuda.memory_reserved() + 300 * MIB  # each table takes 391
    trainer = LeanTrainer(model, adamw(model), loss_fn, budget=budget, mixed_precision="no", device="cuda")
    for step in range(2):
        trainer.step(make_batch(step))
    assert torch.cuda.max_memory_allocated() <= budget
    assert truth.error(type(truth)({}, model, None, [])) < 1e-3
