"""The sliced loss against torch's own cross-entropy."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.plain import lean, plain, row

CLASSES, PLAN = 301, {"sliced_loss": {"tile": 4096}}
WEIGHT = torch.linspace(0.1, 3, CLASSES)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def case_of(loss):
    def make_batch(step):
        labels = torch.randint(CLASSES, (6, 10))
        return torch.randint(CLASSES, (6, 10)), labels.masked_fill(torch.rand(6, 10) < 0.3 * step, -100)

    def case():
        model = nn.ModuleDict(
            {"embed": nn.Embedding(CLASSES, 16, padding_idx=3), "head": nn.Linear(16, CLASSES)}
        )
        return model, make_batch, lambda model, batch: loss(model, model.embed(batch[0]), batch[1])

    return case


def flat(**options):
    return lambda m, h, y: F.cross_entropy(m.head(h).view(-1, CLASSES), y.view(-1), **options)


SLICED = {
    "plain": flat(),
    "sum": lambda m, h, y: flat(reduction="sum")(m, h, y) / 50,
    "weighted and smoothed": flat(weight=WEIGHT, label_smoothing=0.1),
    "per row": lambda m, h, y: (flat(reduction="none")(m, h, y) * torch.linspace(-1, 2, 60)).mean(),
    "shifted": lambda m, h, y: F.cross_entropy(
        m.head(h)[..., :-1, :].contiguous().flatten(0, 1), y[:, 1:].flatten()
    ),
    "transposed": lambda m, h, y: nn.CrossEntropyLoss()(m.head(h).float().transpose(1, 2), y),
    "log softmax": lambda m, h, y: F.nll_loss(m.head(h).log_softmax(-1).flatten(0, 1), y.flatten()),
    "tied by matmul": lambda m, h, y: F.cross_entropy((h @ m.embed.weight.T).flatten(0, 1), y.flatten()),
    "masked rows": lambda m, h, y: F.cross_entropy(m.head(h)[y >= 0], y[y >= 0]),
}


def also(use):
    def loss(model, hidden, labels):
        logits = model.head(hidden).flatten(0, 1)
        return use(logits, F.cross_entropy(logits, labels.flatten()))

    return loss


WHOLE = {
    "z loss": also(lambda logits, loss: loss + 0.1 * logits.logsumexp(1).square().mean()),
    "returned": also(lambda logits, loss: (loss, logits)),
    "scaled": lambda m, h, y: F.cross_entropy(m.head(h).flatten(0, 1) / 2, y.flatten()),
    "in place": lambda m, h, y: F.cross_entropy(m.head(h).flatten(0, 1).mul_(2), y.flatten()),
}


@pytest.mark.parametrize("name", SLICED)
def test_it_matches_and_never_holds_the_logits(name):
    case = case_of(SLICED[name])
    reference, run = plain(case, measure=True), lean(case, plan=PLAN, measure=True)
    assert reference.error(run) < 1e-4
    assert run.losses == pytest.approx(reference.losses, rel=1e-5)
    assert run.peak < reference.peak


@pytest.mark.parametrize("name", WHOLE)
def test_other_uses_fall_back_and_are_declined(name):
    case = case_of(WHOLE[name])
    assert plain(case).error(lean(case, plan=PLAN)) < 1e-4
    assert row(lean(case, steps=1).trainer.report(), "sliced_loss").status in ("rejected", "unavailable")


def test_a_custom_function_on_the_logits_is_never_cut_off_from_the_graph():
    case = case_of(also(lambda logits, loss: loss + Doubled.apply(logits).square().mean()))
    assert row(lean(case, steps=1).trainer.report(), "sliced_loss").status == "rejected"


def test_a_label_out_of_range_raises():
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        lean(case_of(lambda m, h, y: flat()(m, h, y.clamp(min=0) + 200)), plan=PLAN)
