"""The search, on cost tables small enough to try every plan."""

import math
import random
from itertools import product

import pytest

from leanstep.core.plans import Plan
from leanstep.planner.search import Choice, Score, Search

LEVELS = {"free": 1, "flag": 1, "split": 4, "redo": 5, "move": 3}
ROLES = {"free": "zero_cost", "flag": "boolean", "split": "outer", "redo": "graded", "move": "graded"}
CHOICES = {
    name: Choice(ROLES[name], [[{"level": n + 1} for n in range(count)]], lambda settings: settings["level"])
    for name, count in LEVELS.items()
}
PLANS = [
    Plan({name: {"level": level} for name, level in zip(LEVELS, levels, strict=True) if level})
    for levels in product(*(range(count + 1) for count in LEVELS.values()))
]


def table(seed, *, perverse):
    """The peak is the highest of three phases. If `perverse`, some settings raise it or fail."""
    pick = random.Random(seed)
    sizes = [pick.uniform(300, 1000) for _ in range(3)]
    cuts = [{name: pick.uniform(0, 0.7) * (pick.random() < 0.7) for name in LEVELS} for _ in sizes]
    costs = {name: pick.uniform(0.02, 0.6) * (name != "free") for name in LEVELS}
    clashes = [
        {name: pick.randint(1, LEVELS[name]) for name in pick.sample(sorted(LEVELS), 2)}
        for _ in range(3 * perverse)
    ]

    def figures(plan):
        levels = {name: settings["level"] for name, settings in plan.strategies.items()}
        shares = {name: level / LEVELS[name] for name, level in levels.items()}
        peak = max(
            size * math.prod(1 - cut[name] * share for name, share in shares.items())
            for size, cut in zip(sizes, cuts, strict=True)
        )
        hit = [all(levels.get(name) == level for name, level in clash.items()) for clash in clashes]
        if any(hit[:1]):
            return None
        return int(peak + 600 * any(hit)), 1 + sum(costs[name] * share for name, share in shares.items())

    return figures


def searched(figures, limit):
    """The search's score, and the best of all plans that fit."""

    def score(plan):
        found = figures(plan)
        return Score(fails=True) if found is None else Score(*found, fits=found[0] <= limit)

    best = min((s.cost for s in map(score, PLANS) if s.fits), default=None)
    return score(Search(CHOICES, Plan(), score, limit).run()), best


def smallest(figures):
    return min(found[0] for found in map(figures, PLANS) if found)


@pytest.mark.parametrize("perverse", [False, True])
def test_where_any_plan_fits_one_is_found(perverse):
    for seed in range(40):
        figures = table(seed, perverse=perverse)
        assert searched(figures, smallest(figures))[0].fits, seed


def test_where_none_fits_the_smallest_is_returned():
    for seed in range(20):
        figures = table(seed, perverse=True)
        found, best = searched(figures, smallest(figures) - 1)
        assert best is None and found.need <= 1.01 * smallest(figures), seed


def test_the_choice_is_close_to_the_fastest_of_all():
    ratios = []
    for seed in range(40):
        figures = table(seed, perverse=False)
        found, best = searched(figures, (smallest(figures) + figures(Plan())[0]) // 2)
        ratios.append(found.cost / best)
    assert sum(ratios) / len(ratios) < 1.01 and max(ratios) < 1.1


def test_a_plan_that_fits_as_it_is_gets_nothing_that_costs_time():
    figures = table(0, perverse=False)
    assert searched(figures, figures(Plan())[0])[0].cost == 1


def test_a_strategy_that_the_host_held_back_goes_further_once_a_later_one_frees_it():
    choices = {
        name: Choice("graded", [[{"level": n + 1} for n in range(count)]], lambda settings: settings["level"])
        for name, count in {"move": 64, "shrink": 64}.items()
    }

    def score(plan):
        move, shrink = (plan.strategies.get(name, {"level": 0})["level"] for name in choices)
        if move * (100 - shrink) > 40 * 100:
            return Score(host_is_short=True)
        need = 1000 - 10 * move - shrink
        return Score(need, 1 + move + shrink, need <= 330)

    assert score(Search(choices, Plan(), score, 330, lambda: True).run()).fits
