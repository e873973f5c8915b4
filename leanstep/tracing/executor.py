"""Runs one operator without data: for real where that is cheap and possible, otherwise on shapes alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.core.errors import TraceError
from leanstep.tracing import guesses, shapes
from leanstep.tracing.calls import UNINITIALIZED, Call, size_of
from leanstep.tracing.fakes import CPU, is_fake_storage, new_fake, span
from leanstep.tracing.sparse import SparseRules
from leanstep.tracing.target import Target
from leanstep.tracing.values import FLOAT_LIMIT, INTEGER_LIMIT, Values, is_small
from leanstep.units import MIB

_LARGEST_INPUTS = 16 * MIB  # of an operator that is computed for real
# The flag that this sets stays as it was: no gradient overflows in a simulation.
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"


class Executor:
    def __init__(self, target: Target, assume: Callable[[str, int], None], *, building: bool) -> None:
        """While `building`, real tensors may be written, and batches get more room for values."""
        self.values = Values(protect=not building)
        self._target, self._assume = target, assume
        self._float_limit = INTEGER_LIMIT if building else FLOAT_LIMIT
        self._tried: dict[Any, list[shapes.Results]] = {}
        self._shapes_only: dict[Any, shapes.Results] = {}  # calls that need no more, if a value is unknown
        self._guesses = guesses.Guesses(self.values, assume)
        self._sparse = SparseRules(self.values, target, assume)

    def run(self, call: Call) -> Any:
        signature = call.signature
        results = self._shapes_only.get(call.key)
        if results is not None and not self.values.all_known(call.tensors):
            return shapes.fakes_for(results, call.tensors)
        if signature.is_collective:
            return self._collective(call)
        if call.is_sparse or self._sparse.makes_sparse(call):
            return self._sparse.run(call)
        if signature.is_resize:
            return self._resize(call)
        if signature.is_in_place:
            return self._in_place(call)
        known = signature.is_like or self.values.all_known(call.tensors)
        if not signature.returns:  # an assertion
            return self._compute(call) if known and call.name != "record_stream" else None
        if guess := self._guesses.rule_for(call):
            return self._compute(call) if known and self._has_small_inputs(call) else guess(call)
        try:
            results = shapes.results_of(call, self._target)
        except RuntimeError as error:
            # From torch's own operators, any other error is about the user's shapes.
            if not isinstance(error, NotImplementedError) and "." not in call.name:
                raise
            results = None
        if results is None:
            return self._without_meta_kernel(call, known)
        if known and self._has_small_results(call, results) and self._has_small_inputs(call):
            try:
                return self._compute(call)
            except NotImplementedError:
                pass  # a kernel that only CUDA has
        if signature.written:
            self._forget(call.written())
        elif not known and all(layout.dtype.is_floating_point for layout in results.layouts):
            self._shapes_only[call.key] = results
        return self._with_hints(call, shapes.fakes_for(results, call.tensors))

    def _collective(self, call: Call) -> Any:
        """No other process takes part in a simulation."""
        self._assume("Tensors from other processes are not known, so no values were exchanged", 0)
        work = _torch.finished_collective()
        return (None, work, (call.args[0], work))[call.signature.returns]

    def _has_small_results(self, call: Call, results: shapes.Results) -> bool:
        # Weights start uninitialized, where random batches start from a factory.
        limit = FLOAT_LIMIT if call.tensors or call.name in UNINITIALIZED else self._float_limit
        return all(is_small(layout.storage_bytes, layout.dtype, limit) for layout in results.layouts)

    @staticmethod
    def _has_small_inputs(call: Call) -> bool:
        return call.signature.is_like or sum(map(size_of, call.tensors)) <= _LARGEST_INPUTS

    def _compute(self, call: Call) -> Any:
        if call.signature.written:
            written = call.written()
            for tensor in written:
                self.values.prepare_to_write(tensor)
            if not self.values.all_known(written):  # too large for a shadow
                raise NotImplementedError
        if call.signature.is_like:
            result = call.run_on(_only_layout, device=CPU)
        else:
            result = call.run_on(self.values.readable)
        if call.name in UNINITIALIZED:
            result.zero_()
        return result if call.signature.is_in_place else self.values.own(result)

    def _forget(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self.values.forget(tensor)

    def _in_place(self, call: Call) -> Any:
        signature = call.signature
        written = call.args[0] if call.name == _UNSCALE else call.written()
        if signature.outs and not all(tensor.numel() for tensor in written):
            self._size_outs(call, written)
        computed = False
        if self.values.all_known(call.tensors):
            try:
                self._compute(call)
                computed = True
            except NotImplementedError:
                pass
        if not computed:
            self._forget(written)
        if signature.returns < 2:
            return call[signature.written[0]] if signature.returns else None
        return tuple(call[name] for name in signature.outs or signature.written)

    def _size_outs(self, call: Call, outs: list[Tensor]) -> None:
        try:
            layouts = shapes.results_of(call, self._target).layouts
        except NotImplementedError as error:
            raise _cannot_simulate(call) from error
        for out, layout in zip(outs, layouts, strict=False):
            if not out.numel():
                self._grow(out, layout.shape, layout.stride)

    def _resize(self, call: Call) -> Tensor:
        tensor = call.args[0]
        resized = shapes.run_on_meta(call)
        storage = tensor.untyped_storage()
        needed = (tensor.storage_offset() + span(resized.shape, resized.stride())) * tensor.element_size()
        if needed <= storage.nbytes():
            return tensor.as_strided_(resized.shape, resized.stride())
        is_own = not is_fake_storage(storage) and not self.values.is_foreign(storage)
        if is_own and is_small(needed, tensor.dtype):
            return call.run()
        return self._grow(tensor, resized.shape, resized.stride())

    def _grow(self, tensor: Tensor, shape: torch.Size, stride: tuple[int, ...]) -> Tensor:
        if is_small(span(shape, stride) * tensor.element_size(), tensor.dtype) and not tensor.numel():
            room = self.values.own(torch.empty_strided(shape, stride, dtype=tensor.dtype, device=CPU).zero_())
        else:
            room = new_fake(shape, tensor.dtype, stride)
        return tensor.set_(room.untyped_storage(), 0, shape, stride)

    def _without_meta_kernel(self, call: Call, known: bool) -> Any:
        if not self._has_small_inputs(call):
            raise _cannot_simulate(call)
        try:
            if known:
                return self._compute(call)
            if call.key not in self._tried:
                self._tried[call.key] = [self._shapes_on(call, fill) for fill in (_zeros, _noise)]
        except (RuntimeError, ValueError, IndexError) as error:
            raise _cannot_simulate(call) from error
        results, other = self._tried[call.key]
        if results.layouts != other.layouts:  # as for non-maximum suppression
            raise TraceError(
                f"The shapes that {call.name} returns depend on values. Plan on the device itself."
            )
        self._forget(call.written())
        size = sum(layout.storage_bytes for layout in results.layouts)
        self._assume(f"{call.name} has no rule for its shapes, so it was run on invented values", size)
        return shapes.fakes_for(results, [])

    def _shapes_on(self, call: Call, fill: Callable[[Tensor], Tensor]) -> shapes.Results:
        values = self.values
        return shapes.describe(
            call.run_on(lambda t: values.readable(t).clone() if values.known(t) else fill(t)), []
        )

    def _with_hints(self, call: Call, result: Any) -> Any:
        """Give a fake result what little can be said of its values."""
        last = result[-1] if type(result) is tuple else result
        if not isinstance(last, Tensor) or last.dtype.is_floating_point or not call.tensors:
            return result
        if guesses.ranks_few_scores(call) and (indices := guesses.invented_ranking(call, last)) is not None:
            self._assume(f"The scores that {call.name} ranks are not known, and were taken as random", 0)
            self.values.own(indices)
            return (*result[:-1], indices) if type(result) is tuple else indices
        guesses.pass_on_likely_value(call, last)
        return result


def _only_layout(tensor: Tensor) -> Tensor:
    """For an operator that reads no values. Meta kernels are slow."""
    return tensor if tensor.is_cpu and tensor.layout is torch.strided else shapes.meta_like(tensor)


def _zeros(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor, device=CPU)


def _noise(tensor: Tensor) -> Tensor:
    """Integers stay zero, since they may be indices. Rows rise, as the corners of boxes must."""
    noise = _zeros(tensor)
    if noise.is_floating_point():
        noise.copy_(torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0)).cumsum(-1) / 4)
    return noise


def _cannot_simulate(call: Call) -> TraceError:
    return TraceError(
        f"The operator {call.name} cannot run on tensors without data, since nothing says what shapes it "
        "returns. Give it a rule with torch.library.register_fake, or plan on the device itself."
    )
