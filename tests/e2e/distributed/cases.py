"""What the ranks run, and the plain loop that they are compared with."""

import logging
from contextlib import contextmanager
from functools import cache

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from leanstep import LeanTrainer
from leanstep.core.trees import map_tensors
from tests import hazards

LAYOUTS = {
    "in_place": {},
    "ddp": {"ddp": {}},
    "sharded_optimizer": {"ddp": {}, "sharded_optimizer": {}, "lean_update": {"fused": True}},
    "fsdp": {"fsdp": {}},
}
# 1100 rows are three micro-batches and 948 are two, so the ranks disagree on their number.
LEAN = {"gradient_accumulation": {"micro_batch_size": 500}, "activation_checkpointing": {}}
STEPS = 3


class Tagger(nn.Module):
    """Trained through a method of its own, with a tied head, a scalar, odd sizes and an unused layer."""

    def __init__(self, width=33, classes=131):
        super().__init__()
        self.table = nn.Embedding(classes, width)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            for _ in range(3)
        )
        self.unused = nn.Linear(width, width)
        self.temperature = nn.Parameter(torch.tensor(0.1))

    def encode(self, tokens):
        x = self.table(tokens)
        for layer in self.layers:
            x = x + layer(x)
        return F.linear(x * self.temperature, self.table.weight)


def tagging_loss(model, batch):
    return F.cross_entropy(model.encode(batch["tokens"]).flatten(0, 1), batch["labels"].flatten())


def tagged(rows, length=12):
    tokens = torch.randint(131, (rows, length))
    kept = torch.arange(length) < torch.randint(1, length + 1, (rows, 1))
    return {"tokens": tokens, "labels": torch.where(kept, (3 * tokens + 1) % 131, -100)}


class Experts(nn.Module):
    """A sparse table, and a layer that only rows with a high first token use."""

    def __init__(self):
        super().__init__()
        self.table, self.rare, self.head = (
            nn.Embedding(131, 8, sparse=True),
            nn.Linear(8, 8),
            nn.Linear(8, 131),
        )

    def encode(self, tokens):
        x, high = self.table(tokens), tokens[:, :1, None] > 100
        return self.head(x + high * self.rare(x) if high.any() else x)


def low_rows_first(step):
    batch = tagged(7)
    batch["tokens"][:, 0] = torch.tensor([0] * 6 + [130])
    return batch


CASES = hazards.CASES | {
    "experts": lambda: (Experts(), low_rows_first, tagging_loss),
    "tagger": lambda: (Tagger(), lambda step: tagged(7), tagging_loss),
    "compiled_loss": lambda: (Tagger(), lambda step: tagged(7), torch.compile(tagging_loss, backend="eager")),
    "one_row_each": lambda: (Tagger(), lambda step: tagged(2), tagging_loss),
}


def build(case, steps=STEPS):
    torch.manual_seed(0)
    model, make_batch, loss_fn = CASES[case]()
    # A large eps keeps the update sensitive to the gradients' scale, which is what a wrong weight changes.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=0.01, weight_decay=0.1)
    if case == "experts":
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return model, optimizer, loss_fn, [make_batch(step) for step in range(steps)]


def share(batch):
    """Unequal shares. With `ignored_labels`, the first of two ranks has no labels after the first step."""
    parts = batch.values() if isinstance(batch, dict) else batch
    rows, count = len(next(iter(parts))), dist.get_world_size()
    edges = (
        [0, max(1, round(rows * 1100 / 2048)), rows]
        if count == 2
        else [rows * i // count for i in range(count + 1)]
    )
    own = [part[edges[dist.get_rank()] : edges[dist.get_rank() + 1]].clone() for part in parts]
    return dict(zip(batch, own, strict=True)) if isinstance(batch, dict) else tuple(own)


def plain_steps(model, optimizer, loss_fn, batches, clip=None):
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = loss_fn(model, batch)
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        losses.append(loss.item())
    return outcome(model, optimizer, losses)


@cache
def _plain(case, clip, steps):
    return plain_steps(*build(case, steps), clip)


def plain(case, clip=None, steps=STEPS):
    return dict(_plain(case, clip, steps))


def outcome(model, optimizer, losses):
    found = {
        "weights": model.state_dict(),
        "state": optimizer.state_dict()["state"],
        "losses": torch.tensor(losses),
    }
    return map_tensors(torch.Tensor.cpu, found)


def assert_same(results, expected):
    for result in results:
        torch.testing.assert_close({key: result[key] for key in expected}, expected, rtol=2e-4, atol=2e-6)
        torch.testing.assert_close(result["weights"], results[0]["weights"], rtol=0, atol=0)


def train(case, plan, clip=None, budget="1GiB", verify=False):
    model, optimizer, loss_fn, batches = build(case)
    classes, parameters = [type(m) for m in model.modules()], list(model.parameters())
    options = {
        "budget": budget,
        "plan": plan,
        "max_grad_norm": clip,
        "mixed_precision": "no",
        "verify": verify,
    }
    with LeanTrainer(model, optimizer, loss_fn, **options) as trainer:
        losses = [trainer.step(share(batch)).loss.item() for batch in batches]
        used = set(trainer._controller.record.decision.plan.strategies)
    assert classes == [type(module) for module in model.modules()]
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    return outcome(model, optimizer, losses) | {"used": used}


@contextmanager
def warnings_of_leanstep():
    found, handler = [], logging.Handler()
    handler.emit = lambda record: found.append(record.getMessage())
    logging.getLogger("leanstep").addHandler(handler)
    try:
        yield found
    finally:
        logging.getLogger("leanstep").removeHandler(handler)
