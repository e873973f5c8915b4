"""Small set-ups for tests. Each returns (model, make_batch, loss_fn)."""

import torch
import torch.nn.functional as F
from torch import nn


class Layer(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Dropout(dropout), nn.Linear(4 * width, width)
        )
        self.dropout = dropout

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        dropout = self.dropout * self.training
        attended = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.second(x))


class LanguageModel(nn.Module):
    def __init__(self, vocabulary, width, depth, dropout=0.0, tied=True):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(Layer(width, dropout) for _ in range(depth))
        self.head = nn.Linear(width, vocabulary, bias=not tied)
        nn.init.normal_(self.embed.weight, std=0.05)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def next_token(model, batch):
    logits = model(batch["tokens"])[:, :-1].float()
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), batch["labels"][:, 1:].reshape(-1))


def language(vocabulary=301, width=32, depth=4, rows=8, length=24, **options):
    def make_batch(step):
        size = length(step) if callable(length) else length
        generator = torch.Generator().manual_seed(step)
        tokens = torch.randint(vocabulary, (rows, size), generator=generator)
        padding = torch.arange(size) >= torch.linspace(size, size // 3, rows).unsqueeze(1)
        return {"tokens": tokens, "labels": tokens.masked_fill(padding, -100)}

    return lambda: (LanguageModel(vocabulary, width, depth, **options), make_batch, next_token)


class Residual(nn.Module):
    def __init__(self, width, *extra):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), *extra, nn.Linear(4 * width, width))

    def forward(self, x):
        return x + 0.3 * self.body(x)


def tower(width=16, depth=4, outputs=5, extra=lambda: ()):
    blocks = (Residual(width, *extra()) for _ in range(depth))
    return nn.Sequential(nn.Linear(width, width), *blocks, nn.Linear(width, outputs))


def labelled(rows=24, width=16, classes=5):
    def make_batch(step):
        generator = torch.Generator().manual_seed(step)
        labels = torch.randint(classes, (rows,), generator=generator).sort().values
        return torch.randn(rows, width, generator=generator) + labels.unsqueeze(1) / classes, labels

    return make_batch


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def classifier(rows=24, width=16, depth=4, loss_fn=classify, extra=lambda: ()):
    return lambda: (tower(width, depth, extra=extra), labelled(rows, width), loss_fn)


def classify_with_values(model, batch):
    """Cannot be traced without data."""
    loss = classify(model, batch)
    assert loss.detach().cpu().numpy() > 0
    return loss
