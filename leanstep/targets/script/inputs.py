"""What the loss statements read, taken from the running script just as they begin."""

import ast
import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import nn

from leanstep.core.trees import map_tensors, tensors_in
from leanstep.targets.script.slicing import Forward, Site, exposed_names, is_data, namespace_of
from leanstep.targets.syntax import LOOPS, bound_names, last_name, read_names


@dataclass
class Scope:
    """One of the user's frames. It holds no tensors, so watching costs no memory."""

    site: Site
    identities: dict[str, int]
    objects: dict[str, Any]  # modules and optimizers, by the expression that reaches them

    @classmethod
    def of(cls, frame: FrameType) -> "Scope":
        names = namespace_of(frame)
        reachable = dict(names)
        for name, value in names.items():
            if not isinstance(value, ModuleType | type | torch.Tensor) and not _is_torch_helper(value):
                attributes = getattr(value, "__dict__", {})
                reachable |= {f"{name}.{key}": item for key, item in attributes.items()}
        kinds = (nn.Module, torch.optim.Optimizer)
        objects = {name: value for name, value in reachable.items() if isinstance(value, kinds)}
        return cls(Site.of(frame), {name: id(value) for name, value in names.items()}, objects)

    def name_of(self, wanted: Any, preferred: tuple[str, ...] = ()) -> str | None:
        names = [name for name, value in self.objects.items() if value is wanted]
        names += [name for name, identity in self.identities.items() if identity == id(wanted)]
        return min(names, key=lambda name: (name not in preferred, "." in name), default=None)


def _is_torch_helper(value: Any) -> bool:
    return type(value).__module__.startswith("torch.")


@dataclass
class Inputs:
    statements: list[ast.stmt]  # for loss_fn, ending with the loss as an expression
    scopes: list[Scope]  # innermost first
    batch: dict[str, Any] = field(default_factory=dict)  # by name inside loss_fn
    sources: dict[str, str] = field(default_factory=dict)  # for names that the script does not have
    constants: dict[str, Any] = field(default_factory=dict)

    @property
    def shapes(self) -> list[torch.Size]:
        return [tensor.shape for tensor in tensors_in(list(self.batch.values()))]


def take_inputs(forward: Forward, frames: list[FrameType], clone: Callable[[Any], Any]) -> Inputs:
    """Sort what the loss reads into batch and constants. `clone` copies a tensor outside the recording."""
    names, site = namespace_of(frames[0]), forward.site
    varying = _varying_names(site)
    inputs = Inputs([*forward.statements, ast.Expr(forward.loss)], [Scope.of(frame) for frame in frames])
    _take_in_sizes(inputs, forward.earlier, names)
    slices = _Slices(inputs, names, varying)
    inputs.statements = [slices.visit(copy.deepcopy(statement)) for statement in inputs.statements]
    stale = {name for statement in forward.statements for name in bound_names(statement)}
    stale -= _names_bound_elsewhere(forward)
    read = {name: names[name] for name in exposed_names(inputs.statements) if name in names.keys() - stale}
    data = [name for name, value in read.items() if is_data(value)]
    fresh = [name for name in data if name in varying or name in inputs.sources] or data
    rows = {len(tensor) for name in fresh for tensor in tensors_in(read[name]) if tensor.dim()}
    for name, value in read.items():
        if name in fresh or (name in data and _has_rows(value, rows)):
            inputs.batch[name] = map_tensors(clone, value)
        else:
            inputs.constants[name] = value
    return inputs


def _has_rows(value: Any, rows: set[int]) -> bool:
    """Whether a constant has one entry a sample, as fixed labels do and class weights or a mask do not."""
    if not isinstance(value, torch.Tensor) or not value.dim() or len(value) not in rows:
        return False
    is_square = value.dim() == 2 and len(set(value.shape)) == 1
    return not is_square and not value.requires_grad and (value.dim() > 1 or not value.is_floating_point())


def _arguments(site: Site) -> set[str]:
    arguments = getattr(site.scope, "args", None)
    return {node.arg for node in ast.walk(arguments) if isinstance(node, ast.arg)} if arguments else set()


def _varying_names(site: Site) -> set[str]:
    loops = [statement for statement in site.path if isinstance(statement, LOOPS)]
    if loops:
        return set(bound_names(loops[0]))
    return _arguments(site) | {name for statement in site.scope.body for name in bound_names(statement)}


def _names_bound_elsewhere(forward: Forward) -> set[str]:
    """Names bound outside the loss statements. Any other holds only a value from the previous round."""
    own = {node for statement in forward.statements for node in ast.walk(statement)}
    stores = (node for node in ast.walk(forward.site.scope) if isinstance(node, ast.Name) and node not in own)
    return _arguments(forward.site) | {node.id for node in stores if isinstance(node.ctx, ast.Store)}


def _take_in_sizes(inputs: Inputs, earlier: list[ast.stmt], names: dict[str, Any]) -> None:
    """Repeat `rows = x.size(0)` and `loss = 0` inside loss_fn, where x may be a micro-batch of the batch."""
    rebound: set[str] = set()
    for statement in reversed(earlier):
        bound, read = set(bound_names(statement)), set(read_names(statement))
        wanted = bound & set(exposed_names(inputs.statements))
        if isinstance(statement, ast.Assign) and wanted and read.isdisjoint(rebound | bound):
            changed_later = bound & {name for s in inputs.statements for name in bound_names(s)}
            is_plain = not any(is_data(names.get(name)) for name in bound)
            if is_plain and (any(is_data(names.get(name)) for name in read) or (changed_later and not read)):
                inputs.statements.insert(0, statement)
                continue
        if not _only_moves(statement):
            rebound |= bound


def _only_moves(statement: ast.stmt) -> bool:
    calls = {last_name(node.func) for node in ast.walk(statement) if isinstance(node, ast.Call)}
    return bool(calls) and calls <= {"to", "cuda", "float", "long", "contiguous"}


class _Slices(ast.NodeTransformer):
    """Makes the slice the batch in `model(X[i : i + 64])`, and not all of X."""

    def __init__(self, inputs: Inputs, names: dict[str, Any], varying: set[str]) -> None:
        self._sources, self._names, self._varying = inputs.sources, names, varying
        self._bound = {name for statement in inputs.statements for name in bound_names(statement)}

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        sources, names = self._sources, self._names
        whole, index = node.value.id if isinstance(node.value, ast.Name) else "", set(read_names(node.slice))
        is_fixed = whole not in self._varying and is_data(names.get(whole))
        if not (is_fixed and index & self._varying and index.isdisjoint(self._bound)):
            return self.generic_visit(node)
        source, name = ast.unparse(node), f"{whole}_rows"
        while sources.get(name, source) != source or name in names.keys() - sources.keys():
            name += "_"
        sources[name], names[name] = source, eval(source, dict(names))
        return ast.Name(name, ast.Load())
