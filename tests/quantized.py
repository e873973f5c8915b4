"""Models and optimizers from bitsandbytes and torchao, which are optional."""

import pytest
import torch
from torch import nn

from tests import models


class Adapted(nn.Module):
    """A frozen layer, then a low-rank adapter. The frozen product comes last in backward, or else first."""

    def __init__(self, base, last):
        super().__init__()
        self.base, self.last = base.requires_grad_(False), last
        self.down, self.up = nn.Linear(base.in_features, 4), nn.Linear(4, base.out_features)

    def forward(self, x):
        return self.up(self.down(x)) + self.base(x) if self.last else self.base(x) + self.up(self.down(x))


def _from_bitsandbytes(linear, kind, device):
    layers = pytest.importorskip("bitsandbytes").nn
    sizes = linear.in_features, linear.out_features
    if kind == "nf4":
        layer = layers.Linear4bit(*sizes, quant_type="nf4", compute_dtype=torch.float32)
    else:
        layer = layers.Linear8bitLt(*sizes, has_fp16_weights=False, threshold=6.0)
    layer.load_state_dict(linear.state_dict())
    return layer.to(device)


def _from_torchao(linear, kind, device):
    quantization = pytest.importorskip("torchao.quantization")
    if kind == "torchao int8":
        quantization.quantize_(linear, quantization.Int8WeightOnlyConfig())
    else:
        linear.weight = nn.Parameter(quantization.to_nf4(linear.weight.detach()), requires_grad=False)
    return linear.to(device)


KINDS = {"nf4": _from_bitsandbytes, "int8": _from_bitsandbytes} | dict.fromkeys(
    ("torchao int8", "torchao nf4"), _from_torchao
)


def adapted(kind, device="cpu", **sizes):
    """A language model whose layers' matrices are quantized on `device`, under adapters."""

    def case():
        model, make_batch, loss_fn = models.language(**sizes)()
        model.requires_grad_(False)
        for name, linear in list(model.layers.named_modules()):
            if isinstance(linear, nn.Linear):
                layer = Adapted(KINDS[kind](linear, kind, device), last=name.endswith("mlp.3"))
                model.layers.set_submodule(name, layer)
        return model, make_batch, loss_fn

    return case


def _bitsandbytes_adam(model):
    """With full-size state for the first table, as transformers' Trainer arranges it."""
    library = pytest.importorskip("bitsandbytes").optim
    manager = library.GlobalOptimManager.get_instance()
    manager.initialize()
    manager.register_module_override(model.embed, "weight", {"optim_bits": 32})
    return library.AdamW8bit(model.parameters(), eps=1e-4)


def _muon(model):
    return torch.optim.Muon([weight for weight in model.parameters() if weight.dim() == 2], lr=0.01)


OPTIMIZERS = {
    "bitsandbytes": _bitsandbytes_adam,
    "torchao": lambda model: pytest.importorskip("torchao.optim").AdamW8bit(model.parameters(), eps=1e-4),
    "muon": _muon,
    "adafactor": lambda model: torch.optim.Adafactor(model.parameters()),
}


def trained_weights(run):
    return torch.cat([w.detach().cpu().flatten() for w in run.model.parameters() if w.requires_grad])
