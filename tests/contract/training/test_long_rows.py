"""What large models need: gradients that wait on the host, attention that is kept, and skipped casts."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests import models
from tests.plain import adamw, lean, plain

WIDE = models.language(vocabulary=1031, width=96, depth=2)
HOST = {"gradient_offload": {}}


@pytest.mark.parametrize(
    "plan",
    [
        HOST,
        HOST | {"gradient_accumulation": {"micro_batch_size": 3}, "sliced_loss": {}},
        HOST | {"weight_streaming": {}, "optimizer_offload": {}},
        {"weight_streaming": {}, "gradient_accumulation": {"micro_batch_size": 3}},
    ],
    ids="+".join,
)
def test_clipping_is_exact_with_gradients_on_the_host(plan):
    run = lean(WIDE, plan=plan, max_grad_norm=0.3)
    assert plain(WIDE, clip=0.3).error(run) < 1e-4 < plain(WIDE).error(run)


@pytest.mark.parametrize("offload", [{}, {"activation_offload": {}}], ids="+".join)
def test_attention_is_kept_and_not_run_again(offload):
    run = lean(WIDE, plan={"activation_checkpointing": {"keep_attention": True}} | offload)
    assert plain(WIDE).error(run) < 1e-5
    with Attentions() as counter:
        run.trainer.step(WIDE()[1](0))
    assert counter.calls == 2  # one for each layer


class Attentions(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls += op is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
        return op(*args, **kwargs or {})


class Adapted(nn.Module):
    def __init__(self, width, reuse):
        super().__init__()
        self.base = nn.Linear(width, width).bfloat16().requires_grad_(False)
        self.down, self.up, self.reuse = nn.Linear(width, 4), nn.Linear(4, width), reuse

    def forward(self, x):
        wide = x.to(self.down.weight.dtype)
        result = self.base(x) + self.up(self.down(wide)).to(x.dtype)
        return (result + wide.to(result.dtype) if self.reuse() else result).tanh()


def adapted(reused_from):
    def case():
        now = [0]

        def make_batch(step):
            now[0] = step
            inputs, labels = models.labelled(2048, 64)(step)
            return inputs.bfloat16(), labels

        layers = [Adapted(64, lambda: now[0] >= reused_from) for _ in range(4)]
        return nn.Sequential(*layers, nn.Linear(64, 5).bfloat16()), make_batch, models.classify

    return case


@pytest.mark.parametrize("reused_from", [0, 2, 99])
def test_a_cast_is_skipped_only_while_nothing_else_reads_it(reused_from):
    case, options = adapted(reused_from), {"steps": 4, "optimizer": adamw, "measure": True}
    truth = plain(case, autocast=torch.bfloat16, **options)
    run = lean(case, plan={"direct_casts": {}}, mixed_precision="bf16", **options)
    assert truth.error(run) < 1e-2
    assert (run.peak < 0.8 * truth.peak) == (reused_from == 99)
