"""Every recipe runs at its small size. Most end by checking their own result."""

import runpy
import sys
from pathlib import Path

import pytest

RECIPES = sorted((Path(__file__).parents[2] / "recipes").glob("*.py"))


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_recipe(recipe, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(recipe), "--small"])
    runpy.run_path(str(recipe), run_name="__main__")
    assert "peak" in capsys.readouterr().out.lower()
