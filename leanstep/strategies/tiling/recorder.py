"""Record the operators behind one call into torch, in place of running them."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.core.trees import flat_tensors
from leanstep.strategies.tiling import rules
from leanstep.strategies.tiling.deferred import Deferred, Memory, Owner, View
from leanstep.strategies.tiling.graph import Draw, Node
from leanstep.strategies.tiling.operations import Layout, operation_of

aten = _torch.aten
_CPU = torch.device("cpu")
_NO_REDUCTION, _MEAN = 0, 1
# Operators that read only their input's shape, and what they fill the result with.
_FILLED = {"empty": 0, "zeros": 0, "ones": 1, "full": None, "rand": None, "randn": None}
_LIKE = {name: kind for kind in _FILLED for name in (f"{kind}_like", f"new_{kind}")}
_MASKS = ("eye", "ones", "full")  # what masks over pairs are made from
_OUT_OF_PLACE = {
    aten.bernoulli_.float: aten.bernoulli.p,
    aten.pow_.Scalar: aten.pow.Tensor_Scalar,
    aten.pow_.Tensor: aten.pow.Tensor_Tensor,
}


class NeedsData(Exception):
    """The call cannot be put off. Nothing of it has taken effect."""


def is_ordinary(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return plain and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized or tensor.is_complex())


class Recorder(_torch.TorchDispatchMode):
    """It sits below autocast and autograd, so it sees the casts and the kernels that torch chose."""

    def __init__(self, owner: Owner, large: int, *, keeps_draws: bool) -> None:
        super().__init__()
        self._owner, self._large, self._keeps_draws = owner, large, keeps_draws
        self.made: list[Deferred] = []
        self.draws: list[Draw] = []
        self.written: list[tuple[Memory, Node]] = []  # with the roots that they had

    def undo(self) -> None:
        for memory, root in reversed(self.written):
            memory.root = root

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with _torch.no_function_modes():
            tensors = flat_tensors(*args, *kwargs.values())
            if not all(type(tensor) is Deferred or is_ordinary(tensor) for tensor in tensors):
                raise NeedsData
            if _torch.schema(op) is None or op.namespace != "aten":
                raise NeedsData
            if any(item is not None for item in _torch.written_arguments(op, args, kwargs)):
                return self._write(op, args, kwargs)
            if not any(type(tensor) is Deferred for tensor in tensors):
                is_free = op.is_view or not (tensors or _torch.op_name(op) in _MASKS)
                if is_free and torch.Tag.nondeterministic_seeded in op.tags:
                    raise NeedsData  # or it would draw twice, if the call has to be made again
                if is_free and not self._broadens(op, args):
                    return op(*args, **kwargs)
            return self.record(op, *args, **kwargs)

    def _broadens(self, op: Any, args: Any) -> bool:
        """A broadcast takes no memory, but its gradient does."""
        if op is not aten.expand.default or not (args[0].requires_grad and torch.is_grad_enabled()):
            return False
        layout = operation_of(op, args, {})[0].results[0]
        return layout.bytes > max(self._large, args[0].nbytes)

    def record(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        name = _torch.op_name(op)
        if simpler := _SIMPLER.get("like" if name in _LIKE else name):
            result = simpler(self, op, _torch.named_arguments(op, args, kwargs))
            if result is not None:
                return result
        return self._record(op, args, kwargs)

    def _record(self, op: Any, args: Any, kwargs: dict[str, Any], layout: Layout | None = None) -> Any:
        try:
            operation, tensors = operation_of(op, args, kwargs)
        except Exception:  # if the user's arguments are at fault, the real call will say so
            raise NeedsData from None
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), _CPU)
        asked = operation.named.get("device") or device
        if not rules.has_rule(operation) or kwargs.get("pin_memory") or (tensors and asked != device):
            raise NeedsData
        if asked.type == "meta" or kwargs.get("layout") not in (None, torch.strided):
            raise NeedsData
        if operation.is_random and self._keeps_draws:
            raise NeedsData
        graph = self._owner.graph
        inputs = [tensor.node() if type(tensor) is Deferred else graph.leaf(tensor) for tensor in tensors]
        draw = Draw() if operation.is_random else None
        self.draws += [draw] if draw else []
        results = list(operation.results)
        for index, result in enumerate(operation.results):
            if isinstance(result, Layout):
                node = Node.of(operation, index, inputs, _indexed(asked))
                node.layout, node.draw = layout or result, draw
                results[index] = self._tensor(node, tensors)
        return results[0] if operation.returns_one else tuple(results)

    def _tensor(self, node: Node, inputs: list[Tensor]) -> Deferred:
        assert node.operation is not None
        size, is_view = node.layout.bytes, node.operation.is_view
        if is_view and type(source := inputs[0]) is Deferred:
            view = View(node.operation, torch.is_grad_enabled() and node.operation.name != "detach")
            tensor = Deferred.make(self._owner, node, source.memory, (*source.views, view))
        else:
            memory = Memory(node, is_borrowed=is_view)
            memory.copies = {inputs[0]: _torch.version(inputs[0])} if is_view else {}
            tensor = Deferred.make(self._owner, node, memory)
            is_of_weights = not node.source_bytes and size <= 2 * sum(n.layout.bytes for n in node.inputs)
            node.is_large |= size > self._large and not is_of_weights
        self.made.append(tensor)
        return tensor

    def _write(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """An operator in place is recorded out of place, and its result put back through the views."""
        target, name = args[0] if args else None, _torch.op_name(op)
        if type(target) is not Deferred or not name.endswith("_") or torch.Tag.inplace_view in op.tags:
            raise NeedsData
        memory = target.memory
        hides_from_autograd = not (torch.is_grad_enabled() and all(v.keeps_gradient for v in target.views))
        if memory.is_borrowed or memory.copies or (hides_from_autograd and memory.root.requires_grad):
            raise NeedsData
        new = self._out_of_place(op, name, args, kwargs)
        if new.shape != target.shape or (hides_from_autograd and new.node().requires_grad):
            raise NeedsData
        if new.dtype != target.dtype:
            if not torch.can_cast(new.dtype, target.dtype):
                raise NeedsData
            new = self.record(aten._to_copy.default, new, dtype=target.dtype)
        parents = list(accumulate(target.views, lambda node, view: view.of(node), initial=memory.root))
        for view, parent in zip(reversed(target.views), parents[-2::-1], strict=True):
            new = self._put_back(view, Deferred.make(self._owner, parent, Memory(parent)), new)
        self.written.append((memory, memory.root))
        new.node().layout = memory.root.layout
        memory.root, memory.writes = new.node(), memory.writes + 1
        return target

    def _out_of_place(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        target = args[0]
        if name == "zero_" or op is aten.fill_.Scalar:
            value = args[1] if name == "fill_" else 0
            return self.record(
                aten.full.default, target.shape, value, dtype=target.dtype, device=target.device
            )
        if name in ("copy_", "fill_"):
            if not isinstance(args[1], Tensor) or (args[1].device != target.device and args[1].dim()):
                raise NeedsData
            source = self.record(aten._to_copy.default, args[1], dtype=target.dtype)
            everywhere = self.record(
                aten.full.default, target.shape, True, dtype=torch.bool, device=target.device
            )
            return self.record(aten.where.self, everywhere, source, source)
        twin = _OUT_OF_PLACE.get(op) or getattr(
            getattr(aten, name[:-1], None), _torch.overload_name(op), None
        )
        if twin is None or (
            op not in _OUT_OF_PLACE and _torch.argument_names(twin) != _torch.argument_names(op)
        ):
            raise NeedsData
        return self.record(
            twin, *args, *([0.5] if op is aten.bernoulli_.float and not args[1:] else []), **kwargs
        )

    def _put_back(self, view: View, parent: Deferred, new: Deferred) -> Any:
        name, named = view.operation.name, view.operation.named
        if name in rules.RESHAPES or name in ("alias", "detach"):
            return self.record(aten.reshape.default, new, parent.shape)
        if name in ("t", "transpose"):
            return self.record(aten.transpose.int, new, named.get("dim0", 0), named.get("dim1", -1))
        if name == "permute":
            order = [dim % new.dim() for dim in named["dims"]]
            return self.record(aten.permute.default, new, [order.index(dim) for dim in range(new.dim())])
        if name == "slice":
            bounds = (named[key] for key in ("dim", "start", "end", "step"))
            return self.record(aten.slice_scatter.default, parent, new, *bounds)
        if name == "select":
            return self.record(aten.select_scatter.default, parent, new, named["dim"], named["index"])
        raise NeedsData

    # The rest rewrite an operator as others that are easier to tile. None leaves it as it is.

    def _like(self, op: Any, named: dict[str, Any]) -> Any:
        source, kind = named["self"], _LIKE[_torch.op_name(op)]
        options = {"dtype": named["dtype"] or source.dtype, "device": named["device"] or source.device}
        if named["pin_memory"] or named["layout"] not in (None, torch.strided) or "generator" in named:
            raise NeedsData
        layout = None
        if "size" not in named:
            with _torch.unobserved():
                order = named["memory_format"] or torch.preserve_format
                like = torch.empty_like(
                    Layout.of(source).on_meta(), dtype=options["dtype"], memory_format=order
                )
                layout = Layout.of(like)
        shape = named.get("size", source.shape)
        if kind.startswith("rand"):
            return self._record(getattr(aten, kind).default, [shape], options, layout)
        return self._record(
            aten.full.default, [shape, named.get("fill_value", _FILLED[kind])], options, layout
        )

    def _split(self, op: Any, named: dict[str, Any]) -> Any:
        source, dim = named["self"], named["dim"]
        size = source.size(dim)
        if op is aten.unbind.int:
            return [self.record(aten.select.int, source, dim, index) for index in range(size)]
        if "split_sizes" in named:
            edges = [0, *accumulate(named["split_sizes"])]
        else:
            edges = [*range(0, size, max(named["split_size"], 1)), size]
        if edges[-1] != size or edges != sorted(edges) or not size or named.get("split_size", 1) < 1:
            raise NeedsData
        return [self.record(aten.slice.Tensor, source, dim, *bounds) for bounds in pairwise(edges)]

    def _indexing(self, op: Any, named: dict[str, Any]) -> Any:
        source, indices, value = named["self"], named["indices"], named.get("values")
        if not any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
            return None
        is_fill = value is not None and not value.dim() and not named["accumulate"]
        if is_fill and len(indices) == 1 and indices[0].shape == source.shape:
            return self.record(aten.masked_fill.Tensor, source, indices[0], value)
        raise NeedsData

    def _loss(self, op: Any, named: dict[str, Any]) -> Any:
        if named["reduction"] == _NO_REDUCTION:
            return None
        unreduced = named | {"reduction": _NO_REDUCTION}
        terms = self.record(op, *map(unreduced.get, _torch.argument_names(op)))
        return self.record(aten.mean.default if named["reduction"] == _MEAN else aten.sum.default, terms)

    def _label_loss(self, op: Any, named: dict[str, Any]) -> Any:
        if named["reduction"] == _NO_REDUCTION:
            return None
        record, target, weight = self.record, named["target"], named["weight"]
        terms = record(op, named["self"], target, weight, _NO_REDUCTION, named["ignore_index"])[0]
        wide = torch.promote_types(terms.dtype, torch.float32)
        counted = record(aten.ne.Scalar, target, named["ignore_index"])
        if weight is not None:
            weights = record(aten.index.Tensor, weight, [record(aten.mul.Tensor, target, counted)])
            counted = record(aten.mul.Tensor, weights, counted)
        total, count = (record(aten.sum.default, part, dtype=wide) for part in (terms, counted))
        total = record(aten.div.Tensor, total, count) if named["reduction"] == _MEAN else total
        return tuple(record(aten._to_copy.default, part, dtype=terms.dtype) for part in (total, count))


def _indexed(device: torch.device) -> torch.device:
    """As a tensor reports it."""
    if device.type == "cpu" or device.index is not None:
        return device
    return torch.device(device.type, torch.accelerator.current_device_index())


_SIMPLER: dict[str, Callable[[Recorder, Any, dict[str, Any]], Any]] = {
    "like": Recorder._like,
    **dict.fromkeys(("split", "split_with_sizes", "unbind"), Recorder._split),
    **dict.fromkeys(("index", "index_put"), Recorder._indexing),
    **dict.fromkeys(rules.ELEMENTWISE_LOSSES.split(), Recorder._loss),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), Recorder._label_loss),
}
