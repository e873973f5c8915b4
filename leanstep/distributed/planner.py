"""Weighs whole replicas against sharded weights, and says how many cards a model needs."""

from dataclasses import replace

from leanstep.backends.backend import size_of
from leanstep.core.figures import Finding
from leanstep.core.plans import Plan
from leanstep.distributed.step import split_between_ranks
from leanstep.planner.budget import Limits
from leanstep.planner.planner import Decision, Planner
from leanstep.planner.predictor import NEVER
from leanstep.planner.search import Candidates, Search
from leanstep.reporting.report import Report
from leanstep.runtime.normalisers import Count
from leanstep.runtime.splitting import Split
from leanstep.strategies.base import Declined
from leanstep.strategies.ddp import DDP
from leanstep.strategies.fsdp import FSDP
from leanstep.strategies.registry import ACROSS_RANKS, STRATEGIES
from leanstep.strategies.sharded_optimizer import ShardedOptimizer
from leanstep.units import format_size

_MOST_RANKS, _MOST_GUESSES = 1024, 5
_SIDE_STREAMS_SHARE = 0.05  # left free if possible: FSDP2's streams each keep a cache of their own


class SharedPlanner(Planner):
    counts_cards = True  # a running job cannot change their number, and need not wait for the answer
    coupling = ""  # why real data showed that rows cannot be weighted

    def _offer(self, name: str) -> list[Candidates] | Declined:
        if name in ACROSS_RANKS and self.predictor.context.source != "predicted":
            return Declined("Its memory can be predicted only for a step that runs without data.")
        return super()._offer(name)

    def _search(self, base: Plan, limits: Limits, declined: dict[str, Declined]) -> Plan:
        """Sharding the weights changes what every other strategy is worth, so each side is searched."""
        judge = Search(
            self.predictor, {}, base, lambda o: self.fits(o, limits.room), limits.room, limits, effort=0
        )

        def added(plan: Plan, name: str) -> Plan | None:
            offer = declined.get(name) or self.offer(name)
            if isinstance(offer, Declined):
                declined[name] = offer
                return None
            plan = plan.using(name, offer[0][0])
            return None if self.predictor.outcome(plan).error else plan

        def merit(plan: Plan) -> tuple[bool, float]:
            fits = judge.fits(plan)
            return not fits, judge.cost(plan) if fits else self.predictor.outcome(plan).peak

        def with_shards(start: Plan) -> Plan:
            search = super(SharedPlanner, self)._search
            if not self.hardware.is_cuda:
                return search(start, limits, declined)
            spare = int(limits.room * _SIDE_STREAMS_SHARE)
            roomy = replace(limits, taken=limits.taken + spare)
            # Offloading a share of what is sharded already frees little, and its ladder takes many traces.
            plan = search(start, roomy, declined | {"optimizer_offload": Declined("")})
            if not judge.fits(plan):
                return search(start, limits, declined)
            # But it may spare micro-batches, each of which gathers every weight again.
            split = "gradient_accumulation" in plan
            return min(plan, search(start, roomy, declined), key=merit) if split else plan

        if FSDP.name in base:
            return with_shards(base)
        plans = []
        if self._replica_bytes() <= limits.room:
            plans.append(super()._search(base, limits, declined))
            if self.options.train and judge.fits(plans[0]) and (overlapped := added(plans[0], DDP.name)):
                plans.append(overlapped)
            costless = all(STRATEGIES[n].role == "free" or n in base for n in plans[0].strategies)
            if costless and judge.fits(plans[0]):
                return min(plans, key=merit)
        if sharded := added(base.using(ShardedOptimizer.name, None), FSDP.name):
            plans.append(with_shards(sharded))
        return min(plans, key=merit) if plans else super()._search(base, limits, declined)

    def _replica_bytes(self) -> int:
        """What no strategy takes from a rank that has the whole model. It only spares a hopeless search."""
        profile = self.predictor.analysis.profile
        gradients = [
            p for p in profile.gradient_order if p not in profile.sparse_gradients and self.options.train
        ]
        return sum(map(size_of, [*self.predictor.workload.parameters(), *gradients]))

    def annotate(self, report: Report, decision: Decision) -> None:
        ranks = self.options.ranks
        report.assumptions += [
            f"Figures are for one of {ranks} ranks, each with a batch of this size.",
            *self.caveats(),
        ]
        if self.hardware.is_cuda:
            report.assumptions.append(
                "Collectives are timed at the speed of the host link, which NVLink beats and a network may "
                "not reach. NCCL's own buffers lie outside the allocator, and are not counted."
            )
        shards = FSDP.name in decision.plan or ShardedOptimizer.name in decision.plan
        if self.counts_cards and (shards or not decision.fits) and (finding := self._fewest_ranks(decision)):
            report.findings.insert(0, finding)

    def caveats(self) -> list[str]:
        """Why the result may not be that of one process on the joined batch."""
        found = self.predictor.analysis.fact(split_between_ranks)
        if isinstance(found, Split) and not self.coupling:
            if len(found.divisors) == 1 or not any(isinstance(d, Count) for d in found.divisors):
                return []
            return [
                "The loss has terms that divide by different counts. The result equals one process on the "
                "joined batch only while those counts are in the same proportion on every rank."
            ]
        weighted = not isinstance(found, Split) and found.guess is not None
        reason = self.coupling if isinstance(found, Split) else found.reason
        result = "Each rank's loss is weighted by its count" if weighted else "The result is plain DDP's"
        return [
            f"{result}, and may differ from one process on the joined batch: {reason}. "
            "Each rank sees only its own rows, and rank 0's buffers are kept."
        ]

    def _fewest_ranks(self, decision: Decision) -> Finding | None:
        """Traces the leanest plan that keeps everything on the cards, for other numbers of them."""
        analysis, room = self.predictor.analysis, decision.limits.room
        plan = self.options.base
        for name in (
            "lean_update",
            FSDP.name,
            "sliced_loss",
            "sparse_products",
            "gradient_accumulation",
            "activation_checkpointing",
        ):
            if not isinstance(offer := decision.declined.get(name) or self.offer(name), Declined):
                plan = plan.using(name, offer[0][-1])
        plan = plan.using("mixed_precision", decision.plan.strategies.get("mixed_precision"))
        if FSDP.name not in plan:
            return None
        peaks: dict[int, int] = {}
        state = sum(map(size_of, analysis.profile.gradient_order)) * analysis.traits.state_copies
        shared = self._replica_bytes() + state
        low, high, count = 0, None, self.options.ranks
        try:
            while high is None or high - low > 1:
                analysis.ranks = count
                outcome = self.predictor.variant(plan if count > 1 else plan.using(FSDP.name, None))
                peaks[count] = outcome.peak
                low, high = (low, count) if self.fits(outcome, room) else (count, high)
                if outcome.peak == NEVER or (high is None and count >= _MOST_RANKS):
                    break
                count = _next_count(peaks, shared, room, low, high)
        finally:
            analysis.ranks = self.options.ranks
        if high is not None:
            return Finding(
                "cards_needed",
                f"This step needs {high} card{'s' * (high > 1)}",
                f"With {high}, the leanest plan that offloads nothing is predicted to peak at "
                f"{format_size(peaks[high])} on each.",
                f"Plan with --gpus {high} to see it. More cards leave room for a faster plan.",
            )
        if peaks[low] == NEVER or decision.fits:
            return None
        return Finding(
            "cards_needed",
            "More cards would not be enough on their own",
            f"With {low}, the leanest plan that offloads nothing is predicted to peak at "
            f"{format_size(peaks[low])} on each.",
            "More cards do not shrink gathered weights or activations. Use shorter rows or larger cards.",
        )


def _next_count(peaks: dict[int, int], shared: float, room: int, low: int, high: int | None) -> int:
    """Where to trace next. The peak is close to a + shared / count, and two traces correct `shared`."""
    (count, peak), *others = sorted(peaks.items(), key=lambda pair: abs(pair[1] - room))
    if others:
        shared = (peak - others[0][1]) / (1 / count - 1 / others[0][0])
    spare = 0.98 * room - (peak - shared / count)
    if shared > 0 and spare > 0 and len(peaks) < _MOST_GUESSES:
        guess = int(shared / spare) + 1
    else:
        guess = _MOST_RANKS if high is None else (low + high) // 2
    return max(low + 1, min(guess, _MOST_RANKS if high is None else high - 1))
