"""Questions about Python source: which names a statement reads and binds, and what encloses a line."""

import ast
from collections.abc import Iterator

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def last_name(node: ast.AST) -> str:
    """`c` for `a.b.c` or `c`."""
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def root_name(node: ast.AST) -> str:
    """`a` for `a.b[0].c()`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, in source order, without the bodies of functions and classes."""
    yield node
    if not isinstance(node, SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from walk_scope(child)


def bound_names(node: ast.AST) -> list[str]:
    if isinstance(node, SCOPES):
        return [node.name]
    if isinstance(node, ast.alias):
        return [node.asname or node.name.partition(".")[0]]
    if isinstance(node, ast.Name):
        return [node.id] if isinstance(node.ctx, ast.Store) else []
    if isinstance(node, (*_COMPREHENSIONS, ast.Lambda)):
        return []
    return [name for child in ast.iter_child_nodes(node) for name in bound_names(child)]


def read_names(node: ast.AST) -> list[str]:
    """In source order, without repeats, and without a comprehension's or a lambda's own variables."""
    if isinstance(node, ast.Name):
        return [node.id] if isinstance(node.ctx, ast.Load) else []
    names = [name for child in ast.iter_child_nodes(node) for name in read_names(child)]
    own: list[str] = []
    if isinstance(node, ast.AugAssign):
        names = bound_names(node.target) + names
    elif isinstance(node, _COMPREHENSIONS):
        own = [name for generator in node.generators for name in bound_names(generator.target)]
    elif isinstance(node, ast.Lambda | ast.FunctionDef):
        own = [argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)]
        if isinstance(node, ast.FunctionDef):
            own += [name for statement in node.body for name in bound_names(statement)]
    return [name for name in dict.fromkeys(names) if name not in own]
