"""The package's parts import one way, and keep to their own business."""

import ast
from functools import cache
from pathlib import Path

import pytest

from leanstep.strategies.registry import STRATEGIES

PACKAGE = Path(__file__).parents[2] / "leanstep"
# Each part may import only those before it.
LAYERS = [
    "core",
    "units",
    "_torch",
    "backends",
    "runtime",
    "tracing",
    "analysis",
    "distributed",
    "strategies",
    "planner",
    "reporting",
    "control",
    "fit",
    "api",
    "trainer",
    "attachment",
    "watcher",
    "integrations",
    "targets",
    "cli",
    "__main__",
]
FILES = [path for path in sorted(PACKAGE.rglob("*.py")) if path != PACKAGE / "__init__.py"]


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


@cache
def nodes(path):
    return list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))


def imports(path):
    """Every name imported from the package, with its part: lazy imports and those for type checking too."""
    for node in nodes(path):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            found = [(f"{node.module}.{alias.name}", alias.asname or alias.name) for alias in node.names]
        else:
            found = [(alias.name, alias.name) for alias in node.names] if isinstance(node, ast.Import) else []
        for module, name in found:
            if module.startswith("leanstep.") and module != "leanstep.__version__":
                yield module.split(".")[1], name


def test_imports_point_one_way():
    rank = {name: index for index, name in enumerate(LAYERS)}
    upward = [
        f"{path.relative_to(PACKAGE)} imports {part}"
        for path in FILES
        for part, _ in imports(path)
        if rank.get(part, len(LAYERS)) > rank[part_of(path)]
    ]
    assert upward == []


def test_few_modules_lie_loose():
    assert len(list(PACKAGE.glob("*.py"))) <= 8


def test_only_strategies_know_strategies_by_name():
    # Two are also the names of options, and the report's format has one row that is told by its name.
    names = STRATEGIES.keys() - {"mixed_precision", "compile"}
    classes = {kind.__name__ for kind in STRATEGIES.values()}
    found = set()
    for path in (path for path in FILES if part_of(path) != "strategies"):
        texts = {node.value for node in nodes(path) if isinstance(node, ast.Constant)}
        imported = {name for part, name in imports(path) if part == "strategies"}
        found |= {(path.name, name) for name in (texts & names) | (imported & classes)}
    assert found == {("figures.py", "expandable_segments"), ("allocators.py", "expandable_segments")}


@pytest.mark.parametrize(
    "path", [p for p in FILES if part_of(p) == "distributed"], ids=lambda path: path.stem
)
def test_distributed_subclasses_nothing_of_the_core(path):
    outside = {name for part, name in imports(path) if part != "distributed"}
    bases = {
        ast.unparse(base) for node in nodes(path) if isinstance(node, ast.ClassDef) for base in node.bases
    }
    assert not bases & outside
