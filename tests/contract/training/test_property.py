"""Random models, losses and budgets: never a wrong result, and never more than the budget."""

import random
from collections import Counter

from torch import nn

from leanstep import DoesNotFitError
from tests import models
from tests.contract.training.test_splitting import COUPLED, EXACT
from tests.plain import adamw, lean, plain, row, sgd

LAYERS = [
    nn.Identity,
    nn.LayerNorm,
    nn.BatchNorm1d,
    lambda _: nn.Dropout(0.2),
    lambda _: nn.ReLU(inplace=True),
]
QUADRATIC = {"contrastive", "ranking"}


def test_no_wrong_result_no_overrun_and_few_refusals():
    outcomes = Counter(outcome(seed) for seed in range(24))
    assert outcomes["the same weights"] >= 19, outcomes


def outcome(seed):
    draw = random.Random(seed)
    name = draw.choice([*EXACT, *(name for name in COUPLED if name not in QUADRATIC)])
    rows, width, depth = draw.randrange(200, 700), draw.choice([16, 24, 40]), draw.randint(2, 4)
    layers, optimizer = draw.choices(LAYERS, [4, 2, 1, 1, 1], k=draw.randint(0, 2)), draw.choice([sgd, adamw])

    def make_batch(step):
        x, labels = models.labelled(rows - 37 * (step == 1), width)(step)
        labels[: rows * step // 7] = -100
        return x, labels

    def case():
        model = models.tower(width, depth, extra=lambda: [layer(4 * width) for layer in layers])
        return model, make_batch, (EXACT | COUPLED)[name]

    reference = plain(case, steps=4, optimizer=optimizer, clip=1.0, measure=True)
    budget = int(reference.peak * draw.uniform(0.25, 1.1))
    try:
        run = lean(case, steps=4, optimizer=optimizer, budget=budget, max_grad_norm=1.0, measure=True)
    except DoesNotFitError as error:
        assert error.report.chosen.peak_allocated_bytes > 0.95 * budget, seed
        return "refused"
    assert run.peak <= budget, seed
    if reference.error(run) < 1e-3:
        return "the same weights"
    split = row(run.trainer.report(), "gradient_accumulation")
    assert (split.status, split.numerics) == ("chosen", "other_random_draws") and name in EXACT, seed
    assert reference.error(run) < 0.5, seed  # other dropout masks move the weights only a little
    return "other draws"
