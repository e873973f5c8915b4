"""A time-first recurrent model whose hidden state passes from batch to batch."""

import sys

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(400, 16), nn.GRU(16, 16), nn.Linear(16, 400)

    def forward(self, tokens, hidden):
        states, hidden = self.rnn(self.embed(tokens), hidden)
        return self.head(states), hidden


def train():
    hidden = torch.zeros(1, 48, 16)
    for start in range(0, 40, 10):
        tokens, targets = corpus[start : start + 10], corpus[start + 1 : start + 11]
        model.zero_grad()
        hidden = hidden.detach()
        logits, hidden = model(tokens, hidden)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
        loss.backward()
        if "--by-hand" in sys.argv:
            for parameter in model.parameters():
                parameter.data.add_(parameter.grad, alpha=-1.0)
        else:
            optimizer.step()
        print("figures", loss.item(), hidden.sum().item())


torch.manual_seed(0)
corpus, model = torch.randint(400, (41, 48)), Model()
if "--by-hand" not in sys.argv:
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
for _ in range(2):
    train()
