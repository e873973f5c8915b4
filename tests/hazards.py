"""Small training set-ups on which a careless memory strategy silently changes the result.

Each case returns (model, make_batch, loss_fn). `make_batch(step)` differs from step to step.
The right answer is always the same: the weights and buffers that a plain loop reaches with the
same seed. Every case can be trained, unchanged, in 60% of the plain loop's peak memory,
and those in SPLITTABLE, whose batch is safe to cut, in 15%.
"""

import torch
import torch.nn.functional as F
from torch import nn

ROWS, WIDTH, DEPTH, CLASSES = 2048, 32, 8, 10
CASES = {}
SPLITTABLE = {
    "plain_mean",
    "ignored_labels",
    "class_weights",
    "summed_loss",
    "tied_weights",
    "gradient_penalty",
}


def case(function):
    CASES[function.__name__] = function
    return function


class Block(nn.Module):
    def __init__(self, *extra, first=None, wrap=lambda layer: layer):
        super().__init__()
        self.first = first or nn.Identity()
        self.body = nn.Sequential(
            wrap(nn.Linear(WIDTH, 8 * WIDTH)), nn.GELU(), *extra, nn.Linear(8 * WIDTH, WIDTH)
        )

    def forward(self, x):
        x = self.first(x)
        return x + 0.3 * self.body(x)


def stack(block=Block, outputs=CLASSES):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), *(block() for _ in range(DEPTH)), nn.Linear(WIDTH, outputs))


def labelled(step):
    """Sorted labels, so that slices of the batch differ from each other."""
    labels = torch.randint(CLASSES, (ROWS,)).sort().values
    return torch.randn(ROWS, WIDTH) + labels.unsqueeze(1) / CLASSES, labels


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


@case
def plain_mean():
    return stack(), labelled, classify


@case
def ignored_labels():
    """The first batch ignores nothing; later ones ignore their whole first half."""

    def make_batch(step):
        x, labels = labelled(step)
        labels[: (ROWS // 2 + 100) * min(step, 1)] = -100
        return x, labels

    return stack(), make_batch, classify


@case
def class_weights():
    weight = torch.linspace(0.05, 5, CLASSES)
    return stack(), labelled, lambda m, b: F.cross_entropy(m(b[0]), b[1], weight=weight)


@case
def summed_loss():
    return stack(), labelled, lambda m, b: 1e-3 * F.cross_entropy(m(b[0]), b[1], reduction="sum")


@case
def two_denominators():
    def loss_fn(model, batch):
        out, rare = model(batch[0]), (batch[1] % 4 == 0).float()
        masked_mean = (out.square().sum(1) * rare).sum() / rare.sum().clamp(min=1)
        return F.cross_entropy(out, batch[1]) + 0.1 * masked_mean

    return stack(), labelled, loss_fn


@case
def in_batch_negatives():
    def loss_fn(model, batch):
        a, b = (F.normalize(model(view), dim=-1).view(-1, 8, CLASSES).mean(1) for view in batch)
        return F.cross_entropy(10 * a @ b.t(), torch.arange(len(a), device=a.device))

    return stack(), lambda step: (torch.randn(ROWS, WIDTH), torch.randn(ROWS, WIDTH)), loss_fn


@case
def batch_dice():
    def loss_fn(model, batch):
        found, wanted = model(batch[0]).sigmoid().squeeze(1), (batch[1] > 6).float()
        return 1 - 2 * (found * wanted).sum() / (found.sum() + wanted.sum())

    return stack(outputs=1), labelled, loss_fn


@case
def batch_norm_and_dropout():
    return stack(lambda: Block(nn.BatchNorm1d(8 * WIDTH), nn.Dropout(0.2))), labelled, classify


@case
def spectral_norm():
    return stack(lambda: Block(wrap=nn.utils.spectral_norm)), labelled, classify


@case
def own_generator():
    class Noise(nn.Module):
        def __init__(self):
            super().__init__()
            self.generator = torch.Generator().manual_seed(1)

        def forward(self, x):
            return x * torch.rand(x.shape[1], generator=self.generator).to(x.device)

    return stack(lambda: Block(Noise(), nn.BatchNorm1d(8 * WIDTH))), labelled, classify


@case
def in_place_first():
    def block():
        return Block(nn.BatchNorm1d(8 * WIDTH), first=nn.LeakyReLU(0.2, inplace=True))

    return stack(block), labelled, classify


@case
def time_first():
    """(time, batch, features), with both axes the same length."""

    class RunningMean(nn.Module):
        def forward(self, x):
            return x.cumsum(0) / torch.arange(1, len(x) + 1, device=x.device).view(-1, 1, 1)

    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())

    def make_batch(step):
        return torch.randn(48, 48, WIDTH), torch.randint(CLASSES, (48, 48))

    return stack(lambda: Block(RunningMean())), make_batch, loss_fn


@case
def unbatched_input():
    """`table` has as many rows as the batch, by coincidence, and must not be split."""

    def make_batch(step):
        x, labels = labelled(step)
        table = x.flip(0).contiguous()
        return {"row": torch.randint(16, (ROWS,)), "table": table, "labels": labels}

    def loss_fn(model, batch):
        return F.cross_entropy(model(batch["table"][batch["row"]]), batch["labels"])

    return stack(), make_batch, loss_fn


def tokens(step):
    return torch.randint(50, (ROWS,)), torch.randint(CLASSES, (ROWS,))


@case
def frozen_base():
    model = stack(lambda: Block(nn.BatchNorm1d(8 * WIDTH)))
    model[0] = nn.Embedding(50, WIDTH)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.endswith("bias"))
    return model, tokens, classify


@case
def tied_weights():
    model = stack(outputs=50)
    model[0] = nn.Embedding(50, WIDTH)
    nn.init.normal_(model[0].weight, std=0.2)
    model[-1].weight = model[0].weight
    return model, tokens, classify


@case
def gradient_penalty():
    def loss_fn(model, batch):
        x = batch[0].detach().requires_grad_()
        score = model(x)
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        return score.mean() + (slope.norm(dim=1) - 1).square().mean()

    return stack(outputs=1), labelled, loss_fn
