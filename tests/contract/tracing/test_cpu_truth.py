"""Predictions and recordings for the CPU, against the profiler's count of an unobserved run."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from benchmarks.predicted import plain_steps, trace_of
from leanstep.tracing.footprint import peak_bytes
from leanstep.tracing.recorder import record
from tests.contract.tracing.support import CPU, workload_of
from tests.profiled import profiled_peak


def convolutions():
    layers = [nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(32, 64, 3, 2), nn.GroupNorm(8, 64), nn.ConvTranspose2d(64, 16, 2, 2)]
    return workload_of(nn.Sequential(*layers), torch.randn(8, 3, 48, 48))


def first_convolution():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2048, 6)
    return workload_of(nn.Sequential(*layers), torch.randn(64, 3, 32, 32))


def transformer():
    encoder = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
    model = nn.Sequential(nn.Embedding(2000, 64), encoder, nn.Linear(64, 2000))
    model[2].weight = model[0].weight
    batch = torch.randint(2000, (8, 64))
    return workload_of(model, batch, lambda m, ids: functional.cross_entropy(m(ids).mT, ids))


def shared_input():
    """Gradients that meet are summed in place, unless something observes."""

    def loss_fn(model, batch):
        hidden = model(batch)
        return sum((hidden * scale).sum() for scale in range(4))

    return workload_of(nn.Linear(16, 2048), torch.randn(512, 16), loss_fn)


def with_strided_gradient(layer, *shape):
    """The gradient of a sum is one number, broadcast, which many kernels copy out."""
    return workload_of(nn.Sequential(nn.PReLU(), layer), torch.randn(shape), lambda m, x: m(x).sum())


def absolute_error(model, x):
    return functional.l1_loss(model(x), torch.zeros(len(x), 2048))


def gathered():
    rows = torch.randint(20_000, (100,))
    return workload_of(nn.Embedding(20_000, 64), rows, lambda m, i: m.weight[i].sum(), torch.optim.SGD)


def recomputed():
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64)) for _ in range(3))

    def loss_fn(model, x):
        for block in model:
            x = x + checkpoint(block, x, use_reentrant=False)
        return functional.mse_loss(x, torch.zeros_like(x))

    return workload_of(blocks, torch.randn(1024, 64), loss_fn)


def graph(convert):
    edges = torch.randint(1000, (2, 20_000))
    model = nn.ParameterList([torch.rand(20_000), torch.rand(1000, 256)])

    def loss_fn(model, edges):
        adjacency = torch.sparse_coo_tensor(edges, model[0], (1000, 1000), check_invariants=False)
        return torch.sparse.mm(convert(adjacency), model[1]).square().sum()

    return workload_of(model, edges, loss_fn, torch.optim.SGD)


def sparse_embedding(optimizer):
    model = nn.Embedding(20_000, 64, sparse=True)
    return workload_of(model, torch.randint(20_000, (64, 128)), optimizer=optimizer)


CASES = {
    "layers": workload_of,
    "foreach": lambda: workload_of(batch=torch.randn(4, 256), foreach=True),
    "fused": lambda: workload_of(batch=torch.randn(4, 256), fused=True),
    "convolutions": convolutions,
    "first_convolution": first_convolution,
    "transformer": transformer,
    "lstm": lambda: workload_of(nn.LSTM(64, 128, 2), torch.randn(40, 16, 64), lambda m, x: m(x)[0].sum()),
    "flat_group_norm": lambda: with_strided_gradient(nn.GroupNorm(4, 32), 8192, 32),
    "gelu": lambda: with_strided_gradient(nn.GELU(), 8192, 32),
    "upsampled": lambda: with_strided_gradient(nn.Upsample(scale_factor=2), 8, 32, 32, 32),
    "unfolded": lambda: with_strided_gradient(nn.Unfold(3), 8, 32, 32, 32),
    "l1_loss": lambda: workload_of(nn.Linear(16, 2048), torch.randn(512, 16), absolute_error),
    "shared_input": shared_input,
    "gathered": gathered,
    "recomputed": recomputed,
    "sparse_coo": lambda: graph(lambda matrix: matrix),
    "sparse_csr": lambda: graph(lambda matrix: matrix.coalesce().to_sparse_csr()),
    "sparse_embedding": lambda: sparse_embedding(torch.optim.SGD),
    "sparse_adam": lambda: sparse_embedding(torch.optim.SparseAdam),
}


def true_peak(build, precision):
    def run():
        workload = build()
        plain_steps(workload, workload.batch, "cpu", precision)

    return profiled_peak(run)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    ("name", "precision"), [*((name, "fp32") for name in CASES), ("transformer", "bf16")]
)
def test_the_peak_is_what_the_profiler_counts(name, precision):
    truth, workload = true_peak(CASES[name], precision), CASES[name]()
    predicted = peak_bytes(trace_of(workload, CPU, precision), CPU)
    with record("cpu", model=workload.model, optimizer=workload.optimizer, batch=workload.batch) as recorder:
        plain_steps(workload, workload.batch, "cpu", precision)
    # oneDNN's layouts depend on the processor, and sparse sums are taken at their largest.
    tolerance = 0.08 if re.search("convolution|lstm|sparse", name) or precision == "bf16" else 0.01
    assert predicted == pytest.approx(truth, rel=tolerance)
    assert peak_bytes(recorder.trace(), CPU) == pytest.approx(truth, rel=tolerance)
