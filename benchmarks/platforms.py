"""Train at tight budgets on a card that is made to lack what Windows and WSL lack.

python benchmarks/platforms.py
"""

from forked import Job, run_forked  # isort: skip  # before torch

import runpy

import torch
from speed import GIB, WORKLOADS, preload

from leanstep import LeanTrainer
from leanstep.backends.pinned import Pinner
from leanstep.reporting.explain import summary

BUDGETS = {"llama_1b": 10, "gpt2_small": 3, "bert_huge_vocab": 4.5}


def no_flash():
    """cuDNN's kernel goes too, since only Hopper and Blackwell would take it in place of flash."""
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)


def fixed_segments():
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")


def little_pinning():
    """Past 1 GiB, the driver is asked for what it refuses: to pin no bytes."""
    lock = Pinner._lock
    Pinner._lock = lambda self, address, size: lock(self, address, size * (self.pinned_bytes + size <= GIB))


def train(name, restrict):
    restrict()
    file = runpy.run_path(str(WORKLOADS / f"{name}.py"))
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = file["build_model"]().train()
    model.cpu()
    torch.cuda.empty_cache()
    optimizer, batch = file["build_optimizer"](model), file["build_batch"](file["BATCH_SIZE"])
    trainer = LeanTrainer(model, optimizer, file["loss_fn"], int(BUDGETS[name] * GIB), mixed_precision="bf16")
    losses = [float(trainer.step(batch).loss) for _ in range(3)]
    record = trainer._controller.record
    plan, predicted = record.decision.plan, record.prediction()
    return {
        "error of the peak": f"{predicted.peak_allocated_bytes / trainer.peak_bytes - 1:+.2%}",
        "peak MiB": trainer.peak_bytes >> 20,
        "host MiB": predicted.host_bytes >> 20,
        "retried": trainer._controller.lessons.tightened is not None,
        "last loss": round(losses[-1], 4),
        "plan": summary(plan),
    }


def main():
    preload()
    jobs = [
        Job({"workload": name, "with": restrict.__name__}, train, (name, restrict), gib + 1, 300)
        for name, gib in BUDGETS.items()
        for restrict in (no_flash, fixed_segments, little_pinning)
    ]
    for row in run_forked(jobs, processes=12):
        print(row, flush=True)


if __name__ == "__main__":
    main()
