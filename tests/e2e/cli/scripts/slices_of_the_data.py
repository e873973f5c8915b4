"""No loader and no variable for the batch or the loss: all of it is one expression."""

import torch
from torch import nn

torch.manual_seed(0)
X, Y = torch.randn(4000, 8), torch.randn(4000, 1)
model = nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 1))
optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3)
for i in range(0, 4000, 1000):
    nn.functional.mse_loss(model(X[i : i + 1000]), Y[i : i + 1000], reduction="sum").backward()
    optimizer.step()
    optimizer.zero_grad()
    print("figures", model[0].weight.abs().sum().item())
