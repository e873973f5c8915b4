"""Compare a plan's gradients and buffers with the plain step's, on a few rows of a real batch."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from leanstep.analysis.profile import ForwardProfile
from leanstep.analysis.splits import guess_axes
from leanstep.backends.backend import Backend, size_of
from leanstep.core import trees
from leanstep.core.faults import Failure, PlanViolation, is_out_of_memory, tolerate
from leanstep.core.figures import Verification
from leanstep.core.plans import Plan
from leanstep.core.reasons import Code
from leanstep.core.resources import Resource
from leanstep.planner.decision import Decision
from leanstep.planner.fingerprint import Fingerprint, Nudged, fingerprint_of
from leanstep.planner.planner import Planner
from leanstep.planner.reference import run_by_blocks
from leanstep.runtime.hooks import Hooks
from leanstep.runtime.splitting import Axes, Split
from leanstep.strategies.accumulation import usable_split
from leanstep.strategies.base import Strategy
from leanstep.strategies.build import build_hooks, build_step
from leanstep.strategies.registry import STRATEGIES, claimant, claims, strategies_of, without
from leanstep.tracing.indices import CheckedIndices

_SPLIT, _PRECISION = claimant(Resource.BATCH), claimant(Resource.PRECISION)
_SHORT_AXIS = 128
_QUICK_SECONDS = 0.05  # for a forward pass: verification runs about twenty
_FULL_PRECISION = 2  # times the memory of a pass under autocast
_TRIES_BY_BLOCKS = 4
# Relative differences. Reordered sums give about 1e-6; the subtlest wrong split known gives 3e-4.
_STRICT, _WITH_TRACE, _LOW_PRECISION = 1e-4, 1e-3, 5e-2
_NOISE_LEEWAY, _MOST_NOISE = 1.5, 0.25


def verify(planner: Planner, decision: Decision, batch: Any) -> Verification | Failure:
    with warnings.catch_warnings(action="ignore"):  # they would be about the samples
        return _verify(planner, decision, batch)


def _verify(planner: Planner, decision: Decision, batch: Any) -> Verification | Failure:
    if claims(decision.plan, Resource.OPERATORS):
        result = verify(planner, replace(decision, plan=without(decision.plan, Resource.OPERATORS)), batch)
        note = " Compiled blocks that draw no random numbers are compared on their first call, given room."
        return result if isinstance(result, Failure) else replace(result, detail=result.detail + note)
    plan = decision.plan
    if not any(STRATEGIES[name].touches_gradients for name in plan.strategies):
        if all(STRATEGIES[name].role == "fixed" for name in plan.strategies):
            return Verification("verified", "The plan is the plain step.", 0.0)
        detail = "Gradients come from the plain step. The update was compared on trial tensors."
        return Verification("verified", detail, planner.predictor.analysis.traits.difference)
    obstacle = "no sample of the batch fits the budget in a plain step"
    try:
        for check in _checks(planner, decision, batch, planner.backend):
            try:
                if (found := check.run()) is not None:
                    return found
                obstacle = "the plain step's gradients on the sample are zero or not finite"
            except _ReferenceFailed as failure:
                obstacle = str(failure)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                obstacle = "the comparison ran out of memory"
    finally:
        for parameter in planner.predictor.workload.parameters():
            parameter.grad = None
    if needs_probe(planner, plan):
        doubt = usable_split(planner.predictor.analysis).doubt
        return Failure(_SPLIT, f"Nothing shows that a split is exact: {doubt}, and {obstacle}.")
    return Verification("unverified", f"{obstacle[0].upper()}{obstacle[1:]}.")


def needs_probe(planner: Planner, plan: Plan) -> bool:
    """Whether only real data can show that the plan's split is exact, as with `split_batch`."""
    split = usable_split(planner.predictor.analysis) if _SPLIT in plan else None
    return split is not None and bool(split.doubt) and not split.inexact


class _ReferenceFailed(Exception):
    pass


def _checks(planner: Planner, decision: Decision, batch: Any, backend: Backend) -> Iterator["_Check"]:
    """Samples whose plain step fits the device, then those that fit block by block, then one for the host."""
    predictor, plan, room = planner.predictor, decision.plan, decision.limits.room
    plain = Plan({name: s for name, s in plan.strategies.items() if not STRATEGIES[name].touches_gradients})
    whole, later = _elements(predictor.workload.batch), []
    weights = sum(map(size_of, predictor.workload.parameters()))
    fixed = weights + predictor.analysis.trained_bytes
    for sample, words, is_shortened in _samples(planner, plan, batch):
        check = _Check(planner, plan, plain, sample, words, backend, backend, is_shortened)
        share = _elements(sample) / whole
        if planner.is_measured:
            if not predictor.variant(plain, batch=sample, updates=False).error:
                yield check
        elif backend.is_accelerator:  # the cap shows whether it fits, sooner than a trace would
            profile = predictor.analysis.profile
            need = fixed + share * _FULL_PRECISION * max(0, profile.peak_bytes - weights)
            if need < room and share * profile.elapsed[-1] < _QUICK_SECONDS:
                if _waits_for_cudnn(profile):
                    yield replace(check, uses_cudnn=False)  # which may need more memory
                yield check
        elif fixed < room and planner.fits(predictor.variant(plain, batch=sample, updates=False), room):
            yield check
        later.append((share, check))
    if backend.is_accelerator:
        smallest = [check for _, check in sorted(later, key=lambda pair: pair[0])]
        yield from (replace(check, by_blocks=True) for check in smallest[:_TRIES_BY_BLOCKS])
        host = Backend(replace(backend.hardware, kind="cpu"), torch.device("cpu"))
        yield from (replace(check, reference_backend=host) for check in smallest[:1])


def _waits_for_cudnn(profile: ForwardProfile) -> bool:
    """cuDNN takes seconds to build a grouped convolution for each new shape.

    Its norms and recurrent layers are other operators than torch's own, so they must be compared as they are.
    """
    has_others = any(name.startswith(("cudnn_", "_cudnn_")) for name in profile.operators)
    return profile.has_grouped_convolutions and not has_others


def _elements(batch: Any) -> int:
    return max(1, sum(tensor.numel() for tensor in trees.tensors_in(batch)))


def _samples(planner: Planner, plan: Plan, batch: Any) -> Iterator[tuple[Any, str, bool]]:
    analysis = planner.predictor.analysis
    split = analysis.split if isinstance(analysis.split, Split) else analysis.split.guess
    if split is not None and split.splitter is not None:
        micro_batches = plan.strategies.get(_SPLIT, {}).get("pieces", 1)
        for count in dict.fromkeys((max(1, micro_batches // 2), micro_batches, 2 * micro_batches)):
            sample = split.parts(batch, count)[0] if count > 1 else batch
            if _SPLIT not in plan or len(split.parts(sample, 2)) > 1:
                yield sample, "a micro-batch from split_batch", False
        return
    axes = split.axes if split is not None else next(guess_axes(batch), {})
    split = Split(axes)
    rows = split.rows(batch)
    for size in dict.fromkeys(min(size, rows) for size in (5, 3, 2, 16, rows)):
        # Spread over the batch, whose rows may be sorted.
        sample = (
            split.take(batch, [i * (rows - 1) // max(1, size - 1) for i in range(size)]) if axes else batch
        )
        if size < rows and not isinstance(analysis.split, Split):
            sample = _renumbered(sample, axes, rows, size)
        words = f"{size} rows" if 1 < size < rows else "the whole batch"
        yield sample, words, False
        if (short := _shortened(sample, split)) is not None:
            yield short, f"{words}, cut to {_SHORT_AXIS} positions", True


def _renumbered(sample: Any, axes: Axes, rows: int, size: int) -> Any:
    """With what may be row numbers in other inputs, as a graph's edges are, brought into the sample."""

    def within(path: trees.Path, leaf: Any) -> Any:
        if path in axes or not isinstance(leaf, Tensor) or leaf.dtype not in (torch.int32, torch.int64):
            return leaf
        is_dense = leaf.layout == torch.strided and leaf.dim() and leaf.numel()
        return leaf % size if is_dense and leaf.min() >= 0 and leaf.max() < rows else leaf

    return trees.map_leaves(within, sample)


def _shortened(batch: Any, split: Split) -> Any:
    """The batch with its longest axis cut short, which for a sequence is still a valid input."""
    tensors = {p: t for p, t in trees.leaves(batch).items() if isinstance(t, Tensor)}
    longest = max((size for tensor in tensors.values() for size in tensor.shape), default=0)

    def short(path: trees.Path, leaf: Any) -> Any:
        if path not in tensors or leaf.layout != torch.strided:
            return leaf
        keep = [size != longest or split.axes.get(path) == axis for axis, size in enumerate(leaf.shape)]
        return leaf[tuple(slice(None if whole else _SHORT_AXIS) for whole in keep)].contiguous()

    return trees.map_leaves(short, batch) if longest > _SHORT_AXIS else None


@dataclass(frozen=True)
class _Check:
    planner: Planner
    plan: Plan
    plain: Plan
    sample: Any
    words: str
    backend: Backend
    reference_backend: Backend
    is_shortened: bool
    by_blocks: bool = False
    uses_cudnn: bool = True

    def run(self) -> Verification | Failure | None:
        """None if the sample proves nothing."""
        exact = self.plan.using(_PRECISION, None) if self._runs_without_autocast() else self.plan
        plain = self.plain.using(_PRECISION, exact.strategies.get(_PRECISION))
        on_host, analysis = self.reference_backend is not self.backend, self.planner.predictor.analysis
        half = _PRECISION in exact or analysis.profile.has_own_autocast
        half |= any(p.element_size() < 4 for p in analysis.workload.parameters())
        tolerance = _LOW_PRECISION if half or on_host else _WITH_TRACE
        differences = []
        whole = exact.using(_SPLIT, None)
        same_draws = Plan(
            {
                s.name: s.settings()
                for s in strategies_of(whole)
                if s.numerics(analysis) != "other_random_draws"
            }
        )
        for part in (part for part in dict.fromkeys((same_draws, whole)) if part != plain):
            # With the same random draws if it can be, and twice: a recomputation must leave nothing behind.
            random = part == same_draws and not on_host
            reference = self._reference(plain, random=random, passes=2)
            if not reference.is_informative:
                return None
            difference, what = self._compare(reference, part, random=random, passes=2)
            if not difference <= tolerance and half:
                tolerance = max(tolerance, self._noise(reference, plain, random=not on_host, passes=2))
            if not difference <= tolerance:
                return self._blame(reference, part, plain, tolerance, what, random=random)
            differences.append(difference)
        lowered = None
        if _SPLIT in exact or exact != self.plan:
            reference = self._reference(plain, random=False)
            if not reference.is_informative:
                return None
            if _SPLIT in exact:
                split = usable_split(analysis)
                difference, what = self._compare(reference, exact, random=False)
                if split.inexact:
                    return Verification(
                        "unverified", f"The split is inexact, as you allowed: {what}.", difference
                    )
                if split.doubt and (half or on_host):
                    raise _ReferenceFailed("rounding here is too coarse for the probe")
                if not difference <= tolerance and half:
                    tolerance = max(tolerance, self._noise(reference, plain, random=False))
                if not difference <= (_STRICT if split.doubt else tolerance):
                    text = f"Splitting the batch would change the result: on {self.words}, {what}."
                    return Failure(_SPLIT, text, code=Code.SPLIT_DIFFERS)
                differences.append(difference)
            if exact != self.plan and not self.is_shortened:  # rounding grows with the length
                lowered = self._precision_difference(reference)
        where = ", run on the host" if on_host else ""
        detail = f"Gradients and buffers were compared with the plain step's on {self.words}{where}."
        return Verification("verified", detail, max(differences, default=0.0), lowered)

    def _noise(self, reference: Fingerprint, plain: Plan, *, random: bool, passes: int = 1) -> float:
        """What rounding alone explains. In a deep 16-bit model, another last bit changes all that follow."""
        with Nudged():
            noise = reference.difference(self._reference(plain, random=random, passes=passes))[0]
        return min(_NOISE_LEEWAY * noise, _MOST_NOISE)

    def _precision_difference(self, reference: Fingerprint) -> float | None:
        try:
            difference = self._compare(reference, self.plan, random=False)[0]
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return None  # which must not cost the comparisons that were made
        return difference if difference < float("inf") else None

    def _runs_without_autocast(self) -> bool:
        predictor = self.planner.predictor
        return _PRECISION not in self.planner.base or not predictor.outcome(Plan()).error

    def _fingerprint(
        self, plan: Plan, backend: Backend, random: bool, passes: int, *, is_reference: bool = False
    ) -> Fingerprint:
        analysis = self.planner.predictor.analysis
        plan = Plan({s.name: s.for_sample(self.sample, analysis).settings() for s in strategies_of(plan)})
        step = build_step(analysis.workload, plan, analysis, backend)
        if is_reference and self.by_blocks:
            self._by_blocks(step.hooks)
        has_indices = any(not tensor.is_floating_point() for tensor in trees.tensors_in(self.sample))
        if has_indices and backend.is_accelerator and is_reference:
            step.hooks.around_forward.append(CheckedIndices)
            step.hooks.has_modes = True
        step.hooks.placement.expandable_segments = claims(self.plan, Resource.ALLOCATOR)
        step.hooks.arrange()
        return fingerprint_of(
            step,
            self.sample,
            random=random or not analysis.profile.draws_random,
            passes=passes,
            changed=analysis.step_effects.tensors,
            uses_cudnn=self.uses_cudnn,
        )

    def _by_blocks(self, hooks: Hooks) -> None:
        analysis = self.planner.predictor.analysis
        planned = build_hooks(analysis.workload, self.plan, analysis, self.backend)
        on_host = planned.placement.weights_on_host
        left, blocks = set(on_host), {}
        for block in sorted(planned.wrappers, key=lambda block: len(block.modules())):  # the innermost first
            if weights := [p for p in analysis.partitioner.own_weights(block) if p in left]:
                blocks[block] = weights
                left.difference_update(weights)
        for weight in left:  # a table that several modules read
            holders = analysis.partitioner.holders(weight)
            if not analysis.partitioner.is_read_only_in(weight, holders):
                on_host.discard(weight)
                continue
            for block in holders:
                blocks.setdefault(block, []).append(weight)
        run_by_blocks(hooks, planned.placement, blocks)

    def _reference(self, plain: Plan, *, random: bool, passes: int = 1) -> Fingerprint:
        if self.reference_backend is not self.backend:
            plain = Plan({name: s for name, s in plain.strategies.items() if name == _PRECISION})
        try:
            return self._fingerprint(plain, self.reference_backend, random, passes, is_reference=True)
        except Exception as error:
            message = f"the plain step failed on {self.words}: {tolerate(error, 'The plain step')[:-1]}"
        raise _ReferenceFailed(message)

    def _compare(
        self, reference: Fingerprint, plan: Plan, *, random: bool, passes: int = 1
    ) -> tuple[float, str]:
        try:
            return reference.difference(self._fingerprint(plan, self.backend, random, passes))
        except PlanViolation as violation:
            return float("inf"), str(violation)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return float("inf"), f"the step fails ({tolerate(error, 'Verification')[:-1]})"

    def _blame(
        self, reference: Fingerprint, plan: Plan, plain: Plan, tolerance: float, what: str, *, random: bool
    ) -> Failure:
        def fails(name: str, settings: dict[str, Any]) -> bool:
            difference, _ = self._compare(reference, plain.using(name, settings), random=random, passes=2)
            return not difference <= tolerance

        def guilty_blocks(strategy: Strategy) -> list[str]:
            halves = [half for half in strategy.halves() if fails(strategy.name, half.settings())]
            return [b for half in halves for b in guilty_blocks(half)] or strategy.suspects()

        suspects = [name for name in STRATEGIES if name in plan and name not in plain]
        name = suspects[-1]
        if len(suspects) > 1:
            name = next((name for name in suspects if fails(name, plan.strategies[name])), name)
        strategy = STRATEGIES[name].from_settings(plan.strategies[name])
        blocks = guilty_blocks(strategy)
        return Failure(name, f"It changed the result: on {self.words}, {what}.", tuple(blocks))
