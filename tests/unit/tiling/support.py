"""Run a function plainly and in tiles, in float64, and compare values and gradients."""

from contextlib import contextmanager

import torch

from leanstep.strategies.tiling.partition import Sizes
from leanstep.strategies.tiling.scope import Tiler


@contextmanager
def tiling(large=0, tile=1, tiles=3):
    """Yields the scope, and the list to which each region's operator names are added."""
    regions = []

    def note(stage, nodes):
        regions.append([nodes[number].operation.name for number, _ in stage.parts])

    with Tiler(Sizes(tile, large, tile, tiles), note).scope() as scope:
        yield scope, regions


def tiled(function, *inputs, **settings):
    with tiling(**settings) as (scope, regions):
        result = function(*inputs)
        return scope.finish(result), regions


def gradients(results, inputs):
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    inputs = [tensor for tensor in inputs if tensor.requires_grad]
    generator = torch.Generator().manual_seed(1)
    terms = [
        (r * torch.randn(r.shape, generator=generator, dtype=r.dtype)).sum()
        for r in results
        if r.requires_grad
    ]
    return results, torch.autograd.grad(sum(terms), inputs, allow_unused=True) if terms else ()


def assert_same(function, *inputs, weights=(), **settings):
    """Returns the regions."""
    expected = gradients(function(*inputs), (*inputs, *weights))
    result, regions = tiled(function, *inputs, **settings)
    torch.testing.assert_close(
        gradients(result, (*inputs, *weights)), expected, rtol=1e-9, atol=1e-9, equal_nan=True
    )
    return regions


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)
