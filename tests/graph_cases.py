"""Training code for CUDA graphs, most of which changes on the way. Each is like those of `models`."""

import itertools
import os
import random

import torch
import torch.nn.functional as F

from tests import models

GRAPHS = {"cuda_graphs": {}}
SPLIT = GRAPHS | {"gradient_accumulation": {"micro_batch_size": 7}}
STEPS, CHANGE = 9, 5


def steady():
    return models.classifier()()


def padded():
    return models.language(rows=15)()


def normalised():
    return models.classifier(extra=lambda: (torch.nn.BatchNorm1d(64),))()


def with_outputs():
    def loss_fn(model, batch):
        logits = model(batch[0])
        return F.cross_entropy(logits, batch[1]), {"logits": logits}

    return models.classifier(loss_fn=loss_fn)()


def two_lengths():
    return models.language(rows=15, length=lambda step: (24, 16)[step % 2])()


def timed(loss_fn):
    """`loss_fn` learns of the step through the environment, where no search for state looks."""

    def case():
        def make_batch(step):
            os.environ["STEP"] = str(step)
            return models.labelled()(step)

        return models.tower(), make_batch, lambda model, batch: loss_fn(model, batch, int(os.environ["STEP"]))

    case.__name__ = loss_fn.__name__
    return case


@timed
def late_term(model, batch, step):
    logits = model(batch[0])
    return F.cross_entropy(logits, batch[1]) + (logits.square().mean() if step >= CHANGE else 0)


@timed
def ramp(model, batch, step):
    return F.cross_entropy(model(batch[0]) * (1 + step / 4), batch[1])


@timed
def late_no_grad(model, batch, step):
    with torch.set_grad_enabled(step < CHANGE):
        hidden = model[:2](batch[0])
    return F.cross_entropy(model[2:](hidden), batch[1])


@timed
def other_layer(model, batch, step):
    hidden = model[1 + (step >= CHANGE)](model[0](batch[0]))
    return F.cross_entropy(model[-1](hidden), batch[1])


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


@timed
def late_reversal(model, batch, step):
    hidden = model[:2](batch[0])
    hidden = Reversal.apply(hidden, step / 10) if step >= CHANGE else hidden.view_as(hidden)
    return F.cross_entropy(model[2:](hidden), batch[1])


def branch_on_values():
    def make_batch(step):
        inputs, labels = models.labelled()(step)
        return inputs, labels, torch.full((len(labels),), step == CHANGE)

    def loss_fn(model, batch):
        return F.cross_entropy(model(-batch[0] if batch[2].any() else batch[0]), batch[1])

    return models.tower(), make_batch, loss_fn


def nothing_to_count():
    def make_batch(step):
        inputs, labels = models.labelled()(step)
        return inputs, labels.masked_fill(torch.arange(24) < 7 * (step == CHANGE), -100)

    return models.tower(), make_batch, models.classify


def number_in_the_batch():
    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0]) * batch[2], batch[1])

    return models.tower(), lambda step: (*models.labelled()(step), 1.0 + (step >= CHANGE)), loss_fn


def edited(edit):
    def case():
        model = models.tower()

        def make_batch(step):
            if step == CHANGE:
                edit(model)
            return models.labelled()(step)

        return model, make_batch, models.classify

    case.__name__ = edit.__name__
    return case


@edited
def weight_moved(model):
    model[0].weight.data = model[0].weight.data * 0.5


@edited
def late_gradient_hook(model):
    model[0].weight.register_hook(lambda gradient: gradient * 3)


@edited
def late_forward_hook(model):
    model[1].register_forward_hook(lambda module, inputs, output: output * 2)


def counter():
    calls = itertools.count()
    return models.classifier(loss_fn=lambda model, batch: models.classify(model, batch) * (1 + next(calls)))()


def python_draws():
    random.seed(0)
    return models.classifier(loss_fn=lambda model, batch: models.classify(model, batch) * random.random())()


STEADY = [
    (steady, GRAPHS),
    (steady, SPLIT),
    (padded, SPLIT),
    (normalised, GRAPHS),
    (with_outputs, SPLIT),
    (two_lengths, SPLIT),
]
STEADY += [
    (padded, plan | extra)
    for plan in (GRAPHS, SPLIT)
    for extra in ({"activation_checkpointing": {}, "sliced_loss": {}},)
]
CHANGING = [late_term, ramp, late_no_grad, other_layer, late_reversal, branch_on_values, nothing_to_count]
CHANGING += [number_in_the_batch, weight_moved, late_gradient_hook, late_forward_hook]


def name(value):
    return getattr(value, "__name__", None) or "+".join(value)
