"""A retried step and a resumed run find the same random generators."""

import random
from collections import deque
from types import SimpleNamespace

import numpy
import torch
from torch import nn
from torch.utils.data import DataLoader

from leanstep.fit import randomness
from leanstep.runtime.generators import find_generators
from leanstep.runtime.reach import Reach


def test_retry_and_resume_find_the_same_generators():
    model, teacher = nn.Sequential(nn.Identity()), nn.Identity()
    own = [random.Random(seed) for seed in range(5)]
    model[0].in_long_list = [None] * 300 + [own[0]]
    model[0].in_queue = deque([own[1]])
    model[0].in_sampler = torch.utils.data.RandomSampler(range(3), generator=own[2])
    model[0].stateless = random.SystemRandom()
    settings, teacher.noise = SimpleNamespace(noise=own[3]), own[4]

    def loss_fn(model, batch):
        return settings, teacher

    modules = [*model.named_modules(), ("teacher", teacher)]
    on_retry = Reach(modules, [loss_fn]).generators
    on_resume = randomness.module_generators(model) | randomness.reached_generators(model, loss_fn)
    assert set(on_retry) == set(on_resume.values()) == set(own)


def test_the_names_in_saved_states_stay():
    model, noise = nn.Sequential(nn.Identity()), numpy.random.default_rng(0)
    model[0].pool = {"a": [torch.Generator()]}
    assert list(randomness.module_generators(model)) == ["model.0.pool.a.0:cpu"]
    assert randomness.reached_generators(model, lambda model, batch: noise)["loss_fn.0:Generator"] is noise
    loader = DataLoader(range(4), shuffle=True, generator=torch.Generator())
    assert set(find_generators({"loader": loader})) == {
        "loader.generator:cpu",
        "loader.sampler.generator:cpu",
        "loader.batch_sampler.sampler.generator:cpu",
    }
