"""The search's choice, against every setting of one strategy that also fits."""

import pytest

from benchmarks.predicted import build
from leanstep.cards import find_card
from leanstep.planner.budget import Limits
from leanstep.planner.planner import Options, Planner
from leanstep.plans import Plan
from leanstep.units import GIB


@pytest.mark.parametrize(
    ("name", "gpu", "gib", "rival"),
    [
        ("resnet50", "h100", 3.5, "activation_checkpointing"),  # a sliced loss gains nothing here
        ("unet_dice", "rtx 3090", 6, "activation_offload"),  # best neither at its mildest nor in full
    ],
)
def test_no_single_strategy_is_much_faster_than_the_choice(name, gpu, gib, rival):
    card, limits = find_card(gpu), Limits(int(gib * GIB))
    planner = Planner(build(name, card), card, Options("no"))
    chosen = planner.decide(limits, {}).plan.using("expandable_segments", None)

    outcomes = [planner.predictor.outcome(Plan({rival: settings})) for settings in planner.offer(rival)[0]]
    fastest = min(outcome.seconds for outcome in outcomes if planner.fits(outcome, limits.room))
    assert planner.predictor.outcome(chosen).seconds <= 1.03 * fastest
    assert "weight_streaming" not in chosen
