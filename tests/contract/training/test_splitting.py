"""A batch is split exactly, or not at all."""

import logging
from collections import Counter, namedtuple
from dataclasses import dataclass
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from leanstep import LeanTrainer, UsageError
from tests import models
from tests.plain import lean, plain, row, sgd

CUT = {"gradient_accumulation": {"micro_batch_size": 5}}
WEIGHT = torch.linspace(0.1, 3, 5)


def sparse_labels(step):
    """Later batches have micro-batches with no label, and the last one is short."""
    x, labels = models.labelled(24 if step < 3 else 7)(step)
    labels[: 6 * (step % 3)] = -100
    return x, labels


def errors(model, batch):
    return (model(batch[0]) - batch[0][:, :5]).square().sum(1)


def counted(batch):
    return (batch[1] >= 0).float()


def shares(model, batch):
    return errors(model, batch) * counted(batch) / counted(batch).sum()


def masked(denominator):
    def loss_fn(model, batch):
        mask = (batch[1] >= 0).float()
        return (errors(model, batch) * mask).sum() / denominator(mask)

    return loss_fn


def cross_entropy(**options):
    return lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], **options)


def decay(model):
    return sum(parameter.square().sum() for parameter in model.parameters())


EXACT = {
    "ignored": cross_entropy(),
    "weighted and smoothed": cross_entropy(weight=WEIGHT, label_smoothing=0.1),
    "smoothed": cross_entropy(label_smoothing=0.2),
    "sum": lambda m, b: 0.05 * cross_entropy(reduction="sum")(m, b),
    "sum over rows": lambda m, b: cross_entropy(reduction="sum")(m, b) / len(b[0]),
    "mean of none": lambda m, b: cross_entropy(reduction="none")(m, b).mean(),
    "masked mean": masked(lambda mask: mask.sum()),
    "clamped count": masked(lambda mask: mask.sum().clamp(min=1)),
    "high floor": masked(lambda mask: mask.sum().clamp(min=4)),
    "rows that are not counted": lambda m, b: errors(m, b).sum() / (b[1] >= 0).sum().clamp(min=1),
    "count plus epsilon": masked(lambda mask: mask.sum() + 1e-8),
    "count plus one": masked(lambda mask: mask.sum() + 1),
    "count in python": masked(lambda mask: max(mask.sum().item(), 1)),
    "count in two stages": masked(lambda mask: torch.stack([mask, mask], 1).sum(0).sum()),
    "mean over a mean": lambda m, b: (errors(m, b) * counted(b)).mean() / counted(b).mean(),
    "normalised weights": lambda m, b: (errors(m, b) * (counted(b) / counted(b).sum())).sum(),
    "weights of mean one": lambda m, b: (errors(m, b) * counted(b).div_(counted(b).mean())).mean(),
    "divided before the sum": lambda m, b: (errors(m, b) * counted(b) / counted(b).sum().clamp(min=1)).sum(),
    "reciprocal": lambda m, b: (errors(m, b) * counted(b)).sum() * (1 / counted(b).sum()),
    "nanmean": lambda m, b: errors(m, b).masked_fill(b[1] < 0, torch.nan).nanmean(),
    "selected rows": lambda m, b: errors(m, b)[b[1] >= 0].mean(),
    "regulariser": lambda m, b: cross_entropy()(m, b) + 1e-3 * decay(m),
    "two means": lambda m, b: errors(m, b).mean() + F.l1_loss(m(b[0]), b[0][:, :5]),
    "picked by row number": lambda m, b: -m(b[0]).log_softmax(1)[torch.arange(len(b[0])), b[1] % 5].mean(),
    "batchmean": lambda m, b: F.kl_div(m(b[0]).log_softmax(1), b[0][:, :5].softmax(1), reduction="batchmean"),
    "two views": lambda m, b: F.mse_loss(*m(torch.cat([b[0], -b[0]])).chunk(2)),
}


def standardised(values, dim=None):
    return (values - values.mean(dim)) / (values.std(dim) + 1e-4)


def whitened(model, batch):
    values, mask = batch[0][:, 0] * 2, counted(batch)
    mean = (values * mask).sum() / mask.sum()
    variance = ((values - mean) ** 2 * mask).sum() / mask.sum()
    return (errors(model, batch) * (values - mean) * variance.rsqrt() * mask).sum() / mask.sum()


# With statistics of the inputs alone.
EXACT |= {
    "advantages": lambda m, b: (errors(m, b) * standardised(b[0][:, 0])).mean(),
    "standardised features": lambda m, b: errors(m, (standardised(b[0], 0),)).mean(),
    "largest of a selection": lambda m, b: (errors(m, b) / b[0][b[0] > 0].max()).mean(),
    "whitened under a mask": whitened,
    "mean over a count": lambda m, b: (errors(m, b) * counted(b)).mean() / counted(b).sum(),
    "sum over a mean": lambda m, b: 0.01 * errors(m, b).sum() / b[0][:, 0].abs().mean(),
    "squared shares": lambda m, b: shares(m, b).square().sum(),
    "divided twice": lambda m, b: (shares(m, b) / counted(b).sum()).sum(),
    "mean of shares": lambda m, b: shares(m, b).mean(),
    "shifted shares": lambda m, b: ((counted(b) / counted(b).sum() + 0.01) * errors(m, b)).sum(),
}


def clipped_by_hook(model, batch):
    found = errors(model, batch)
    found.register_hook(lambda gradient: gradient / gradient.norm().clamp(min=1))
    return found.mean()


COUPLED = {
    "centred": lambda m, b: (m(b[0]) - m(b[0]).mean(0)).square().mean(),
    "contrastive": lambda m, b: F.cross_entropy(m(b[0]) @ m(-b[0]).t(), torch.arange(len(b[0]))),
    "ranking": lambda m, b: F.relu(m(b[0])[:, 0, None] - m(b[0])[None, :, 0] + 1).mean(),
    "balance": lambda m, b: errors(m, b).mean() + 1e-4 * m(b[0]).softmax(1).mean(0).square().sum(),
    "mixup": lambda m, b: errors(m, (0.7 * b[0] + 0.3 * b[0].flip(0),)).mean(),
    "shuffled": lambda m, b: F.mse_loss(m(b[0]), b[0][torch.randperm(len(b[0])), :5]),
    "neighbours": lambda m, b: (m(b[0])[1:] - m(b[0])[:-1]).square().mean(),
    "root": lambda m, b: errors(m, b).mean().sqrt(),
    "hardest": lambda m, b: errors(m, b).topk(2).values.mean(),
    "softmax over rows": lambda m, b: (m(b[0]).softmax(0) * b[0][:, :5]).sum(),
    "by position": lambda m, b: (errors(m, b) * torch.arange(len(b[0]))).mean(),
    "normalised in python": lambda m, b: (errors(m, b) / errors(m, b).max().item()).mean(),
    "root of the size": lambda m, b: errors(m, b).sum() / len(b[0]) ** 0.5,
    "sum and mean": lambda m, b: 0.01 * errors(m, b).sum() + m(b[0]).abs().mean(),
    "first rows": lambda m, b: errors(m, b)[:20].mean(),
    "hardest up to a number": lambda m, b: errors(m, b).topk(min(20, len(b[0]))).values.mean(),
    "only when large": lambda m, b: errors(m, (b[0] + b[0].flip(0) if len(b[0]) > 20 else b[0],)).mean(),
    "weights from numpy": lambda m, b: (errors(m, b) / max(Counter(b[0][:, 0].numpy() > 0).values())).mean(),
    "shares of itself": lambda m, b: (errors(m, b).square() / errors(m, b).sum()).sum(),
    "statistic of noise": lambda m, b: (errors(m, b) * standardised(torch.randn_like(b[0][:, 0]))).mean(),
    "statistic of outputs": lambda m, b: (errors(m, b) * standardised(m(b[0]).detach()[:, 0])).mean(),
    "statistic in place": lambda m, b: (errors(m, b) / (b[0][:, 0] * 1).abs_().sum()).mean(),
    "statistic over the size": lambda m, b: (errors(m, b) * (b[0][:, 0].sum() / len(b[0]))).mean(),
    "loop over pairs": lambda m, b: sum(F.relu(x - y - 99) for x, y in pairwise(errors(m, b))),
    "loop with a product": lambda m, b: sum(e * (1 + F.relu(errors(m, b)[0] - 99)) for e in errors(m, b)),
    "loop with a schedule": lambda m, b: sum(0.9**i * e for i, e in enumerate(errors(m, b))),
    "gradient hook": clipped_by_hook,
    "scrambled": lambda m, b: (m(b[0]).view(5, -1).t() - b[0][:, :5]).square().mean(),
}


@pytest.mark.parametrize("name", EXACT)
def test_pieces_get_the_right_weights(name):
    def case():
        return models.tower(depth=1), sparse_labels, EXACT[name]

    reference, run = plain(case, steps=4), lean(case, steps=4, plan=CUT)
    assert reference.error(run) < 1e-4
    assert run.losses == pytest.approx(reference.losses, rel=1e-5)
    assert "gradient_accumulation" in run.trainer._controller.record.decision.plan


@pytest.mark.parametrize("name", COUPLED)
def test_coupled_rows_are_not_cut(name):
    with pytest.raises(UsageError, match="gradient_accumulation"):
        lean(models.classifier(depth=1, loss_fn=COUPLED[name]), plan=CUT)


@pytest.mark.parametrize("weight", [0.0, -0.2])
def test_a_later_piece_whose_denominator_is_not_positive_keeps_its_gradient(weight):
    def make_batch(step):
        weights = torch.ones(24)
        weights[:5] = weight if step else 1
        return models.labelled()(step)[0], weights

    def case():
        return models.tower(depth=1), make_batch, lambda m, b: (errors(m, b) * (b[1] + 1)).sum() / b[1].sum()

    assert plain(case).error(lean(case, plan=CUT)) < 1e-4


def test_a_batch_with_no_label_at_all_does_as_the_plain_loop():
    def case():
        def make_batch(step):
            x, labels = models.labelled()(step)
            return x, labels.fill_(-100) if step == 1 else labels

        return models.tower(depth=1), make_batch, EXACT["clamped count"]

    reference, run = plain(case), lean(case, plan=CUT)
    assert run.losses == pytest.approx(reference.losses, rel=1e-5)
    assert reference.error(run) < 1e-4


@pytest.mark.parametrize("change", ["counts diverge", "a term appears", "mixing starts", "a branch"])
def test_a_later_batch_that_breaks_the_cut_is_retried_whole(change, caplog):
    def case():
        now = {"step": 0}

        def make_batch(step):
            now["step"] = step
            x, labels = sparse_labels(step)
            x[-1, 0] = 60 * step * (change == "a branch")
            return x, labels

        def loss_fn(model, batch):
            if change == "mixing starts":
                return cross_entropy()(
                    model, (batch[0] + batch[0].flip(0) if now["step"] else batch[0], batch[1])
                )
            if change == "a branch":
                return cross_entropy()(model, (batch[0] / 9 if batch[0].max() > 50 else batch[0], batch[1]))
            loss = cross_entropy()(model, batch)
            if change == "counts diverge":
                return loss + errors(model, batch).mean()
            return loss + model(batch[0]).mean(0).square().sum() if now["step"] else loss

        return models.tower(depth=1), make_batch, loss_fn

    with caplog.at_level(logging.WARNING, "leanstep"):
        assert plain(case).error(lean(case, plan=CUT)) < 1e-4
    assert "would not be exact" in caplog.text


Pair = namedtuple("Pair", "x labels")


@dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    labels: torch.Tensor
    name: str = "train"


def encoding(x, labels):
    from transformers import BatchEncoding

    return BatchEncoding({"x": x, "labels": labels})


CONTAINERS = {
    "list": (lambda x, labels: [x, labels], lambda b: b),
    "named tuple": (Pair, lambda b: (b.x, b.labels)),
    "dataclass": (Frozen, lambda b: (b.x, b.labels)),
    "batch encoding": (encoding, lambda b: (b.x, b["labels"])),
    "nested": (
        lambda x, labels: {"in": {"x": x}, "y": (labels,), "t": 2.0},
        lambda b: (b["in"]["x"], *b["y"]),
    ),
    "list by row": (
        lambda x, y: (x, [str(int(v)) for v in y]),
        lambda b: (b[0], torch.tensor([*map(int, b[1])])),
    ),
    "time first": (lambda x, labels: (x.t().contiguous(), labels), lambda b: (b[0].t(), b[1])),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_batches_of_every_kind(name):
    pack, unpack = CONTAINERS[name]

    def case():
        def loss_fn(model, batch):
            return models.classify(model, unpack(batch))

        return models.tower(depth=1), lambda step: pack(*models.labelled()(step)), loss_fn

    assert plain(models.classifier(depth=1)).error(lean(case, plan=CUT)) < 1e-4


def test_batch_norm_that_is_unfrozen_later_ends_the_cut():
    case = models.classifier(depth=1, extra=lambda: [nn.BatchNorm1d(64).eval()])
    runs = plain(case, steps=1), lean(case, steps=1, plan=CUT)
    for run in runs:
        run.model.train()
    models.classify(runs[0].model, batch := models.labelled()(1)).backward()
    runs[0].optimizer.step()
    runs[1].trainer.step(batch)
    assert runs[0].error(runs[1]) < 1e-4


@pytest.mark.parametrize("change", ["hook", "module", "lengths"])
def test_what_the_user_changes_later_is_noticed(change):
    def case():
        def loss_fn(model, batch):
            return models.classify(model, batch) + model(batch[2]).square().mean()

        return models.tower(depth=1), lambda step: (*models.labelled()(step), torch.ones(24, 16)), loss_fn

    runs = plain(case, steps=1), lean(case, steps=1, plan=CUT)
    batch = (*models.labelled()(1), torch.randn(17 if change == "lengths" else 24, 16))
    for run in runs:
        if change == "hook":
            run.model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        elif change == "module":
            run.model[1].body[1] = nn.BatchNorm1d(64, affine=False, track_running_stats=False)
    case()[2](runs[0].model, batch).backward()
    runs[0].optimizer.step()
    runs[1].trainer.step(batch)
    assert runs[0].error(runs[1]) < 1e-4


def test_outputs_are_joined():
    def loss_fn(model, batch):
        logits = model(batch[0])
        right = logits.argmax(1) == batch[1]
        loss = F.cross_entropy(logits, batch[1])
        outputs = {"logits": logits, "right": right.sum(), "share": right.float().mean(), "rows": len(logits)}
        return loss, outputs | {
            "loss": loss,
            "by class": logits.t(),
            "number": right.sum().item(),
            "tag": "a",
            "list": batch[1].tolist(),
            "array": batch[0].numpy(),
        }

    model, batch = models.tower(depth=1), sparse_labels(1)
    expected = loss_fn(model, batch)[1]
    outputs = LeanTrainer(model, sgd(model), loss_fn, device="cpu", plan=CUT).step(batch).outputs
    assert outputs.pop("tag") == expected.pop("tag")
    torch.testing.assert_close(outputs, expected, check_dtype=False)
    assert not outputs["logits"].requires_grad


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 8), nn.Linear(8, 1)


def test_a_recurrent_batch_is_cut_across_not_along_time():
    def case():
        return (
            Reader(),
            lambda step: torch.randn(12, 12, 4),
            lambda m, b: m.head(m.lstm(b)[0]).square().mean(),
        )

    assert plain(case).error(lean(case, plan=CUT)) < 1e-4


def test_a_statistic_follows_settings_that_change():
    def case():
        now = {"power": 1.0}

        def make_batch(step):
            now["power"] = 1.1 + step / 4
            return models.labelled()(step)

        def loss_fn(model, batch):
            return (errors(model, batch) / (batch[0].abs() ** now["power"]).std()).mean()

        return models.tower(depth=1), make_batch, loss_fn

    run = lean(case, plan=CUT)
    assert plain(case).error(run) < 1e-4
    assert "are the whole batch's" in row(run.trainer.report(), "gradient_accumulation").reason


def two_point_sets():
    def loss_fn(model, batch):
        inner = model(batch["inner"]).square().mean()
        return inner + F.mse_loss(model(batch["edge"]), batch["value"])

    def make_batch(step):
        return {"edge": torch.rand(50, 2), "value": torch.randn(50, 1), "inner": torch.rand(600, 2)}

    return nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1)), make_batch, loss_fn


def images_and_boxes():
    def loss_fn(model, batch):
        pairs = zip(model(batch[0]), batch[1], strict=True)
        terms = [(out[:, None] - target["boxes"]).abs().sum(-1).amin(1).mean() for out, target in pairs]
        return torch.stack(terms).mean()

    def make_batch(step):
        return torch.randn(8, 40, 12), [{"boxes": torch.rand(n, 4)} for n in torch.randint(9, 30, (8,))]

    return nn.Linear(12, 4), make_batch, loss_fn


def tasks():
    def loss_fn(model, batch):
        total = 0
        for x, y in zip(*batch, strict=True):
            (slope,) = torch.autograd.grad(F.mse_loss(model(x[:5]), y[:5]), model.weight, create_graph=True)
            total = total + F.mse_loss(F.linear(x[5:], model.weight - 0.1 * slope), y[5:])
        return total / len(batch[0])

    return nn.Linear(6, 3), lambda step: (torch.randn(8, 10, 6), torch.randn(8, 10, 3)), loss_fn


def list_of_tasks():
    def loss_fn(model, batch):
        return sum(F.mse_loss(model(task["x"]), task["y"]) for task in batch) / len(batch)

    def make_batch(step):
        return [{"x": torch.randn(n, 6), "y": torch.randn(n, 3)} for n in torch.randint(9, 30, (8,))]

    return nn.Linear(6, 3), make_batch, loss_fn


def odd_lengths():
    def loss_fn(model, ids):
        return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())

    model = nn.Sequential(nn.Embedding(32, 8), nn.Linear(8, 32))
    return model, lambda step: torch.randint(32, (16, 13 * 17)), loss_fn


@pytest.mark.parametrize(
    ("case", "rows"),
    [(two_point_sets, 300), (images_and_boxes, 4), (tasks, 4), (list_of_tasks, 4), (odd_lengths, 8)],
)
def test_the_rows_that_hold_the_memory_are_found(case, rows):
    run = lean(case, plan={"gradient_accumulation": {"pieces": 2}})
    assert plain(case).error(run) < 1e-4
    assert f"2 micro-batches of {rows}," in row(run.trainer.report(), "gradient_accumulation").reason


def test_packed_sequences_need_a_splitter():
    def pack(padded, lengths):
        return pack_padded_sequence(padded, lengths, enforce_sorted=False)

    def case():
        def loss_fn(model, batch):
            return model.head(model.lstm(batch)[0].data).square().mean()

        return Reader(), lambda step: pack(torch.randn(9, 8, 4), torch.randint(1, 10, (8,))), loss_fn

    def split(batch, pieces):
        padded, lengths = pad_packed_sequence(batch)
        return [pack(*part) for part in zip(padded.chunk(pieces, 1), lengths.chunk(pieces), strict=True)]

    plan = {"gradient_accumulation": {"pieces": 3}}
    with pytest.raises(UsageError, match="split_batch"):
        lean(case, plan=plan)
    assert plain(case).error(lean(case, plan=plan, split_batch=split)) < 1e-4


def test_an_inexact_cut_is_opt_in_and_labelled():
    case = models.classifier(depth=1, extra=lambda: [nn.BatchNorm1d(64)])
    report = lean(
        case, steps=1, plan=CUT | {"gradient_accumulation": {"pieces": 2}}, allow_inexact_split=True
    ).trainer.report()
    assert row(report, "gradient_accumulation").numerics == "inexact"
    assert report.verification.status == "unverified"
