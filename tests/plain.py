"""The independent truth: a plain PyTorch loop."""

import copy
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from leanstep import LeanTrainer
from tests.profiled import profiled_peak


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01, momentum=0.9)


def adamw(model):
    # A large epsilon, or rounding in a gradient near zero would flip the sign of its update.
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3, eps=1e-4)


@dataclass
class Run:
    start: dict
    model: nn.Module
    optimizer: torch.optim.Optimizer
    losses: list
    peak: int = 0
    trainer: LeanTrainer | None = None

    def error(self, other):
        """The other run's distance from this one, relative to how far this one moved."""
        mine, theirs = self.model.state_dict(), other.model.state_dict()
        assert list(mine) == list(theirs)

        def distance(a, b):
            return sum(float((a[k].cpu().double() - b[k].cpu().double()).square().sum()) for k in a) ** 0.5

        return distance(mine, theirs) / distance(mine, self.start)


def resident(model, optimizer):
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    state = [v for s in optimizer.state.values() for v in s.values() if isinstance(v, torch.Tensor)]
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers(), *state, *gradients))


def _train(run, step, make_batch, steps, measure, device):
    for index in range(steps):

        def one(index=index):
            run.losses.append(float(step(make_batch(index))))

        if not (measure and index == steps - 1):
            one()
        elif device == "cpu":
            run.peak = resident(run.model, run.optimizer) + profiled_peak(one)
        else:
            others = torch.cuda.memory_allocated() - _on_device(run)
            torch.cuda.reset_peak_memory_stats()
            one()
            run.peak = torch.cuda.max_memory_allocated() - others
    return run


def _on_device(run):
    state = [v for s in run.optimizer.state.values() for v in s.values() if isinstance(v, torch.Tensor)]
    return sum(t.nbytes for t in (*run.model.parameters(), *run.model.buffers(), *state) if t.is_cuda)


def _set_up(case, make_optimizer, device):
    torch.manual_seed(0)
    model, make_batch, loss_fn = case()
    start = copy.deepcopy(model.state_dict())
    return Run(start, model.to(device), make_optimizer(model), []), make_batch, loss_fn


def plain(case, *, steps=3, optimizer=sgd, device="cpu", autocast=None, clip=None, measure=False):
    run, make_batch, loss_fn = _set_up(case, optimizer, device)

    def step(batch):
        batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), batch)
        with torch.autocast(device, autocast, enabled=autocast is not None):
            loss = loss_fn(run.model, batch)
        loss = loss[0] if isinstance(loss, tuple) else loss
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(run.model.parameters(), clip)
        run.optimizer.step()
        run.optimizer.zero_grad()
        return loss.detach()

    return _train(run, step, make_batch, steps, measure, device)


def lean(case, *, steps=3, optimizer=sgd, device="cpu", measure=False, **options):
    run, make_batch, loss_fn = _set_up(case, optimizer, "cpu")
    if "plan" not in options:
        options.setdefault("mixed_precision", "no")
    run.trainer = LeanTrainer(run.model, run.optimizer, loss_fn, device=device, **options)
    return _train(run, lambda batch: run.trainer.step(batch).loss, make_batch, steps, measure, device)


def row(report, name):
    return next(row for row in report.strategies if row.name == name)
