"""Models that torch runs in other ways than eagerly: TorchScript, and the transforms of torch.func."""

import pytest
import torch
from torch import nn

from tests import models
from tests.plain import lean, plain

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def block(*extra):
    return nn.Sequential(nn.Linear(16, 128), *extra, nn.Tanh(), nn.Linear(128, 16))


def case_of(make_model, loss_fn=models.classify):
    return lambda: (make_model(), models.labelled(1024, classes=16), loss_fn)


def stack():
    return nn.Sequential(block(), block())


def with_derivative(derivative):
    def loss_fn(model, batch):
        return models.classify(model, batch) + derivative(model, batch[0]).square().mean()

    return loss_fn


CASES = {
    "scripted blocks with buffers": case_of(
        lambda: nn.Sequential(*(torch.jit.script(block(nn.BatchNorm1d(128))) for _ in range(5)))
    ),
    "traced": case_of(lambda: torch.jit.trace(stack(), torch.zeros(2, 16))),
    "vmap": case_of(stack, with_derivative(lambda model, x: torch.vmap(model)(x))),
    "jvp": case_of(stack, with_derivative(lambda model, x: torch.func.jvp(model, (x,), (x,))[1])),
    "grad": case_of(
        stack, with_derivative(lambda model, x: torch.vmap(torch.func.grad(lambda row: model(row).sum()))(x))
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_same_weights_and_buffers_in_less_memory(name):
    if name.startswith(("scripted", "traced")) and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    reference = plain(CASES[name], measure=True)
    run = lean(CASES[name], budget=int(0.7 * reference.peak), measure=True)
    assert reference.error(run) < 1e-4
    assert run.peak <= 0.7 * reference.peak
