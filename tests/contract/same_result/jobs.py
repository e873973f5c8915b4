"""A small training job, run by a plain loop and by leanstep, and compared after each step."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy
import torch
import torch.nn.functional as F
from torch import nn

from leanstep import DoesNotFitError, LeanTrainer, UsageError, attach
from tests.plain import resident
from tests.profiled import profiled_peak

ROWS, WIDTH, CLASSES, STEPS = 512, 16, 10, 6
AMPLE = "1GiB"
SPLIT = {"gradient_accumulation": {"micro_batch_size": 128}}
RECOMPUTE = {"activation_checkpointing": {}}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(WIDTH, 8 * WIDTH), nn.GELU(), nn.Linear(8 * WIDTH, WIDTH)

    def forward(self, x):
        return x + 0.3 * self.down(self.act(self.up(x)))


def stack(block=Block, out=CLASSES, depth=4):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), *(block() for _ in range(depth)), nn.Linear(WIDTH, out))


def labelled(step=0, rows=ROWS):
    """Sorted labels, so that the parts of a batch differ."""
    labels = torch.randint(CLASSES, (rows,)).sort().values
    return torch.randn(rows, WIDTH) + labels[:, None] / 3, labels


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def flat(tensors):
    return torch.cat([torch.zeros(1), *(tensor.detach().flatten().cpu() for tensor in tensors)]).double()


@dataclass
class Job:
    model: nn.Module
    loss: Callable = classify
    batch: Callable = labelled
    optimizer: torch.optim.Optimizer | None = None
    before: Callable = lambda step: None
    observe: Callable = lambda: 0  # other state, read after the last step
    options: dict = field(default_factory=dict)

    def __post_init__(self):
        self.optimizer = self.optimizer or torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9)

    def plain_step(self, batch):
        self.optimizer.zero_grad()
        self.loss(self.model, batch).backward()
        self.optimizer.step()


@dataclass
class Run:
    states: list = field(default_factory=list)
    peak: int = 0  # by torch's profiler, of the plain loop
    refusal: Exception | None = None

    def error(self, truth):
        """The largest relative distance from the true run, over the steps that were made."""
        pairs = (pair for steps in zip(self.states, truth.states) for pair in zip(*steps))  # noqa: B905
        return max((float((a - b).norm() / (b.norm() + 1e-30)) for a, b in pairs), default=0.0)


def train(case, budget=None, *, attached=False, device="cpu", **options):
    """Without a budget, by the plain loop. That is also the loop that is `attached`."""
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(0)
    with torch.device(device):
        job = case()
        batches = [job.batch(step) for step in range(STEPS)]
    step, start, run = job.plain_step, flat(job.model.parameters()), Run()
    options |= {"device": device, "mixed_precision": "no"}
    if attached:
        lean = attach(job.model, job.optimizer, budget, **options)
    elif budget:
        options |= job.options
        step = LeanTrainer(job.model, job.optimizer, job.loss, budget, **options).step
    try:
        for number, batch in enumerate(batches, 1):
            job.before(number - 1)
            if budget or device != "cpu":
                step(batch)
            else:
                gradients = sum(p.grad.nbytes for p in job.model.parameters() if p.grad is not None)
                held = resident(job.model, job.optimizer) - gradients
                run.peak = max(run.peak, held + profiled_peak(partial(step, batch)))
            other = torch.as_tensor(job.observe() if number == STEPS else 0)
            run.states.append(
                (flat(job.model.parameters()) - start, flat(job.model.buffers()), flat([other]))
            )
    except (DoesNotFitError, UsageError) as refusal:
        run.refusal = refusal
    finally:
        if attached:
            lean.close()
    return run
