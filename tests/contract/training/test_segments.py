"""Code without blocks is recomputed in runs of operators. Verification is off, so that it hides nothing."""

import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import leanstep
from leanstep import UsageError
from tests import models
from tests.contract.training.test_recomputation import CASES
from tests.plain import adamw, lean, plain, row, sgd

WIDTH = 16


def segments(ratio=3, **settings):
    return {"activation_checkpointing": {"segment_ratio": ratio, **settings}}


class Program(nn.Module):
    """Bare layers, called one by one with other code between them."""

    def __init__(self, moves):
        super().__init__()
        self.moves = moves
        self.linears = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in moves)
        self.norm, self.generator = nn.BatchNorm1d(WIDTH), torch.Generator().manual_seed(0)
        self.register_buffer("total", torch.zeros(WIDTH))
        self.register_buffer("statistics", torch.ones(2, WIDTH))

    def forward(self, x):
        for linear, move in zip(self.linears, self.moves, strict=True):
            x = x + F.gelu(move(self, linear(x)))
        return x


def program(moves, rows=24):
    return lambda: (Program(moves), models.labelled(rows), models.classify)


class HiddenKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        numpy.from_dlpack(x.detach())[...] *= 2
        return x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def through_numpy(model, h):
    mask = torch.ones_like(h)
    mask.numpy()[:, ::2] = 0
    return h * mask


def filled_unseen(model, h):
    noise = torch.empty_like(h)
    numpy.from_dlpack(noise)[...] = 0.5
    return h + noise.add_(1)


def into_slices(model, h):
    out = torch.empty_like(h)
    out[:, :8], out[:, 8:] = h[:, 8:].sin(), h[:, :8]
    return out


def buffer_changed_later(model, h):
    shifted = h + model.total
    model.total += 0.1
    return shifted


def input_changed_later(model, h):
    shifted = (h + 1).tanh()
    with torch.no_grad():
        h.zero_()
    return shifted


def gradient_inside(model, h):
    return h + torch.autograd.grad(h.sin().square().sum(), h, create_graph=True)[0]


MOVES = {
    "batch norm": lambda m, h: m.norm(h),
    "instance norm": lambda m, h: F.instance_norm(h.t().unsqueeze(0), *m.statistics)[0].t(),
    "dropout": lambda m, h: F.dropout(h, 0.3),
    "random slopes": lambda m, h: F.rrelu(h, training=True),
    "own generator": lambda m, h: h * torch.rand(h.shape, generator=m.generator),
    "in place": lambda m, h: h.mul_(2).relu_(),
    "in place on a view": lambda m, h: (h[:, 3:9].add_(1), h)[1],
    "layout in place": lambda m, h: h.clone().unsqueeze_(0).squeeze_(0),
    "several results": lambda m, h: h.sort(1).values * h.max(1, keepdim=True).values,
    "lists": lambda m, h: torch.cat(h.chunk(4, 1)[::-1], 1),
    "complex": lambda m, h: torch.view_as_real(torch.view_as_complex(h.view(-1, 8, 2)).conj() * 1j).flatten(
        1
    ),
    "bits": lambda m, h: h * (h.detach().view(torch.int32) > 0),
    "shape from values": lambda m, h: h + h[h > 0].square().mean(),
    "sparse": lambda m, h: torch.sparse.mm(torch.eye(len(h)).to_sparse(), h),
    "out": lambda m, h: h * torch.sigmoid(h.detach(), out=torch.empty(0)),
    "numpy": through_numpy,
    "hidden kernel": lambda m, h: HiddenKernel.apply(h),
    "filled unseen": filled_unseen,
    "into slices": into_slices,
    "buffer changed later": buffer_changed_later,
    "input changed later": input_changed_later,
    "gradient inside": gradient_inside,
}


@pytest.mark.parametrize("name", MOVES)
def test_each_kind_of_code_replays_exactly(name):
    case = program([MOVES[name]] * 3)
    reference = plain(case)
    for plan in (segments(1), segments(3), segments(100), segments(1, nested=True)):
        assert reference.error(lean(case, plan=plan, verify=False)) < 1e-6


@pytest.mark.parametrize("seed", range(10))
def test_random_programs_replay_exactly(seed):
    draw = random.Random(seed)
    case = program(draw.choices(list(MOVES.values()), k=8))
    reference = plain(case)
    for plan in (segments(draw.randint(1, 8), share=draw.choice([0.4, 1.0])), segments(1, nested=True)):
        assert reference.error(lean(case, plan=plan, verify=False)) < 1e-6


@pytest.mark.parametrize("name", CASES)
def test_side_effects_in_python_happen_once(name):
    assert plain(CASES[name]).error(lean(CASES[name], plan=segments(), verify=False)) < 1e-6


@pytest.mark.parametrize(
    "other",
    [
        {},
        {"sliced_loss": {}},
        {"gradient_accumulation": {"pieces": 3}},
        {"update_in_backward": {}},
        {"mixed_precision": {"dtype": "bf16"}},
    ],
    ids=lambda other: "".join(other),
)
def test_with_other_strategies_the_peak_is_as_predicted(other):
    case, lowered = models.language(vocabulary=601, width=64, depth=3, length=48), "mixed_precision" in other
    reference = plain(case, optimizer=adamw, autocast=torch.bfloat16 if lowered else None, measure=True)
    run = lean(case, optimizer=adamw, plan=segments(5) | other, measure=True)
    assert reference.error(run) < (0.05 if lowered else 1e-4)
    predicted = run.trainer.report().chosen.peak_allocated_bytes
    assert run.peak == pytest.approx(predicted, rel=0.1 if lowered else 0.04)
    assert run.peak < 0.85 * reference.peak


@pytest.mark.parametrize("move", ["batch norm", "dropout"])
def test_the_planner_turns_to_them_where_blocks_fall_short(move):
    """With dropout a split would fit too, but with other draws."""
    case = program([MOVES[move]] * 16, rows=4096)
    reference = plain(case, measure=True)
    run = lean(case, budget=reference.peak // 2, measure=True)
    assert reference.error(run) < 1e-5
    assert run.peak <= reference.peak // 2
    report = run.trainer.report()
    assert "runs of operators" in row(report, "activation_checkpointing").reason
    assert report.verification.status == "verified"


def test_nesting_takes_a_deep_chain_below_what_its_inputs_alone_need():
    case = program([MOVES["batch norm"]] * 32, rows=1024)
    reference, run = plain(case, steps=2), lean(case, steps=2, plan=segments(2, nested=True), measure=True)
    assert reference.error(run) < 1e-5
    assert run.peak < 0.75 * 32 * 1024 * WIDTH * 4
    assert run.peak == pytest.approx(run.trainer.report().chosen.peak_allocated_bytes, rel=0.04)


def test_they_are_planned_for_an_absent_card():
    model, make_batch, loss_fn = program([MOVES["batch norm"]] * 12, rows=2**19)()
    options = {"gpu": "h100", "mixed_precision": "no", "budget": "900MiB", "host_memory": "1MiB"}
    report = leanstep.plan(model, sgd(model), loss_fn, make_batch(0), **options)
    assert report.fits and report.baseline.peak_allocated_bytes > 1.3 * report.budget_bytes
    assert "segment_ratio" in report.plan["strategies"]["activation_checkpointing"]


@pytest.mark.parametrize(
    ("plan", "words"),
    [
        (segments(0), "at least 1"),
        (segments(share=1.5), "at most 1"),
        (segments(blocks=["norm"]), "none of blocks"),
        ({"activation_checkpointing": {"share": 0.5}}, "need segment_ratio"),
        (segments() | {"weight_streaming": {}}, "weight_streaming"),
    ],
)
def test_bad_settings_are_named(plan, words):
    with pytest.raises(UsageError, match=words):
        lean(models.classifier(), plan=plan)


def test_a_saved_tensor_that_changes_behind_autograds_back_is_refused():
    def move(model, h):
        result = h.sin()
        h.data.mul_(2)
        return result

    with pytest.raises(UsageError, match="changed in place before backward"):
        lean(program([move] * 2), plan=segments(100))


class ReadsViews(nn.Module):
    """Each layer is a block that takes a view of a weight, as experts and tied heads do."""

    def __init__(self):
        super().__init__()
        self.stacked = nn.Parameter(torch.randn(4, WIDTH, WIDTH) / WIDTH)
        self.layers = nn.ModuleList(Product() for _ in self.stacked)

    def forward(self, x):
        for layer, weight in zip(self.layers, self.stacked, strict=True):
            x = layer(x, weight)
        return x


class Product(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, weight):
        return F.gelu(self.linear(F.gelu(x @ weight)))


@pytest.mark.parametrize("plan", [segments(), {"activation_checkpointing": {}}], ids=["runs", "blocks"])
def test_a_weight_that_is_kept_as_a_view_is_still_reported_as_a_weight(plan):
    run = lean(lambda: (ReadsViews(), models.labelled(512), models.classify), steps=1, plan=plan)
    weights = sum(weight.nbytes for weight in run.model.parameters())
    assert run.trainer.report().chosen.by_category["parameters"] == weights
