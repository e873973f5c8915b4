"""Import the user's file, with its neighbours and its relative imports."""

import ast
import importlib
import importlib.util
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from leanstep.targets.syntax import bound_names, read_names, root_name, walk_scope
from leanstep.targets.user_code import parse_file


def import_name(name: str) -> ModuleType:
    sys.argv = [name]
    _search_first(Path.cwd())
    return importlib.import_module(name)


def import_file(path: Path, only: list[str] | None = None, arguments: tuple[str, ...] = ()) -> ModuleType:
    """Import a file. With `only`, run just the statements that those names need: the rest may train."""
    path = path.resolve()
    tree = parse_file(path)
    if only is not None:
        tree.body = _needed_for(tree.body, set(only))
    sys.argv = [str(path), *arguments]
    package = _package_of(path, tree)
    name = f"{package}.{path.stem}" if package else path.stem
    if path.stem == "__init__" and package:
        return importlib.import_module(package)
    if package:
        importlib.import_module(package)
    taken = sys.modules.get(name)
    if taken is not None and getattr(taken, "__file__", None) != str(path):
        name += "_target"  # a file named random.py must not replace the real one
    spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(tree, str(path), "exec"), vars(module))
    return module


def _package_of(path: Path, tree: ast.Module) -> str:
    """Put the right folders on the search path, and name the package that the file is in."""
    depth = max((node.level for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)), default=0)
    if depth:
        while depth + 1 < len(path.parents) and (path.parents[depth] / "__init__.py").exists():
            depth += 1
    depth = min(depth, len(path.parents) - 1)
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    for folder in (Path.cwd(), root, path.parents[depth]):
        _search_first(folder)
    return ".".join(path.parent.relative_to(path.parents[depth]).parts)


def _search_first(folder: Path) -> None:
    if str(folder) in sys.path:
        sys.path.remove(str(folder))
    sys.path.insert(0, str(folder))


def _needed_for(statements: list[ast.stmt], needed: set[str]) -> list[ast.stmt]:
    def is_needed(statement: ast.stmt) -> bool:
        if isinstance(statement, ast.ImportFrom) and statement.module == "__future__":
            return True
        if isinstance(statement, ast.Expr):  # argument defaults often size the model
            return root_name(statement.value) in needed and "add_argument" in ast.unparse(statement)
        if any(isinstance(node, ast.For | ast.While) for node in walk_scope(statement)):
            return False
        is_main_guard = isinstance(statement, ast.If) and "__name__" in read_names(statement.test)
        return not is_main_guard and bool((needed | {"*"}) & set(bound_names(statement)))

    while True:  # a class may use what is defined below it
        kept = [statement for statement in statements if is_needed(statement)]
        reads = {name for statement in kept for name in read_names(statement)}
        if reads <= needed:
            return kept
        needed = needed | reads
