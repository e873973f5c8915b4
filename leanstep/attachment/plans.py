"""The plan for each of a loop's calls: a careful one at first, then one for the loop as it was seen."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from leanstep import _torch
from leanstep.attachment.programs import Call, OneCall, needing_the_step, run_program
from leanstep.attachment.recording import Recording
from leanstep.backends.backend import Backend, bytes_on
from leanstep.backends.select import backend_for, resolve_device, resolve_hardware
from leanstep.control.controller import Controller
from leanstep.control.job import SingleProcess
from leanstep.control.plan_cache import CachedPlan, Shape
from leanstep.control.record import Record
from leanstep.core import trees
from leanstep.core.errors import UsageError
from leanstep.core.faults import is_out_of_memory, logger, tolerate
from leanstep.core.options import Options
from leanstep.core.plans import Plan
from leanstep.planner.budget import Limits, resolve_limits
from leanstep.planner.measure import held_tensors
from leanstep.planner.planner import Planner
from leanstep.reporting.report import DoesNotFitError
from leanstep.runtime.hooks import Hooks
from leanstep.runtime.placement import move_state
from leanstep.runtime.workload import Workload, checked
from leanstep.strategies.base import Declined
from leanstep.strategies.registry import STRATEGIES, agreed_precision

T = TypeVar("T")
_MOST_RECORDINGS = 16
_MOVED_WHOLE = 0.8  # of the budget


@dataclass(frozen=True)
class Settings:
    """What the user has asked for. See `leanstep.attach`."""

    budget: int | str = "auto"
    mixed_precision: str = "auto"
    device: torch.device | str | None = None
    host_memory: int | str | None = None
    compile: bool = False
    plan: Any = None
    verify: bool = True

    def holds_back(self, model: nn.Module, device: torch.device) -> bool:
        """Whether the model is so large that only a plan should put it on the device."""
        if device.type == "cpu" or not (size := bytes_on(model.parameters(), "cpu")):
            return False
        backend = backend_for(resolve_hardware(device, None), resolve_device(device))
        return size > _MOVED_WHOLE * (
            resolve_limits(self.budget, None, backend).room - backend.allocated_bytes()
        )


@dataclass
class _Settled:
    """A plan for a recorded loop, and the calls that it has room for."""

    cached: CachedPlan
    shapes: list[Shape]
    gradients: int  # the most weights that had one when a call began


class Aside(SingleProcess):
    """Planning happens in the middle of the loop's step, which must not notice."""

    depth: ClassVar[int] = 0  # of planning, by any attachment

    def __init__(self, workload: Workload, backend: Backend) -> None:
        self._workload, self._is_on_cpu = workload, not backend.is_accelerator
        self.others: set[Tensor] = set()  # weights that the loop uses, besides the model's
        self._gradients: dict[Tensor, Tensor] = {}

    @contextmanager
    def as_whole(self) -> Iterator[None]:
        Aside.depth += 1
        try:
            self._take_gradients()
            with _torch.outside_scopes(), _garbage_collected() if self._is_on_cpu else nullcontext():
                yield
        finally:
            Aside.depth -= 1
            for weight in self.others:
                weight.grad = None  # what verification has left
            self.return_gradients()

    def attempt(self, run: Callable[[bool], Any], hooks: Hooks, *, rearranges: bool) -> Any:
        try:
            if rearranges:
                self._take_gradients()
            return super().attempt(run, hooks, rearranges=rearranges)
        finally:
            self.return_gradients()

    def _take_gradients(self) -> None:
        """Verifying and moving a weight both drop its gradient."""
        for weight in (*self._workload.parameters(), *self.others):
            if weight.grad is not None:
                self._gradients[weight], weight.grad = weight.grad.cpu(), None

    def return_gradients(self) -> None:
        while self._gradients:
            weight, gradient = self._gradients.popitem()
            weight.grad = gradient.to(weight.device)


class Plans:
    def __init__(self, model: nn.Module, optimizer: Optimizer, settings: Settings, owner: Any) -> None:
        """`owner` holds whatever else a loss function may change, which planning must put back."""
        self._others: list[nn.Module] = []  # called by the loop, such as a teacher
        workload = checked(Workload(model, optimizer, partial(run_program, (self._others, owner)), None))
        self.workload, where = workload, [weight.device for weight in workload.parameters()]
        home = next((device for device in where if device.type != "cpu"), where[0])
        device = resolve_device(home if settings.device is None else settings.device)
        self.backend = backend_for(resolve_hardware(device, None), device)
        self.moves = any(other != device for other in where)  # so the loop's inputs may be elsewhere
        held = bytes_on(held_tensors(workload), "cpu")
        limits = resolve_limits(settings.budget, settings.host_memory, self.backend, held)
        given = None if settings.plan is None else Plan.load(settings.plan)
        for name, reason in needing_the_step().items():
            if given is not None and name in given:
                raise UsageError(f"The plan's {name} cannot be used. {reason} Take it out of the plan.")
        precision = agreed_precision(settings.mixed_precision, given)
        options = Options(precision, verify=settings.verify, compile=settings.compile, owns_loop=False)
        self.aside = Aside(workload, self.backend)
        self.controller = Controller(workload, self.backend, limits, options, given, self.aside)
        self.controller.lessons.excluded |= needing_the_step()
        self._may_lower = precision == "auto"
        self.controller.lessons.precision = "no" if self._may_lower else precision
        self.latest: CachedPlan | None = None  # of any call
        self.trained: CachedPlan | None = None  # of a call with gradients
        self.accumulates = False  # gradients are in memory while the model runs
        self.misses = False  # a call has found no plan that has seen the loop
        self._settled: list[_Settled] = []
        self._seen: list[Shape] = []  # the calls of the recording that is under way
        self._seen_gradients = self._recordings = 0
        self.before_giving_up: list[Callable[[], None]] = []  # each changes the model, so that it may fit
        self._last_record: Record | None = None
        self._tightened: int | None = None  # the budget for evaluation, once that has run out
        self._largest = 0  # the volume of any call with gradients
        self._tight: set[str] = set()  # calls for which no plan allows for the unknown

    @property
    def record(self) -> Record | None:
        records = [settled.cached.record for settled in self._settled]
        return max(
            records, key=lambda record: record.volume, default=self._last_record or self.controller.record
        )

    def recording_for(self, call: Call) -> Recording | None:
        """A recording for the round that this call begins, unless a plan has seen such a round."""
        missed, self.misses = self.misses, False
        if self._recordings >= _MOST_RECORDINGS or not (missed or self._find(self._shape(call)) is None):
            return None
        self._recordings += 1
        self._seen, self._seen_gradients = [], 0
        return Recording()

    def train_loss(self, call: Call, action: Callable[[CachedPlan], T]) -> T:
        """Run `action` under a plan for a call that returns the loss, which leaves nothing to guess."""
        self.accumulates |= bool(self._count_gradients())
        return self._planned(call, action, gradients=self.accumulates)

    def train(self, call: Call, action: Callable[[CachedPlan], T], *, is_recorded: bool) -> T:
        """Run `action` under a plan with room for a module's call, and for the loop around it."""
        gradients, shape = self._count_gradients(), self._shape(call)
        if is_recorded:
            self._seen.append(shape)
            self._seen_gradients = max(self._seen_gradients, gradients)
        settled = self._find(shape)
        if settled is not None and gradients <= settled.gradients:
            return self._planned(call, action, gradients=True, guesses=True, start=settled.cached)
        if settled is not None:
            self.accumulates, self._settled = True, []
        self.misses |= not is_recorded
        return self._carefully(call, action)

    def evaluate(self, call: Call, action: Callable[[CachedPlan], T]) -> T:
        """Run a call without gradients. Only one that is larger than any in training gets its own plan."""
        leaves = trees.leaves((call.args, call.kwargs)).values()
        has_cache = any(trees.tensors_in(leaf) for leaf in leaves if not isinstance(leaf, Tensor))
        is_small = has_cache or self._shape(call).volume <= self._largest  # a cache grows with every call
        known = (cached for cached in (self.trained, self.latest) if cached is not None and is_small)
        start = next(filter(self.controller.is_current, known), None)
        lessons = self.controller.lessons
        # What an evaluation learns from running out of memory must not slow the training.
        in_training, lessons.tightened = lessons.tightened, self._tightened
        try:
            return self._planned(call, action, gradients=False, start=start)
        finally:
            self._tightened, lessons.tightened = lessons.tightened, in_training

    def is_on_host(self) -> bool:
        """Whether the model needs a plan to run at all."""
        if self.latest is None:
            return self.moves
        return bool(self.latest.attempts.step.hooks.placement.weights_on_host)

    def arranged_for_update(self) -> Hooks | None:
        """The hooks that the gradients were made under, with every tensor where they want it."""
        if self.trained is None:
            return None
        self.controller.arrange(self.trained)
        return self.trained.attempts.step.hooks

    def settle(self, recording: Recording, call: Call | None) -> bool:
        """Plan for the recorded loop, whose next round begins with `call`. Failing that, the guesses stay."""
        controller, lessons = self.controller, self.controller.lessons
        self._meet(recording.modules(), recording.trained())
        self.accumulates |= recording.repeats or bool(self._count_gradients())
        batch = recording.batch(gradients=self.accumulates)
        placed, record = lessons.placed, controller.record
        if not self._settled:  # the guesses may have put more on the host than the loop needs
            lessons.placed = Plan()
            controller.forget_plans()
        controller.chooser.simulated_bytes = recording.left_over
        if call is not None and recording.modules() == [call.function]:
            controller.chooser.simpler_batch = OneCall.batch_of(call, gradients=False, guesses=True)
        try:
            with _training(recording.trained()):
                actual = controller.shape_of(batch, train=True)
                cached = controller.prepare(batch, actual)
        except DoesNotFitError as refusal:
            logger.warning("leanstep: your loop may exceed the budget. %s", without_advice(refusal))
        except Exception as error:
            cause = "memory ran out." if is_out_of_memory(error) else tolerate(error, "Replaying the loop")
            logger.warning(
                "leanstep: the plan is a careful guess, as your loop could not be replayed: %s", cause
            )
            controller.record = record
        else:
            gradients = len(self.workload.parameters()) if self.accumulates else self._seen_gradients
            self._settled.append(_Settled(cached, _scaled(self._seen, actual, cached.shape), gradients))
            return True
        finally:
            controller.chooser.simulated_bytes, controller.chooser.simpler_batch = 0, None
        lessons.placed, self._recordings = placed, _MOST_RECORDINGS
        return False

    def hand_back(self) -> None:
        self._last_record, self.latest, self.trained = self.record, None, None
        self._settled.clear()
        if not self.backend.is_accelerator:
            return
        if self.controller.record is None:  # nothing has run, but state may have been loaded onto the host
            move_state(self.workload.optimizer, self.workload.parameters()[0].device)
        with self.aside.as_whole():
            self.controller.hand_back()

    def _count_gradients(self) -> int:
        return sum(
            p.grad is not None for group in self.workload.optimizer.param_groups for p in group["params"]
        )

    def _meet(self, modules: list[Any], weights: set[Tensor]) -> None:
        """Note what the loop uses besides the model, so that planning leaves it as it was."""
        own = set(self.workload.model.modules())
        self._others += [m for m in modules if isinstance(m, nn.Module) and m not in own | {*self._others}]
        weights = weights.union(*(module.parameters() for module in self._others))
        self.aside.others |= weights - set(self.workload.parameters())

    def _find(self, shape: Shape) -> _Settled | None:
        self._settled = [settled for settled in self._settled if self.controller.is_current(settled.cached)]
        holding = (s for s in self._settled if any(known.holds(shape) for known in s.shapes))
        return min(holding, key=lambda settled: settled.cached.shape.volume, default=None)

    def _shape(self, call: Call) -> Shape:
        return self.controller.shape_of({call.name: (call.args, call.kwargs)}, train=True)

    def _carefully(self, call: Call, action: Callable[[CachedPlan], T]) -> T:
        """Allow for a loss, for accumulation and for more calls, as far as the budget goes."""
        chooser = self.controller.chooser
        floor, chooser.floor = chooser.floor, partial(_precautions, self.controller.lessons.excluded)
        try:
            if call.name not in self._tight:
                with suppress(DoesNotFitError):
                    return self._planned(call, action, gradients=True, guesses=True, lowers=False)
                self._tight.add(call.name)
            return self._planned(call, action, gradients=False)
        finally:
            chooser.floor = floor

    def _planned(
        self,
        call: Call,
        action: Callable[[CachedPlan], T],
        *,
        gradients: bool,
        guesses: bool = False,
        lowers: bool = True,
        start: CachedPlan | None = None,
    ) -> T:
        controller, train = self.controller, torch.is_grad_enabled()
        batch = OneCall.batch_of(call, gradients=gradients, guesses=guesses)
        shape = controller.shape_of(batch, train=train)
        self._largest = max(self._largest, shape.volume * train)
        if start is None and not call.is_loss:
            self._meet([call.function], set())

        def run(cached: CachedPlan) -> T:
            self.aside.return_gradients()
            self.latest, self.trained = cached, cached if train else self.trained
            return action(cached)

        while True:
            try:
                result = controller.perform(batch, shape, run, start)
                break
            except DoesNotFitError:
                if not (lowers and train and (self.before_giving_up or self._may_lower)):
                    raise
            start = None
            if self.before_giving_up:
                self.before_giving_up.pop()()
                controller.forget_plans()
            else:
                self._may_lower, controller.lessons.precision = False, "auto"  # only as the last resort
        self._may_lower &= not train
        return result


@contextmanager
def _garbage_collected() -> Iterator[None]:
    """Planning leaves tensors in cycles. With older objects frozen, finding those is quick."""
    with ExitStack() as after:
        if not gc.get_freeze_count():
            gc.freeze()
            after.callback(gc.unfreeze)
            gc.collect()  # so that Python's own collections no longer wait for a quarter more objects
        after.callback(gc.collect)
        yield


def _precautions(excluded: dict[str, str], planner: Planner, limits: Limits) -> Plan:
    analysis, found = planner.predictor.analysis, {}
    for name, kind in STRATEGIES.items():
        with suppress(Declined):
            if name not in excluded and (strategy := kind.precaution(analysis, limits.room)):
                found[name] = strategy.settings()
    return Plan(found)


def without_advice(refusal: DoesNotFitError) -> str:
    return ". ".join(str(refusal).split(". ")[:2]) + "."


def _scaled(shapes: list[Shape], actual: Shape, planned: Shape) -> list[Shape]:
    """The calls' shapes, with the room to grow that the loop's plan has."""
    pairs = [
        pair for sizes in zip(actual.sizes, planned.sizes, strict=False) for pair in zip(*sizes, strict=False)
    ]
    grown = {size: min(new for old, new in pairs if old == size) for size, _ in pairs}
    return [
        Shape(shape.kind, tuple(tuple(grown.get(size, size) for size in sizes) for sizes in shape.sizes))
        for shape in dict.fromkeys(shapes)
    ]


@contextmanager
def _training(weights: set[Tensor]) -> Iterator[None]:
    """A loop with several optimizers may freeze each model in turn."""
    with ExitStack() as undo:
        for weight in weights:
            undo.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(True)
        yield
