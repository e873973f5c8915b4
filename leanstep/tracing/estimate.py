"""A plan's peak and time, derived from one recording without running the model again.

Estimates steer the search and fill rows that only explain. A plan is traced before it is said to fit.
"""

from typing import NamedTuple

import numpy as np

from leanstep.backends.backend import size_of
from leanstep.runtime.blocks import CALL_SECONDS, Block
from leanstep.runtime.optimizer_traits import OptimizerTraits
from leanstep.runtime.placement import Placement
from leanstep.runtime.update import UpdateSettings, default_slice_bytes
from leanstep.tracing.lifetimes import Array, Lifetimes, Span
from leanstep.tracing.update_costs import update_costs


class Figures(NamedTuple):
    peak: int
    peak_with_scratch: int  # which kernels do without when memory is short
    seconds: float
    host_bytes: int


class Estimate:
    """The recorded step, for strategies to change as they would change the real one."""

    def __init__(
        self, recorded: Lifetimes, traits: OptimizerTraits, scale: float, inputs_scale: float
    ) -> None:
        """`scale` is one pass's rows over the recording's, and `inputs_scale` the whole batch's."""
        self.recorded, self.hardware, self._traits = recorded, recorded.hardware, traits
        self.scale = scale
        self.sizes = recorded.sizes * np.where(
            recorded.per_row, scale, np.where(recorded.is_input, inputs_scale, 1)
        )
        self._born, self._freed = recorded.born.copy(), recorded.freed.copy()
        self._leaves, self._returns = np.zeros_like(self._born), np.zeros_like(self._born)
        self._held: list[tuple[float, int, int]] = []
        self._transfers: list[tuple[int, int, float, bool]] = []
        self._host, self._work = recorded.host.copy(), recorded.work.copy()
        self._work[: recorded.update] *= scale
        self._last_pass = np.zeros((2, recorded.end))  # host and device seconds that only the last one takes
        self._syncs = recorded.syncs.copy()
        self.passes, self.host_bytes = 1, 0.0
        self.recomputed: set[Block] = set()
        self.update = UpdateSettings(default_slice_bytes(recorded.parameters))
        self.placement = Placement()

    # Memory.

    def hold(self, size: float, start: int = 0, end: int | None = None) -> None:
        """Add memory between two positions, or take some away if `size` is negative."""
        self._held.append((size, start, self.recorded.end if end is None else end))

    def keep(self, tensor: int, size: float, end: int) -> None:
        """Let one tensor stand for all that is saved where it is made."""
        self.sizes[tensor], self._freed[tensor] = size, end

    def waiting(self, span: Span) -> Array:
        """The tensors that the call makes or takes, and that stay on the device until its backward pass."""
        found = np.union1d(self.recorded.made_in(span), np.array(span.inputs, dtype=np.int64))
        found = found[(self._freed[found] > span.backward_start) & (self._returns[found] == 0)]
        return found[(self._born[found] > 0) & (self._freed[found] <= self.recorded.update)]

    def remove(self, tensors: Array, start: int, end: int) -> None:
        """These tensors are off the device between two positions."""
        if start < end:
            self._leaves[tensors], self._returns[tensors] = start, end

    def recompute(self, block: Block, *, keeps_products: bool = False, host_factor: float = 1.0) -> None:
        recorded = self.recorded
        self.recomputed.add(block)
        for span in recorded.spans(block):
            if span.backward_start >= span.backward_end:
                continue
            dropped = self.waiting(span)
            dropped = dropped[
                (self._born[dropped] > span.start) & (self._freed[dropped] <= span.backward_end)
            ]
            dropped = np.setdiff1d(dropped, span.outputs, assume_unique=True)
            forward = slice(span.start, int(self._born[dropped].max(initial=span.start)) + 2)
            work = self._work[forward]
            if keeps_products:
                products = recorded.products_of(span)
                dropped = np.setdiff1d(dropped, products)
                self._freed[products] = np.maximum(self._freed[products], span.backward_start + 1)
                work = work * ~recorded.is_product[forward]
            self.remove(dropped, span.end, span.backward_start)
            self._freed[span.inputs] = np.maximum(self._freed[span.inputs], span.backward_end)
            host = self._host[span.start : span.end].sum()
            self.spend(span.start, host=CALL_SECONDS + host * (host_factor - 1))
            self.spend(span.backward_start, host=host * host_factor, work=work.sum(), overlapped=True)

    # Time.

    def spend(self, position: int, *, host: float = 0.0, work: float = 0.0, overlapped: bool = False) -> None:
        """Add time. If `overlapped`, it is that of many operators, which the device starts on at once."""
        position = min(position, self.recorded.end - 2)
        self._host[position + overlapped] += host
        self._work[position] += work

    def stretch(
        self, start: int, end: int, *, host: float, work: float = 1.0, more_work: float = 0.0
    ) -> None:
        """Multiply the times between two positions. `more_work` is spread over them, and may be negative."""
        self._host[start:end] *= host
        self._work[start:end] *= work * max(0.5, 1 + more_work / (self._work[start:end].sum() or 1))

    def sync(self, position: int) -> None:
        self._syncs[position] = True

    def duration(self, start: int, end: int) -> float:
        return float(max(self._host[start:end].sum(), self._work[start:end].sum()))

    def transfer(self, size: float, start: int, due: int, *, down: bool = False) -> None:
        """Copy over the host link from one position on. The step waits at another for what is left."""
        self._transfers.append((start, max(start, due), size / self.hardware.link_bandwidth, down))

    # The result.

    def figures(self) -> Figures:
        self._add_accumulation()
        self._add_transfers()
        if self.update.in_parts:
            self._add_update()
        end, held, away = self.recorded.end, np.array(self._held).reshape(-1, 3), self._returns > 0
        returns = np.minimum(self._returns, self._freed)[away]
        starts = np.concatenate([self._born, self._leaves[away], held[:, 1]]).astype(np.int64)
        ends = np.concatenate([self._freed, returns, held[:, 2]]).astype(np.int64)

        def peak(own: Array) -> int:
            sizes = np.concatenate([own, -own[away], held[:, 0]])
            return int(
                (np.bincount(starts, sizes, end + 1) - np.bincount(ends, sizes, end + 1)).cumsum().max()
            )

        needed = peak(self.sizes * ~self.recorded.is_optional)
        return Figures(needed, peak(self.sizes), self._seconds(), int(self.host_bytes))

    def _add_transfers(self) -> None:
        """Each direction of the link takes its copies in turn."""
        reached, waited, free, done = np.concatenate([[0], self._work.cumsum()]), 0.0, [0.0, 0.0], {}
        points = [(t[is_due], is_due, i) for i, t in enumerate(self._transfers) for is_due in (0, 1)]
        for position, is_due, index in sorted(points):
            now, (_, _, seconds, down) = reached[int(position)] + waited, self._transfers[index]
            if not is_due:
                free[down] = done[index] = max(free[down], now) + seconds
            elif done[index] > now:
                waited += done[index] - now
                self.spend(int(position), work=done[index] - now)

    def _add_accumulation(self) -> None:
        recorded, spo = self.recorded, self.hardware.seconds_per_operator
        resident = [i for p, i in recorded.gradients.items() if p not in self.placement.weights_on_host]
        if not self.update.set_to_none or self.passes > 1:  # each new gradient is added to an old one
            for index in resident:
                born, size = int(self._born[index]), self.sizes[index]
                if born > recorded.backward:
                    self.hold(size, born, born + 2)
                self.spend(born, host=spo, work=3 * size / self.hardware.memory_bandwidth)
            self._born[resident] = 0

    def _add_update(self) -> None:
        recorded, update, placement = self.recorded, self.update, self.placement
        temporaries = (recorded.born > recorded.update) & (recorded.freed < recorded.end)
        self.sizes[temporaries] = 0
        plain = self._work[recorded.update :].sum() / max(1, sum(map(size_of, recorded.gradients)))
        self._host[recorded.update :] = self._work[recorded.update :] = 0
        self._syncs[recorded.update :] = False
        costs = update_costs(list(recorded.gradients), update, placement, self._traits)
        early = link = late_link = 0.0
        for parameter, cost in costs.parameters.items():
            index, is_early = recorded.gradients[parameter], parameter in update.early
            position = min(recorded.completed[parameter], recorded.update) if is_early else recorded.update
            work = (
                cost.traffic / self.hardware.memory_bandwidth if update.fused else plain * size_of(parameter)
            )
            self._last_pass[:, position] += (
                cost.calls + cost.operators * self.hardware.seconds_per_operator,
                work,
            )
            self.hold(-cost.state_on_host)
            self.host_bytes += cost.state_on_host
            if parameter in placement.weights_on_host and (self.passes > 1 or not is_early):
                self.host_bytes += size_of(parameter)  # its gradient waits there
            if is_early or parameter in placement.weights_on_host:
                self._freed[index] = (
                    max(self._born[index], min(recorded.completed[parameter], recorded.update)) + 1
                )
            if cost.link_bytes:
                seconds = cost.link_bytes / self.hardware.link_bandwidth
                is_hidden = is_early and position < recorded.last_gradient
                link, late_link = link + seconds * is_hidden, late_link + seconds * (not is_hidden)
            early += is_early
        hidden = self._work[recorded.first_gradient : recorded.update].sum()
        self._last_pass[1, recorded.update] += late_link + max(0.0, link - hidden)
        self.hold(costs.buffers, recorded.first_gradient if early else recorded.update)
        if early or placement.weights_on_host:
            self.hold(costs.backlog, recorded.first_gradient)

    def _seconds(self) -> float:
        update = self.recorded.update
        last = [self._host + self._last_pass[0], self._work + self._last_pass[1], self._syncs]
        one = self._played(*last)
        if self.passes == 1:
            return one
        earlier = (self._host[:update], self._work[:update], self._syncs[:update])
        two = self._played(*(np.concatenate(pair) for pair in zip(earlier, last, strict=True)))
        return one + (self.passes - 1) * (two - one)

    def _played(self, host: Array, work: Array, syncs: Array) -> float:
        """The host queues operators, the device works them off, and at each sync the host waits."""
        if not self.hardware.is_gpu:
            return float(host.sum() + work.sum())
        starts = np.concatenate([[0], np.flatnonzero(syncs[:-1]) + 1])
        lead = host.cumsum() - work.cumsum() + work
        before = (lead - host)[starts]
        return float((np.maximum.reduceat(lead, starts) - before).sum() + work.sum())
