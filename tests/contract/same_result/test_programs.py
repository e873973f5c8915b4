"""Random programs that change as they train. benchmarks/random_programs.py runs thousands."""

import pytest

from tests.programs import compare, hooks, losses, state
from tests.programs.compare import BLOCKS, SPLIT, Recipe, check

ROOM = "room to spare"


@pytest.mark.parametrize("seed", range(30))
def test_a_random_program_trains_as_the_plain_loop_does(seed):
    outcome = check(Recipe.of(seed))
    assert not outcome.is_fault, f"{Recipe.of(seed)}: {outcome.detail}"


@pytest.mark.parametrize("plan", [SPLIT, BLOCKS], ids=["split", "recomputed"])
@pytest.mark.parametrize("place", range(len(state.PLACES)))
def test_a_count_that_begins_late_is_kept_wherever_it_is(monkeypatch, place, plan):
    monkeypatch.setattr(state, "PLACES", [state.PLACES[place]])
    assert_same(state.counter_in_a_block, plan, start=3)


@pytest.mark.parametrize("source", state.SOURCES, ids=lambda source: source.__name__)
def test_planning_takes_no_number_from_a_source(monkeypatch, source):
    monkeypatch.setattr(state, "SOURCES", [source])
    assert_same(state.source_of_numbers, ROOM, start=0)


@pytest.mark.parametrize(
    ("twist", "plan", "start"),
    [
        (state.memoised_table, ROOM, 0),
        (state.critic_trained_in_the_loss, ROOM, 0),
        (state.loader_that_starts_again, ROOM, 0),
        (losses.branch_on_the_size, SPLIT, 0),
        (losses.branch_on_the_size, SPLIT, 3),
        (losses.other_operand, SPLIT, 3),
        (losses.mode_around_the_model, BLOCKS, 3),
        (hooks.node_hook, SPLIT, 3),
        (hooks.clipping_function, SPLIT, 3),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_one_twist(twist, plan, start):
    assert_same(twist, plan, start)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("twist", "plan"),
    [
        (hooks.clipping_function, SPLIT),
        (state.counter_in_a_block, BLOCKS),
        (losses.mode_around_the_model, BLOCKS),
    ],
)
def test_a_backward_pass_in_another_thread(monkeypatch, twist, plan):
    monkeypatch.setattr(state, "PLACES", [state.in_context])
    assert_same(twist, plan, 3, "cuda")


def test_a_wrong_update_is_found(monkeypatch):
    monkeypatch.setattr("leanstep.runtime.splitting.LossWeights.weigh", lambda self, total: (1.0, 1.0))
    assert check(Recipe(0, (), SPLIT, None, False, None)).verdict == "wrong"


def assert_same(twist, plan, start, device="cpu"):
    def from_the_start(program, when):
        when.start, when.period = start, 1
        twist(program, when)

    assert check(Recipe(0, (from_the_start,), plan, None, False, None, device)) == compare.Outcome("same")
