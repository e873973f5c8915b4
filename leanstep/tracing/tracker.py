"""Turns operators and the lives of storages into a trace."""

import dataclasses
import functools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from leanstep import _torch
from leanstep._torch import backward_id, dense_parts, storage_id, storage_users
from leanstep.core.trace import Allocation, Category, Event, Note, Operator, Release, Trace
from leanstep.core.trees import flat_tensors, tensors_in
from leanstep.tracing.attribution import NOWHERE, Attribution, Origin
from leanstep.tracing.calls import Call, Signature, size_of
from leanstep.tracing.costs import Cost, cost_of, known_costs
from leanstep.tracing.cuda.scratch import workspace_bytes
from leanstep.tracing.labels import Labels
from leanstep.tracing.target import Target
from leanstep.units import MIB

# Under any dispatch mode autograd copies in these, where it otherwise writes into the first argument.
_IN_PLACE_WHEN_UNOBSERVED = {"add", "index_put", "scatter_add", "scatter", "index_add", "masked_scatter"}
_SOLE_USERS = 2  # of a storage: one tensor, and the Python object that carries our weak reference
_BESIDE_A_POOL = 60 * MIB  # gaps among the weights, which the graphs' pool cannot use. Up to 58 was seen
_MOST_PLACES_PER_ASSUMPTION = 3


class _Block(weakref.ref):
    """A live storage."""

    __slots__ = ("allocation", "key", "size")
    allocation: Allocation
    key: int
    size: int


@functools.cache
def _without_kernel(name: str) -> Operator:
    return Operator(name, kernels=0)


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class AllocationTracker:
    """The observer behind `leanstep.core.tracer`, for real tensors and for fake tensors alike."""

    simulated = False

    def __init__(self, target: Target, attribution: Attribution | None) -> None:
        self.is_paused = False
        self._target, self._attribution, self._costs = target, attribution, known_costs(target)
        self._labels = Labels(self._allocations_of)
        self._residents: list[Event] = []  # what was there before the first event, whenever it is found
        self._events: list[Event] = []
        self._blocks: dict[int, _Block] = {}
        self._workspaces: dict[tuple[str, bool], Allocation] = {}
        self._copy: tuple[Allocation, _Block] | None = None  # an operand, and its needless copy
        self._last_name = ""
        self._assumptions: dict[str, list[str]] = {}
        self._uncertain_bytes = 0
        self._is_open = True
        self._graph_start = 0
        self._node: int | None = None  # the latest to run; None unless the step notes its modules' calls

    # What users of a recording call.

    def adopt(self, model: nn.Module | None = None, optimizer: Any = None, batch: Any = None) -> None:
        """Label the tensors of these objects. Those not yet seen count as resident from the start."""
        with _torch.no_function_modes():
            if model is not None:
                if self._attribution is not None:
                    self._attribution.name_modules(model)
                self._labels.adopt_model(model)
            if optimizer is not None:
                self._labels.adopt_optimizer(optimizer)
            for tensor in tensors_in(batch):
                self._labels.settle(tensor, "inputs")

    def trace(self) -> Trace:
        """Everything so far, starting with what was resident."""
        self._update_labels()
        assumptions = [
            f"{text} ({', '.join(places)})." if places else f"{text}."
            for text, places in self._assumptions.items()
        ]
        return Trace(self._residents + self._events, assumptions, self._uncertain_bytes)

    def live(self) -> list[Allocation]:
        self._update_labels()
        return [*(block.allocation for block in list(self._blocks.values())), *self._workspaces.values()]

    def tracks(self, tensor: Tensor) -> bool:
        """Whether this tensor's storage is in the trace."""
        with _torch.no_function_modes():
            return any(storage_id(part) in self._blocks for part in dense_parts(tensor))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Operators in here are real and are not recorded. They must not be given fake tensors."""
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def restart(self) -> None:
        """Drop the history, so that a long loop does not pile it up. What is alive becomes resident."""
        self._residents, self._events, self._copy = list(self.live()), [], None
        if self._attribution is not None:
            self._attribution.forget_graph()

    def close(self) -> None:
        self._update_labels()
        self._is_open = False

    # The observer of `leanstep.core.tracer`.

    def note(self, kind: str, value: Any = None) -> None:
        if kind == "absent":  # another rank holds this tensor, so it never takes memory here
            with _torch.no_function_modes():
                for allocation in self._allocations_of(value):
                    allocation.bytes = 0
            return
        if kind == "tensors":
            with _torch.no_function_modes():
                plain = (t for t in value[1] if type(t) is Tensor and t.layout is torch.strided)
                blocks = [self._blocks.get(storage_id(tensor)) for tensor in plain]
            value, self._node = (value[0], [block.allocation for block in blocks if block is not None]), -1
        elif kind == "graph":
            for event in () if value else self._events[self._graph_start :]:
                if type(event) is Allocation:
                    event.pooled = True
            self._graph_start = len(self._events)
            self._uncertain_bytes = max(self._uncertain_bytes, _BESIDE_A_POOL * self._target.is_cuda)
        elif kind == "step":
            self._target = self._target.now()
            self._costs = known_costs(self._target)
            with _torch.no_function_modes():
                self._labels.find_optimizer_state()
        self._events.append(Note(kind, value))

    def label(self, tensor: Tensor, category: Category) -> None:
        with _torch.no_function_modes():
            self._labels.settle(tensor, category)

    def put_on_host(self, tensor: Tensor) -> None:
        with _torch.no_function_modes():
            for allocation in self._allocations_of(tensor):
                allocation.on_host = True

    def is_on_host(self, tensor: Tensor) -> bool:
        with _torch.no_function_modes():
            blocks = (self._blocks.get(storage_id(part)) for part in dense_parts(tensor))
            return any(block is not None and block.allocation.on_host for block in blocks)

    # What the dispatch modes call.

    def assume(self, text: str, uncertain_bytes: int = 0) -> None:
        places = self._assumptions.setdefault(text, [])
        self._uncertain_bytes = max(self._uncertain_bytes, uncertain_bytes)
        if len(places) < _MOST_PLACES_PER_ASSUMPTION:
            source = self._origin().source
            if source and source not in places:
                places.append(source)

    def meet(self, tensors: Sequence[Tensor]) -> list[Allocation]:
        """The allocations behind an operator's arguments, before it runs."""
        self._copy = None
        found: list[Allocation] = []
        for tensor in tensors:
            block = self._blocks.get(storage_id(tensor)) if tensor.layout is torch.strided else None
            if block is None:
                found += self._allocations_of(tensor)
            else:
                found.append(block.allocation)
        return found

    def viewed(self, signature: Signature, result: Any) -> None:
        name = signature.name
        if self._attribution is not None:
            self._attribution.follow_graph()
        if name == "detach":  # autograd's own, mostly, and only under a dispatch mode
            if backward_id() != -1:
                self._labels.spot_gradient(result)
            return
        if name == "lift_fresh":
            for allocation in self._register([result], name):
                # A plain number, such as an optimizer's count of steps, stays on the host.
                allocation.on_host |= self.simulated and self._target.is_cuda and not result.dim()
        elif name == "set_" or (isinstance(result, Tensor) and result.layout is not torch.strided):
            self._register([result], name)
        self._last_name = name
        self._events.append(_without_kernel(name))

    def ran(self, call: Call, inputs: list[Allocation], result: Any) -> None:
        name, events = call.name, self._events
        cost = self._costs.get(call.key) or cost_of(call, result, self._target)
        in_backward = backward_id() != -1
        if in_backward:
            self._labels.backward_runs()
            if self._node is not None:
                self._note_node()
        elif self._node is not None:
            number = _torch.next_node_number()
            for allocation in inputs:
                allocation.last_read = number
        first_event = len(events)
        results = [result] if type(result) is Tensor else flat_tensors(result)
        if name == "native_dropout":
            results.reverse()  # the mask comes first, and order decides fragmentation
        made = self._register(results, name)
        if not made and self._attribution is not None:
            self._attribution.follow_graph()
        if (not inputs or inputs[0].on_host) and self._ran_on_host(call, [a.on_host for a in inputs], result):
            for allocation in made:
                allocation.on_host = True
            events.append(_without_kernel(name))
        else:
            if cost.libraries:
                self._open_libraries(cost, in_backward)
            if cost.scratch:
                self._add_scratch(cost, first_event, len(made))
            if cost.assumption:
                self._assumptions.setdefault(cost.assumption, [])
            is_copy = name in ("copy_", "_to_copy") and self._target.is_gpu
            events.append(_as_transfer(call, cost.operator, [*made, *inputs]) if is_copy else cost.operator)
        if made:
            self._labels.made(name, inputs, made, result, in_backward)
            if name in _IN_PLACE_WHEN_UNOBSERVED and self._may_be_needless(call, result, in_backward):
                self._copy = (inputs[0], self._blocks[storage_id(result)])
        self._last_name = name

    def _note_node(self) -> None:
        node = _torch.running_node()
        if node is not None and (number := _torch.node_number(node)) != self._node:
            self._node = number
            self._events.append(Note("node", number))

    # Where real tensors and fake tensors differ.

    def _is_host_memory(self, tensor: Tensor) -> bool:
        return False

    def _ran_on_host(self, call: Call, hosts: list[bool], result: Any) -> bool:
        return bool(hosts) and all(hosts) and call.kwargs.get("device") is None

    def _met_external(self, tensor: Tensor) -> None:
        """A tensor from before the recording has turned up."""

    # Storages.

    def _origin(self) -> Origin:
        return NOWHERE if self._attribution is None else self._attribution.origin()

    def _track(self, tensor: Tensor, key: int, op: str, origin: Origin) -> Allocation:
        storage, shape = tensor.untyped_storage(), () if tensor.is_nested else tuple(tensor.shape)
        on_host, dtype = self._is_host_memory(tensor), _dtype_name(tensor.dtype)
        allocation = Allocation(storage.nbytes(), "temporaries", on_host, shape, dtype, op, *origin)
        block = self._blocks[key] = _Block(storage, self._release)
        block.allocation, block.key, block.size = allocation, key, allocation.bytes
        return allocation

    def _release(self, block: Any) -> None:
        if not self._is_open or block.key not in self._blocks:
            return
        del self._blocks[block.key]
        self._labels.released(block.allocation)
        if self._copy is not None and self._copy[0] is block.allocation:
            self._undo_copy(*self._copy)
        else:
            self._events.append(Release(block.allocation))

    def _allocations_of(self, tensor: Tensor) -> list[Allocation]:
        found = []
        for part in dense_parts(tensor):
            key = storage_id(part)
            if key not in self._blocks:
                self._met_external(tensor)
                allocation = self._track(part, key, "", NOWHERE)
                is_weight = isinstance(_torch.base_of(tensor), nn.Parameter)
                allocation.category = "parameters" if is_weight else "buffers"
                self._residents.append(allocation)
            found.append(self._blocks[key].allocation)
        return found

    def _register(self, tensors: list[Tensor], op: str) -> list[Allocation]:
        made, origin = [], None
        for tensor in tensors:
            for part in dense_parts(tensor):
                key = storage_id(part)
                block = self._blocks.get(key)
                if block is None or block.size != part.untyped_storage().nbytes():
                    made.append(self._track(part, key, op, origin := origin or self._origin()))
                    self._events.append(made[-1])
                    if block is not None:  # resized
                        self._events.append(Release(block.allocation))
        return made

    def _update_labels(self) -> None:
        if self._is_open:
            with _torch.no_function_modes():
                self._labels.find_optimizer_state()
            self._labels.forward_so_far()

    # Memory inside kernels.

    def _open_libraries(self, cost: Cost, in_backward: bool) -> None:
        for library in cost.libraries:
            if (library, in_backward) not in self._workspaces:  # backward has a thread of its own
                workspace = Allocation(workspace_bytes(library, self._target), "workspaces", op=library)
                self._workspaces[library, in_backward] = workspace
                self._events.append(workspace)

    def _add_scratch(self, cost: Cost, first_event: int, results: int) -> None:
        name, events, end = cost.operator.name, self._events, len(self._events)
        origin = self._origin()
        for stage in reversed(cost.scratch):
            taken = [
                Allocation(size, "workspaces", False, (), "", name, *origin, stage.optional)
                for size in stage.sizes
            ]
            released = map(Release, reversed(taken))
            at = first_event if stage.throughout else end
            if stage.results_to_come:
                at = first_event + max(results - stage.results_to_come, 0)
            if stage.throughout:
                events[at:at] = taken
                events += released
            else:
                events[at:at] = [*taken, *released]
            self._uncertain_bytes = max(self._uncertain_bytes, stage.uncertain_bytes)

    # Copies that only observing causes.

    def _may_be_needless(self, call: Call, result: Tensor, in_backward: bool) -> bool:
        operand = call.args[0]
        if call.is_sparse or not isinstance(operand, Tensor) or operand.shape != result.shape:
            return False
        if operand.untyped_storage().nbytes() != result.untyped_storage().nbytes():
            return False
        if in_backward and not torch.is_grad_enabled():
            return storage_users(storage_id(operand)) <= _SOLE_USERS
        # A linear layer adds its bias to the product of a strided input.
        return call.name == "add" and self._last_name == "_unsafe_view" and call.tensors[-1].dim() == 1

    def _undo_copy(self, operand: Allocation, block: _Block) -> None:
        """The operand died before the next operator, so an unobserved run would have written into it."""
        self._copy = None
        if self._blocks.get(block.key) is not block:
            self._events.append(Release(operand))
            return
        position = len(self._events) - 1
        while self._events[position] is not block.allocation:
            position -= 1
        del self._events[position]
        self._labels.merged(block.allocation, operand)
        block.allocation = operand


def _as_transfer(call: Call, operator: Operator, ends: list[Allocation]) -> Operator:
    if len(ends) != 2 or ends[0].on_host == ends[1].on_host:
        return operator
    size, to_host, from_host = size_of(call.args[0]), ends[0].on_host, ends[1].on_host
    return dataclasses.replace(
        operator,
        bytes_moved=size,
        upload_bytes=size * from_host,
        download_bytes=size * to_host,
        syncs=not call["non_blocking"],
    )
