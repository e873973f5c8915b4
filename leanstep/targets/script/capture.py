"""Rebuild a script's step as a workload: a model, an optimizer, a batch, and a loss_fn in its own words."""

import ast
import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from leanstep.runtime.workload import Workload
from leanstep.targets.script.inputs import Inputs, Scope
from leanstep.targets.script.observer import LoopProfile
from leanstep.targets.script.slicing import Forward, UnsupportedError, exposed_names, siblings
from leanstep.targets.syntax import LOOPS, bound_names, last_name, read_names


@dataclass
class Captured:
    loop_profile: LoopProfile
    forward: Forward
    inputs: Inputs
    optimizer: torch.optim.Optimizer
    models: dict[str, nn.Module]  # by the step's own expression for each
    statements: list[ast.stmt]
    loss: ast.expr
    outputs: list[str]  # what the script reads afterwards, besides its loss
    loss_name: str  # empty if the script does not read it again
    loss_suffix: str = ""  # turns the trainer's loss into the script's, such as " / 40"
    pieces: int = 1  # the script's own micro-batches in each update
    rows: int | None = None  # in each, if there are several
    joins: bool = False
    notes: list[str] = field(default_factory=list)

    def define(self, name: str, extra: list[str], renamed: Mapping[str, str]) -> str:
        """The source of loss_fn. `extra` are further names that travel in the batch."""
        local = {text: text.rpartition(".")[2] for text in self.models}
        items = [*self.inputs.batch, *extra]
        result = self.loss
        if self.outputs:
            result = ast.Tuple([result, ast.parse(pack(self.outputs), mode="eval").body], ast.Load())
        body = [_Rename({**renamed, **local}).visit(copy.deepcopy(s)) for s in self.statements]
        result = _Rename({**renamed, **local}).visit(copy.deepcopy(result))
        if body and _assigns(body[-1]) == ast.unparse(result):
            result = body.pop().value
        elif body and ast.unparse(result) in (parts := _unpacked(body[-1])):
            index = ast.Constant(parts.index(ast.unparse(result)))
            result = ast.Subscript(body.pop().value, index, ast.Load())
        taken = {*items, *exposed_names([*body, ast.Expr(result)]), *local.values()}
        model = next(iter(local.values())) if len(local) == 1 else unused("model", taken)
        batch = items[0] if len(items) == 1 else unused("batch", taken)
        lines = [f"{', '.join(local.values())} = {model}"] if len(local) > 1 else []
        lines += [f"{', '.join(items)} = {batch}"] if len(items) > 1 else []
        lines += [line for statement in body for line in ast.unparse(statement).splitlines()]
        returned = ast.unparse(result)
        lines.append(f"return {returned[1:-1] if self.outputs else returned}")
        return "\n    ".join([f"def {name}({model}, {batch}):", *lines])

    def join_expression(self, pieces: str) -> str:
        batch = self.piece()
        if isinstance(batch, Tensor):
            return f"torch.cat({pieces})"
        if isinstance(batch, Mapping) and all(isinstance(part, Tensor) for part in batch.values()):
            return f"{{k: torch.cat([p[k] for p in {pieces}]) for k in {pieces}[0]}}"
        if type(batch) in (tuple, list) and all(isinstance(part, Tensor) for part in batch):
            return f"[torch.cat(p) for p in zip(*{pieces})]"
        raise UnsupportedError("it accumulates gradients over batches that torch.cat cannot join")

    def piece(self) -> Any:
        values = tuple(self.inputs.batch.values())
        return values[0] if len(values) == 1 else values

    def workload(self) -> Workload:
        namespace = dict(self.inputs.constants)
        name = unused("loss_fn", {*namespace})
        exec(compile(self.define(name, [], {}), "<loss_fn>", "exec"), namespace)
        batch = self.piece()
        if self.joins:
            batch = eval(self.join_expression("pieces"), {"torch": torch, "pieces": [batch] * self.pieces})
        models = list(self.models.values())
        return Workload(
            models[0] if len(models) == 1 else nn.ModuleList(models),
            self.optimizer,
            namespace[name],
            batch,
            self.loop_profile.max_grad_norm,
            on_gradients=(lambda model: None) if self.loop_profile.sites["gradients"] else None,
        )

    def take_divisor(self) -> str | None:
        """Remove the script's division by its number of micro-batches, and return the divisor."""
        name = last_name(self.loss)
        if divisor := self._divisor(self.loss):
            self.loss = self.loss.left  # type: ignore[attr-defined]
            return divisor
        last: Any = self.statements[-1] if self.statements else None
        if isinstance(last, ast.AugAssign) and last_name(last.target) == name:
            last = ast.Assign([last.target], ast.BinOp(self.loss, last.op, last.value), lineno=0)
        if not name or _assigns(last) != name or not (divisor := self._divisor(last.value)):
            return None
        rest = ast.Assign(last.targets, last.value.left, lineno=0)
        self.statements[-1:] = [] if ast.unparse(rest.value) == name else [rest]
        self.loss_suffix = f" / {divisor}"
        return divisor

    def _divisor(self, node: ast.expr) -> str | None:
        if not isinstance(node, ast.BinOp) or not isinstance(node.op, ast.Div):
            return None
        if not isinstance(node.right, ast.Name | ast.Attribute | ast.Constant | ast.Subscript):
            return None
        text = ast.unparse(node.right)
        if not set(read_names(node.right)) <= self.inputs.constants.keys():
            return None
        value = eval(text, dict(self.inputs.constants))
        return text if isinstance(value, int | float) and value == self.pieces else None


def capture(loop_profile: LoopProfile) -> Captured:
    _check_loop(loop_profile)
    forward, inputs = loop_profile.forward, loop_profile.inputs
    if forward is None or inputs is None:
        raise UnsupportedError("its second forward pass took another path than its first")
    if not inputs.batch:
        raise UnsupportedError(
            f"no variable holds its batch at {forward.site}; fetch the batch in a statement of its own"
        )
    bound = list(dict.fromkeys(name for statement in forward.statements for name in bound_names(statement)))
    for name in [name for name in inputs.constants if name in bound]:
        inputs.batch[name] = inputs.constants.pop(name)
    optimizer = next(iter(loop_profile.optimizers))
    *statements, loss = inputs.statements
    assert isinstance(loss, ast.Expr)
    later = _read_later(forward, loop_profile, inputs)
    loss_name = loss.value.id if isinstance(loss.value, ast.Name) else ""
    models = _find_models(inputs.scopes[0], inputs.statements, optimizer, loop_profile)
    is_wrapped = any(isinstance(model, nn.parallel.DistributedDataParallel) for model in models.values())
    notes = ["Remove the DistributedDataParallel wrapper: the trainer has its own."] * is_wrapped
    loss_name = loss_name if loss_name in later else ""
    for attribute in _attributes_set(statements):  # anything may read these later
        if attribute == ast.unparse(loss.value):
            loss_name = attribute
        else:
            notes.append(
                f"If the batch is split, {attribute} covers its last part only: return it as an output."
            )
    return Captured(
        loop_profile,
        forward,
        inputs,
        optimizer,
        models,
        statements,
        loss.value,
        outputs=[name for name in bound if name in later and name != loss_name],
        loss_name=loss_name,
        pieces=max(loop_profile.passes_per_update),
        notes=notes,
    )


def _attributes_set(statements: list[ast.stmt]) -> list[str]:
    nodes = (node for statement in statements for node in ast.walk(statement))
    stores = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return list(dict.fromkeys(map(ast.unparse, stores)))


def _check_loop(loop_profile: LoopProfile) -> None:
    if len(loop_profile.optimizers) > 1:
        raise UnsupportedError(
            f"it steps {len(loop_profile.optimizers)} optimizers, and LeanTrainer steps one"
        )
    if loop_profile.obstacle:
        raise UnsupportedError(loop_profile.obstacle)
    if len(places := {str(stack[0]) for stack in loop_profile.sites["backward"]}) > 1:
        raise UnsupportedError(
            f"it calls backward() in {len(places)} places ({', '.join(sorted(places))}); "
            "add the losses and call it once"
        )


def _find_models(
    scope: Scope, statements: list[ast.stmt], optimizer: torch.optim.Optimizer, loop_profile: LoopProfile
) -> dict[str, nn.Module]:
    """The fewest named modules that hold the optimizer's parameters."""
    used = tuple(ast.unparse(n) for s in statements for n in ast.walk(s) if isinstance(n, ast.expr))
    left = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    named = {scope.name_of(m, used) or "": m for m in scope.objects.values() if isinstance(m, nn.Module)}
    models = {}

    def merit(name: str) -> tuple[int, bool, bool]:
        return (
            len(left.intersection(named[name].parameters())),
            name in used,
            named[name] in loop_profile.modules,
        )

    while named and merit(best := max(named, key=merit))[0]:
        models[best] = named[best]
        left.difference_update(named[best].parameters())
    if not models:
        raise UnsupportedError(f"its weights are in no nn.Module that has a name at {scope.site}")
    return {name: models[name] for name in named if name in models}


def _read_later(forward: Forward, loop_profile: LoopProfile, inputs: Inputs) -> set[str]:
    """Names that the rest of the script reads, in this round or at the top of the next."""
    moved = {*forward.statements, forward.site.path[-1]}
    later: set[str] = set()
    between = forward.following
    assigned: set[str] = set()
    later.update(exposed_names(between, assigned))
    for parent, _, after in siblings(forward.site):
        later.update(exposed_names([s for s in after if s not in moved], assigned))
        if isinstance(parent, LOOPS):
            again = assigned | set(bound_names(getattr(parent, "target", ast.Pass())))
            later.update(exposed_names(forward.earlier, again))
            later.update(name for name in inputs.batch if name not in again)
    return later


def _assigns(statement: Any) -> str | None:
    is_single = isinstance(statement, ast.Assign) and len(statement.targets) == 1
    return statement.targets[0].id if is_single and isinstance(statement.targets[0], ast.Name) else None


def _unpacked(statement: Any) -> list[str]:
    """The names in `logits, loss = model(x, y)`."""
    is_call = isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Call)
    targets = getattr(statement.targets[0], "elts", []) if is_call and len(statement.targets) == 1 else []
    return [target.id for target in targets] if all(isinstance(t, ast.Name) for t in targets) else []


class _Rename(ast.NodeTransformer):
    def __init__(self, replacements: Mapping[str, str]) -> None:
        self._replacements = replacements

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name | ast.Attribute) and (text := ast.unparse(node)) in self._replacements:
            return ast.parse(self._replacements[text], mode="eval").body
        return self.generic_visit(node)


def pack(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"({', '.join(names)})"


def unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name = f"lean_{name}"
    return name
