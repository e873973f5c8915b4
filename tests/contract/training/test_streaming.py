"""Tables that stay on the host, and updates that the host makes, on a stand-in that has two memories."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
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
from leanstep.units import MIB
from tests import models
from tests.plain import adamw, lean, plain, row
from tests.two_memories import TwoMemories

SLICES = {"lean_update": {"slice_bytes": 16_384}}
STREAMED = SLICES | {"weight_streaming": {}, "sliced_loss": {}}
PIECES = {"gradient_accumulation": {"micro_batch_size": 2}}


@pytest.fixture
def card(monkeypatch):
    return TwoMemories().install(monkeypatch)


def language(*, tied=True, frozen=False, loss_fn=models.next_token, rows=4):
    def case():
        model, make_batch, _ = models.language(1031, 32, depth=2, rows=rows, length=12, tied=tied)()
        model.embed.padding_idx = int(make_batch(0)["tokens"][0, 0])
        for frozen_part in (model.embed, model.head, model.layers[0].mlp) if frozen else ():
            frozen_part.requires_grad_(False)
        return model, make_batch, loss_fn

    return case


@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_no_table_is_ever_whole_on_the_device(card, tied, frozen):
    case = language(tied=tied, frozen=frozen)
    run = lean(case, optimizer=adamw, plan=STREAMED)
    assert plain(case, optimizer=adamw).error(run) < 1e-4
    embed, head = run.model.embed.weight, run.model.head.weight
    assert card.on_host(embed) and card.on_host(head) and card.largest < head.nbytes / 2
    if frozen:  # they travel one way, and of an embedding only rows that the host has gathered
        assert card.trips(head) == card.trips(run.model.layers[0].mlp[0].weight) == (2, 0)
        assert tied or card.trips(embed) == (0, 0)


def picked_and_best(model, batch):
    logits = model(batch["tokens"])
    picked = logits.gather(2, batch["tokens"].roll(1, 1)[..., None])[..., 0]
    return (logits.logsumexp(-1) - picked).mean(), logits.argmax(-1)


def head_by_hand(model, batch):
    hidden = model.layers[1](model.layers[0](model.embed(batch["tokens"])))
    loss = F.cross_entropy((hidden @ model.embed.weight.T).flatten(0, 1), batch["labels"].flatten())
    return loss + model.embed.weight[:9].to(model.embed.weight.device).square().mean()


def adversarial(model, batch):
    (slope,) = torch.autograd.grad(head_by_hand(model, batch), model.layers[1].second.weight)
    return head_by_hand(model, batch) * (1 + slope.norm())


@pytest.mark.parametrize(
    ("loss_fn", "more", "clip"),
    [
        (models.next_token, PIECES | {"update_in_backward": {}}, None),
        (models.next_token, PIECES | {"gradient_offload": {}}, 0.3),
        (models.next_token, {"tiling": {"tile": 2**16}, "activation_offload": {}}, None),
        (picked_and_best, {}, None),
        (head_by_hand, {}, None),
        (adversarial, {}, None),
    ],
    ids=["early", "clipped", "tiled", "picked", "by hand", "inner gradient"],
)
def test_a_table_on_the_host_gets_the_whole_of_its_gradient(card, loss_fn, more, clip):
    case = language(loss_fn=loss_fn)
    run = lean(case, steps=2, plan=STREAMED | more, max_grad_norm=clip, verify=False)
    assert card.on_host(run.model.embed.weight)
    assert plain(case, steps=2, clip=clip).error(run) < 1e-4


def test_a_head_stays_on_the_device_where_its_logits_are_needed_whole(card):
    run = lean(language(), steps=1, plan={"weight_streaming": {}}, verify=False)
    assert not card.on_host(run.model.head.weight)
    assert plain(language(), steps=1).error(run) < 1e-4


BY_HOST = {"update_on_host": True}
WIDE = models.language(vocabulary=301, width=64, depth=2, rows=4, length=8)


@pytest.mark.parametrize(
    ("plan", "clip"),
    [
        ({"optimizer_offload": BY_HOST, "update_in_backward": {}}, None),
        ({"optimizer_offload": BY_HOST, "gradient_offload": {}}, 0.3),
        ({"weight_streaming": BY_HOST, "update_in_backward": {}} | PIECES, None),
        ({"weight_streaming": BY_HOST, "sliced_loss": {}} | PIECES, 0.3),
    ],
    ids=["resident", "resident, clipped", "streamed", "streamed, clipped"],
)
def test_the_host_makes_the_same_update_and_the_state_never_moves(card, plan, clip):
    truth = plain(WIDE, optimizer=adamw, clip=clip)
    run = lean(WIDE, optimizer=adamw, plan=SLICES | plan, max_grad_norm=clip, verify=False)
    assert truth.error(run) < 1e-4
    states = (each.optimizer.state_dict()["state"] for each in (run, truth))
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-7)
    state = run.optimizer.state[run.model.layers[0].mlp[0].weight]
    assert card.on_host(state["exp_avg"]) and card.trips(state["exp_avg"]) == (0, 0)


def test_a_run_resumes_with_its_update_in_the_other_place(tmp_path):
    plans = [SLICES | {"weight_streaming": BY_HOST}, {"lean_update": {"fused": True}}]
    run = lean(WIDE, steps=1, optimizer=adamw, plan=plans[0], verify=False)
    assert row(run.trainer.report(), "weight_streaming").numerics == "reordered_sums"
    for step in (1, 2):
        run.trainer.save_state(tmp_path)
        run = lean(WIDE, steps=0, optimizer=adamw, plan=plans[step % 2], verify=False)
        run.trainer.load_state(tmp_path)
        run.trainer.step(WIDE()[1](step))
    assert plain(WIDE, optimizer=adamw).error(run) < 1e-4


def test_a_host_kernel_that_makes_another_update_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "_fused_sgd_", lambda *args, **kwargs: None)  # as it is for 16-bit weights
    with pytest.raises(leanstep.UsageError, match="fused SGD made another update of float32"):
        lean(WIDE, steps=1, plan={"optimizer_offload": BY_HOST})


def test_a_loop_of_your_own_clips_accumulates_and_reads_old_logits(card):
    def train(attach):
        torch.manual_seed(0)
        model, make_batch, _ = language()()
        optimizer, seen = adamw(model), []
        with (
            leanstep.attach(model, optimizer, plan=STREAMED | {"weight_streaming": BY_HOST})
            if attach
            else nullcontext()
        ):
            for step in range(4):
                batch = make_batch(step)
                logits = model(batch["tokens"])
                F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten()).backward()
                if step % 2:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.3)
                    optimizer.step()
                    optimizer.zero_grad()
                    seen.append(logits.detach().std())
            assert card.on_host(model.head.weight) == attach
        return model.state_dict(), seen

    torch.testing.assert_close(train(True), train(False), rtol=1e-3, atol=1e-5)


def test_tiles_share_one_fetch_of_a_block_where_micro_batches_each_need_their_own(card):
    case, trips = language(frozen=True, rows=8), []
    for split in (PIECES, {"tiling": {"tile": 2**15, "tiles": 4}}):
        run = lean(case, steps=1, plan=STREAMED | split, verify=False)
        assert plain(case, steps=1).error(run) < 1e-4
        trips.append(card.trips(run.model.layers[0].mlp[0].weight))
    assert trips == [(8, 0), (2, 0)]
    assert "Tiles" in row(run.trainer.report(), "tiling").reason


def test_a_tied_table_is_verified_against_a_plain_step_that_goes_block_by_block(card, monkeypatch):
    monkeypatch.setattr(card, "is_accelerator", True)
    monkeypatch.setattr("leanstep.planner.verify._QUICK_SECONDS", 0)  # as if the plain step did not fit
    verification = lean(language(), steps=1, plan=STREAMED).trainer._controller.record.verification
    assert verification.status == "verified" and "on the host" not in verification.detail


def chosen(link, mib, rows, length, *, depth=2, frozen=False):
    """For a model whose two tables take 400 MiB each, and each layer about half of that."""
    hardware = replace(find_card("rtx 4090"), link_bandwidth=link)
    with without_data(hardware):
        model, make_batch, loss_fn = models.language(51_200, 2048, depth, rows, length, tied=False)()
    for parameter in model.parameters():
        parameter.requires_grad_(not frozen or parameter.dim() == 1)
    planner = Planner(Workload(model, adamw(model), loss_fn, make_batch(0)), Backend(hardware), Options("no"))
    decision = planner.decide(Limits(mib * MIB), {})
    assert decision.fits
    return decision.plan.strategies


@pytest.mark.parametrize(("link", "by_host"), [(3e9, True), (50e9, None)])
def test_the_host_updates_only_where_the_link_is_slow(link, by_host):
    streaming = chosen(link, 700, 1, 512)["weight_streaming"]
    assert streaming.get("update_on_host") is by_host and {"embed", "head"} <= {*streaming["blocks"]}


def test_a_slow_link_gets_tiles_in_place_of_micro_batches():
    plan = chosen(1e9, 1000, 32, 256)
    assert "tiling" in plan and "gradient_accumulation" not in plan


def test_frozen_weights_are_streamed_where_that_spares_slower_strategies():
    assert "weight_streaming" in chosen(25e9, 2700, 1, 4096, depth=4, frozen=True)
    assert "weight_streaming" not in chosen(25e9, 2700, 1, 1024, depth=4, frozen=True)


@pytest.mark.parametrize("outer", ["weight_streaming", "activation_checkpointing"])
def test_offloading_a_part_of_a_recomputed_block_offloads_that_blocks_inputs(card, outer):
    case = models.language(width=128, depth=3, rows=8, length=64)
    plan = SLICES | {outer: {"blocks": ["layers.0", "layers.1"]}}
    plan["activation_offload"] = {"blocks": ["layers.0.mlp", "layers.1.qkv", "layers.1.mlp"]}
    run = lean(case, optimizer=adamw, plan=plan)
    assert plain(case, optimizer=adamw).error(run) < 1e-4
    assert set(plan) <= set(run.trainer.report().plan["strategies"])
