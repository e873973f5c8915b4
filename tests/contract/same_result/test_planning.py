"""Planning leaves no mark, and proves the splits of ordinary code."""

import collections
import functools
import importlib
import subprocess
import sys
from types import SimpleNamespace

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import leanstep
from tests import models
from tests.contract.same_result.jobs import (
    AMPLE,
    CLASSES,
    RECOMPUTE,
    SPLIT,
    WIDTH,
    Job,
    labelled,
    stack,
    train,
)

LIBRARY = """
import functools, torch

TABLES = {}

@functools.lru_cache(maxsize=2)
def ramp(size):
    return torch.linspace(0, 1, size << 16).view(size, -1).mean(1)

class Block(torch.nn.Linear):
    def forward(self, x):
        if x.size(1) not in TABLES:
            TABLES[x.size(1)] = torch.ones(x.size(1), 1 << 16).cumsum(0)
        return super().forward(x) + ramp(x.size(1)) + TABLES[x.size(1)][:, 0] / 16
"""


def assert_same(case, **options):
    run = train(case, AMPLE, **options)
    assert run.refusal is None and run.error(train(case)) < 1e-4


def test_no_tensor_of_a_trace_stays_in_a_librarys_cache(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "installed.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)

    def case():
        sys.modules.pop("installed", None)
        block = functools.partial(importlib.import_module("installed").Block, WIDTH, WIDTH)
        return Job(stack(block, depth=1))

    assert_same(case)
    del sys.modules["installed"]


@pytest.mark.parametrize("plan", [None, RECOMPUTE], ids=["plain", "recomputed"])
def test_objects_in_the_batch_are_changed_once(plan):
    def batch(step):
        return *labelled(rows=32), numpy.ones(CLASSES, "float32"), SimpleNamespace(uses=0)

    def loss(model, batch):
        x, labels, weights, note = batch
        weights[::2] *= 2
        note.uses += 1
        return note.uses * F.cross_entropy(model(x), labels, torch.from_numpy(weights.copy()))

    assert_same(lambda: Job(stack(depth=2), loss, batch), plan=plan)


def test_a_split_batch_that_shuffles_takes_no_random_number():
    def split_batch(batch, pieces):
        return [tuple(t[rows] for t in batch) for rows in torch.randperm(len(batch[0])).chunk(pieces)]

    def case():
        model = nn.Sequential(stack(depth=1), nn.Dropout(0.3))
        return Job(model, options={"split_batch": split_batch})

    assert_same(case, plan=RECOMPUTE)


class Windows(nn.Module):
    """A table whose length is a multiple of the traced rows, and pooling that changes strides."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(13 * 13, WIDTH))
        self.register_buffer("index", torch.arange(4) * 7)

    def forward(self, x):
        tokens = (x[:, None] + self.table[self.index]).tanh()
        return F.adaptive_avg_pool1d(tokens.transpose(1, 2), 1).flatten(1)


class Profiled(nn.Tanh):
    def forward(self, x):
        with torch.profiler.record_function("tanh"):
            return super().forward(x)


class StraightThrough(nn.Module):
    class Round(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.round()

        @staticmethod
        def backward(context, gradient):
            gradient = gradient.clone()
            gradient[context.saved_tensors[0].abs() > 1] = 0
            return gradient

    def forward(self, x):
        return x + self.Round.apply(x)


@pytest.mark.parametrize("block", [Windows, Profiled, StraightThrough])
def test_the_split_is_proved_without_a_probe(block):
    def case():
        return Job(nn.Sequential(nn.Linear(WIDTH, WIDTH), block(), stack(depth=1)))

    assert_same(case, plan=SPLIT, verify=False)


def test_what_is_imported_late_takes_no_random_number():
    script = """
import random, torch
random.seed(0)
before = random.getstate()
import leanstep
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters())
trainer = leanstep.LeanTrainer(model, optimizer, lambda model, x: model(x).mean(), "1GiB", device="cpu")
trainer.fit([torch.ones(2, 4)], epochs=1)
str(trainer.report())
assert random.getstate() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_registry_that_builds_its_values_is_left_as_it_is():
    class Builds(collections.OrderedDict):
        def __getitem__(self, key):
            return super().__getitem__(key)()

    activations, model = Builds(tanh=torch.nn.Tanh), models.tower()

    def loss_fn(model, batch):
        return activations["tanh"](model(batch[0])).mean()

    leanstep.plan(model, torch.optim.SGD(model.parameters()), loss_fn, models.labelled()(0), device="cpu")
    assert dict.get(activations, "tanh") is torch.nn.Tanh
