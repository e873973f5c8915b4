"""Prints the exit codes of ranks that end straight after training, while gloo's threads lag behind."""

import gc
import os
import sys
from pathlib import Path

import torch
import torch._dynamo  # imported once, for all the ranks
import torch.distributed as dist
from torch import nn

import leanstep.distributed.rank
import leanstep.trainer


def hold_back_gloo(rank):
    """Its threads get a core and the GIL only when this one has no use for them, as on a busy machine."""
    cores = sorted(os.sched_getaffinity(0))
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), {cores[rank % len(cores)]})
        if "gloo_runloop" in (thread / "comm").read_text():
            os.setpriority(os.PRIO_PROCESS, int(thread.name), 19)
    sys.setswitchinterval(0.05)


def train(rank, store, plan):
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=2)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in range(2)))
    optimizer = torch.optim.AdamW(model.parameters())
    with leanstep.LeanTrainer(model, optimizer, lambda m, x: m(x).mean(), plan=plan, verify=False) as trainer:
        trainer.step(torch.randn(4, 8))
        hold_back_gloo(rank)
        trainer.step(torch.randn(4, 8))


if __name__ == "__main__":
    gc.freeze()
    codes = []
    for index, plan in enumerate([{}, {"fsdp": {}}]):
        ranks = []
        for rank in range(2):
            ranks.append(os.fork())  # multiprocessing would skip the interpreter's shutdown
            if not ranks[-1]:
                train(rank, Path(sys.argv[1], f"store{index}"), plan)
                sys.exit()
        codes += [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in ranks]
    print(codes)
