"""The sliced loss against torch's own cross-entropy."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import leanstep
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


def changed_later(model, hidden, labels):
    logits = model.head(hidden).flatten(0, 1)
    before, view = logits.log_softmax(1), logits[:]
    logits.mul_(3)
    return F.nll_loss(before, labels.flatten()) + F.cross_entropy(view, labels.flatten())


def preference(model, hidden, labels):
    def score(hidden):
        logits = model.head(hidden)[:, :-1] / 0.7
        return torch.gather(logits.log_softmax(-1), 2, labels[:, 1:, None].clamp(min=0)).sum((1, 2))

    with torch.no_grad():
        reference = score(hidden.flip(0))
    good, bad = (score(hidden) - reference).chunk(2)
    return -F.logsigmoid(0.1 * (good - bad)).mean()


def by_hand(model, hidden, labels):
    logits = 3 * torch.tanh(model.head(hidden))
    return (
        logits.logsumexp(-1, keepdim=True) - logits.take_along_dim(labels.clamp(min=0)[..., None], -1)
    ).mean()


SLICED |= {
    "z loss": also(lambda logits, loss: loss + 0.1 * logits.logsumexp(1).square().mean()),
    "best class": also(lambda logits, loss: loss * (1 + logits.argmax(1).float().mean() / CLASSES)),
    "capped": lambda m, h, y: F.cross_entropy(
        (2 * torch.tanh(m.head(h) / 2) / 0.5).flatten(0, 1), y.flatten(), label_smoothing=0.1
    ),
    "capped by itself": lambda m, h, y: F.cross_entropy((m.head(h).tanh() * 2).flatten(0, 1), y.flatten()),
    "log-probabilities, with a reference": preference,
    "by hand": by_hand,
}
WHOLE = {
    "entropy": also(lambda logits, loss: loss - (logits.softmax(1) * logits.log_softmax(1)).mean()),
    "changed after a copy was made": changed_later,
    "returned": also(lambda logits, loss: (loss, logits)),
    "in place": lambda m, h, y: F.cross_entropy(m.head(h).flatten(0, 1).mul_(2), y.flatten()),
}


@pytest.mark.parametrize("name", SLICED)
def test_it_matches_and_never_holds_the_logits(name):
    case = case_of(SLICED[name])
    reference, run = plain(case, measure=True), lean(case, plan=PLAN, measure=True)
    assert reference.error(run) < 1e-4
    assert run.losses == pytest.approx(reference.losses, rel=1e-5)
    assert run.peak < reference.peak


@pytest.mark.parametrize("name", ["per row", "capped by itself", "log-probabilities, with a reference"])
def test_a_frozen_head_takes_two_products(name):
    def case():
        model, make_batch, loss = case_of(SLICED[name])()
        model.head.requires_grad_(False)
        return model, make_batch, loss

    reference, run = plain(case), lean(case, plan=PLAN)
    assert reference.error(run) < 1e-4
    assert run.losses == pytest.approx(reference.losses, rel=1e-5)
    with torch.profiler.profile(with_flops=True) as profile:
        run.trainer.step(case()[1](0))
    products = sum(event.flops for event in profile.events() if event.name == "aten::mm")
    assert products <= (2 + ("reference" in name)) * 2 * 60 * 16 * CLASSES


@pytest.mark.parametrize("name", WHOLE)
def test_other_uses_fall_back_and_are_declined(name):
    case = case_of(WHOLE[name])
    assert plain(case).error(lean(case, plan=PLAN)) < 1e-4
    assert row(lean(case, steps=1).trainer.report(), "sliced_loss").status in ("rejected", "unavailable")


def test_a_custom_function_on_the_logits_is_never_cut_off_from_the_graph():
    case = case_of(also(lambda logits, loss: loss + Doubled.apply(logits).square().mean()))
    assert row(lean(case, steps=1).trainer.report(), "sliced_loss").status == "rejected"


@pytest.mark.parametrize("bias", [-torch.inf, -1e9])
def test_classes_that_a_bias_bans_stay_banned(bias):
    def case():
        model, make_batch, loss = case_of(lambda m, h, y: flat()(m, h, y.clamp(min=-1) % 20 + 200))()
        model.head.bias.data[:130] = bias  # whole tiles, and the start of one
        return model, make_batch, loss

    reference, run = plain(case), lean(case, plan=PLAN)
    assert run.losses == pytest.approx(reference.losses, rel=1e-5)


@pytest.mark.parametrize(
    ("gpu", "dtype", "widens"), [("t4", torch.bfloat16, False), ("t4", torch.half, True)]
)
def test_no_product_is_asked_of_a_card_that_refuses_it(gpu, dtype, widens, monkeypatch):
    model, make_batch, loss = case_of(flat())()
    asked, mm = [], torch.mm
    monkeypatch.setattr(torch, "mm", lambda *args, **kwargs: asked.append(kwargs) or mm(*args, **kwargs))
    optimizer = torch.optim.SGD(model.to(dtype).parameters())
    leanstep.plan(model, optimizer, loss, make_batch(0), gpu=gpu)  # whose report tries each strategy
    assert asked and any("out_dtype" in kwargs for kwargs in asked) == widens


def test_a_label_out_of_range_raises():
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        lean(case_of(lambda m, h, y: flat()(m, h, y.clamp(min=0) + 200)), plan=PLAN)
