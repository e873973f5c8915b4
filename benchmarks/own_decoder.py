"""A 7.6 B decoder that no library knows: joined projections, norms on both sides of each half, and GeGLU.

With `fused`, it calls Liger's kernels and checkpoints its layers, as its author would by hand.
"""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

ADAPTED = ["mix_in", "mix_out", "widen", "gate", "narrow"]


class Norm(nn.Module):
    def __init__(self, width, fused):
        super().__init__()
        self.scale, self.fused = nn.Parameter(torch.ones(width)), fused

    def forward(self, x):
        if self.fused:
            return self.fused.liger_rms_norm(x, self.scale, 1e-6, in_place=False)
        wide = x.float()
        return self.scale * (wide * wide.square().mean(-1, keepdim=True).add(1e-6).rsqrt()).to(x.dtype)


def turned(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Layer(nn.Module):
    def __init__(self, width, head, fused):
        super().__init__()
        self.head, self.fused, self.parts = head, fused, [width, width // 4, width // 4]
        self.norms = nn.ModuleList(Norm(width, fused) for _ in range(4))
        self.mix_in, self.mix_out = nn.Linear(width, sum(self.parts), False), nn.Linear(width, width, False)
        self.widen, self.gate = nn.Linear(width, 3 * width, False), nn.Linear(width, 3 * width, False)
        self.narrow = nn.Linear(3 * width, width, False)

    def forward(self, x, cos, sin):
        parts = self.mix_in(self.norms[0](x)).split(self.parts, -1)
        q, k, v = (part.unflatten(-1, (-1, self.head)).transpose(1, 2) for part in parts)
        q, k = self.fused.liger_rope(q, k, cos, sin) if self.fused else (turned(t, cos, sin) for t in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.norms[1](self.mix_out(mixed.transpose(1, 2).flatten(2)))
        normed = self.norms[2](x)
        gate, wide = self.gate(normed), self.widen(normed)
        wide = self.fused.liger_geglu(gate, wide) if self.fused else F.gelu(gate, approximate="tanh") * wide
        return x + self.norms[3](self.narrow(wide))


class Decoder(nn.Module):
    def __init__(self, fused=None, width=4096, depth=35, head=128, words=100_352):
        super().__init__()
        self.head, self.fused = head, fused
        self.embed = nn.Embedding(words, width)
        self.layers = nn.ModuleList(Layer(width, head, fused) for _ in range(depth))
        self.norm, self.unembed = Norm(width, fused), nn.Linear(width, words, False)

    def forward(self, input_ids, labels, **_):
        x, device = self.embed(input_ids), input_ids.device
        rates = 50_000 ** -(torch.arange(0, self.head, 2, device=device) / self.head)
        angles = (torch.arange(x.size(1), device=device)[None, :, None] * rates).repeat(1, 1, 2)
        turn = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = checkpoint(layer, x, *turn, use_reentrant=False) if self.fused else layer(x, *turn)
        x, labels = self.norm(x)[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        if self.fused:
            loss = self.fused.liger_fused_linear_cross_entropy(x, self.unembed.weight, labels)
        else:
            loss = F.cross_entropy(self.unembed(x).float(), labels)
        return SimpleNamespace(loss=loss)
