"""A plan's peak and time, derived from one recording without running the model again.

Estimates steer the search and fill rows that only explain. A plan is traced before it is said to fit.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from leanstep.core.resources import Resource
from leanstep.runtime.blocks import CALL_SECONDS, Block, recomputation_seconds
from leanstep.runtime.optimizer_traits import OptimizerTraits
from leanstep.runtime.placement import Placement
from leanstep.runtime.update import BACKLOG_SLICES, UpdateSettings
from leanstep.tracing.lifetimes import Array, Lifetimes, Span
from leanstep.tracing.timing import BOTH_WAYS, KERNEL_SECONDS
from leanstep.tracing.update_costs import among, update_costs


class Figures(NamedTuple):
    peak: int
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
        per_row = np.minimum(scale * recorded.tiles, np.where(recorded.tiles > 1, 1, scale))
        self.sizes = recorded.sizes * np.where(
            recorded.per_row, per_row, np.where(recorded.is_input, inputs_scale, 1)
        )
        self._born, self._freed = recorded.born.copy(), recorded.freed.copy()
        self._leaves, self._returns = np.zeros_like(self._born), np.zeros_like(self._born)
        self._held: list[tuple[float, int, int]] = []
        self._dropped = recorded.dropped
        self._transfers: list[tuple[int, int, float, bool]] = []
        self._host, self._work = recorded.host.copy(), recorded.work.copy()
        passes = slice(recorded.update)
        self._work[passes] = recorded.fixed[passes] + (self._work[passes] - recorded.fixed[passes]) * scale
        self._last_pass = np.zeros((2, recorded.end))  # host and device seconds that only the last one takes
        self._syncs = recorded.syncs.copy()
        self.passes, self.host_bytes = 1, 0.0
        self._before_replays = 0.0
        self._beside_replays: float | None = None
        self.claims: frozenset[Resource] = frozenset()  # of all the plan's strategies
        self.recomputed: set[Block] = set()
        self.update = UpdateSettings(recorded.slice_bytes)
        self.placement = Placement()
        self.gradients_on_host: set[Tensor] = set()

    # Memory.

    def hold(self, size: float, start: int = 0, end: int | None = None) -> None:
        """Add memory between two positions, or take some away if `size` is negative."""
        self._held.append((size, start, self.recorded.end if end is None else end))

    def keep(self, tensor: int, size: float, end: int) -> None:
        """Let one tensor stand for all that is saved where it is made."""
        self.sizes[tensor], self._freed[tensor], self._dropped = size, end, {}

    def waiting(self, span: Span) -> Array:
        """The tensors that the call makes or takes, and that only its backward pass keeps on the device."""
        found = self.recorded.touched_in(span)
        freed = self._freed[found]
        stays = (freed > span.backward_start) & (freed <= span.backward_end) & (self._returns[found] == 0)
        return found[stays & (self._born[found] > 0)]

    def remove(self, tensors: Array, start: int, end: int) -> None:
        """These tensors are off the device between two positions."""
        if start < end:
            self._leaves[tensors], self._returns[tensors] = start, end

    def recompute(self, block: Block, *, keeps: str = "", host_factor: float = 1.0) -> None:
        """`keeps` is "products" or "attention", whose results are then not made again."""
        self.recomputed.add(block)
        if (block, keeps) not in self._dropped:
            spans = (span for span in self.recorded.spans(block) if span.backward_start < span.backward_end)
            self._dropped[block, keeps] = [self._second_run(span, keeps) for span in spans]
        for span, dropped, kept, forward, is_redone in self._dropped[block, keeps]:
            if keeps:
                self._freed[kept] = np.maximum(self._freed[kept], span.backward_start + 1)
            self.remove(dropped, span.end, span.backward_start)
            self._freed[span.inputs] = np.maximum(self._freed[span.inputs], span.backward_end)
            host, work = self._host[span.start : span.end].sum(), self._work[forward] @ is_redone
            self.spend(span.start, host=recomputation_seconds(self.hardware) + host * (host_factor - 1))
            self.spend(span.backward_start, host=host * host_factor, work=work, overlapped=True)

    def _second_run(self, span: Span, keeps: str) -> tuple[Span, Array, Array, slice, Array]:
        recorded, dropped = self.recorded, self.waiting(span)
        dropped = dropped[self._born[dropped] > span.start]
        dropped = np.setdiff1d(dropped, span.outputs, assume_unique=True)
        forward = slice(span.start, int(self._born[dropped].max(initial=span.start)) + 2)
        if recorded.is_compiled:  # it saves everything at its end, so it cannot stop early
            forward = slice(span.start, span.end)
        is_kept = (recorded.is_attention if keeps == "attention" else recorded.is_product) & bool(keeps)
        kept = recorded.results_in(span, is_kept)
        return span, np.setdiff1d(dropped, kept), kept, forward, 1.0 - is_kept[forward]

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

    def replay(self, before: float, beside: float) -> None:
        """The passes are CUDA graphs. The host has some seconds of work before them, and some beside them."""
        self._before_replays, self._beside_replays = before, beside

    def duration(self, start: int, end: int) -> float:
        return float(max(self._host[start:end].sum(), self._work[start:end].sum()))

    def transfer(self, size: float, start: int, due: int, *, down: bool = False) -> None:
        """Copy over the host link from one position on. The step waits at another for what is left."""
        self._transfers.append((start, max(start, due), size / self.hardware.link_bandwidth, down))

    # The result.

    def figures(self, *, optional: bool = False) -> Figures:
        """With `optional`, the peak has the scratch that kernels do without when memory is short."""
        self._add_accumulation()
        self._add_host_gradients()
        self._add_transfers()
        if self.update.in_parts:
            self._add_update()
        end, held, away = self.recorded.end, np.array(self._held).reshape(-1, 3), self._returns > 0
        returns = np.minimum(self._returns, self._freed)[away]
        own = self.sizes if optional else self.sizes * ~self.recorded.is_optional
        starts = [self._born, self._leaves[away], held[:, 1].astype(np.int64)]
        ends = [self._freed, returns, held[:, 2].astype(np.int64)]
        sizes = np.concatenate([own, -own[away], held[:, 0]])
        levels = np.bincount(np.concatenate(starts + ends), np.concatenate([sizes, -sizes]), end + 1).cumsum()
        peak = levels.max()
        if self._beside_replays is not None:
            update = self.recorded.update  # which cannot use the graphs' pool
            peak = levels[: update + 1].max() + levels[update:].max() - levels[update]
        return Figures(int(peak), self._seconds(), int(self.host_bytes))

    def _add_host_gradients(self) -> None:
        if not self.gradients_on_host:
            return
        recorded, link = self.recorded, self.hardware.link_bandwidth
        moved = among(recorded, self.gradients_on_host - self.placement.weights_on_host)
        sizes = recorded.weight_sizes[moved]
        self._free_when_complete(moved)
        for size, done in zip(sizes.tolist(), recorded.completed[moved].tolist(), strict=True):
            self.transfer(size, done, recorded.update, down=True)
            self.spend(done, host=CALL_SECONDS, work=size / link * (1 - 1 / self.passes))
        self.host_bytes += sizes.sum()
        fetched = recorded.weight_sizes[moved & ~among(recorded, self.placement.updated_on_host)]
        self._last_pass[1, recorded.update] += fetched.sum() / link
        self.hold(min(sizes.sum(), BACKLOG_SLICES * self.update.slice_bytes), recorded.first_gradient)
        self.hold(fetched.max(initial=0), recorded.update)

    def _free_when_complete(self, chosen: Array) -> None:
        tensors = self.recorded.gradient_tensors[chosen]
        self._freed[tensors] = np.maximum(self._born[tensors], self.recorded.completed[chosen]) + 1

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
        """Each new gradient is added to an old one."""
        if self.update.set_to_none and self.passes == 1 and self._beside_replays is None:
            return
        recorded, hardware = self.recorded, self.hardware
        away = among(recorded, self.placement.weights_on_host | self.gradients_on_host)
        tensors = recorded.gradient_tensors[~away]
        born, sizes = np.minimum(self._born[tensors], recorded.end - 2), self.sizes[tensors]
        late = (born > recorded.backward) & ~among(recorded, recorded.added_in_place)[~away]
        self._held += zip(sizes[late].tolist(), born[late].tolist(), (born[late] + 2).tolist(), strict=True)
        np.add.at(self._host, born, hardware.seconds_per_operator)
        np.add.at(self._work, born, 3 * sizes / hardware.memory_bandwidth + KERNEL_SECONDS * hardware.is_cuda)
        self._born[tensors] = 0

    def _add_update(self) -> None:
        recorded, update, placement, hardware = self.recorded, self.update, self.placement, self.hardware
        self.sizes[(recorded.born > recorded.update) & (recorded.freed < recorded.end)] = 0
        sizes = recorded.weight_sizes
        costs = update_costs(recorded, update, placement, self._traits, self.gradients_on_host)
        plain = self._work[recorded.update :].sum() * sizes * (costs.traffic > 0) / max(1, sizes.sum())
        self._host[recorded.update :] = self._work[recorded.update :] = 0
        self._syncs[recorded.update :] = False
        is_early, is_streamed = among(recorded, update.early), among(recorded, placement.weights_on_host)
        positions = np.where(is_early, recorded.completed, recorded.update)
        # The link starts on the first slices while the host queues the others.
        is_queued = ~is_early & (costs.link_bytes > 0) & (costs.host_work == 0)
        np.add.at(self._last_pass[0], np.minimum(positions + is_queued, recorded.end - 1), costs.host_seconds)
        np.add.at(
            self._last_pass[1],
            positions,
            costs.traffic / hardware.memory_bandwidth if update.fused else plain,
        )
        self.hold(-costs.state_on_host)
        self.host_bytes += costs.state_on_host + sizes[is_streamed & (~is_early | (self.passes > 1))].sum()
        self._free_when_complete(is_early | is_streamed)
        self.host_bytes += costs.host_buffers
        if costs.link_bytes.any() or costs.host_work.any():
            # Backward hides the link's and the host's share, for as long as it leaves each of them free.
            backward, is_hidden = (
                slice(recorded.first_gradient, recorded.update),
                positions < recorded.last_gradient,
            )
            uploads = sum(t[2] for t in self._transfers if t[0] >= recorded.first_gradient and not t[3])
            work, host = self._work[backward].sum(), self._host[backward].sum()
            lasts = max(work, host + self._last_pass[0, backward].sum())
            shares = (
                (costs.link_bytes / (hardware.link_bandwidth * BOTH_WAYS), lasts - uploads),
                (costs.host_work, work - host),
            )
            self._last_pass[1, recorded.update] += max(
                seconds.sum() - min(seconds[is_hidden].sum(), max(0, free)) for seconds, free in shares
            )
        self.hold(costs.buffers, recorded.first_gradient if is_early.any() else recorded.update)
        if is_early.any() or placement.weights_on_host:
            self.hold(costs.backlog, recorded.first_gradient)

    def _seconds(self) -> float:
        update = self.recorded.update
        last = [self._host + self._last_pass[0], self._work + self._last_pass[1], self._syncs]
        if self._beside_replays is not None:
            passes = max(self.passes * float(self._work[:update].sum()), self._beside_replays)
            return self._before_replays + passes + self._played(*(times[update:] for times in last))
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
