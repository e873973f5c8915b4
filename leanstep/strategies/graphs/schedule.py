"""Replay a step's passes where their shapes recur, and run them as usual where they do not."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.backends.graph_pool import GraphPool
from leanstep.core import tracer, trees
from leanstep.core.faults import PlanViolation, is_out_of_memory, logger, tolerate
from leanstep.core.reasons import Code
from leanstep.runtime.generators import RandomState, outside_torch
from leanstep.runtime.passes import Passes
from leanstep.runtime.samples import is_like, sample_of
from leanstep.runtime.schedule import MicroBatches, Schedule
from leanstep.runtime.splitting import LossWeights, Split
from leanstep.strategies.graphs.calls import Decisions, Unrepeatable
from leanstep.strategies.graphs.decisions import Observed
from leanstep.strategies.graphs.passes import Gradients, GraphedPass, signature

NAME = "cuda_graphs"
MOST_GRAPHS = 16  # of one plan
LAUNCH_OPERATORS = 120  # what the host does before the first replay, in the time of so many operators
_MOST_REMEMBERED = 256  # shapes that have been run once
# Graphs are given up once steps that could not be replayed have used up the credit that replays earn.
_CREDIT, _RECAPTURE = 24, 6
_TOLERANCE = 0.1  # of the first replay's gradients. A stale input or another mask gives about 1
Result = tuple[Tensor, Any]


class _Missed(Exception):
    """This step cannot be replayed."""

    def __init__(self, reason: str, *, is_stale: bool = False) -> None:
        super().__init__(reason)
        self.is_stale = is_stale  # and neither can any later one, by these graphs


class Graphed:
    def __init__(
        self, inner: Schedule, trained: list[Tensor], *, decides: bool, check_seconds: float
    ) -> None:
        """`decides` says that the user's code branches on tensors."""
        self.inner, self._trained, self._decides, self._check_seconds = inner, trained, decides, check_seconds
        self._warm: OrderedDict[Any, Decisions] = OrderedDict()  # by the shapes of a step's passes
        self._ever_captured: set[Any] = set()
        self._credit, self._is_verified = _CREDIT, False
        self._simulated: tuple[Gradients, Any] | None = None

    def run(self, passes: Passes, batch: Any, *, train: bool) -> Result:
        pool = passes.hooks.backend.graph_pool
        if train and tracer.simulated():
            return self._simulate(passes, batch)
        if not train or pool is None or passes.hooks.progress.snapshot is None:  # no step could be taken back
            return self.inner.run(passes, batch, train=train)
        shapes = [signature(part, pool.device) for part in self._micro_batches(batch)]
        key = None if None in shapes else tuple(shapes)
        try:
            if key not in self._warm:
                raise _Missed("the batches' shapes do not recur")
            result = self._replay(passes, pool, batch, shapes)
            self._credit = min(_CREDIT, self._credit + 1)
            return result
        except _Missed as missed:
            reason, is_stale = str(missed), missed.is_stale
        logger.debug("The step is not replayed: %s", reason)
        if is_stale:
            _close(passes, pool)
        self._spend(_RECAPTURE if is_stale else 1, reason)
        if key in self._warm:
            _take_back(passes)
        return self._run_as_usual(passes, pool, batch, key)

    def _spend(self, credit: int, reason: str) -> None:
        self._credit -= credit
        if self._credit < 0:
            raise PlanViolation(NAME, reason, Code.LASTING)

    def _split(self, batch: Any) -> tuple[Split, list[Any]] | None:
        if isinstance(self.inner, MicroBatches) and (count := self.inner.count(batch)) > 1:
            return self.inner.split, self.inner.split.parts(batch, count)
        return None

    def _micro_batches(self, batch: Any) -> Iterator[Any]:
        if (found := self._split(batch)) is None:
            yield batch
        else:
            yield from (found[0].micro_batch(batch, part) for part in found[1])

    def _gradients(self, passes: Passes, pool: GraphPool) -> Gradients:
        """Plans for other shapes share them, as they share the pool."""
        found = pool.contents.get(Gradients)
        if found is not None and (found.are_kept_elsewhere() or found.tensors.keys() != set(self._trained)):
            found = None
            _close(passes, pool)
        pool.contents[Gradients] = found = found or Gradients(self._trained)
        return found  # type: ignore[no-any-return]

    def _run_as_usual(self, passes: Passes, pool: GraphPool, batch: Any, key: Any) -> Result:
        passes.hooks.clear_gradients()
        gradients, observed = self._gradients(passes, pool), Observed()
        gradients.begin()
        before = pool.allocated_bytes()
        with (
            pool.lent() if pool.has_graphs else nullcontext(),
            passes.watched(observed if self._decides else None),
        ):
            result = self.inner.run(passes, batch, train=True)
        gradients.end(gradients.written())
        if pool.has_graphs:
            result = trees.map_tensors(Tensor.clone, result)
            if pool.allocated_bytes() > before:  # the code has kept a tensor, which a replay would overwrite
                pool.close()
        self._warm.pop(key, None)
        if key is not None and (decisions := observed.decisions()) is not None:
            self._warm[key] = decisions
            if len(self._warm) > _MOST_REMEMBERED:
                self._warm.popitem(last=False)
        return result

    def _replay(self, passes: Passes, pool: GraphPool, batch: Any, shapes: list[Any]) -> Result:
        key, hooks, expected = tuple(shapes), passes.hooks, None
        gradients = self._gradients(passes, pool)
        graphs: dict[Any, GraphedPass] = pool.contents.setdefault(self, {})
        if missing := set(shapes) - graphs.keys():
            if len(graphs) + len(missing) > MOST_GRAPHS:
                raise _Missed(f"the batches have more than {MOST_GRAPHS} shapes")
            # A step checks only its first graph, so all must agree with the code as it is at each capture.
            self._check(passes, [(graphed, graphed.batch) for graphed in graphs.values()])
            if missing & self._ever_captured:
                self._spend(_RECAPTURE, "other work keeps needing the graphs' memory")
            if not self._is_verified:
                self._run_as_usual(passes, pool, batch, key)
                expected = sample_of(hooks.gradients())
                _take_back(passes)
                if key not in self._warm or pool.contents.get(self) is not graphs:
                    raise _Missed("the micro-batches branch in different ways")
        gradients.begin()
        for shape, micro_batch in zip(shapes, self._micro_batches(batch), strict=True) if missing else ():
            if shape not in graphs:
                graphs[shape] = self._capture(passes, pool, micro_batch, batch, self._warm[key])
                self._ever_captured.add(shape)
        used = [graphs[shape] for shape in shapes]
        if any(graphed.record.has_moved() for graphed in set(used)):
            raise _Missed("a weight or a buffer keeps being replaced", is_stale=True)
        result = self._replay_all(passes, batch, used)
        gradients.end(set().union(*(graphed.written for graphed in set(used))))
        if expected is not None:
            if not is_like(sample_of(hooks.gradients()), expected, _TOLERANCE):
                raise PlanViolation(NAME, "a replay gave other gradients than the pass itself", Code.LASTING)
            self._is_verified = bool(expected.isfinite().all())
        return result

    def _capture(
        self, passes: Passes, pool: GraphPool, part: Any, batch: Any, decisions: Decisions
    ) -> GraphedPass:
        snapshot, weights = passes.hooks.progress.snapshot, self._weights(batch)
        assert snapshot is not None
        on_host = outside_torch(snapshot.scope.generators) + [torch.default_generator] * (
            pool.device.type != "cpu"
        )
        draws = RandomState(on_host)
        watcher, lead = (weights.watcher(), weights.count) if weights else (None, None)
        try:
            graphed = GraphedPass(pool, passes, part, pool.contents[Gradients], decisions, watcher, lead)
            if draws.advanced():
                raise Unrepeatable("the step draws random numbers on the host")
            if reason := _state_change(passes):
                raise Unrepeatable(reason)
            return graphed
        except Unrepeatable as error:
            reason, code = str(error), Code.LASTING
        except Exception as error:
            if isinstance(error, PlanViolation):
                raise
            failure = tolerate(error, "Capturing a CUDA graph")[:-1]
            reason, code = f"the capture failed: {failure}", Code.LASTING
            if is_out_of_memory(error):
                if pool.has_graphs and len(self._ever_captured) > 1:
                    raise _Missed("memory runs out while capturing", is_stale=True) from None
                reason, code = "memory ran out while capturing", Code.LARGER
        raise PlanViolation(NAME, reason, code)

    def _weights(self, batch: Any) -> LossWeights | None:
        if (found := self._split(batch)) is None:
            return None
        split, parts = found
        return LossWeights(split, split.rows(batch) if split.axes else len(parts))

    def _replay_all(self, passes: Passes, batch: Any, used: list[GraphedPass]) -> Result:
        """Everything is queued first, so that the checks run while the device works."""
        weights, results, rows = self._weights(batch), [], []
        to_check: list[tuple[GraphedPass, Any]] = []
        # The count is known only afterwards. The last one keeps the weights near 1, as fp16 needs.
        reference = self.inner.last_count or 1.0 if isinstance(self.inner, MicroBatches) else 1.0
        for graphed, part in zip(used, self._micro_batches(batch), strict=True):
            rows.append(weights.split.rows(part) if weights else 1)
            weight = (
                1.0 if weights is None else 1 / reference if weights.count else weights.share_of(rows[-1])
            )
            found = graphed.replay(passes, part, weight)
            results.append(trees.map_tensors(Tensor.clone, found))  # the next replay overwrites them
            if not to_check or graphed.has_other_values(part):
                to_check.append((graphed, part))
        self._check(passes, to_check)
        # The last one's copy would have to wait for its backward pass.
        readings = [result.readings for result in (*results[:-1], found) if result.readings is not None]
        values = iter(used[-1].graph.read(readings) if readings else ())
        for graphed, result, length in zip(used, results, rows, strict=True):
            if (counts := graphed.counts([] if result.readings is None else next(values))) is None:
                raise _Missed("the step branches on values that keep changing", is_stale=len(used) == 1)
            if weights is not None:
                if min(counts.values(), default=1) <= 0:
                    raise _Missed("micro-batches keep having nothing to count")
                weights.add_counted(result.loss, result.outputs, length, counts)
        if weights is None:
            return results[0].loss, results[0].outputs
        weights.check_weights()
        if weights.count is not None and isinstance(self.inner, MicroBatches):
            self.inner.last_count = counted = weights.count.denominator(weights.total())
            if counted != reference:
                passes.hooks.scale_gradients(reference / counted)
        return weights.loss(weights.total()), weights.outputs()

    def _check(self, passes: Passes, parts: list[tuple[GraphedPass, Any]]) -> None:
        hooks, snapshot = passes.hooks, passes.hooks.progress.snapshot
        assert snapshot is not None
        draws = RandomState(outside_torch(snapshot.scope.generators) if len(parts) > 1 else ())
        with hooks.detached():
            reason = next(filter(None, (graphed.record.difference(part) for graphed, part in parts)), "")
        reason = reason or _state_change(passes)
        if not reason and draws.advanced():
            reason = "the step draws random numbers on the host"
        if not reason and _torch.has_backward_hooks(snapshot.scope.reach.modules, hooks.parameters):
            raise PlanViolation(NAME, "a replay would skip a gradient hook", Code.LASTING)
        if reason:
            raise _Missed(reason, is_stale=True)

    def _simulate(self, passes: Passes, batch: Any) -> Result:
        if self._simulated is None:
            inputs = trees.map_tensors(
                lambda t: tracer.label(t.clone(), "inputs"), next(self._micro_batches(batch))
            )
            self._simulated = Gradients(self._trained), inputs
        self._simulated[0].begin()
        tracer.note("host", LAUNCH_OPERATORS * passes.hooks.backend.hardware.seconds_per_operator)
        with _noted_as_graph():
            result = self.inner.run(passes, batch, train=True)
        tracer.note("host", self._check_seconds)
        return trees.map_tensors(Tensor.clone, result)  # type: ignore[no-any-return]


@contextmanager
def _noted_as_graph() -> Iterator[None]:
    tracer.note("graph", True)
    try:
        yield
    finally:
        tracer.note("graph", False)


def _take_back(passes: Passes) -> None:
    assert passes.hooks.progress.snapshot is not None
    with passes.hooks.detached():  # as the model was when the snapshot was taken
        passes.hooks.progress.snapshot.restore()
    passes.hooks.clear_gradients()


def _state_change(passes: Passes) -> str:
    assert passes.hooks.progress.snapshot is not None
    with passes.hooks.detached():
        changed = passes.hooks.progress.snapshot.changed_names()
    return f"{min(changed)} changes in each forward pass" if changed else ""


def _close(passes: Passes, pool: GraphPool) -> None:
    passes.hooks.clear_gradients()
    pool.close()
