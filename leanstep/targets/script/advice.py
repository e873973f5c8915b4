"""The change that moves a script to LeanTrainer, as a diff of the script itself."""

import ast
import contextlib
from dataclasses import dataclass

from leanstep.targets.loaded import format_call, loop_advice
from leanstep.targets.script.capture import Captured, pack, unused
from leanstep.targets.script.edits import Edits
from leanstep.targets.script.inputs import Scope
from leanstep.targets.script.slicing import Site, parsed, siblings
from leanstep.targets.syntax import LOOPS, bound_names, read_names, walk_scope

_USES_GRADIENTS = "{} uses the gradients: do that in LeanTrainer(on_gradients=...)."
_PLAIN = (int, float, str, bool, type(None))


@dataclass
class _Home:
    """Where the trainer is made: just before a loop, in the step's own function or in a caller."""

    scope: Scope
    loop: ast.stmt
    model: str
    optimizer: str
    renamed: dict[str, str]  # the step's names, as they are known there
    extra: list[str]  # the step's names that are not known there, and so travel in the batch


def advise(step: Captured, options: list[str]) -> str:
    loop_profile = step.loop_profile
    home = None if loop_profile.uses_accelerate else _find_home(step)
    if loop_profile.max_grad_norm is not None:
        options = [*options, f"max_grad_norm={_clip_limit(step, home)}"]
    if home is not None:
        with contextlib.suppress(SyntaxError, _NoDiffError):
            return _Move(step, home).diff(options)
    size = f", {step.pieces} micro-batches joined" if step.joins else ""
    notes = [
        f"For the step at {step.forward.site}. A batch is {pack(list(step.inputs.batch))}{size}.",
        *step.notes,
    ]
    if len(step.models) > 1:
        notes.append(f"The model is torch.nn.ModuleList([{', '.join(step.models)}]).")
    for site in dict.fromkeys(str(stack[0]) for stack in loop_profile.sites["gradients"]):
        notes.append(_USES_GRADIENTS.format(site))
    if loop_profile.uses_accelerate:
        notes.append("Leave out prepare(), and the Accelerator's precision and accumulation settings.")
        options = [*options, "accelerator=accelerator"]
    comments = "".join(f"# {note}\n" for note in notes)
    return loop_advice(["loss_fn"], comments + step.define("loss_fn", [], {}))(options)


def _clip_limit(step: Captured, home: _Home | None) -> str:
    """The script's own setting, if the trainer is sure to see it; else its value in this run."""
    site = step.loop_profile.sites["clip"][0][0]
    calls = (node for node in ast.walk(site.path[-1]) if isinstance(node, ast.Call))
    call = next((call for call in calls if "clip_grad_norm" in ast.unparse(call.func)), None)
    given = [*call.args[1:2], *(k.value for k in call.keywords if k.arg == "max_norm")] if call else []
    if given and home and site.code is step.forward.site.code:
        here, there = step.inputs.scopes[0].identities, home.scope.identities
        in_loop = set(bound_names(home.loop))
        if all(here.get(n, 0) == there.get(n) and n not in in_loop for n in read_names(given[0])):
            return ast.unparse(given[0])
    return repr(step.loop_profile.max_grad_norm)


def _find_home(step: Captured) -> _Home | None:
    own = step.inputs.scopes[0]
    for scope in reversed(step.inputs.scopes):
        loop = next((statement for statement in scope.site.path if isinstance(statement, LOOPS)), None)
        models = [scope.name_of(model, (name,)) for name, model in step.models.items()]
        optimizer = scope.name_of(step.optimizer, ("optimizer",))
        if scope.site.file != own.site.file or loop is None or optimizer is None or None in models:
            continue
        if {*models, optimizer} & set(bound_names(loop)):  # a new model for each fold, say
            inner = [s for s in scope.site.path if isinstance(s, LOOPS)]
            loop = next((s for s in inner if not {*models, optimizer} & set(bound_names(s))), None)
            if loop is None:
                continue
        renamed, extra = _translate(step, scope)
        if not (extra and step.joins):
            model = models[0] if len(models) == 1 else f"torch.nn.ModuleList([{', '.join(map(str, models))}])"
            return _Home(scope, loop, str(model), optimizer, renamed, extra)
    return None


def _translate(step: Captured, scope: Scope) -> tuple[dict[str, str], list[str]]:
    own = step.inputs.scopes[0]
    assigned = {name for statement in own.site.scope.body for name in bound_names(statement)}
    is_function = not isinstance(own.site.scope, ast.Module)
    used = read_names(ast.parse(step.define("_", [], {})).body[0])
    renamed, extra = {}, []
    for name, value in step.inputs.constants.items() if scope is not own else ():
        is_plain = isinstance(value, _PLAIN)
        known = scope.name_of(value, (name,))
        if name not in used:
            continue
        if (is_function and name in assigned and is_plain) or known is None or (is_plain and known != name):
            extra.append(name)
        elif known != name:
            renamed[name] = known
    return renamed, extra


class _Move:
    def __init__(self, step: Captured, home: _Home) -> None:
        self.step, self.home, self.edits = step, home, Edits()
        self.file = step.forward.site.file
        self.tree = parsed(self.file)
        taken = {node.id for node in ast.walk(self.tree) if isinstance(node, ast.Name)}
        taken |= {name for statement in self.tree.body for name in bound_names(statement)}
        taken |= {node.arg for node in ast.walk(self.tree) if isinstance(node, ast.arg)}
        names = ("trainer", "loss_fn", "result", "pieces", "on_gradients")
        self.trainer, self.loss_fn, self.result, self.pieces, self.hook = (unused(n, taken) for n in names)
        self.notes = list(step.notes)
        self.shared = [self.trainer]
        self.set_up: list[str] = []
        self.norms: list[str] = []
        self.after_step: list[str] = []

    def diff(self, options: list[str]) -> str:
        step, home, edits = self.step, self.home, self.edits
        options = options + self._move_gradient_code()
        self._remove_plumbing()
        self._note_what_changes()
        for statement in step.forward.statements:
            edits.remove(self.file, statement)
        sources = step.inputs.sources
        batch = pack([sources.get(name, name) for name in (*step.inputs.batch, *home.extra)])
        if step.joins:
            self._collect_and_step(batch)
        else:
            edits.replace(self.file, step.forward.start, self._step_lines(batch))
        call = format_call(
            f"{self.trainer} = LeanTrainer",
            [home.model, home.optimizer, self.loss_fn, *options],
            width=100 - home.loop.col_offset,
        )
        lines = [step.define(self.loss_fn, home.extra, home.renamed), call]
        if home.scope is not step.inputs.scopes[0] and not isinstance(home.scope.site.scope, ast.Module):
            lines.insert(0, f"global {', '.join(self.shared)}")
        edits.insert(self.file, home.loop, "\n".join(self.set_up + lines))
        if self._is_made_again():
            edits.insert(self.file, home.loop, f"{self.trainer}.close()", after=True)
        self._add_imports()
        return edits.diff()

    def _is_made_again(self) -> bool:
        scopes = self.step.inputs.scopes
        outside = [s for scope in scopes[scopes.index(self.home.scope) + 1 :] for s in scope.site.path]
        outside += self.home.scope.site.path[: self.home.scope.site.path.index(self.home.loop)]
        return any(isinstance(statement, LOOPS) for statement in outside)

    def _add_imports(self) -> None:
        lines = ["from leanstep import LeanTrainer"]
        if "torch" not in self.home.scope.identities and (self.step.joins or len(self.step.models) > 1):
            lines.insert(0, "import torch")
        early = [s for s in self.tree.body if s.lineno < self.home.loop.lineno]
        imports = [s for s in early if isinstance(s, ast.Import | ast.ImportFrom)]
        beside = imports[-1] if imports else self.tree.body[0]
        self.edits.insert(self.file, beside, "\n".join(lines), after=bool(imports))

    def _step_lines(self, batch: str) -> str:
        step = self.step
        wanted = {step.loss_name: f"loss{step.loss_suffix}"} if step.loss_name else {}
        wanted |= {pack(step.outputs): "outputs"} if step.outputs else {}
        wanted |= dict.fromkeys(self.norms, "grad_norm")
        call = f"{self.trainer}.step({batch})"
        if len(wanted) > 1:
            values = ", ".join(f"{self.result}.{field}" for field in wanted.values())
            lines = [f"{self.result} = {call}", f"{', '.join(wanted)} = {values}"]
        else:
            lines = [f"{name} = {call}.{field}" for name, field in wanted.items()] or [call]
        return "\n".join([*(f"# {note}" for note in dict.fromkeys(self.notes)), *lines, *self.after_step])

    def _collect_and_step(self, batch: str) -> None:
        step, edits, backward = self.step, self.edits, self.step.forward.site
        update = step.loop_profile.sites["update"][0][0]
        if update.code is not backward.code or (step.pieces > 1 and update.path[:-1] == backward.path[:-1]):
            raise _NoDiffError  # something out of sight decides when to update
        edits.replace(self.file, step.forward.start, f"{self.pieces}.append({batch})")
        inner = next((s for s in reversed(backward.path) if isinstance(s, LOOPS)), None)
        is_apart = inner is not None and inner not in update.path
        self._move_reads_per_piece(inner, update)
        joined, names = step.join_expression(self.pieces), list(step.inputs.batch)
        if not step.inputs.sources and set(names) & set(read_names(ast.parse("\n".join(self.after_step)))):
            text = f"{', '.join(names)} = {joined}\n{self._step_lines(batch)}"
        else:
            text = self._step_lines(joined)
        if inner is not None and is_apart:
            edits.insert(self.file, inner, f"{self.pieces} = []")
        else:
            self.shared.append(self.pieces)
            self.set_up.append(f"{self.pieces} = []")
            text += f"\n{self.pieces}.clear()"
        edits.replace(self.file, update.path[-1], text)

    def _move_reads_per_piece(self, loop: ast.stmt | None, update: Site) -> None:
        """Move what read the loss of each micro-batch after the step: there is now one loss an update."""
        step = self.step
        after_update = {s for _, _, after in list(siblings(update))[:1] for s in after}
        moved = {*step.forward.statements, step.forward.site.path[-1]}
        rest = [s for _, _, after in siblings(step.forward.site) for s in after] + step.forward.following
        inside = set(ast.walk(loop)) if loop else set()
        for statement in rest:
            names = {step.loss_name, *step.outputs} & set(read_names(statement))
            if not names or statement not in inside or statement in {*moved, *after_update, *update.path}:
                continue
            self.edits.remove(self.file, statement)
            self.notes.append(
                f"{', '.join(sorted(names))} now covers a whole update, so what read it has moved below."
            )
            self.after_step.append(ast.unparse(statement))

    def _remove_plumbing(self) -> None:
        """backward, clipping, the update, and clearing the gradients: the trainer does them all."""
        sites = self.step.loop_profile.sites
        own = self.step.forward.site
        for role in ("backward", "clip", "update", "plumbing"):
            for site in (stack[0] for stack in sites[role]):
                statement = site.path[-1]
                if role == "clip" and isinstance(statement, ast.Assign) and site.code is own.code:
                    self.norms.append(ast.unparse(statement.targets[0]))
                elif role != "plumbing" and not isinstance(statement, ast.Expr):
                    raise _NoDiffError
                if isinstance(statement, ast.Expr | ast.Assign):
                    self.edits.remove(site.file, statement)

    def _move_gradient_code(self) -> list[str]:
        """Whatever reads or changes gradients must now run inside the step."""
        step, own = self.step, self.step.forward.site
        update = step.loop_profile.sites["update"][0][0]
        statements: dict[ast.stmt, None] = {}
        for stack in step.loop_profile.sites["gradients"]:
            site = next((site for site in stack if site.code is own.code), None)
            apart = [s for s in site.path if s not in (*own.path, *update.path)] if site else []
            if not apart or not self._can_move(apart[0]):
                self.notes.append(_USES_GRADIENTS.format(stack[0]))
            else:
                statements[apart[0]] = None
        for statement in statements:
            self.edits.remove(self.file, statement)
        if not statements:
            return []
        model = next(iter(step.models)) if len(step.models) == 1 else ""
        body = [line for statement in statements for line in ast.unparse(statement).splitlines()]
        self.set_up.append(
            "\n    ".join([f"def {self.hook}({model if model.isidentifier() else '_'}):", *body])
        )
        return [f"on_gradients={self.hook}"]

    def _can_move(self, statement: ast.stmt) -> bool:
        here, there = self.step.inputs.scopes[0], self.home.scope
        nodes = list(walk_scope(statement))
        targets = {name for node in nodes if isinstance(node, ast.For) for name in bound_names(node.target)}
        jumps = any(isinstance(node, ast.Break | ast.Continue | ast.Return) for node in nodes)
        reads = set(read_names(statement)) - targets
        needs_loss = not reads.isdisjoint({self.step.loss_name, *self.step.outputs})
        local = (
            {name for s in here.site.scope.body for name in bound_names(s)} if here is not there else set()
        )
        is_hidden = any(
            here.identities.get(name) != there.identities.get(name) for name in reads - {*self.step.models}
        )
        return (
            not (jumps or needs_loss or is_hidden or reads & local) and set(bound_names(statement)) <= targets
        )

    def _note_what_changes(self) -> None:
        step, own = self.step, self.step.forward.site
        update = step.loop_profile.sites["update"][0][0]
        for site in dict.fromkeys(str(stack[0]) for stack in step.loop_profile.sites["spent gradients"]):
            self.notes.append(f"This line also clears the gradients, so {site} will find None: remove it.")
        if step.joins:
            return
        if step.loop_profile.sets_rate_late:
            self.notes.append(
                "This line also updates the weights: move what sets the learning rate above it."
            )
        between = range(step.forward.start.lineno, update.line) if update.code is own.code else range(0)
        jumps = (n for n in ast.walk(own.scope) if isinstance(n, ast.Continue | ast.Break | ast.Return))
        skip = next((node.lineno for node in jumps if node.lineno in between), None)
        before = step.forward.start
        guards = (s for s in (*own.path, *update.path) if isinstance(s, ast.If) and s.lineno in between)
        watched = {step.loss_name, *step.outputs, *self.norms}
        guard = next((s.lineno for s in guards if s is not before and watched & {*read_names(s.test)}), None)
        if skip or guard:
            self.notes.append(
                f"This line also updates the weights, so line {skip or guard} can no longer prevent that."
            )


class _NoDiffError(Exception):
    """The script is laid out in a way that no mechanical edit would be sure to suit."""
