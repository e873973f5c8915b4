"""The manual's Python blocks run, in order, each page in a namespace of its own.

A block that cannot run here (it needs several GPUs, say) is fenced as ```py and is only compiled.
"""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

import leanstep
from leanstep.strategies.registry import STRATEGIES
from tests import models
from tests.plain import lean, plain, row, sgd

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    text = page.read_text(encoding="utf-8")
    for match in re.finditer(rf"^```{language}\n(.*?)^```", text, flags=re.S | re.M):
        padding = "\n" * text.count("\n", 0, match.start(1))  # so that errors name the page's own line
        yield compile(padding + match[1], str(page), "exec")


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = ModuleType("manual")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    list(blocks(page, "py"))
    for code in blocks(page, "python"):
        exec(code, vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.S | re.M)
    targets = re.findall(r"\]\((?!\w+:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_example_strategy_needs_only_a_line_in_the_registry(monkeypatch):
    module = ModuleType("example")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(next(blocks(ROOT / "docs" / "architecture.md", "python")), vars(module))
    monkeypatch.setitem(STRATEGIES, module.SaveOnHost.name, module.SaveOnHost)

    case = models.classifier()
    assert plain(case).error(lean(case, plan={"save_on_host": {}})) == 0
    model, make_batch, loss_fn = case()
    report = leanstep.plan(model, sgd(model), loss_fn, make_batch(0), gpu="t4")
    assert row(report, "save_on_host").after_bytes
