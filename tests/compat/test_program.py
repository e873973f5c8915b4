"""A program written against a release goes on from the files that it stored."""

import json
import subprocess
import sys

import pytest
import torch

import leanstep
from tests.compat.programs import Count, batches, clipped_trainer, loss_fn, plain_weights, stack, weights

BY_HAND = {
    "lean_update": {"fused": True},
    "sliced_loss": {"tile": 16384},
    "activation_checkpointing": {},
    "gradient_accumulation": {"micro_batch_size": 64},
    "set_to_none": {"enabled": True},
}


def test_the_stored_weights_are_a_plain_loops(release):
    wanted = plain_weights(stack(), batches(), 8, max_grad_norm=1.0)
    torch.testing.assert_close(torch.load(release / "after_8_steps.pt"), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("way", ["no_options", "budget", "report_path", "report_plan", "by_hand"])
def test_training_goes_on_from_the_state(release, way):
    stored, loader, count = json.loads((release / "report.json").read_text()), batches(), Count()
    options = {
        "no_options": {},
        "budget": {"budget": "900KiB"},
        "report_path": {"plan": release / "report.json"},
        "report_plan": {"plan": stored["plan"]},
        "by_hand": {"plan": BY_HAND},
    }[way]
    assert leanstep.has_state(release / "state")
    with clipped_trainer(**options) as trainer:
        trainer.load_state(release / "state")
        result = trainer.fit(loader, steps=8, callbacks=[count, leanstep.EMA(0.9)], progress=False)
        assert (len(result.losses), count.steps, trainer.steps) == (5, 8, 8)
        wanted = torch.load(release / "after_8_steps.pt")
        torch.testing.assert_close(weights(trainer.model), wanted, atol=1e-4, rtol=0)
        assert trainer.evaluate(loader) > 0 and trainer.peak_bytes > 0
    if way == "by_hand":  # a report takes longer than the training, so one way stands for all
        report = json.loads(trainer.report().to_json())
        assert stored.keys() <= report.keys() and stored["chosen"].keys() <= report["chosen"].keys()
        assert {row["name"] for row in stored["strategies"]} <= {row["name"] for row in report["strategies"]}
        assert isinstance(trainer.report(), leanstep.Report) and "<html" in trainer.report().to_html()


def test_too_small_a_budget_raises_with_a_report():
    with pytest.raises(leanstep.DoesNotFitError) as caught:
        clipped_trainer(budget="1KiB").step(batches()[0])
    assert caught.value.report.fits is False


def test_the_watcher_sees_a_backward_pass():
    model, batch = stack(), batches()[0]
    with leanstep.watch(device="cpu") as watcher:
        loss_fn(model, batch).backward()
    assert watcher.report().peak.peak_allocated_bytes > 0


def test_the_command_shows_the_report(release):
    words = [sys.executable, "-m", "leanstep", "show", release / "report.json"]
    shown = subprocess.run(words, capture_output=True, text=True, timeout=120)
    assert shown.returncode == 0 and "Fits" in shown.stdout, shown.stderr
