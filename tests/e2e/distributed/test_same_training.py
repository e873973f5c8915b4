"""Two ranks reach the weights that one plain process reaches on the joined batch."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import leanstep
from tests.e2e.distributed.cases import (
    LAYOUTS,
    LEAN,
    assert_same,
    build,
    outcome,
    plain,
    plain_steps,
    share,
    train,
    warnings_of_leanstep,
)
from tests.e2e.distributed.crew import Crew


@pytest.mark.parametrize("extra", [{}, LEAN], ids=["whole", "accumulated_and_checkpointed"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_rank_without_labels(two, layout, extra):
    results = two.run(train, "ignored_labels", LAYOUTS[layout] | extra)
    assert results[0]["used"] == set(LAYOUTS[layout] | extra)
    assert_same(results, plain("ignored_labels"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_another_method_than_forward_with_unequal_tokens_and_clipping(two, layout):
    results = two.run(train, "tagger", LAYOUTS[layout] | {"sliced_loss": {}}, 0.05)
    assert_same(results, plain("tagger", clip=0.05))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tiles_hand_over_each_gradient_once(two, layout):
    results = two.run(train, "tagger", LAYOUTS[layout] | {"tiling": {"tile": 64, "tiles": 3}})
    assert "tiling" in results[0]["used"]
    assert_same(results, plain("tagger"))


@pytest.mark.parametrize("case", ["one_row_each", "summed_loss"])
def test_other_denominators(two, case):
    assert_same(two.run(train, case, None), plain(case))


def test_the_tokens_of_a_compiled_loss_are_counted(two):
    assert_same(two.run(train, "compiled_loss", None), plain("tagger"))


def compiled_model(plan):
    runs = []

    def backend(graph, _):
        return lambda *args: runs.append(graph) or graph(*args)

    model, optimizer, loss_fn, batches = build("tagger")
    with patch.object(torch, "compile", partial(torch.compile, backend=backend)):
        model.layers.compile()
        with leanstep.LeanTrainer(model, optimizer, loss_fn, "1GiB", plan=plan, verify=False) as trainer:
            losses = [trainer.step(share(batch)).loss.item() for batch in batches]
    torch.compiler.reset()
    return outcome(model, optimizer, losses) | {"compiled_runs": len(runs)}


def test_a_compiled_model_keeps_compiled_blocks(two):
    results = two.run(compiled_model, None)
    assert_same(results, plain("tagger"))
    assert results[0]["compiled_runs"] >= 9  # three layers in three steps


def test_compiling_under_fsdp(two):
    assert_same(two.run(compiled_model, {"fsdp": {}, "compile": {}}), plain("tagger"))


@pytest.mark.parametrize("layout", ["in_place", "ddp"])
def test_sparse_gradients_and_a_layer_that_one_rank_skips(two, layout):
    assert_same(two.run(train, "experts", LAYOUTS[layout]), plain("experts"))


def coupled(layout):
    def setup():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Linear(32, 32), nn.Linear(32, 4))
        batches = [share((torch.randn(16, 8), torch.randint(4, (16,)))) for _ in range(3)]
        return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), batches

    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    reference, optimizer, batches = setup()
    plain_steps(nn.parallel.DistributedDataParallel(reference), optimizer, loss_fn, batches)
    model, optimizer, batches = setup()
    trainer = leanstep.LeanTrainer(model, optimizer, loss_fn, "1GiB", plan=LAYOUTS[layout])
    with trainer, warnings_of_leanstep() as warnings:
        for batch in batches:
            trainer.step(batch)
        said = trainer.report().assumptions if trainer.is_main else []
    return {"weights": model.state_dict(), "ddp": reference.state_dict(), "said": said, "warnings": warnings}


def test_coupled_rows_give_plain_ddps_result_and_say_so(two):
    main, other = results = two.run(coupled, "fsdp")
    assert_same(results, {"weights": main["ddp"]})
    assert any("plain DDP's" in text and "batch normalisation" in text for text in main["said"])
    assert len(main["warnings"]) == 1 and not other["warnings"]


def halves(batch, count):
    return [
        dict(zip(batch, parts, strict=True))
        for parts in zip(*(t.chunk(count) for t in batch.values()), strict=True)
    ]


def with_options(layout, options):
    model, optimizer, loss_fn, batches = build("tagger")
    with leanstep.LeanTrainer(model, optimizer, loss_fn, "1GiB", plan=LAYOUTS[layout], **options) as trainer:
        losses = [trainer.step(share(batch)).loss.item() for batch in batches]
    return outcome(model, optimizer, losses)


def test_a_custom_splitter_is_probed_and_then_weighted(two):
    assert_same(two.run(with_options, "in_place", {"split_batch": halves}), plain("tagger"))


def test_fp16_stays_close_and_the_ranks_stay_equal(two):
    first, second = two.run(with_options, "fsdp", {"mixed_precision": "fp16"})
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    torch.testing.assert_close(first["weights"], plain("tagger")["weights"], rtol=0, atol=1e-3)


def thaw(is_plain):
    """A layer joins the optimizer after the first step. Under FSDP2 the model hands out other objects."""
    model, _, loss_fn, batches = build("tagger")
    model.layers[1].requires_grad_(False)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1, momentum=0.9)
    trainer = None if is_plain else leanstep.LeanTrainer(model, optimizer, loss_fn, plan=LAYOUTS["fsdp"])
    for step, batch in enumerate(batches):
        if step == 1:
            optimizer.add_param_group({"params": model.layers[1].requires_grad_().parameters()})
        if trainer is None:
            plain_steps(model, optimizer, loss_fn, [batch])
        else:
            trainer.step(share(batch))
    if trainer is not None:
        trainer.close()
    return outcome(model, optimizer, [])


def test_a_layer_can_be_thawed_while_sharded(two):
    assert_same(two.run(thaw, False), thaw(True))


@pytest.mark.gpu
def test_two_gloo_ranks_sharing_one_gpu(tmp_path):
    offloaded = {"optimizer_offload": {}, "activation_checkpointing": {}}
    crew = Crew(2, tmp_path, on_gpu=True)
    try:
        for layout in ("sharded_optimizer", "fsdp"):
            assert_same(
                crew.run(train, "ignored_labels", LAYOUTS[layout] | offloaded), plain("ignored_labels")
            )
    finally:
        crew.stop()
