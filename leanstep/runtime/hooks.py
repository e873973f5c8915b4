"""What strategies attach to a model and its optimizers. None of it needs a closure."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import IntEnum, auto
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from leanstep import _torch
from leanstep.backends.backend import Backend
from leanstep.core import tracer
from leanstep.core.faults import PlanViolation
from leanstep.core.resources import Resource
from leanstep.runtime.blocks import Block, Patches, Wrapper, patched, wrapped_forwards
from leanstep.runtime.eager import Eager
from leanstep.runtime.host_gradients import HostGradients
from leanstep.runtime.optimizer_traits import OptimizerTraits
from leanstep.runtime.placement import Placement, move_model, move_state, offload
from leanstep.runtime.quantized import rejoin, saves_made_visible
from leanstep.runtime.reducer import NoReducer, Reducer
from leanstep.runtime.scaling import LossScaler
from leanstep.runtime.snapshot import Snapshot
from leanstep.runtime.update import Updater, UpdateSettings, default_slice_bytes
from leanstep.runtime.weak import weakly
from leanstep.runtime.workload import Workload

Scope = Callable[[], AbstractContextManager[Any]]


class Layer(IntEnum):
    """The order in which strategies are applied. A later one's wrappers go around an earlier one's."""

    MODEL = auto()  # compiles or shards the model itself
    STEP = auto()
    OPERATORS = auto()  # swaps single operators, which a recomputation must swap too
    WEIGHTS = auto()
    RECOMPUTATION = auto()
    SAVED_TENSORS = auto()
    TILES = auto()  # goes both inside and around the other wrappers
    PASSES = auto()  # takes whole passes as the others have made them


@dataclass
class Progress:
    """How far the step that is running has got. The loop writes it, and strategies read it."""

    updater: Updater | None = None
    own_backward: bool = False  # the loss's backward pass is running, and not one started inside the loss
    final_backward: bool = False  # and no other will follow before the update
    between_calls: bool = False  # a replayed loop is at its own code, where no recorder runs in training
    backward_id: int = -1  # of the final one
    snapshot: Snapshot | None = None  # what a retry goes back to
    # For each call that is yet to be recomputed, the tensors that it can read. No update may touch them.
    still_read: dict[int, Collection[Tensor]] = field(default_factory=dict)
    # What the optimizer's own `zero_grad` left, if it has one. None stands for zeros.
    carried: dict[Tensor, Tensor | None] | None = None

    @property
    def has_updated(self) -> bool:
        """Some weight has changed, so the step cannot be taken back."""
        return self.updater is not None and self.updater.started


# For a loss function that replays a loop, and so has backward passes of its own.
running_progress: ContextVar[Progress] = ContextVar("running_progress")


def between_calls() -> bool:
    return (progress := running_progress.get(None)) is not None and progress.between_calls


class Hooks:
    """Block wrappers, scopes and the update's settings. With none set, they are the plain loop's."""

    def __init__(self, workload: Workload, backend: Backend, traits: OptimizerTraits) -> None:
        self.model, self.optimizer = workload.model, workload.optimizer
        self.backend, self.traits = backend, traits
        self.parameters = workload.parameters()
        self.claims: frozenset[Resource] = frozenset()  # of all the plan's strategies

        self.around_step: list[Scope] = []
        self.around_pass: list[Scope] = []  # one forward pass and its backward pass
        self.before_forward: list[Callable[[Any], None]] = []  # given what the pass will run on
        self.around_forward: list[Scope] = []
        # Given what the loss returned, these give it back with ordinary tensors for their stand-ins.
        self.after_loss: list[Callable[[Any], Any]] = []
        self.before_own_update: list[Callable[[], None]] = []  # of a loop, which may still hold stand-ins
        self.wrappers: dict[Block, list[Wrapper]] = {}
        self.layer = min(Layer)  # of the strategy that is being applied
        self.layers: dict[Wrapper, Layer] = {}
        self.has_modes = False  # something sees every operator
        self.autocast: Scope = nullcontext  # the one of `around_forward` that the user's code can tell
        self.keeps_graphs = False  # in the backend's pool, from one step to the next
        self.added_in_place: set[Tensor] = set()  # whose new gradient is never a tensor of its own
        self.eager = Eager()
        self.placement = Placement()
        self.update = UpdateSettings(default_slice_bytes(self.parameters))
        self.make_updater = Updater
        self.host_gradients = HostGradients(backend)
        self.scaler: LossScaler | None = None
        self.reducer: Reducer = NoReducer()
        self.progress = Progress()
        self._unwrapped: Patches = {}
        self._own_forwards: dict[nn.Module, Any] = {}
        self._assumptions: list[tuple[str, str, Callable[[], Any], Any]] = []

    def wrap(self, block: Block, wrapper: Wrapper) -> None:
        self.wrappers.setdefault(block, []).append(wrapper)
        self.layers[wrapper] = self.layer

    def assume(self, strategy: str, what: str, observe: Callable[[], Any]) -> None:
        """Have each step check that something is still as it was when the plan was made."""
        self._assumptions.append((strategy, what, observe, observe()))

    def own_forwards(self, blocks: Collection[Block]) -> list[Any]:
        """Each block's forward as the user has it. The wrappers go around the one that they first found."""
        found = [(block.module, vars(block.module).get("forward")) for block in blocks]
        patches = vars(self).get("_forwards", {})
        for module, forward in found:
            if forward is None or forward is not patches.get(module):
                self._own_forwards[module] = forward, _class_forward(type(module))
        return [self._own_forwards[module] for module, _ in found]

    @property
    def swaps_weights(self) -> bool:
        """Whether the modules hold other weights during a pass than between passes."""
        return Resource.RANKS in self.claims and Resource.WEIGHTS in self.claims

    def arrange(self) -> None:
        """Put weights and optimizer state in their places. Moves to the host come first, to make room."""
        backend, placement = self.backend, self.placement
        self.reducer.arrange()
        offloaded = offload(placement, self.optimizer, backend)
        if not tracer.simulated():
            backend.use_expandable_segments(placement.expandable_segments)
            rejoin(self.model)
            move_model(self.model, self.parameters, backend.device, but=placement.weights_on_host)
            fused, on_host = self.update.fused, placement.updated_on_host
            move_state(self.optimizer, backend.device, fused=fused, but=offloaded, updated_on_host=on_host)

    @cached_property
    def arrangement(self) -> Any:
        """Equal for two sets of hooks that want every tensor in the same place."""
        return self.placement.key(), self.update.fused, type(self.reducer)

    @cached_property
    def _forwards(self) -> Patches:
        return wrapped_forwards(self.wrappers)

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Inside, the model's blocks run through their wrappers."""
        with (
            self.eager.forced() if self.wrappers or self.has_modes else nullcontext(),
            patched(self._forwards) as self._unwrapped,
            saves_made_visible(),
        ):
            yield

    def detached(self) -> AbstractContextManager[Any]:
        """Inside `attached`: the blocks are the user's own again for a while."""
        return patched(self._unwrapped)

    def check_assumptions(self) -> None:
        for strategy, what, observe, planned in () if tracer.simulated() else self._assumptions:
            if observe() != planned:
                raise PlanViolation(strategy, f"{what} have changed")

    def begin_step(self) -> Updater:
        """Check the plan's assumptions, and return the updater that will take this step's gradients."""
        self.check_assumptions()
        self.progress.updater = self.make_updater(
            self.optimizer, self.backend, self.update, self.placement, self.traits
        )
        self.progress.updater.calls.eager = self.eager
        return self.progress.updater

    @contextmanager
    def in_backward(self, loss: Tensor, *, last: bool) -> Iterator[None]:
        """Encloses the backward pass of `loss`."""
        progress = self.progress
        progress.own_backward, progress.final_backward = True, last
        if last and self.update.early and loss.requires_grad:
            loss.register_hook(weakly(Hooks._note_backward, self))
        try:
            yield
        finally:
            progress.own_backward = progress.final_backward = False

    def _note_backward(self, _: Tensor) -> None:
        self.progress.backward_id = _torch.backward_id()

    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def scale_gradients(self, factor: float) -> None:
        if self.placement.weights_on_host:
            self.backend.join()  # gradients on the host must have arrived
        _torch.scale_all(self.gradients(), factor)
        self.host_gradients.scale(factor)

    def clear_gradients(self) -> None:
        self.host_gradients.waiting.clear()
        if not self.update.set_to_none:
            _torch.scale_all(self.gradients(), 0)
            return
        for parameter in self.parameters:
            parameter.grad = None


def _class_forward(kind: type) -> Any:
    return next(vars(base)["forward"] for base in kind.__mro__ if "forward" in vars(base))


@contextmanager
def entered(scopes: list[Scope]) -> Iterator[None]:
    with ExitStack() as stack:
        for scope in scopes:
            stack.enter_context(scope())
        yield


@contextmanager
def after_each_gradient(parameters: Iterable[Tensor], hook: Callable[[Tensor], None]) -> Iterator[None]:
    """Inside, `hook` is called with each trained parameter once a backward pass has added to its gradient."""
    with ExitStack() as stack:
        for parameter in parameters:
            if parameter.requires_grad:
                stack.callback(parameter.register_post_accumulate_grad_hook(hook).remove)
        yield
