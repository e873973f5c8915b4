"""Two ranks reach the weights that one plain process reaches on the joined batch."""

import pytest

from tests.distributed.cases import LAYOUTS, LEAN, assert_same, plain, train


@pytest.mark.parametrize("extra", [{}, LEAN], ids=["whole", "accumulated_and_checkpointed"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_rank_without_labels(two, layout, extra):
    results = two.run(train, "ignored_labels", LAYOUTS[layout] | extra)
    assert results[0]["used"] == set(LAYOUTS[layout] | extra)
    assert_same(results, plain("ignored_labels"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_another_method_than_forward_with_unequal_tokens_and_clipping(two, layout):
    results = two.run(train, "tagger", LAYOUTS[layout] | {"sliced_loss": {}}, 0.05)
    assert_same(results, plain("tagger", clip=0.05))


@pytest.mark.parametrize("case", ["one_row_each", "summed_loss", "class_weights"])
def test_other_denominators(two, case):
    assert_same(two.run(train, case, None), plain(case))
