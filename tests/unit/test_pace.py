"""The correction of the time model by real steps, on traces whose time is plain arithmetic."""

import pytest

from leanstep.backends.cards import find_card
from leanstep.control.pace import TIMED_RUNS, Pace
from leanstep.core.plans import Plan
from leanstep.core.trace import Operator, Trace

CARD = find_card("h100")
ON_THE_HOST = Trace([Operator("add")] * 1000), 1000 * CARD.seconds_per_operator
ON_THE_LINK = Trace([Operator("copy_", upload_bytes=10**9)]), 10**9 / CARD.link_bandwidth
FIRST, SECOND = Plan({"a": {}}), Plan({"b": {}})


def verdict(pace, plan, case, factor, rival=None, flushed=False):
    trace, seconds = Trace(case[0].events), case[1]
    *early, last = (pace.add(seconds * factor, plan, trace, CARD, rival, flushed) for _ in TIMED_RUNS)
    assert not any(early)
    return last


def test_a_time_near_the_prediction_changes_nothing():
    pace = Pace()
    assert verdict(pace, FIRST, ON_THE_HOST, 1.3) is None and pace.is_settled


def test_the_rate_that_explains_the_time_is_the_one_corrected():
    host, link = (verdict(Pace(), FIRST, case, 3).hardware for case in (ON_THE_HOST, ON_THE_LINK))
    assert (host.seconds_per_operator, host.link_bandwidth) == (
        3 * CARD.seconds_per_operator,
        CARD.link_bandwidth,
    )
    assert (link.seconds_per_operator, link.link_bandwidth) == (
        CARD.seconds_per_operator,
        CARD.link_bandwidth / 3,
    )


def test_a_slow_step_that_flushes_the_cache_gets_more_room_before_any_rate_is_doubted():
    assert verdict(Pace(), FIRST, ON_THE_HOST, 1.05, flushed=True) is None
    assert verdict(Pace(), FIRST, ON_THE_HOST, 1.7, SECOND, flushed=True) == (None, None, True)


@pytest.mark.parametrize(("factor", "back_to"), [(2, None), (4, FIRST)])
def test_the_faster_of_the_two_plans_stays(factor, back_to):
    pace = Pace()
    verdict(pace, FIRST, ON_THE_HOST, 3)
    found = verdict(pace, SECOND, ON_THE_HOST, factor)
    assert (found and found.plan) == back_to and pace.is_settled


@pytest.mark.parametrize(("factor", "back_to"), [(1.1, None), (1.19, FIRST), (1.3, FIRST)])
def test_a_close_rival_is_timed_and_stays_only_if_it_is_clearly_faster(factor, back_to):
    pace = Pace()
    assert verdict(pace, FIRST, ON_THE_HOST, 1.2, rival=SECOND).plan == SECOND and not pace.is_settled
    found = verdict(pace, SECOND, ON_THE_HOST, factor)
    assert (found and found.plan) == back_to and pace.is_settled
