"""Turns operators and the lives of storages into a trace."""

import dataclasses
import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from leanstep.memory import internals
from leanstep.memory.attribution import Attribution, Origin
from leanstep.memory.calls import Call, Signature, size_of, tensors_of
from leanstep.memory.costs import Cost, cost_of
from leanstep.memory.cuda.scratch import workspace_bytes
from leanstep.memory.internals import backward_id, dense_parts, storage_id, storage_users
from leanstep.memory.target import Target
from leanstep.trace import Allocation, Category, Event, Note, Operator, Release, Trace
from leanstep.trees import tensors_in

# Under any dispatch mode torch copies in these, where it otherwise writes into the first argument.
_IN_PLACE_WHEN_UNOBSERVED = {"add", "index_put", "scatter_add", "scatter", "index_add", "masked_scatter"}
_SOLE_USERS = 2  # of a storage: one tensor, and the Python object that carries our weak reference
_NOWHERE = Origin()
_MOST_PLACES_PER_ASSUMPTION = 3


class _Block(weakref.ref):
    """A live storage."""

    __slots__ = ("allocation", "key")
    allocation: Allocation
    key: int


@functools.cache
def _view_operator(name: str) -> Operator:
    return Operator(name, kernels=0)


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Ledger:
    """The observer behind `leanstep.marks`, for real tensors and for phantoms alike."""

    simulated = False

    def __init__(self, target: Target, attribution: Attribution | None) -> None:
        self._target, self._attribution = target, attribution
        self._residents: list[Event] = []  # what was there before the first event, whenever it is found
        self._events: list[Event] = []
        self._blocks: dict[int, _Block] = {}
        self._workspaces: dict[tuple[str, bool], Allocation] = {}
        self._since_backward: dict[Allocation, bool] = {}  # with whether autograd was recording
        self._copy: tuple[Allocation, _Block] | None = None  # an operand, and its needless copy
        self._last_name = ""
        self._assumptions: dict[str, list[str]] = {}
        self._uncertain_bytes = 0
        self._models: list[weakref.ref[nn.Module]] = []
        self._optimizers: list[weakref.ref[torch.optim.Optimizer]] = []
        self._is_open = True

    # What users of a recording call.

    def adopt(self, model: nn.Module | None = None, optimizer: Any = None, batch: Any = None) -> None:
        """Label the tensors of these objects. Those not yet seen count as resident from the start."""
        with internals.no_function_modes():
            if model is not None:
                if all(known() is not model for known in self._models):
                    self._models.append(weakref.ref(model))
                self._adopt_model(model)
            if optimizer is not None and all(known() is not optimizer for known in self._optimizers):
                self._optimizers.append(weakref.ref(optimizer))
            self._label_training_state()
            for tensor in tensors_in(batch):
                self._settle(tensor, "inputs")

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
        with internals.no_function_modes():
            return any(storage_id(part) in self._blocks for part in dense_parts(tensor))

    def restart(self) -> None:
        """Drop the history, so that a long loop does not pile it up. What is alive becomes resident."""
        self._residents, self._events, self._copy = list(self.live()), [], None
        alive = set(map(id, self._residents))
        self._since_backward = {a: flag for a, flag in self._since_backward.items() if id(a) in alive}
        if self._attribution is not None:
            self._attribution.forget_graph()

    def close(self) -> None:
        self._update_labels()
        self._is_open = False

    # The observer of `leanstep.marks`.

    def note(self, kind: str, value: Any = None) -> None:
        if kind == "step":
            with internals.no_function_modes():
                self._label_training_state()
        self._events.append(Note(kind, value))

    def label(self, tensor: Tensor, category: Category) -> None:
        with internals.no_function_modes():
            self._settle(tensor, category)

    def put_on_host(self, tensor: Tensor) -> None:
        with internals.no_function_modes():
            for allocation in self._allocations_of(tensor):
                allocation.on_host = True

    def is_on_host(self, tensor: Tensor) -> bool:
        with internals.no_function_modes():
            blocks = (self._blocks.get(storage_id(part)) for part in dense_parts(tensor))
            return any(block is not None and block.allocation.on_host for block in blocks)

    def assume(self, text: str, uncertain_bytes: int = 0) -> None:
        places = self._assumptions.setdefault(text, [])
        self._uncertain_bytes = max(self._uncertain_bytes, uncertain_bytes)
        if self._attribution is not None and len(places) < _MOST_PLACES_PER_ASSUMPTION:
            source = self._attribution.origin().source
            if source and source not in places:
                places.append(source)

    # What the dispatch modes call.

    def meet(self, tensors: list[Tensor]) -> list[Allocation]:
        """The allocations behind an operator's arguments, before it runs."""
        self._copy = None
        found = []
        for tensor in tensors:
            block = self._blocks.get(storage_id(tensor)) if tensor.layout is torch.strided else None
            found += self._allocations_of(tensor) if block is None else (block.allocation,)
        return found

    def viewed(self, signature: Signature, args: tuple[Any, ...], result: Any) -> None:
        name = signature.name
        origin = _NOWHERE if self._attribution is None else self._attribution.origin()
        if name == "detach":  # autograd's own, mostly, and only under a dispatch mode
            if backward_id() != -1:
                self._label_if_gradient(result)
            return
        if name == "lift_fresh":
            for allocation in self._register(result, name, origin):
                # Such as an optimizer's count of steps.
                allocation.on_host |= self.simulated and self._target.is_cuda and not result.dim()
        elif name == "set_" or (isinstance(result, Tensor) and result.layout is not torch.strided):
            self._register(result, name, origin)
        self._last_name = name
        self._events.append(_view_operator(name))

    def ran(self, call: Call, inputs: list[Allocation], result: Any) -> None:
        cost = cost_of(call, result, self._target)
        origin = _NOWHERE if self._attribution is None else self._attribution.origin()
        in_backward = backward_id() != -1
        if in_backward and self._since_backward and not torch.is_grad_enabled():
            self._label_activations(only_recorded=False)
            self._since_backward = {}
        hosts = [allocation.on_host for allocation in inputs]
        on_host = bool(hosts) and all(hosts) and self._stays_on_host(call, result)
        first_event = len(self._events)
        made = self._register_results(call, result, origin)
        if on_host:
            for allocation in made:
                allocation.on_host = True
            self._events.append(_view_operator(call.name))
        else:
            operator = (
                self._as_transfer(call, cost.operator, hosts, made) if self._target.is_cuda else cost.operator
            )
            if cost.libraries:
                self._open_libraries(cost, in_backward)
            if cost.scratch:
                self._add_scratch(cost, first_event, len(made), origin)
            self._events.append(operator)
        if made:
            self._classify(call, inputs, result, made, in_backward)
        self._last_name = call.name

    # Storages.

    def _is_host_memory(self, tensor: Tensor) -> bool:
        return False

    def _met_stranger(self, tensor: Tensor) -> None:
        """A tensor from before the recording has turned up."""

    def _stays_on_host(self, call: Call, result: Any) -> bool:
        return call.kwargs.get("device") is None

    def _track(self, tensor: Tensor, key: int, op: str, origin: Origin) -> Allocation:
        storage = tensor.untyped_storage()
        allocation = Allocation(
            storage.nbytes(), "temporaries", self._is_host_memory(tensor), () if tensor.is_nested else tuple(tensor.shape),
            _dtype_name(tensor.dtype), op, origin.module, origin.source,
        )  # fmt: skip
        block = self._blocks[key] = _Block(storage, self._release)
        block.allocation, block.key = allocation, key
        return allocation

    def _release(self, block: Any) -> None:
        if not self._is_open or self._blocks.get(block.key) is not block:
            return
        del self._blocks[block.key]
        allocation = block.allocation
        self._since_backward.pop(allocation, None)
        if self._copy is not None and self._copy[0] is allocation:
            self._undo_copy(*self._copy)
        else:
            self._events.append(Release(allocation))

    def _allocations_of(self, tensor: Tensor) -> list[Allocation]:
        found = []
        for part in dense_parts(tensor):
            if part.is_meta:
                continue
            key = storage_id(part)
            if key not in self._blocks:
                self._met_stranger(tensor)
                allocation = self._track(part, key, "", _NOWHERE)
                is_weight = isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)
                allocation.category = "parameters" if is_weight else "buffers"
                self._residents.append(allocation)
            found.append(self._blocks[key].allocation)
        return found

    def _register(self, tensor: Tensor, op: str, origin: Origin) -> list[Allocation]:
        made = []
        for part in (
            (tensor,) if type(tensor) is Tensor and tensor.layout is torch.strided else dense_parts(tensor)
        ):
            key = storage_id(part)
            block = self._blocks.get(key)
            if (
                block is None or block.allocation.bytes != part.untyped_storage().nbytes()
            ) and not part.is_meta:
                made.append(self._track(part, key, op, origin))
                self._events.append(made[-1])
                if block is not None:  # resized
                    self._events.append(Release(block.allocation))
        return made

    def _register_results(self, call: Call, result: Any, origin: Origin) -> list[Allocation]:
        if type(result) is Tensor:
            return self._register(result, call.name, origin)
        return [made for tensor in tensors_of(result) for made in self._register(tensor, call.name, origin)]

    # Operators.

    @staticmethod
    def _as_transfer(call: Call, operator: Operator, hosts: list[bool], made: list[Allocation]) -> Operator:
        if call.name == "copy_" and len(hosts) == 2:
            to_host, from_host = hosts
        elif call.name == "_to_copy" and hosts and made:
            to_host, from_host = made[0].on_host, hosts[0]
        else:
            return operator
        if to_host == from_host:
            return operator
        size = size_of(call.args[0])
        return dataclasses.replace(
            operator, bytes_moved=size, upload_bytes=size * from_host, download_bytes=size * to_host,
            syncs=not call["non_blocking"],
        )  # fmt: skip

    def _open_libraries(self, cost: Cost, in_backward: bool) -> None:
        for library in cost.libraries:
            if (library, in_backward) not in self._workspaces:  # backward has a thread of its own
                workspace = Allocation(workspace_bytes(library, self._target), "workspaces", op=library)
                self._workspaces[library, in_backward] = workspace
                self._events.append(workspace)

    def _add_scratch(self, cost: Cost, first_event: int, results: int, origin: Origin) -> None:
        name = cost.operator.name
        end = len(self._events)
        for stage in reversed(cost.scratch):
            blocks = [
                Allocation(size, "workspaces", False, (), "", name, *origin, optional=stage.optional)
                for size in stage.sizes
                if size
            ]
            at = first_event + max(results - stage.results_to_come, 0) if stage.results_to_come else end
            self._events[at:at] = [*blocks, *map(Release, reversed(blocks))]

    def _classify(
        self, call: Call, inputs: list[Allocation], result: Any, made: list[Allocation], in_backward: bool
    ) -> None:
        name, is_recording = call.name, torch.is_grad_enabled()
        if (
            name == "_to_copy"
            and inputs
            and inputs[0].category == "parameters"
            and made[0].bytes < inputs[0].bytes
        ):
            made[0].category = "autocast_copies"
        elif is_recording or not in_backward:
            for allocation in made:
                self._since_backward[allocation] = is_recording
        elif name in ("clone", "new_empty_strided"):
            self._label_if_gradient(result)
        if name in _IN_PLACE_WHEN_UNOBSERVED and not call.is_sparse and made[0].bytes == inputs[0].bytes:
            operand = call.args[0]
            adds_bias = name == "add" and self._last_name == "_unsafe_view" and call.tensors[-1].dim() == 1
            if (adds_bias or (in_backward and not is_recording)) and operand.shape == result.shape:
                if adds_bias or storage_users(storage_id(operand)) <= _SOLE_USERS:
                    self._copy = (inputs[0], self._blocks[storage_id(result)])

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
        if block.allocation in self._since_backward:
            self._since_backward[operand] = self._since_backward.pop(block.allocation)
        block.allocation = operand

    # Categories.

    def _settle(self, tensor: Tensor, category: Category, module: str | None = None) -> None:
        for allocation in self._allocations_of(tensor):
            allocation.category = category
            if module is not None:
                allocation.module = module

    def _adopt_model(self, model: nn.Module) -> None:
        if self._attribution is not None:
            self._attribution.name_modules(model)
        seen: set[int] = set()  # a tied weight belongs to its first owner
        for name, module in model.named_modules():
            owned: list[tuple[Category, Any]] = [
                ("parameters", module.parameters(False)),
                ("buffers", module.buffers(False)),
            ]
            for category, tensors in owned:
                for tensor in tensors:
                    if id(tensor) not in seen and not nn.parameter.is_lazy(tensor):
                        seen.add(id(tensor))
                        self._settle(tensor, category, name)
                        if tensor.is_leaf and tensor.grad is not None:
                            self._settle(tensor.grad, "gradients", name)

    def _module_of(self, tensor: Tensor) -> str:
        return next((allocation.module for allocation in self._allocations_of(tensor)), "")

    def _label_if_gradient(self, tensor: Tensor) -> None:
        parameter = getattr(internals.running_node(), "variable", None)
        if parameter is not None and parameter.grad is None and tensor.shape == parameter.shape:
            owners = self._allocations_of(parameter)
            if (
                owners
                and owners[0].category == "parameters"
                and storage_id(tensor if tensor.layout is torch.strided else parameter)
                != (storage_id(parameter) if tensor.layout is torch.strided else 0)
            ):
                self._settle(tensor, "gradients", owners[0].module)

    def _label_training_state(self) -> None:
        for optimizer in filter(None, (known() for known in self._optimizers)):
            for parameter, state in list(optimizer.state.items()):
                module = self._module_of(parameter) if isinstance(parameter, Tensor) else ""
                for tensor in tensors_of(list(state.values()) if isinstance(state, dict) else state):
                    for allocation in self._allocations_of(tensor):
                        if allocation.category != "parameters":
                            allocation.category, allocation.module = "optimizer_state", module

    def _label_activations(self, *, only_recorded: bool) -> None:
        """What a forward pass leaves alive until backward begins is what it saved."""
        for allocation, was_recorded in list(self._since_backward.items()):
            if allocation.category == "temporaries" and (was_recorded or not only_recorded):
                allocation.category = "activations"

    def _update_labels(self) -> None:
        if self._is_open:
            with internals.no_function_modes():
                self._label_training_state()
            self._label_activations(only_recorded=True)
