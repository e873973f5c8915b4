"""Follow the rows of a batch through a loss, operator by operator. This needs no data."""

import weakref
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from leanstep import _torch
from leanstep.analysis.loop_rules import LoopRules
from leanstep.analysis.quotient_rules import QuotientRules
from leanstep.analysis.readings import Readings
from leanstep.analysis.row_rules import RowRules, Use
from leanstep.analysis.tags import NOTHING, Mixed, Rows, Tag, Total, counted_at
from leanstep.analysis.total_rules import TotalRules
from leanstep.core.frames import Line, caller_line, where
from leanstep.core.reasons import Code
from leanstep.core.trees import flat_tensors
from leanstep.runtime.bytecode import is_users_code
from leanstep.runtime.code_path import LOOKS, NODES, SIZES
from leanstep.runtime.normalisers import LABEL_LOSSES, NormaliserCapture, loss_arguments

UsersCall = tuple[Any, Any, int]  # a function of torch's, and the line of the user's that calls it
_RECURRENT = frozenset({torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu})
EXPORTS = frozenset({Tensor.tolist, Tensor.numpy, Tensor.__array__})
_GRADIENT_HOOKS = frozenset({Tensor.register_hook, Tensor.retain_grad})
_MASKED = ("nonzero", "masked_select", "index")
_READS = ("_local_scalar_dense", "equal", "allclose")
# What these make from the batch's size is alike for every row, or drawn for each on its own.
_SAME_FOR_EACH_ROW = frozenset(
    [
        "zeros",
        "ones",
        "full",
        "empty",
        "empty_strided",
        "empty_permuted",
        "_efficientzerotensor",
        "expand",
        "repeat",
        "resize",
    ]
)
_FEW_VALUES = 4


class RowTrace(_torch.TorchDispatchMode):
    def __init__(
        self, rows: int, altered: Collection[tuple[Line, int]] = (), *, has_lists: bool = False
    ) -> None:
        """Values read at the `altered` lines come out otherwise. With `has_lists`, Python holds some rows."""
        super().__init__()
        self.sites = _Calls(self)
        self.paused = False
        self.draws_random = False
        self.reads_ragged_size = False
        self.needs_two_rows = False
        self.obstacles: list[str] = []
        self._operands: weakref.WeakSet[Any] = weakref.WeakSet()  # storages
        self._written: weakref.WeakSet[Any] = weakref.WeakSet()
        self._has_lists = has_lists
        self._exports: list[tuple[int, str]] = []
        self._made_at: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._uniform: weakref.WeakSet[Any] = weakref.WeakSet()  # storages of shared draws from [0, 1)
        self.rules, self._totals = RowRules(rows), TotalRules(rows, self.tag_of)
        self.readings = Readings(rows, self._totals, altered)
        self._quotients = QuotientRules(self.rules, self._totals)
        self.loops = LoopRules(rows, self._totals)
        self._rows: WeakIdKeyDictionary = WeakIdKeyDictionary()
        # Kept by storage, so that every view of it is affected too.
        self._others: weakref.WeakKeyDictionary[Any, Total | Mixed] = weakref.WeakKeyDictionary()

    def tag_of(self, value: Any) -> Tag | None:
        if not isinstance(value, Tensor):
            return None
        if value.layout == torch.strided and (other := self._others.get(value.untyped_storage())):
            return other
        if (tag := self._rows.get(value)) is not None:
            return tag
        # Made from the batch's size alone: zeros, noise, or a broadcast weight.
        axes = self.rules.axes(value)
        if len(axes) > 1:
            return Mixed(f"a table {where()} pairs each row of the batch with the others")
        return Rows(axes[0], 1 if value.size(axes[0]) == self.rules.rows else None) if axes else None

    def has_read(self, tensor: Tensor) -> bool:
        return not self._operands.isdisjoint(_storages([tensor]))

    def has_written(self, tensor: Tensor) -> bool:
        return not self._written.isdisjoint(_storages([tensor]))

    def tagged_rows(self, tensor: Tensor) -> Tag | None:
        return self._rows.get(tensor)

    def set_tag(self, tensor: Tensor, tag: Tag | None, *, view: bool = False) -> None:
        if isinstance(tag, Total | Mixed) and not view and tensor.layout == torch.strided:
            self._others[tensor.untyped_storage()] = tag
            self._made_at[tensor.untyped_storage()] = self.readings.now
        elif tag is not None:
            self._rows[tensor] = tag

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused or op.namespace == "prim":
            return op(*args, **kwargs)
        name = _torch.op_name(op)
        name = name.removesuffix("_") if not name.endswith("__") else name
        inputs = flat_tensors(*args, *(value for key, value in kwargs.items() if key != "out"))
        tags = {tensor: tag for tensor in inputs if (tag := self.tag_of(tensor)) is not None}
        self.readings.note(op, name, (*args, *kwargs.values()), bool(tags))
        self._operands.update(_storages(inputs))
        if written := _torch.written_arguments(op, args, kwargs):
            self._written.update(_storages(flat_tensors(*written)))
        if name in _MASKED and tags:
            args = self._selecting_all(name, args)
        if name == "as_strided" and _moves_nothing(*args, **kwargs):
            name = "alias"
        result = op(*args, **kwargs)
        if name in _READS:
            tag = next(iter(tags.values()), None)
            compares = name != _READS[0] and tag is not None
            return self.readings.read(result, Mixed(name, agrees=True) if compares else tag)
        named, outputs = _torch.named_arguments(op, args, kwargs), flat_tensors(result)
        if name in _MASKED:
            tags = {t: tag for t in flat_tensors(*args) if (tag := self.tag_of(t)) is not None}
        random = _torch.has_tag(op, "nondeterministic_seeded") and named.get("dropout_p", 1) != 0
        self.draws_random |= random
        if name.endswith("_like") or name.startswith("new_"):
            tags, name = {}, "empty"
        elif name == "lift_fresh":
            tags = {}
        for place, output in enumerate(outputs):
            tag = (
                self._tag(op, name, named, inputs, tags, output) if tags else self._made(name, output, random)
            )
            if name in ("select", "unbind"):
                tag = self.loops.picked(named, tags.get(inputs[0]), tag, place)
            if isinstance(tag, Mixed) and tag.code is Code.BATCH_NORM and name.endswith("batch_norm"):
                self.needs_two_rows |= inputs[0].numel() == self.rules.rows * inputs[0].size(1)
            self.set_tag(output, tag, view=op.is_view and bool(tags))
        return result

    def _made(self, name: str, output: Tensor, random: bool) -> Tag | None:
        """The tag of a tensor that no row went into."""
        axes = self.rules.axes(output)
        if name == "lift_fresh":
            return self._from_python(output, axes)
        if not axes:
            if name == "rand":
                self._uniform.add(output.untyped_storage())
            text = f"{name} {where()} draws one random value for the whole batch"
            return Mixed(text, code=Code.SHARED_DRAW) if random else None
        if name == "randperm":
            return Mixed(f"randperm {where()} shuffles the rows of the batch")
        if name == "arange" and not output.is_floating_point():
            return Rows(0, 1 if len(output) == self.rules.rows else None, positions=True)
        if random or name in _SAME_FOR_EACH_ROW:
            return None
        return Mixed(f"{name} {where()} makes a row's result depend on its place in the batch")

    def _from_python(self, tensor: Tensor, axes: list[int]) -> Tag | None:
        with _torch.unobserved():
            if not axes:
                self.readings.note_values(tensor.flatten().tolist() if tensor.numel() <= _FEW_VALUES else [])
            elif not (self._has_lists or bool((tensor == tensor.narrow(axes[0], 0, 1)).all())):
                text = f"a value for each row is made in Python {where()}, where rows may be mixed"
                return Mixed(text, code=Code.NOT_UNDERSTOOD)
        return None

    def _selecting_all(self, name: str, args: Any) -> Any:
        """Masks select everything, so that what they pick still has a multiple of the rows."""

        def everything(value: Any, any_type: bool = False) -> Any:
            if isinstance(value, list | tuple):
                return [everything(item) for item in value]
            tag = self.tag_of(value)
            if not isinstance(tag, Rows) or not (any_type or value.dtype == torch.bool):
                return value
            mask = torch.ones_like(value, dtype=torch.bool)
            self.set_tag(mask, tag)
            return mask

        return (everything(args[0], True),) if name == "nonzero" else (args[0], everything(args[1]))

    @property
    def divides_by_size(self) -> bool:
        """By a Python number that looks like the number of rows."""
        return self._totals.saw_size

    def looks_like_a_size(self, number: float) -> bool:
        return self._totals.varies(number)

    def note_export(self, tag: Tag) -> None:
        if isinstance(tag, Mixed) and not tag.certain:
            self.readings.doubt(f"a row is read into Python {where()}")
        else:
            text = f"rows are read into Python {where()}, where they may be mixed"
            self._exports.append((self.readings.now, text))

    def verdict(self, loss: Tensor) -> Tag | None:
        """The loss's tag. What Python read only after the loss was complete cannot have changed it."""
        tag, made = self.tag_of(loss), self._made_at.get(loss.untyped_storage(), self.readings.now)
        doubt = self.readings.close(made)
        exports = [reason for time, reason in self._exports if time < made]
        if self.divides_by_size and (self.reads_ragged_size or self.readings.reads_each_row):
            exports.append("the loss may divide by a count that is taken in Python")
        if isinstance(tag, Mixed) or not (self.obstacles or exports):
            return replace(tag, doubt=tag.doubt or doubt) if isinstance(tag, Total) else tag
        return Mixed(self.obstacles[0]) if self.obstacles else Mixed(exports[0], code=Code.NOT_UNDERSTOOD)

    def _tag(
        self,
        op: Any,
        name: str,
        named: dict[str, Any],
        inputs: list[Tensor],
        tags: dict[Tensor, Tag],
        output: Tensor,
    ) -> Tag | None:
        if "grouped_mm" in name and isinstance(grouped := tags.get(inputs[0]), Rows):
            # The offsets count rows, but only to say which expert each sorted row goes to.
            return replace(grouped, doubt=grouped.doubt or f"{name} {where()} groups the rows")
        site = self.sites.current
        use = Use(name, op, named, {}, site, self.sites.in_plain_mean, where())
        if (quotient := self._quotients.apply(use, inputs, tags, output)) is not None:
            return quotient
        mixed = [tag for tag in tags.values() if isinstance(tag, Mixed)]
        if mixed:
            worst = max(mixed, key=lambda tag: tag.certain)
            axes = self.rules.axes(output)
            if not worst.certain and name in ("stack", "cat") and len(axes) == 1:
                return Rows(axes[0], None, doubt=worst.reason)
            if self._cannot_vary(use):
                return None
            return self.loops.apply(use, tags, replace(worst, agrees=_keeps_agreeing(use, tags)))
        rows = {tensor: tag for tensor, tag in tags.items() if isinstance(tag, Rows)}
        if len(rows) < len(tags):
            is_read = name == "sum" and not output.dim()
            tag = None if rows else self._totals.apply(name, named, inputs, site if is_read else None)
            if rows:
                return Mixed(f"{name} {where()} feeds a statistic of the whole batch back into each row")
            text = f"{name} {where()} is not linear in sums over the whole batch"
            return tag or Mixed(text, agrees=_keeps_agreeing(use, tags))
        if name in ("mul", "div") and self._totals.varies(named.get("other")):
            return Mixed(f"{name} {where()} scales each row by the size of the batch")
        return self.rules.apply(replace(use, rows=rows), output)

    def _cannot_vary(self, use: Use) -> bool:
        """Whether this compares a uniform draw with 0 or 1, as LayerDrop does while it is switched off."""
        draw, bound = use.named.get("self"), use.named.get("other")
        if use.name not in ("lt", "le", "gt", "ge") or not isinstance(bound, int | float):
            return False
        is_uniform = isinstance(draw, Tensor) and self._uniform.issuperset(_storages([draw]))
        return bound in (0, 1) and is_uniform and not _torch.version(use.named["self"])


def _keeps_agreeing(use: Use, tags: dict[Tensor, Tag]) -> bool:
    """Whether the result is the whole batch's, if every micro-batch gets the same one."""

    def agrees(tag: Tag) -> bool:
        if isinstance(tag, Total):  # a mean lies among those of its parts, and a sum does not
            return tag.divisors.isdisjoint(NOTHING) or (
                tag.count is not None and _is_zero(use.named.get("other"))
            )
        return isinstance(tag, Mixed) and tag.agrees

    acts_alone = (
        _torch.has_tag(use.op, "pointwise") or use.op.is_view or use.name in ("_to_copy", "any", "all")
    )
    numbers = [tensor for tensor in tags if tensor.dtype != torch.bool]
    return acts_alone and len(numbers) <= 1 and all(map(agrees, tags.values()))


def _moves_nothing(tensor: Tensor, size: list[int], stride: list[int], storage_offset: Any = None) -> bool:
    """Whether `as_strided` changes only the strides of axes of length one, as pooling does."""
    if list(tensor.shape) != list(size) or storage_offset not in (None, tensor.storage_offset()):
        return False
    return all(n == 1 or old == new for n, old, new in zip(size, tensor.stride(), stride, strict=True))


def _is_zero(value: Any) -> bool:
    return isinstance(value, int | float) and value == 0


def _storages(tensors: list[Any]) -> list[Any]:
    plain = (t for t in tensors if t.layout == torch.strided and not t.is_nested)
    return [_torch.untransformed(tensor).untyped_storage() for tensor in plain]


class UsersCalls(torch.overrides.TorchFunctionMode):
    """Notes the same calls as a trace does, and costs far less."""

    def __init__(self) -> None:
        super().__init__()
        self.made: set[UsersCall] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in LOOKS and is_users_code((line := caller_line())[0]):
            self.made.add((func, *line))
        return func(*args, **(kwargs or {}))


class _Calls(NormaliserCapture):
    """The calls that are easier to judge whole than by the operators that they break into."""

    def __init__(self, trace: RowTrace) -> None:
        super().__init__(())
        self._trace = trace
        self.made: set[UsersCall] = set()
        self.reads_size = False  # the user's code has looked at the size of something that has rows

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        trace, (code, number) = self._trace, caller_line()
        if code is not None and is_users_code(code):
            if func not in LOOKS:
                self.made.add((func, code, number))
            self.reads_size |= func in SIZES and not args[0].is_nested and bool(trace.rules.axes(args[0]))
            if func in NODES and not {"register_hook", "register_prehook"}.isdisjoint(code.co_names):
                trace.obstacles.append(f"the gradient hook {where()} would see each micro-batch on its own")
        if func in EXPORTS and (tag := trace.tag_of(args[0])) is not None:
            trace.note_export(tag)
        elif func in _GRADIENT_HOOKS:
            trace.obstacles.append(f"the gradient hook {where()} would see each micro-batch on its own")
        elif func in SIZES and isinstance(rows := trace.tagged_rows(args[0]), Rows):
            trace.reads_ragged_size |= rows.ragged and args[1:] in ((), (rows.axis,))
        if func in _RECURRENT:
            return self._recurrent(func, args, kwargs or {})
        if func in LABEL_LOSSES:
            return self._label_loss(func, types, args, kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)

    def _label_loss(self, func: Callable[..., Any], types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        trace, named = self._trace, loss_arguments(args, kwargs)
        scores, target = trace.tag_of(named["input"]), trace.tag_of(named["target"])
        result = super().__torch_function__(func, types, args, kwargs)
        plain = (
            isinstance(scores, Rows) and isinstance(target, Rows) and not named["target"].is_floating_point()
        )
        if (
            plain
            and named["reduction"] == "mean"
            and named["label_smoothing"]
            and trace.tag_of(named["weight"]) is None
        ):
            assert isinstance(scores, Rows) and isinstance(target, Rows)
            if scores.axis == target.axis == 0 and not target.positions:
                trace.set_tag(result, counted_at(self.latest, scores.doubt or target.doubt))
        return result

    def _recurrent(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        trace, tag = self._trace, self._trace.tag_of(args[0])
        trace.paused = True
        try:
            result = func(*args, **kwargs)
        finally:
            trace.paused = False
        packed, batch_first = not isinstance(args[3], bool), args[-1]
        trace.draws_random |= not packed and bool(args[5] and args[6])
        if isinstance(tag, Rows) and (packed or args[0].dim() != 3 or tag.axis != (0 if batch_first else 1)):
            tag = Mixed(f"the recurrent layer {where()} runs across the rows of the batch")
        for state in flat_tensors(args[1]):
            if isinstance(carried := trace.tag_of(state), Mixed):
                tag = carried
        for index, output in enumerate(result):
            trace.set_tag(output, replace(tag, axis=1) if index and isinstance(tag, Rows) else tag)
        return result
