"""What a report says that a change would give, against a plan that is made after the change."""

import re

import pytest
import torch
from torch import nn

import leanstep
from leanstep.backends.cards import find_card
from leanstep.runtime.layers import hidden_matrices
from leanstep.targets.loaded import make_optimizer
from leanstep.tracing.simulation import without_data
from leanstep.units import parse_size
from tests import models
from tests.quantized import adapted

SIZES = {"vocabulary": 64, "width": 2048, "depth": 2, "rows": 1, "length": 16}


def planned(case, optimizer="adamw", **options):
    with without_data(find_card("t4")):
        model, make_batch, loss_fn = case()
    optimizer, _ = make_optimizer(optimizer, model)
    return leanstep.plan(model, optimizer, loss_fn, make_batch(0), mixed_precision="no", **options)


def finding(report, kind):
    return next((finding for finding in report.findings if finding.kind == kind), None)


def promised(found, flag):
    size, verdict = re.search(rf"{flag}: ([\d.]+ \w+)([^.]*)", found.evidence).groups()
    return parse_size(size), "would fit" in verdict


@pytest.mark.parametrize(("budget", "fits"), [("900MiB", True), ("500MiB", False)])
def test_other_optimizers(budget, fits):
    pytest.importorskip("bitsandbytes")
    case, options = models.language(**SIZES), {"gpu": "t4", "budget": budget, "host_memory": "1MiB"}
    found = finding(report := planned(case, **options), "smaller_optimizer")
    changed = planned(case, "adamw8bit", **options)
    state = pytest.approx(changed.baseline.by_category["optimizer_state"], rel=0.03)
    assert not report.fits and changed.fits == fits and promised(found, "adamw8bit") == (state, fits)
    if fits:
        state = planned(case, "muon", gpu="t4").baseline.by_category["optimizer_state"]
        assert promised(found, "muon")[0] == pytest.approx(state, rel=0.03)


def test_quantized_weights():
    def frozen():
        model, make_batch, loss_fn = models.language(**SIZES)()
        for weight in hidden_matrices(model):
            weight.requires_grad_(False)
        return model, make_batch, loss_fn

    options = {"gpu": "t4", "budget": "250MiB", "host_memory": "1MiB"}
    report, changed = planned(frozen, **options), planned(adapted("nf4", **SIZES), **options)
    size, fits = promised(finding(report, "quantized_weights"), "nf4")
    assert not report.fits and fits and changed.fits and not finding(changed, "quantized_weights")
    assert size == pytest.approx(changed.baseline.by_category["parameters"], rel=0.15)  # with the adapters


def test_the_longest_context_fits_and_one_half_as_long_again_does_not():
    def at(length):
        return planned(models.language(64, 64, 2, rows=1, length=length), device="cpu", budget="6MiB")

    title = finding(at(16384), "longest_context").title
    longest = int(re.sub(r"\D", "", title))
    assert at(longest).fits and not at(longest * 3 // 2).fits


class Positioned(nn.Module):
    """It has no config that names its limit."""

    def __init__(self, positions):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(1000, 256), nn.Embedding(positions, 256)
        layers = (nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(2))
        self.layers = nn.Sequential(*layers)

    def forward(self, ids):
        return self.layers(self.tokens(ids) + self.positions(torch.arange(ids.size(1)))).square().mean()


@pytest.mark.parametrize("positions", [300, 4096])
def test_no_context_is_offered_that_the_model_has_no_positions_for(positions):
    model, ids = Positioned(positions), torch.randint(1000, (64, 256))
    optimizer = torch.optim.AdamW(model.parameters())
    report = leanstep.plan(model, optimizer, lambda m, x: m(x), ids, gpu="h100", budget="170MiB")
    found = finding(report, "longest_context")
    assert report.fits and (found is None) == (positions == 300)


def test_a_plan_with_room_offers_no_other_training():
    kinds = {finding.kind for finding in planned(models.language(**SIZES), gpu="t4").findings}
    assert kinds.isdisjoint({"quantized_weights", "smaller_optimizer", "longest_context"})
