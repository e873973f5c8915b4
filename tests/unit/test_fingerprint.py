"""What verification can tell from a step's folded gradients."""

import math

import pytest
import torch

from leanstep.planner.fingerprint import Fingerprint, Nudged, _fold


def fingerprint(**gradients):
    return Fingerprint({name: _fold(gradient) for name, gradient in gradients.items()})


@pytest.fixture
def large():
    return torch.randn(256, 300)


def test_rounding_passes_and_a_wrong_weight_does_not(large):
    truth = fingerprint(w=large)
    assert truth.difference(fingerprint(w=large * (1 + 1e-7 * torch.randn_like(large))))[0] < 1e-5
    assert truth.difference(fingerprint(w=large * 1.01))[0] == pytest.approx(0.01, rel=1e-2)


@pytest.mark.parametrize("change", [torch.t, torch.fliplr, torch.flipud, lambda g: g - g.mean(0)])
def test_the_same_numbers_in_other_places_show(large, change):
    assert fingerprint(w=large).difference(fingerprint(w=change(large)))[0] > 0.02


def test_a_small_tensor_that_is_wrong_is_named(large):
    small = torch.randn(8)
    difference, words = fingerprint(w=large, bias=small).difference(fingerprint(w=large, bias=-small))
    assert difference > 0.02 and "bias" in words


def test_a_missing_or_infinite_gradient_is_the_largest_difference(large):
    truth = fingerprint(w=large, bias=large[0])
    assert truth.difference(fingerprint(w=large))[0] == math.inf
    assert truth.difference(fingerprint(w=large, bias=large[0] / 0))[0] == math.inf


def test_gradients_of_zero_prove_nothing(large):
    assert fingerprint(w=large).is_informative and not fingerprint(w=0 * large).is_informative


def test_the_measure_of_noise_changes_last_bits_alone(large):
    half = large.bfloat16()
    with Nudged():
        nudged, wide = half @ half.t(), large @ large.t()
    assert 0 < ((nudged - half @ half.t()).abs() / nudged.abs()).nan_to_num().max() <= 2**-7
    assert torch.equal(wide, large @ large.t())
