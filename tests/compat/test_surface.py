"""Nothing that a release made public has gone or changed. Additions are fine."""

import json

import pytest

from tests.compat import surface
from tests.compat.programs import RELEASES, lost, stored_plans


def stored(release):
    return json.loads((release / "surface.json").read_text())


def newly_required(old, new, path=""):
    """Added arguments that have no default, which break every existing call."""
    for key, value in new.items():
        if key in old and isinstance(value, dict):
            yield from newly_required(old[key], value, f"{path}/{key}")
        elif key not in old and isinstance(value, dict):
            is_argument = path.endswith("/arguments") and "default" not in value
            if is_argument or value.get("required") is True:
                yield f"{path}/{key}"


@pytest.mark.parametrize("part", surface.PARTS)
def test_nothing_public_has_gone(part, tmp_path):
    assert RELEASES
    now = surface.PARTS[part](tmp_path)
    for release in RELEASES:
        assert lost(stored(release)[part], now, release.name) == []
        assert list(newly_required(stored(release)[part], now, release.name)) == []


def test_strategies_keep_their_names_settings_and_defaults(release):
    assert lost(stored(release)["strategies"], surface.strategies(stored_plans(release))) == []


@pytest.mark.parametrize(
    ("later", "breaks"),
    [
        (lambda a, b=1, c=2, *, d=3, e=4: None, False),
        (lambda a, b=1, d=3: None, False),
        (lambda a, b=1: None, True),
        (lambda a, b=2, *, d=3: None, True),
        (lambda a, c=2, b=1, *, d=3: None, True),
        (lambda a, *, b=1, d=3: None, True),
        (lambda a, b=1, *, d=3, e: None, True),
    ],
    ids=["added", "loosened", "removed", "default", "order", "keyword_only", "required"],
)
def test_the_comparison_tells_a_break_from_an_addition(later, breaks):
    old, new = ({"arguments": surface.arguments(f)} for f in (lambda a, b=1, *, d=3: None, later))
    assert bool([*lost(old, new), *newly_required(old, new)]) == breaks
