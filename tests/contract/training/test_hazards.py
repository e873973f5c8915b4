"""Each case trains to the plain loop's weights in a fraction of its peak, or is refused."""

import functools

import pytest

from leanstep import DoesNotFitError
from tests.hazards import CASES, SPLITTABLE
from tests.plain import lean, plain


@functools.cache
def reference(name):
    return plain(CASES[name], steps=4, measure=True)


@pytest.mark.parametrize("share", [0.6, 0.15])
@pytest.mark.parametrize("name", CASES)
def test_the_same_weights_in_less_memory(name, share):
    budget = int(share * reference(name).peak)
    try:
        run = lean(CASES[name], steps=4, budget=budget, measure=True)
    except DoesNotFitError as error:
        assert share < 0.6 and name not in SPLITTABLE
        assert error.report.shortfall_bytes > 0
        return
    assert reference(name).error(run) < 1e-3
    assert run.peak <= budget
    assert run.trainer.peak_bytes <= budget
