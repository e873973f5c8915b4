"""The contract of every strategy, alone and in pairs: the same weights, and the peak that is reported."""

import copy
import gc
import itertools
import pickle
import weakref

import pytest
import torch

from leanstep.strategies.registry import STRATEGIES
from tests import models
from tests.plain import adamw, lean, plain, row, sgd

CASE = models.language(vocabulary=601, width=64, depth=2, rows=8, length=48)
SETTINGS = {
    "set_to_none": {"enabled": False},
    "lean_update": {"slice_bytes": 20_000},
    "mixed_precision": {"dtype": "bf16"},
    "sliced_loss": {},
    "gradient_accumulation": {"micro_batch_size": 3},
    "activation_checkpointing": {},
    "tiling": {"tile": 2**19},
    "update_in_backward": {},
    # With no host to move to, these run the same code and save nothing.
    "optimizer_offload": {},
    "activation_offload": {},
    "weight_streaming": {},
}
TESTED_ELSEWHERE = {"sparse_products", "expandable_segments", "compile", "ddp", "sharded_optimizer", "fsdp"}
TESTED_ELSEWHERE |= {"cuda_graphs", "direct_casts", "gradient_offload"}
FREE_GRADIENTS = {"lean_update", "update_in_backward", "optimizer_offload", "weight_streaming"}
COMBINATIONS = [
    names
    for size in (1, 2)
    for names in itertools.combinations(SETTINGS, size)
    if "set_to_none" not in names or FREE_GRADIENTS.isdisjoint(names)
]


def test_every_strategy_has_a_contract():
    assert set(STRATEGIES) <= SETTINGS.keys() | TESTED_ELSEWHERE


@pytest.fixture(scope="module")
def references():
    return {
        False: plain(CASE, optimizer=adamw, measure=True),
        True: plain(CASE, optimizer=adamw, autocast=torch.bfloat16, measure=True),
    }


@pytest.mark.parametrize("names", COMBINATIONS, ids="+".join)
def test_weights_match_and_the_peak_is_as_predicted(names, references):
    lowered = "mixed_precision" in names
    run = lean(CASE, optimizer=adamw, plan={name: SETTINGS[name] for name in names}, measure=True)
    assert references[lowered].error(run) < (0.05 if lowered else 1e-4)
    assert run.losses == pytest.approx(references[lowered].losses, rel=1e-3 if lowered else 1e-5)
    if {"activation_offload", "weight_streaming"}.intersection(names):
        return  # their buffers outlive the step, unseen here; the GPU tests compare their peaks
    predicted = run.trainer._controller.record.prediction().peak_allocated_bytes
    assert run.peak == pytest.approx(predicted, rel=0.1 if lowered else 0.04)


@pytest.mark.parametrize("name", ["sliced_loss", "gradient_accumulation", "activation_checkpointing"])
def test_the_report_row_is_the_measured_move(name, references):
    run = lean(CASE, optimizer=adamw, plan={name: SETTINGS[name]}, measure=True)
    figures = row(run.trainer.report(), name)
    assert figures.before_bytes == pytest.approx(references[False].peak, rel=0.02)
    assert figures.after_bytes == pytest.approx(run.peak, rel=0.04)
    assert run.peak < 0.9 * references[False].peak


def test_all_at_once_leaves_the_model_the_users_own():
    plan = {name: SETTINGS[name] for name in SETTINGS if name not in ("set_to_none", "mixed_precision")}
    reference, run = plain(CASE), lean(CASE, plan=plan)
    assert reference.error(run) < 1e-4
    tokens = CASE()[1](0)["tokens"]
    for closed in (False, True):
        if closed:
            run.trainer.close()
        assert run.model.head.weight is run.model.embed.weight
        assert not any("forward" in vars(module) for module in run.model.modules())
        for twin in (copy.deepcopy(run.model), pickle.loads(pickle.dumps(run.model))):
            torch.testing.assert_close(twin(tokens), run.model(tokens))
            torch.nn.init.zeros_(twin.layers[0].out.weight)
            assert not torch.allclose(twin(tokens), run.model(tokens))


@pytest.mark.parametrize(
    "plan",
    [*({name: SETTINGS[name]} for name in SETTINGS), {"activation_checkpointing": {"segment_ratio": 5}}],
    ids="+".join,
)
def test_a_dropped_trainer_lets_go_of_the_weights(plan):
    def remembering():
        model, make_batch, loss_fn = CASE()

        def loss_kept_with_its_graph(model, batch):
            model.last_loss = loss_fn(model, batch)
            return model.last_loss

        return model, make_batch, loss_kept_with_its_graph

    run = lean(remembering, steps=1, plan=plan)
    weights = [weakref.ref(weight.untyped_storage()) for weight in run.model.parameters()]
    del run
    gc.collect()
    assert not any(weight() is not None for weight in weights)


def test_selective_recomputation_replays_dropout():
    case = models.language(dropout=0.2)
    assert plain(case).error(lean(case, plan={"activation_checkpointing": {"keep_products": True}})) < 1e-5


def test_fp16_skips_an_overflow_as_the_gradient_scaler_does():
    def case():
        model, make_batch, _ = models.classifier()()
        return model, make_batch, lambda model, batch: 8 * models.classify(model, batch)

    torch.manual_seed(0)
    model, make_batch, loss_fn = case()
    optimizer, scaler, scales = sgd(model), torch.amp.GradScaler("cpu"), []
    for step in range(6):
        with torch.autocast("cpu", torch.float16):
            loss = loss_fn(model, make_batch(step))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scales.append(scaler.get_scale())
    run = lean(case, steps=0, mixed_precision="fp16")
    updated = [run.trainer.step(make_batch(step)).updated for step in range(6)]
    assert updated == [now == before for before, now in itertools.pairwise([2.0**16, *scales])]
    assert True in updated and False in updated
    torch.testing.assert_close(run.model.state_dict(), model.state_dict())
