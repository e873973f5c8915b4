"""Verification turns TF32 off. torch has two sets of switches for it, and raises where they disagree."""

import pytest
import torch

from tests import models
from tests.plain import lean

BACKENDS = torch.backends
SWITCHES = [BACKENDS.cuda.matmul, BACKENDS.mkldnn.matmul, BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn]
PLAN = {"gradient_accumulation": {"pieces": 2}}


def precisions():
    return [switch.fp32_precision for switch in SWITCHES]


@pytest.fixture(autouse=True)
def defaults_afterwards():
    before = precisions()
    yield
    torch.set_float32_matmul_precision("highest")
    for switch, precision in zip(SWITCHES, before, strict=True):
        switch.fp32_precision = precision


def test_a_loss_may_use_the_older_switches(capsys):
    torch.set_float32_matmul_precision("high")
    before = precisions()

    def loss_fn(model, batch):
        print(BACKENDS.cuda.matmul.allow_tf32, BACKENDS.cudnn.allow_tf32)  # a list would be rolled back
        with BACKENDS.cudnn.flags(enabled=False):  # as around transformers' CTC losses
            return models.classify(model, batch)

    run = lean(models.classifier(depth=1, loss_fn=loss_fn), steps=1, plan=PLAN)
    assert run.trainer.report().verification.status == "verified"
    assert set(capsys.readouterr().out.splitlines()) == {"True True", "False False"}
    assert (torch.get_float32_matmul_precision(), precisions()) == ("high", before)


def test_the_newer_switches_are_put_back_where_the_older_cannot_be_read():
    BACKENDS.cuda.matmul.fp32_precision, BACKENDS.cudnn.conv.fp32_precision = "tf32", "ieee"
    before = precisions()
    run = lean(models.classifier(depth=1), steps=1, plan=PLAN)
    assert run.trainer.report().verification.status == "verified"
    assert precisions() == before
