"""An adversarial pair."""

import torch
from torch import nn

torch.manual_seed(0)
maker = nn.Sequential(nn.Linear(8, 512), nn.ReLU(), nn.Linear(512, 64))
critic = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 1))
for_maker, for_critic = torch.optim.Adam(maker.parameters()), torch.optim.Adam(critic.parameters())
for _ in range(3):
    for _ in range(3):
        critic.zero_grad()
        critic(torch.randn(256, 64)).mean().neg().backward()
        critic(maker(torch.randn(256, 8)).detach()).mean().backward()
        for_critic.step()
    maker.zero_grad()
    critic(maker(torch.randn(256, 8))).mean().neg().backward()
    for_maker.step()
