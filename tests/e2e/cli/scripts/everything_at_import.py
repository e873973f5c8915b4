"""A language model with inner accumulation, autocast, a scaler, prefetching and evaluation first."""

import sys
from contextlib import nullcontext

import numpy
import torch
from torch import nn

width, rows, micro_steps, limit = 32, 4, 6, 1.0
for setting in sys.argv[1:]:
    exec(setting)
device = "cuda" if torch.cuda.is_available() else "cpu"
context = torch.autocast("cuda", torch.float16) if device == "cuda" else nullcontext()
text = numpy.random.default_rng(0).integers(0, 500, 1_000_000)
torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(500, width), nn.Linear(width, 500)
        self.body = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(2)))

    def forward(self, tokens, targets):
        logits = self.head(self.body(self.embed(tokens)))
        return logits, nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def draw():
    windows = torch.stack([torch.from_numpy(text[i : i + 65]) for i in torch.randint(999_000, (rows,))])
    if device == "cuda":
        windows = windows.pin_memory().to(device, non_blocking=True)
    return windows[:, :-1].contiguous(), windows[:, 1:].contiguous()


model = Model().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=device == "cuda")
scaler = torch.amp.GradScaler("cuda", enabled=device == "cuda")
if "use_compile" in globals():
    model = torch.compile(model)
with torch.no_grad():
    start = sum(model(*draw())[1].item() for _ in range(20))

X, Y = draw()
for step in range(4):
    optimizer.param_groups[0]["lr"] = 1e-2 / (step + 1)
    for _ in range(micro_steps):
        with context:
            logits, loss = model(X, Y)
            loss = loss / micro_steps
        X, Y = draw()
        scaler.scale(loss).backward()
    if limit:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), limit)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)
    print("figures", model.head.weight.sum().item(), model.embed.weight.abs().sum().item())
