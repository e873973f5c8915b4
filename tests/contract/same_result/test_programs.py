"""Random programs that change as they train. benchmarks/random_programs.py runs thousands."""

import pytest
from torch.optim import SGD

from tests.programs import hooks, losses, state
from tests.programs.compare import BLOCKS, SPLIT, Outcome, Recipe, check

ROOM = "room to spare"


@pytest.mark.parametrize("seed", [*range(18), 1190, 2894])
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
        (losses.seeded_noise, SPLIT, 3),
        (losses.other_operand, SPLIT, 3),
        (losses.mode_around_the_model, BLOCKS, 3),
        (state.generator_of_batches, SPLIT, 3),
        (state.large_buffer_between_passes, BLOCKS, 3),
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


@pytest.mark.parametrize("seed", [0, 1], ids=["chunked", "interleaved"])
@pytest.mark.parametrize("reduction", [11, 12, 19, 23])
def test_split_batch_is_never_wrong_though_the_mask_thins(monkeypatch, reduction, seed):
    monkeypatch.setattr(losses, "REDUCTIONS", [losses.REDUCTIONS[reduction]])
    twist, plan = starting(losses.masked_loss, 2), {"gradient_accumulation": {"pieces": 3}}
    assert not check(Recipe(seed, (twist,), plan, None, False, None)).is_fault


def test_a_hook_sees_the_gradients_that_zero_grad_has_kept(monkeypatch):
    monkeypatch.setattr(hooks, "OPTIMIZERS", [lambda weights: hooks.KeepsGradients(weights, 0.03)])
    assert_same(hooks.normalising_hook, ROOM, 2)


def test_a_retry_takes_back_what_a_new_hook_has_noted():
    assert check(Recipe(0, (starting(hooks.noting_hook, 2),), ROOM, None, False, 3)).verdict == "same"


@pytest.mark.parametrize("other", [losses.masked_loss, losses.detached_weight])
def test_the_gradient_of_an_input_is_the_whole_batchs(monkeypatch, other):
    monkeypatch.setattr(losses, "REDUCTIONS", [losses.REDUCTIONS[10]])
    twists = starting(other, 2), starting(losses.gradient_of_the_input, 1)
    assert check(Recipe(0, twists, SPLIT, None, False, 3)).verdict == "same"


@pytest.mark.parametrize("owner", [lambda block: block.up.bias, lambda block: SGD(block.parameters())])
def test_a_block_reads_an_attribute_that_the_loss_switches(monkeypatch, owner):
    monkeypatch.setattr(state, "PLACES", [lambda block: state.in_attribute(owner(block))])
    assert_same(state.switch_between_passes, BLOCKS, 3)


def test_a_wrong_update_is_found(monkeypatch):
    monkeypatch.setattr("leanstep.runtime.splitting.LossWeights.weigh", lambda self, total: (1.0, 1.0))
    assert check(Recipe(0, (), SPLIT, None, False, None)).verdict == "wrong"


def starting(twist, start):
    def from_then_on(program, when):
        when.start, when.period = start, 1
        twist(program, when)

    return from_then_on


def assert_same(twist, plan, start, device="cpu"):
    assert check(Recipe(0, (starting(twist, start),), plan, None, False, None, device)) == Outcome("same")
