"""Searches on estimates, traces the winner, and corrects the estimates by what the trace shows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

from leanstep.analysis.analysis import Analysis
from leanstep.core import progress
from leanstep.core.faults import logger
from leanstep.core.hardware import Hardware
from leanstep.core.plans import Plan, Settings
from leanstep.core.resources import Resource
from leanstep.core.trace import Operator, Trace
from leanstep.planner.all_on import SLIGHT, all_on, without_ruled_out
from leanstep.planner.budget import Limits
from leanstep.planner.decision import Decision
from leanstep.planner.predictor import Outcome
from leanstep.planner.search import NEVER, Choice, Score, Search
from leanstep.planner.sharding import search_across_ranks
from leanstep.strategies.base import Declined, Strategy
from leanstep.strategies.registry import STRATEGIES, claims, only, strategies_of, without
from leanstep.tracing.allocator import reserved_bytes
from leanstep.tracing.footprint import safety_margin
from leanstep.tracing.timing import last_step, remapping_seconds, step_seconds
from leanstep.units import MIB

if TYPE_CHECKING:
    from leanstep.planner.planner import Planner

_EFFORT = 80_000  # traced operators, after which only what has been recorded refines a plan
_MOST_TRACES = 24  # likewise, where each candidate is traced or run
_LARGE_STEP = 7_000  # operators. Such a step is recorded again only for want of a plan that fits
_CLOSE = 1.1  # a plan that is predicted to take less than this times the best's time may be the faster
_POOL_GAPS = 120 * MIB  # in the pool of CUDA graphs, whose pages cannot be handed back and mapped anew
_HOST_SURPRISE = 1.1  # whatever else runs on the host slows a step that waits for it, but not a replay
_LINK_SURPRISE = 0.2  # busy both ways, the link varies by this share, so hidden optimizer state still costs
_MOST_CHECKS = 6
_GAPS, _LEAST_GAPS = 0.02, 80 * MIB  # the allocator's, as a share of the budget and besides
_COMPILED_GAPS = 512 * MIB  # compiled code allocates in an order that no trace shows
_WORTH_A_CHECK = 0.985  # of the best checked plan's cost
_POOR_ESTIMATE = 0.1  # of the budget: after such an error, every candidate is traced
_SLIGHT_DELAY = 0.04  # of a step
_WORTH_A_FORWARD_PASS = 1.3
# How much faster a plan must be to be worth a change in numerics. The CPU is where people compare
# runs, and where lower precision rarely pays.
_PENALTIES = {"other_random_draws": (1.03, 2.0), "lower_precision": (1.1, 4.0), "inexact": (1.5, 4.0)}


def gaps(hardware: Hardware, limits: Limits) -> int:
    """What the allocator is expected to lose between tensors."""
    return hardware.is_cuda * int(limits.room * _GAPS + min(_LEAST_GAPS, limits.room / 20))


def _operators(trace: Trace) -> int:
    return sum(type(event) is Operator for event in trace.events[last_step(trace.events) :])


class Selection:
    """One decision's search. Only `Planner.judge` says that a plan fits."""

    def __init__(
        self, planner: "Planner", limits: Limits, declined: dict[str, Declined], always: Plan
    ) -> None:
        """`always` is added to a plan when it is checked."""
        self.planner, self.limits, self._declined, self._always = planner, limits, declined, always
        self._plain = planner.baseline or Trace()
        self._predictor, self._analysis = planner.predictor, planner.predictor.analysis
        self._estimates = planner.estimator.is_usable
        self._size = _operators(self._plain)
        on_host = self._size * planner.hardware.seconds_per_operator
        self._waits_for_host = on_host > step_seconds(self._plain, planner.hardware) / 2
        self._gaps = gaps(planner.hardware, limits)
        self._errors: dict[frozenset[str], int] = {}  # of the estimates, by the strategies used
        self._host_error = 0
        self._checked: dict[Plan, Decision | None] = {}
        self._remapping: dict[Plan, float] = {}  # the seconds that each loses to the allocator
        self._scores: dict[tuple[Plan, int], Score] = {}
        self._fitting: dict[Plan, float] = {}  # the cost of each that has seemed to fit
        self._has_found = False  # a plan that seems to fit, in this round of the search
        self._deadline = self._predictor.operators + _EFFORT

    def best(self, base: Plan) -> Decision:
        """The fastest plan that fits, or else the smallest."""
        while len(self._checked) < _MOST_CHECKS:
            progress.say("searching for a plan")
            self._has_found = False
            find = partial(search_across_ranks, self) if self._analysis.ranks > 1 else self.search
            plan = without_ruled_out(find(base, self._declined))
            costs = [self.score(done).cost for done, found in self._checked.items() if found and found.fits]
            if plan in self._checked or (costs and self.score(plan).cost > _WORTH_A_CHECK * min(costs)):
                break
            if self._check(plan):
                break
        if self.planner.estimator.is_usable and not any(d and d.fits for d in self._checked.values()):
            self._check_all_on(base)
        found = [(plan, decision) for plan, decision in self._checked.items() if decision is not None]
        fitting = [pair for pair in found if pair[1].fits]
        if fitting:
            plan, decision = min(fitting, key=lambda pair: self.score(pair[0]).cost)
            return replace(decision, rival=self._rival(plan))
        smallest = min((decision for _, decision in found), key=lambda d: d.need, default=None)
        return self.planner.with_shortfall(smallest or self._judge(base))

    def _rival(self, best: Plan) -> Plan | None:
        """The next best plan of another make, if it is close and would train alike."""

        def make(plan: Plan) -> tuple[Any, ...]:
            timed = only(plan, lambda kind: kind.role in ("graded", "outer", "exclusive"))
            return set(timed.strategies), only(plan, lambda kind: kind.role == "outer")

        def effects(plan: Plan) -> tuple[Any, ...]:
            changing = (s for s in strategies_of(plan) if s.numerics(self._analysis) in _PENALTIES)
            return only(plan, lambda kind: kind.places_state and kind.uses_host), list(changing)

        if claims(best, Resource.OPERATORS):  # another size of micro-batch would be compiled anew
            return None
        most = _CLOSE * self.score(best).cost
        close = [plan for plan, cost in self._fitting.items() if cost < most and make(plan) != make(best)]
        close.sort(key=self._fitting.__getitem__)
        rival = next(
            (plan for plan in close if effects(plan) == effects(best) and self.score(plan).fits), None
        )
        return rival and Plan({**rival.strategies, **self._always.strategies})

    def _check_all_on(self, base: Plan) -> None:
        """Estimates can miss what many strategies do together, and a refusal must not rest on them."""
        plan = all_on(self.planner, base, self._declined, self.limits)
        if plan not in self._checked:
            found = self._predictor.tried(partial(self._judge, plan))
            least = min((decision.need for decision in self._checked.values() if decision), default=NEVER)
            if isinstance(found, Decision) and (found.fits or found.need < (1 - SLIGHT) * least):
                self._checked[plan] = found

    def _judge(self, plan: Plan) -> Decision:
        plan = Plan({**plan.strategies, **self._always.strategies})
        return self.planner.check(plan, self.limits, self._declined)

    def _check(self, plan: Plan) -> bool:
        """Trace the plan, and learn from it. Returns whether there is nothing left to gain."""
        progress.say("checking the plan")
        expected, guess, room = self.score(plan), self._outcome(plan), self.limits.room
        found = self._predictor.tried(partial(self._judge, plan))
        self._scores.clear()
        if isinstance(found, Outcome):
            self._checked[plan], self._predictor.outcomes[plan], self._estimates = None, found, False
            return False
        self._checked[plan] = found
        traced = self._predictor.outcomes[plan] = self._predictor.read(found.trace)
        error, spare = traced.peak - guess.peak, room - traced.peak - self._margin(traced)
        self._host_error = max(self._host_error, traced.host_bytes - guess.host_bytes)
        logger.debug("Fits: %s, with %d to spare. Estimate: %+d. %s", found.fits, spare, -error, plan)
        estimator = self.planner.estimator
        if self._estimates and abs(error) > room // 30 and estimator.sharpen(plan):
            self._errors[frozenset(plan.strategies)] = traced.peak - estimator.estimate(plan).peak
            return False
        is_quick = self._predictor.operators < self._deadline and self._size < _LARGE_STEP
        is_quick &= not (found.fits and _operators(found.trace) > _LARGE_STEP)  # as tiles can make it
        if self._estimates and abs(error) > _POOR_ESTIMATE * max(room, traced.peak) and is_quick:
            self._estimates = False
            return False
        self._errors[frozenset(plan.strategies)] = error
        if found.fits and self.planner.hardware.is_cuda and self._learn_gaps(plan, traced, spare, error):
            return False
        if found.fits:
            self._gaps = min(self._gaps, spare)
            return expected.fits and error > -room // 50
        if spare >= 0 and found.need > room:  # the allocator's gaps are at fault
            self._gaps = max(self._gaps, spare) + room * len(self._checked) // 60
        # The smallest plan there is: only a large error could have hidden a smaller one.
        return not expected.fits and spare < -room // 50 and error < room // 50

    def _learn_gaps(self, plan: Plan, traced: Outcome, spare: int, error: int) -> bool:
        """What the allocator needs to keep all its pages. Returns whether another plan may be faster then."""
        assert traced.trace is not None
        room, assumed = self.limits.room, self._gaps
        needed = reserved_bytes(traced.trace, expandable=True) - traced.peak - self._margin(traced)
        self._remapping[plan] = remapping_seconds(traced.trace, room) if needed > spare else 0.0
        is_eager = not claims(plan, Resource.LAUNCHES)
        if is_eager and (unseen := self._unseen_gaps(plan)) and needed + unseen > spare:
            self._remapping[plan] += 2 * _SLIGHT_DELAY * traced.seconds
        if self._remapping[plan] > _SLIGHT_DELAY * traced.seconds:
            self._gaps = max(assumed + room // 50, min(needed, spare + room // 10))
            return True
        if not is_eager or needed > assumed:  # a pool's gaps differ from plan to plan
            return False
        self._gaps = max(needed, room // 200)
        return assumed - self._gaps - error > room // 100

    def _unseen_gaps(self, plan: Plan) -> int:
        if claims(plan, Resource.LAUNCHES):
            return min(_POOL_GAPS, self.limits.room // 10)
        is_compiled = claims(plan, Resource.OPERATORS) and self.planner.hardware.is_cuda
        return is_compiled * min(_COMPILED_GAPS, self.limits.room // 20)

    def _outcome(self, plan: Plan) -> Outcome:
        return (self.planner.estimator if self._estimates else self._predictor).outcome(plan)

    def _margin(self, outcome: Outcome) -> int:
        return safety_margin(outcome.trace or self._plain, self.planner.hardware, self.limits.room)

    def score(self, plan: Plan, spare: int = 0) -> Score:
        """`spare` is to be left free."""
        if (plan, spare) not in self._scores:
            self._scores[plan, spare] = self._score(without_ruled_out(plan), self.limits.room - spare)
        return self._scores[plan, spare]

    def _score(self, plan: Plan, room: int) -> Score:
        is_dear = self._size > _LARGE_STEP or self._predictor.operators > self._deadline
        if self._has_found and self._estimates and is_dear and not self.planner.estimator.is_recorded(plan):
            return Score(fails=True)
        outcome, host = self._outcome(plan), self.limits.host
        if outcome.error:
            return Score(fails=True, ran_out=outcome.ran_out)
        is_guess = outcome.trace is None and outcome.host_bytes > 0
        if host is not None and outcome.host_bytes + is_guess * self._host_error > host:
            return Score(host_is_short=True)
        need, seconds = outcome.peak + self._margin(outcome) + self._gaps, outcome.seconds
        if checked := self._checked.get(plan):
            need, seconds = checked.need, seconds + self._remapping.get(plan, 0.0)
        elif outcome.trace is None:
            need += self._errors.get(frozenset(plan.strategies), max([0, *self._errors.values()]))
            need += self._unseen_gaps(plan)
        self._has_found |= need <= room
        if self._waits_for_host and claims(plan, Resource.LAUNCHES):
            seconds /= _HOST_SURPRISE
        if outcome.host_bytes and self.planner.hardware.has_own_memory:
            state = min(outcome.host_bytes, self._analysis.state_bytes)
            seconds += _LINK_SURPRISE * state / self.planner.hardware.link_bandwidth
        for strategy in strategies_of(plan):
            seconds *= strategy.penalty(self._analysis) * self._penalty(strategy.numerics(self._analysis))
        if need <= room:
            self._fitting[plan] = seconds
        return Score(need, seconds, need <= room)

    def _penalty(self, numerics: str) -> float:
        return _PENALTIES.get(numerics, (1, 1))[not self.planner.hardware.is_gpu]

    def search(self, base: Plan, declined: dict[str, Declined], spare: int = 0) -> Plan:
        planner, score = self.planner, partial(self.score, spare=spare)
        if not planner.hardware.is_gpu and score(base).fits:
            return base
        names = [name for name, kind in STRATEGIES.items() if kind.role not in ("fixed", "exclusive")]
        if not planner.options.train:
            names = [name for name in names if STRATEGIES[name].helps_evaluation]
        # The zero-cost strategies need little of the analysis, and are often enough.
        cheap = self._choices(
            [name for name in names if STRATEGIES[name].role == "zero_cost"], base, declined
        )
        plan = self._engine(cheap, base, score).run()
        if score(plan).fits:
            return plan
        # Under hooks a model that the user compiled runs eagerly, so its blocks are compiled instead.
        base = planner.compiled(base, declined)
        if self._size > _LARGE_STEP:  # recording it takes the longest, so it comes last
            names.sort(key=lambda name: Resource.OPERATOR_ORDER in STRATEGIES[name].claims)
        best = self._search_with(names, base, declined, score)
        exclusive = [name for name, kind in STRATEGIES.items() if kind.role == "exclusive"]
        if planner.options.train and score(best).fits:
            for name, choice in self._choices(exclusive, base, declined).items():
                start = base.using(name, choice.families[0][0])
                # What only gains time, such as a lower precision, is in the plan that was found.
                quick = only(best, lambda kind: kind.role in ("zero_cost", "boolean", "fixed"))
                if score(quick.using(name, choice.families[0][0])).cost < score(best).cost:
                    other = self._search_with(names, start, declined, score)
                    best = other if score(other).fits and score(other).cost < score(best).cost else best
        return best

    def _search_with(
        self, names: list[str], base: Plan, declined: dict[str, Declined], score: Callable[[Plan], Score]
    ) -> Plan:
        planner, choices = self.planner, self._choices(names, base, declined)
        plan = self._engine(choices, base, score).run()
        graded = [
            name
            for name in names
            if STRATEGIES[name].role == "graded"
            and name not in base
            and not planner.is_excluded(name, declined)
        ]
        for name in graded:
            plan = self._with_others(plan, name, STRATEGIES[name].fallbacks, choices, base, score)
        for name in graded:
            if not score(plan).fits:
                plan = self._with_others(plan, name, STRATEGIES[name].last_resorts, choices, base, score)
        return plan

    def _engine(self, choices: dict[str, Choice], base: Plan, score: Callable[[Plan], Score]) -> Search:
        return Search(choices, base, score, self.limits.room, self._is_spent)

    def _is_spent(self) -> bool:
        if self._estimates and self._has_found:  # a further estimate takes no trace
            return False
        has_tried_many = self._has_found and len(self._predictor.outcomes) > _MOST_TRACES
        return has_tried_many or self._predictor.operators > self._deadline

    def _choices(self, names: list[str], base: Plan, declined: dict[str, Declined]) -> dict[str, Choice]:
        choices = {}
        for name in names:
            offer = declined.get(name) or self.planner.offer(name)
            if isinstance(offer, Declined):
                declined[name] = offer
            elif name not in base:
                choices[name] = self._choice(name, offer)
            elif STRATEGIES[name].places_state:
                for family in (family for family in offer if base.strategies[name] in family):
                    choices[name] = self._choice(name, [family[family.index(base.strategies[name]) :]])
        return choices

    def _choice(self, name: str, families: list[list[Settings]]) -> Choice:
        kind, analysis = STRATEGIES[name], self._analysis
        savings: dict[int, float] = {}

        def saving(settings: Settings) -> float:
            if id(settings) not in savings:
                savings[id(settings)] = kind.from_settings(settings).estimated_saving(analysis)
            return savings[id(settings)]

        lowers = kind.from_settings(families[0][0]).numerics(analysis) == "lower_precision"
        return Choice(kind.role, families, saving, lowers)

    def _waits_for_weights(self, plan: Plan, score: Callable[[Plan], Score]) -> bool:
        """Whether tiles, which share one fetch of a block, may beat a fetch for each micro-batch."""
        if not (self._estimates and claims(plan, Resource.WEIGHTS)):
            return False
        return score(without(plan, Resource.BATCH)).cost * _WORTH_A_FORWARD_PASS < score(plan).cost

    def _with_others(
        self,
        best: Plan,
        name: str,
        others: Callable[[Analysis], Sequence[Sequence[Strategy]]],
        choices: dict[str, Choice],
        base: Plan,
        score: Callable[[Plan], Score],
    ) -> Plan:
        """Search again with other settings of a strategy, if `best` is too large or changes the numerics."""
        probe = best
        if score(best).fits:
            for strategy in strategies_of(best):
                if (
                    strategy.name not in base
                    and self._penalty(strategy.numerics(self._analysis)) > _WORTH_A_FORWARD_PASS
                ):
                    probe = probe.using(strategy.name, None)
            if Resource.OPERATOR_ORDER in STRATEGIES[name].claims and self._waits_for_weights(best, score):
                probe, self._has_found = without(probe, Resource.BATCH), False
            if probe == best:
                return best
        families = [[s.settings() for s in family] for family in others(self._analysis)]
        if not families:
            return best

        def with_setting(settings: Settings) -> Plan:
            """In place of whatever it cannot be combined with."""
            needs = STRATEGIES[name].from_settings(settings).needs()
            rivals = (s.name for s in strategies_of(probe) if s.name not in base and s.claimed() & {*needs})
            return reduce(lambda plan, rival: plan.using(rival, None), rivals, probe).using(name, settings)

        def need(index: int) -> int:
            return score(with_setting(families[index][-1])).need

        at = len(families) // 2
        for step in (1, -1):
            while 0 <= at + step < len(families) and need(at + step) < need(at):
                at += step
        usual = probe.using(name, choices[name].families[0][-1]) if name in choices else probe
        if need(at) > 0.99 * min(score(usual).need, score(probe).need, NEVER - 1):
            return best
        merged = {**choices, name: self._choice(name, [families[at]])}
        engine = self._engine({other: merged[other] for other in STRATEGIES if other in merged}, base, score)
        return engine.better(best, engine.run())
