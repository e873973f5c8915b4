"""Find, in a script's source, the statements that compute its loss."""

import ast
import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from leanstep.core.trees import children, tensors_in
from leanstep.targets.syntax import (
    LOOPS,
    SCOPES,
    blocks_of,
    bound_names,
    enclosing,
    last_name,
    lines_of,
    read_names,
    root_name,
    walk_scope,
)
from leanstep.targets.user_code import frames_from, is_users, parse_file, short_path

_LARGEST_BATCH_CONTAINER = 4096
_MUTATING_METHODS = {"append", "extend", "insert", "update", "add"}
parsed = functools.cache(parse_file)  # nodes are compared by identity


class UnsupportedError(Exception):
    """LeanTrainer cannot run this loop. The message is the reason."""


@dataclass(frozen=True)
class Site:
    """Where a frame of the user's code stands."""

    code: CodeType
    line: int
    column: int | None

    @classmethod
    def of(cls, frame: FrameType) -> "Site":
        positions = itertools.islice(frame.f_code.co_positions(), max(frame.f_lasti, 0) // 2, None)
        line, _, column, _ = next(positions)
        return cls(frame.f_code, line or frame.f_lineno, column)

    @property
    def file(self) -> str:
        return self.code.co_filename

    @property
    def path(self) -> list[ast.stmt]:
        """The statements that hold it, outermost first, within its own function."""
        whole = enclosing(parsed(self.file), self.line, self.column)
        starts = [index + 1 for index, node in enumerate(whole[:-1]) if isinstance(node, SCOPES)]
        return whole[max(starts, default=0) :]

    @property
    def scope(self) -> Any:
        """Its function, or its module."""
        whole = enclosing(parsed(self.file), self.line, self.column)
        return [parsed(self.file), *whole][len(whole) - len(self.path)]

    def __str__(self) -> str:
        return f"{short_path(self.file)}:{self.line}"


def user_frames(frame: FrameType | None) -> list[FrameType]:
    """The user's own frames, innermost first."""
    return [frame for frame in frames_from(frame) if is_users(frame)]


def namespace_of(frame: FrameType) -> dict[str, Any]:
    own = frame.f_locals
    names = frame.f_globals | dict(own)
    if own is not frame.f_globals and type(own) is dict:
        # Before Python 3.13 this is a copy that stays on the frame, and would keep old tensors alive.
        for name in [name for name, value in own.items() if is_data(value)]:
            del own[name]
    return names


def is_data(value: Any) -> bool:
    """A tensor, a container of tensors, or an object such as a graph batch that moves like one."""
    if isinstance(value, torch.nn.Parameter | torch.nn.Module | type | ModuleType):
        return False
    if isinstance(value, torch.Tensor | PackedSequence):
        return True
    if isinstance(value, list | tuple | Mapping) and len(value) > _LARGEST_BATCH_CONTAINER:
        return False
    parts = children(value)
    if parts is None:
        return hasattr(type(value), "to") and bool(tensors_in(value))
    return any(is_data(part) for part in parts.values() if part is not value)


@dataclass
class Forward:
    site: Site  # of the statement that starts the backward pass
    statements: list[ast.stmt]  # those that the loss depends on, from the first that runs the model
    earlier: list[ast.stmt]  # those before them in the same round of the loop
    following: list[ast.stmt]  # those among and after them, up to the backward pass, that it does not need
    loss: ast.expr

    @property
    def start(self) -> ast.stmt:
        return self.statements[0] if self.statements else self.site.path[-1]


def find_forward(frames: list[FrameType], forward_sites: Iterable[Site]) -> Forward | None:
    """Called as backward begins. The step is in the innermost frame that also ran the forward pass."""
    for frame in frames:
        site, names = Site.of(frame), namespace_of(frame)
        lines = {forward.line for forward in forward_sites if forward.code is site.code}
        loss = _loss_expression(site.path[-1], names) if site.path and lines else None
        if loss is None:
            continue
        before = list(_flattened(_preceding(site), names))
        ran_model = [index for index, s in enumerate(before) if not lines.isdisjoint(lines_of(s))]
        needed = _needed(before[min(ran_model, default=len(before)) :], loss)
        while needed and lines.isdisjoint(lines_of(needed[0])):  # data preparation stays in the script
            needed.pop(0)
        if needed or not lines.isdisjoint(lines_of(site.path[-1])):
            first = before.index(needed[0]) if needed else len(before)
            return Forward(site, needed, before[:first], [s for s in before[first:] if s not in needed], loss)
    return None


def _loss_expression(statement: ast.stmt, names: Mapping[str, Any]) -> ast.expr | None:
    calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
    for call in calls:
        if isinstance(call.func, ast.Attribute) and call.func.attr == "backward":
            receiver = call.func.value
            if isinstance(receiver, ast.Call) and last_name(receiver.func) == "scale" and receiver.args:
                return receiver.args[0]
            if not call.args:
                return receiver
            if isinstance(receiver, ast.Name) and not isinstance(names.get(receiver.id), torch.Tensor):
                return call.args[0]  # accelerator.backward(loss)
    for argument in (argument for call in calls for argument in call.args):
        value = names.get(root_name(argument.left if isinstance(argument, ast.BinOp) else argument))
        if isinstance(value, torch.Tensor) and value.grad_fn is not None and value.numel() == 1:
            return argument
    return None


def siblings(site: Site) -> Iterator[tuple[Any, list[ast.stmt], list[ast.stmt]]]:
    """From the inside out: each enclosing statement, with what precedes and follows the site in it."""
    chain = [site.scope, *site.path]
    for parent, child in reversed(list(itertools.pairwise(chain))):
        block = next(block for block in blocks_of(parent) if child in block)
        yield parent, block[: block.index(child)], block[block.index(child) + 1 :]


def _preceding(site: Site) -> list[ast.stmt]:
    statements: list[ast.stmt] = []
    for parent, before, _ in siblings(site):
        statements[:0] = before
        if isinstance(parent, LOOPS):
            break
    return statements


def _flattened(statements: list[ast.stmt], names: Mapping[str, Any]) -> Iterator[ast.stmt]:
    """Without the autocast around them, which becomes the trainer's."""
    for statement in statements:
        contexts = [item.context_expr for item in statement.items] if isinstance(statement, ast.With) else []
        if isinstance(statement, ast.With) and all(_is_autocast(context, names) for context in contexts):
            yield from _flattened(statement.body, names)
        else:
            yield statement


def _is_autocast(context: ast.expr, names: Mapping[str, Any]) -> bool:
    if isinstance(context, ast.Name):
        return isinstance(names.get(context.id), torch.autocast | contextlib.nullcontext)
    return "autocast" in ast.unparse(context) and "enabled=False" not in ast.unparse(context)


def _needed(statements: list[ast.stmt], loss: ast.expr) -> list[ast.stmt]:
    kept: list[ast.stmt] = []
    for statement in reversed(statements):
        rest = [*kept, ast.Expr(loss)]
        attributes = {ast.unparse(n) for s in rest for n in ast.walk(s) if isinstance(n, ast.Attribute)}
        if not _changed_by(statement).isdisjoint({*exposed_names(rest), *attributes}):
            kept.insert(0, statement)
    return kept


def _changed_by(statement: ast.stmt) -> set[str]:
    """Names, and attributes such as `self.hidden`."""
    changed: set[ast.expr] = set()
    for node in walk_scope(statement):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            changed.add(node)
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            changed.add(node.value)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            method = node.value.func
            is_mutating = last_name(method) in _MUTATING_METHODS or last_name(method).endswith("_")
            if is_mutating and isinstance(method, ast.Attribute):
                changed.add(method.value)
    return {*bound_names(statement), *map(ast.unparse, changed)}


def exposed_names(statements: Iterable[ast.stmt], assigned: set[str] | None = None) -> list[str]:
    """The names that these statements may read before they assign them. Adds to `assigned`."""
    assigned = set() if assigned is None else assigned
    exposed: list[str] = []
    for statement in statements:
        blocks = [] if isinstance(statement, SCOPES) else blocks_of(statement)
        heads = [n for n in ast.iter_child_nodes(statement) if isinstance(n, ast.expr | ast.withitem)]
        for node in heads if blocks else [statement]:
            exposed += [name for name in read_names(node) if name not in assigned]
            assigned.update(bound_names(node))
        if isinstance(statement, ast.If):
            taken, other = set(assigned), set(assigned)
            exposed += exposed_names(statement.body, taken) + exposed_names(statement.orelse, other)
            assigned |= taken & other
        else:
            exposed += [name for block in blocks for name in exposed_names(block, assigned)]
    return list(dict.fromkeys(exposed))
