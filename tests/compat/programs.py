"""A user's programs, shared by the writer and the tests. The stored files depend on every number here."""

import contextlib
import gzip
import io
import json
from pathlib import Path

import torch
from torch import nn

from leanstep import Callback, LeanTrainer
from leanstep.cli.main import main

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
SHARDED_STEPS, FP16_STEPS = 3, 8
WORKLOAD_FILE = """\
import torch

BATCH_SIZE = 32


def build_model():
    return torch.nn.Linear(8, 4)


def build_batch(batch_size):
    return torch.randn(batch_size, 8)


def loss_fn(model, batch):
    return model(batch).square().mean()


def build_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)
"""


class Count(Callback):
    steps = 0

    def on_step(self, trainer, batch, result):
        self.steps += 1

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def loss_fn(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def steep_loss(model, batch):
    """Overflows fp16 until the loss scale has been halved several times."""
    return 700 * loss_fn(model, batch)


def stack(width=8, hidden=48):
    """Its blocks have the same names at every size, so a plan for a large one suits a small one."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(8, width),
        *(nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)) for _ in range(3)),
        nn.Linear(width, 128),
    )


def tiny():
    """Small on disk. sharded_optimizer splits the weight's state, unevenly, and leaves the bias's whole."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 129))


def batches(rows=1024):
    generator = torch.Generator().manual_seed(1)
    return [
        (torch.randn(rows, 8, generator=generator), torch.randint(128, (rows,), generator=generator))
        for _ in range(4)
    ]


def optimizer_and_scheduler(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)


def trainer_for(model, loss=loss_fn, device="cpu", **options):
    optimizer, scheduler = optimizer_and_scheduler(model)
    return LeanTrainer(model, optimizer, loss, device=device, scheduler=scheduler, **options)


def clipped_trainer(**options):
    return trainer_for(stack(), mixed_precision="no", max_grad_norm=1.0, **options)


def weights(model):
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])


def plain_weights(model, loader, steps, *, loss=loss_fn, precision=None, max_grad_norm=None, device="cpu"):
    """The same training with no leanstep in it."""
    optimizer, scheduler = optimizer_and_scheduler(model.to(device))
    scaler = torch.amp.GradScaler(device, enabled=precision == "fp16")
    for step in range(steps):
        optimizer.zero_grad()
        with torch.autocast(device, HALF.get(precision), enabled=precision is not None):
            value = loss(model, [tensor.to(device) for tensor in loader[step % len(loader)]])
        scaler.scale(value).backward()
        scaler.unscale_(optimizer)
        if max_grad_norm is not None:
            nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
        scale = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        if scaler.get_scale() >= scale:
            scheduler.step()
    return weights(model)


def command(*words):
    """The exit code and the standard output."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        code = main([str(word) for word in words])
    return code, output.getvalue()


def stored_reports(release):
    """Each report's text by its name. They are compressed, since timelines are long."""
    paths = sorted((release / "reports").glob("*.json.gz"))
    return {path.name.removesuffix(".json.gz"): gzip.decompress(path.read_bytes()).decode() for path in paths}


def stored_plans(release):
    """Those written by hand, and those that the planner chose."""
    reports = {name: json.loads(text) for name, text in stored_reports(release).items()}
    chosen = {f"report_{name}": report["plan"] for name, report in reports.items() if report["fits"]}
    return json.loads((release / "plans.json").read_text()) | chosen


def lost(old, new, path=""):
    """What `old` holds and `new` does not. Added keys are no loss."""
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{path}/{key} is gone" for key in old if key not in new]
        return gone + [
            line for key in old if key in new for line in lost(old[key], new[key], f"{path}/{key}")
        ]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [line for index, item in enumerate(old) for line in lost(item, new[index], f"{path}/{index}")]
    return [] if old == new else [f"{path} was {old!r}, and is {new!r}"]
