"""Each case gives the plain loop's weights and other state, or is refused before a wrong update."""

import functools

import pytest

from tests.contract.same_result import cases
from tests.contract.same_result.jobs import AMPLE, RECOMPUTE, SPLIT, STEPS, train

TOLERANCE = 1e-4
SLICES = {"lean_update": {"slice_bytes": 64}}
# No split is exact for these, so far below their peak they may be refused.
UNSPLITTABLE = [
    cases.carried_hidden_state,
    cases.counter_made_on_first_use,
    cases.features_kept_by_a_hook,
    cases.batch_norm_unfrozen_by_a_flag,
    cases.late_layer_drop,
    cases.layer_drop_by_one_draw,
    cases.late_quantile,
    cases.term_that_ramps_up_from_zero,
    cases.experts_with_a_capacity,
    cases.count_read_into_python,
    cases.hook_after_accumulation,
]
OTHERS = [
    cases.numpy_array_on_the_module,
    cases.second_loader_in_the_loss,
    cases.cache_keyed_by_version,
    cases.batch_norm_switched_inside_the_loss,
    cases.setting_changed_between_two_passes,
    cases.late_auxiliary_losses,
    cases.late_average_in_a_large_buffer,
    cases.late_detached_weight,
    cases.pair_of_inputs,
    cases.late_partial_hook,
    cases.optimizer_hook_that_reads_gradients,
    cases.own_zero_grad,
    cases.replaced_parameter,
    cases.parameter_listed_twice,
]
MOSTLY_WEIGHTS = [cases.optimizer_that_factors_large_matrices, cases.optimizer_that_normalises_kernels]
EVERY_CASE = UNSPLITTABLE + OTHERS + MOSTLY_WEIGHTS
plain = functools.cache(train)


def name(value):
    return getattr(value, "__name__", None)


def assert_same(case, run):
    assert run.refusal is None and len(run.states) == STEPS
    assert run.error(plain(case)) < TOLERANCE


@pytest.mark.parametrize("case", EVERY_CASE, ids=name)
def test_room_to_spare_is_never_refused(case):
    assert_same(case, train(case, AMPLE))


@pytest.mark.parametrize("case", UNSPLITTABLE + OTHERS, ids=name)
def test_exact_in_three_fifths_of_the_peak(case):
    assert_same(case, train(case, int(0.6 * plain(case).peak)))


@pytest.mark.parametrize("case", UNSPLITTABLE + OTHERS, ids=name)
def test_exact_in_an_attached_loop(case):
    assert_same(case, train(case, AMPLE, attached=True, plan=RECOMPUTE))


@pytest.mark.parametrize("case", UNSPLITTABLE, ids=name)
def test_no_wrong_update_in_a_fifth_of_the_peak(case):
    assert train(case, plain(case).peak // 5).error(plain(case)) < TOLERANCE


@pytest.mark.parametrize(
    ("case", "plan"),
    [
        (cases.batch_norm_switched_inside_the_loss, SPLIT),
        (cases.late_detached_weight, RECOMPUTE | SLICES | {"update_in_backward": {}}),
    ],
    ids=name,
)
def test_a_given_plan_is_left_when_it_stops_being_exact(case, plan):
    assert_same(case, train(case, AMPLE, plan=plan))


@pytest.mark.parametrize(
    ("case", "plan", "reason"),
    [
        (cases.pair_of_inputs, SPLIT, "pairs each row of the batch"),
        (cases.parameter_listed_twice, SLICES, "lists a parameter twice"),
        *((case, SLICES, "not known to be element-wise") for case in MOSTLY_WEIGHTS),
    ],
    ids=name,
)
def test_a_given_plan_that_is_not_exact_is_refused(case, plan, reason):
    run = train(case, AMPLE, plan=plan)
    assert not run.states and reason in str(run.refusal)


@pytest.mark.parametrize("case", MOSTLY_WEIGHTS, ids=name)
def test_an_unknown_optimizer_is_not_sliced_to_fit(case):
    assert train(case, int(0.8 * plain(case).peak)).error(plain(case)) < TOLERANCE
