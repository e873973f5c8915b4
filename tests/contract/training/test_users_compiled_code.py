"""Code that the user compiled trains as it does in the plain loop, and stays compiled afterwards."""

import pytest
import torch
from torch import nn

import leanstep
from tests import models
from tests.plain import lean, plain


def activation(x):
    return x * x.sigmoid()


@pytest.fixture
def compiled():
    """The function, and a check on it: torch silently stops compiling what has run under a dispatch mode."""
    runs = []

    def backend(graph, inputs):
        return lambda *args: runs.append(graph) or graph(*args)

    def still_compiles():
        runs.clear()
        function(torch.ones(3, 7, 2))
        return bool(runs)

    function = torch.compile(activation, backend=backend)
    yield function, still_compiles
    torch.compiler.reset()


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_after_a_watch(compiled):
    function, still_compiles = compiled
    with leanstep.watch(device="cpu"):
        function(torch.ones(4))
    assert still_compiles()


@pytest.mark.parametrize(
    ("loss_fn", "recomputation"),
    [
        (models.classify_with_values, {}),
        (models.classify, {"keep_products": True}),
        (models.classify, {"segment_ratio": 3}),
    ],
    ids=["measured", "kept products", "runs of operators"],
)
def test_after_training(compiled, loss_fn, recomputation):
    function, still_compiles = compiled
    case = models.classifier(depth=2, loss_fn=loss_fn, extra=lambda: [Calls(function)])
    lean(case, steps=1, plan={"activation_checkpointing": recomputation})
    assert still_compiles()


def test_after_an_optimizer_is_probed(compiled):
    function, still_compiles = compiled

    class Smoothed(torch.optim.Optimizer):
        def __init__(self, parameters, lr=0.1):
            super().__init__(parameters, {"lr": lr})

        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight -= function(weight.grad)

    lean(models.classifier(depth=1), steps=1, optimizer=lambda model: Smoothed(model.parameters()))
    assert still_compiles()


LANGUAGE = models.language(depth=2, length=8)


def compiled_in(where):
    def case():
        model, make_batch, loss_fn = LANGUAGE()
        if where == "loss":
            return model, make_batch, torch.compile(loss_fn, backend="eager", fullgraph=True)
        hidden = torch.compile(model, backend="eager")
        return model, make_batch, lambda _, batch: loss_fn(hidden, batch)

    return case


@pytest.mark.parametrize("where", ["loss", "closure"])
@pytest.mark.parametrize(
    "plan",
    [
        {"sliced_loss": {}},
        {"gradient_accumulation": {"micro_batch_size": 3}},
        {"activation_checkpointing": {}},
        {"activation_checkpointing": {"segment_ratio": 3}},
        {"weight_streaming": {}},
    ],
    ids=str,
)
def test_the_same_weights_under_hooks(plan, where):
    assert plain(LANGUAGE).error(lean(compiled_in(where), plan=plan, verify=False)) < 1e-4


def test_it_runs_compiled_while_the_step_fits():
    runs = []

    def case():
        model, make_batch, loss_fn = models.classifier(depth=1)()
        backend = lambda graph, _: lambda *args: runs.append(graph) or graph(*args)  # noqa: E731
        return model, make_batch, torch.compile(loss_fn, backend=backend)

    lean(case, steps=2, budget="1GiB")
    torch.compiler.reset()
    assert len(runs) == 2
