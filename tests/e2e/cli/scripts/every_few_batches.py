"""Accumulation by counting batches, with no division; dict batches; gradients clipped by value."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
batches = [{"x": torch.randn(512, 16), "y": torch.randn(512, 1) + 1} for _ in range(9)]

for index, batch in enumerate(batches):
    loss = nn.functional.mse_loss(model(batch["x"]), batch["y"])
    loss.backward()
    if (index + 1) % 3 == 0:
        nn.utils.clip_grad_value_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print("figures", model[0].weight.sum().item(), model[-1].weight.sum().item())
