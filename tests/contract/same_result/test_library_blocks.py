"""Blocks with no code of the user's are not followed call by call while nothing changes."""

import pytest
import torch
from torch import nn

from tests.contract.same_result.jobs import AMPLE, CLASSES, SPLIT, WIDTH, Job, train


def job_with(change):
    def case():
        layers = [nn.TransformerEncoderLayer(WIDTH // 2, 2, 32, 0.0, batch_first=True) for _ in range(3)]
        for layer in layers:
            layer.dropout1 = nn.Softmax(2)
        model = nn.Sequential(nn.Unflatten(1, (2, -1)), *layers, nn.Flatten(), nn.Linear(WIDTH, CLASSES))
        return Job(model, before=lambda step: step == 4 and change(layers[1]))

    return case


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer.dropout1, "dim", 0),
        lambda layer: setattr(layer.self_attn, "batch_first", False),
        lambda layer: layer.linear1.register_forward_hook(lambda _, args, x: x - x.mean(0)),
        lambda layer: setattr(layer, "activation", lambda x: torch.softmax(x, 0)),
    ],
    ids=["axis", "layout", "hook", "function"],
)
def test_a_late_change_inside_one_is_seen(change):
    case = job_with(change)
    run = train(case, AMPLE, plan=SPLIT, verify=False)
    assert run.refusal is None and run.error(train(case)) < 1e-4
