"""A trainer class with two modules, a step method, a size read early, and a weight that changes."""

import torch
from torch import nn


class Trainer:
    def __init__(self):
        self.encoder = nn.Sequential(nn.Linear(16, 512), nn.Tanh(), nn.Linear(512, 4))
        self.decoder = nn.Sequential(nn.Linear(4, 512), nn.Tanh(), nn.Linear(512, 16))
        self.optimizer = torch.optim.Adam([*self.encoder.parameters(), *self.decoder.parameters()])

    def step(self, images, weight):
        rows = images.size(0)
        code = self.encoder(images.view(rows, -1))
        loss = (self.decoder(code).view(rows, 4, 4) - images).square().mean()
        loss += weight * code.square().mean()
        self.optimizer.zero_grad(); loss.backward(); self.optimizer.step()  # fmt: skip  # noqa: E702
        return loss.item()

    def run(self, batches):
        for count, images in enumerate(batches):
            print("figures", self.step(images, 0.1 * count))


torch.manual_seed(0)
trainer = Trainer()
trainer.run(torch.randn(4, 600, 4, 4))
