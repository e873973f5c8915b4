"""What starting costs, on the CPU. To compare with another version, name its folder in PYTHONPATH.

    python benchmarks/start.py plans roomy varying

plans    CPU seconds of `leanstep.plan` for an H100 at a tight budget, with a cold and a warm cache
roomy    the first step with room to spare, at 1,000 blocks and at 10,000 parameter tensors
varying  how many plans 400 steps make, whose rows and lengths both vary
"""

import os
import random
import runpy
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from forked import Job, run_forked  # isort: skip  # before torch

import torch
import torch._dynamo  # optimizers import it on first use
from torch import nn

import leanstep
import leanstep.api
import leanstep.trainer

WORKLOADS = Path(__file__).parent / "workloads"
MIB = {
    "gpt2_small": 4096,
    "convnext_tiny": 1290,
    "swin_tiny": 1355,
    "t5_small": 2335,
    "vit_base": 2508,
    "two_tower": 1602,
}


def cpu_seconds(work):
    start = time.process_time()
    work()
    return round(time.process_time() - start, 2)


def plans(name):
    workload = runpy.run_path(str(WORKLOADS / f"{name}.py"))
    model, batch = workload["build_model"](), workload["build_batch"](workload["BATCH_SIZE"])
    arguments = model, workload["build_optimizer"](model), workload["loss_fn"], batch
    fits = []

    def plan():
        fits.append(
            leanstep.plan(*arguments, gpu="h100", budget=MIB[name] << 20, mixed_precision="bf16").fits
        )

    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        cold = cpu_seconds(plan)
        warm = cpu_seconds(plan) if os.listdir(os.environ["XDG_CACHE_HOME"]) else None
    return {"cold": cold, "warm": warm, "fits": all(fits)}


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x) / 100


def roomy(blocks, layers):
    model = nn.Sequential(
        *(Residual(*(nn.Linear(32, 32) for _ in range(layers)), nn.Tanh()) for _ in range(blocks))
    )
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(64, 32)

    def loss_fn(model, batch):
        return model(batch).square().mean()

    def plain():
        loss_fn(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    step = min(cpu_seconds(plain) for _ in range(3))
    first = cpu_seconds(
        lambda: leanstep.LeanTrainer(model, optimizer, loss_fn, "4GiB", device="cpu").step(batch)
    )
    return {"plain step": step, "first step": first, "ten steps and a second": round(10 * step + 1, 2)}


def varying():
    from leanstep.planner.planner import Planner

    model = nn.Sequential(*(Residual(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16)) for _ in range(4)))
    optimizer, sizes = torch.optim.AdamW(model.parameters()), random.Random(0)
    trainer = leanstep.LeanTrainer(model, optimizer, lambda m, x: m(x).square().mean(), "2MiB", device="cpu")
    with mock.patch.object(Planner, "decide", autospec=True, side_effect=Planner.decide) as decide:
        for _ in range(400):
            trainer.step(torch.randn(sizes.randint(1, 32), sizes.randint(8, 128), 16))
    return {"plans": decide.call_count}


JOBS = {
    "plans": [Job({"workload": name}, plans, (name,), seconds=900) for name in MIB],
    "roomy": [
        Job({"blocks": n, "tensors": 2 * n * k}, roomy, (n, k), seconds=900)
        for n, k in ((1000, 2), (100, 50))
    ],
    "varying": [Job({}, varying, seconds=900)],
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for row in run_forked([job for word in sys.argv[1:] or JOBS for job in JOBS[word]]):
        print(row, flush=True)
