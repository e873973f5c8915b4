"""Follow the rows of a batch through a loss, operator by operator. This needs no data."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from leanstep import _torch
from leanstep.analysis.quotient_rules import QuotientRules
from leanstep.analysis.row_rules import RowRules, Use
from leanstep.analysis.tags import Mixed, Rows, Tag, Total, counted_at
from leanstep.analysis.total_rules import TotalRules
from leanstep.core.frames import Line, caller_line, where
from leanstep.core.reasons import Code
from leanstep.core.trees import flat_tensors
from leanstep.runtime.normalisers import LABEL_LOSSES, NormaliserCapture, loss_arguments

_RECURRENT = frozenset({torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu})
_EXPORTS = frozenset({Tensor.tolist, Tensor.numpy, Tensor.__array__})
_MASKED = ("nonzero", "masked_select", "index")
_MARKED_COUNT = 1009  # times the rows: what a count reads as in Python, to know it when it comes back


class RowTrace(_torch.TorchDispatchMode):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.sites = _Calls(self)
        self.paused = False
        self.draws_random = False
        self.branches: set[Line] = set()
        self.obstacles: list[str] = []
        self._now = 0
        self._doubts: list[tuple[int, str]] = []  # values that left the trace, and when
        self._readings: list[
            tuple[int, Line]
        ] = []  # of values such as a maximum, on which micro-batches must agree
        self._exports: list[tuple[int, str]] = []
        self._made_at: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.read: dict[float, Tag] = {}  # what .item() returned
        self.rules, self._totals = RowRules(rows), TotalRules(rows, self.tag_of)
        self._quotients = QuotientRules(self.rules, self._totals)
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

    def set_tag(self, tensor: Tensor, tag: Tag | None, *, view: bool = False) -> None:
        if isinstance(tag, Total | Mixed) and not view and tensor.layout == torch.strided:
            self._others[tensor.untyped_storage()] = tag
            self._made_at[tensor.untyped_storage()] = self._now
        elif tag is not None:
            self._rows[tensor] = tag

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused or op.namespace == "prim":
            return op(*args, **kwargs)
        name = _torch.op_name(op)
        self._now += 1
        name = name.removesuffix("_") if not name.endswith("__") else name
        inputs = flat_tensors(*args, *(value for key, value in kwargs.items() if key != "out"))
        tags = {tensor: tag for tensor in inputs if (tag := self.tag_of(tensor)) is not None}
        if name in _MASKED and tags:
            args = self._selecting_all(name, args)
        result = op(*args, **kwargs)
        if name == "_local_scalar_dense":
            return self._read(result, tags.get(args[0]))
        named, outputs = _torch.named_arguments(op, args, kwargs), flat_tensors(result)
        if name in _MASKED:
            tags = {t: tag for t in flat_tensors(*args) if (tag := self.tag_of(t)) is not None}
        random = torch.Tag.nondeterministic_seeded in op.tags and named.get("dropout_p", 1) != 0
        self.draws_random |= random
        if name.endswith("_like") or name.startswith("new_"):
            tags = {}
        for output in outputs:
            tag = (
                self._tag(op, name, named, inputs, tags, output) if tags else self._made(name, output, random)
            )
            self.set_tag(output, tag, view=op.is_view)
        return result

    def _made(self, name: str, output: Tensor, random: bool) -> Tag | None:
        axes = self.rules.axes(output)
        if name == "randperm" and axes:
            return Mixed(f"randperm {where()} shuffles the rows of the batch")
        if name in ("arange", "linspace") and axes:
            return Rows(0, 1 if len(output) == self.rules.rows else None, positions=True)
        if random and not axes:
            return Mixed(
                f"{name} {where()} draws one random value for the whole batch", code=Code.SHARED_DRAW
            )
        return None

    def _selecting_all(self, name: str, args: Any) -> Any:
        """Masks select everything, so that what they pick still has a multiple of the rows."""

        def everything(value: Any, any_type: bool = False) -> Any:
            if isinstance(value, list | tuple):
                return [everything(item) for item in value]
            tag = self.tag_of(value)
            if tag is None or not (any_type or value.dtype == torch.bool):
                return value
            mask = torch.ones_like(value, dtype=torch.bool)
            self.set_tag(mask, tag)
            return mask

        return (everything(args[0], True),) if name == "nonzero" else (args[0], everything(args[1]))

    def _read(self, value: Any, tag: Tag | None) -> Any:
        if tag is None:
            return value
        if isinstance(value, bool):
            code, _ = line = caller_line()
            # transformers asks whether anything is padded, and computes the same either way.
            library = code is None or "transformers" in PurePath(code.co_filename).parts[:-1]
            if not library and not (
                isinstance(tag, Mixed) and (not tag.certain or tag.code is Code.SHARED_DRAW)
            ):
                self.branches.add(line)
            return value
        if isinstance(tag, Total) and tag.count is not None and isinstance(value, int | float):
            value = type(value)(self.rules.rows * (_MARKED_COUNT + 4 * len(self.read)))
            self._totals.numbers[value] = tag
        elif isinstance(value, float):
            value += (len(self.read) + 1) * 1e-9  # tells one reading from another among the outputs
        if not (isinstance(tag, Mixed) and tag.code is Code.SHARED_DRAW):
            if isinstance(tag, Mixed) and tag.certain:
                self._readings.append((self._now, caller_line()))
            self._doubts.append((self._now, f"a value from the batch is read into Python {where()}"))
        self.read[value] = tag
        return value

    @property
    def divides_by_size(self) -> bool:
        """By a Python number that looks like the number of rows."""
        return self._totals.saw_size

    def note_export(self) -> None:
        self._exports.append((self._now, f"rows are read into Python {where()}, where they may be mixed"))

    def verdict(self, loss: Tensor) -> Tag | None:
        """The loss's tag. What Python read only after the loss was complete cannot have changed it."""
        tag, made = self.tag_of(loss), self._made_at.get(loss.untyped_storage(), self._now)
        for reason in [*self.obstacles, *(reason for time, reason in self._exports if time < made)]:
            return tag if isinstance(tag, Mixed) else Mixed(reason)
        self.branches.update(line for time, line in self._readings if time < made and line[0] is not None)
        doubt = next((reason for time, reason in self._doubts if time < made), "")
        return replace(tag, doubt=tag.doubt or doubt) if isinstance(tag, Total) else tag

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
            return worst
        rows = {tensor: tag for tensor, tag in tags.items() if isinstance(tag, Rows)}
        if len(rows) < len(tags):
            is_read = name == "sum" and not output.dim()
            tag = None if rows else self._totals.apply(name, named, inputs, site if is_read else None)
            if rows:
                return Mixed(f"{name} {where()} feeds a statistic of the whole batch back into each row")
            return tag or Mixed(f"{name} {where()} is not linear in sums over the whole batch")
        if name in ("mul", "div") and self._totals.varies(named.get("other")):
            return Mixed(f"{name} {where()} scales each row by the size of the batch")
        return self.rules.apply(replace(use, rows=rows), output)


class _Calls(NormaliserCapture):
    """The calls that are easier to judge whole than by the operators that they break into."""

    def __init__(self, trace: RowTrace) -> None:
        super().__init__(())
        self._trace = trace

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _EXPORTS and isinstance(self._trace.tag_of(args[0]), Rows | Total):
            self._trace.note_export()
        elif func is Tensor.register_hook and self._trace.tag_of(args[0]) is not None:
            self._trace.obstacles.append(f"the gradient hook {where()} would see each micro-batch on its own")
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
            if scores.axis == target.axis == 0:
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
