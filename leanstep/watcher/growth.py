"""Find the lines whose tensors, or whose autograd graphs, pile up."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from leanstep import _torch
from leanstep.core.figures import Finding
from leanstep.core.trace import Allocation
from leanstep.units import format_size

_RISES_IN_COUNT = 3
_RISES_IN_SIZE = 8  # more, since a few batches in a row may well be longer than the last
_CHAINED_PASSES = 3
_NODES_KEPT = 1024


@dataclass
class _Line:
    """What one line's tensors have done since they last shrank."""

    first_turn: int
    first_bytes: int
    count: int
    bytes: int
    last_rise: int
    count_rises: int = 0
    size_rises: int = 0


@dataclass
class Pile:
    source: str
    count: int
    bytes: int
    bytes_per_turn: float


class Census:
    """Live tensors by the line that made them, compared from one turn of a loop to the next."""

    def __init__(self, *, by_size: bool = True) -> None:
        """Without `by_size`, a tensor that only gets longer, as a key/value cache does, is no pile."""
        self._by_size = by_size
        self._lines: dict[str, _Line] = {}
        self._turn = 0

    def take(self, live: Iterable[Allocation], turn: int) -> None:
        counts: Counter[str] = Counter()
        sizes: Counter[str] = Counter()
        for allocation in live:
            if allocation.source:
                counts[allocation.source] += 1
                sizes[allocation.source] += allocation.bytes
        previous, self._lines, self._turn = self._lines, {}, turn
        for source, count in counts.items():
            line, size = previous.get(source), sizes[source]
            if line is None or count < line.count or (count == line.count and size < line.bytes):
                line = _Line(turn, size, count, size, turn)
            elif count > line.count or size > line.bytes:
                line.count_rises += count > line.count
                line.size_rises += size > line.bytes
                line.count, line.bytes, line.last_rise = count, size, turn
            self._lines[source] = line

    def piles(self) -> list[Pile]:
        """The lines still growing, fastest first. One that has levelled off is a buffer of fixed length."""
        piles = []
        for source, line in self._lines.items():
            if line.count_rises >= _RISES_IN_COUNT or (self._by_size and line.size_rises >= _RISES_IN_SIZE):
                turns = line.last_rise - line.first_turn
                if self._turn - line.last_rise <= 2 * turns / max(line.count_rises, line.size_rises):
                    piles.append(
                        Pile(source, line.count, line.bytes, (line.bytes - line.first_bytes) / turns)
                    )
        return sorted(piles, key=lambda pile: -pile.bytes_per_turn)


class Chains:
    """Follows scalars that carry an autograd graph from one pass into the next, as `total += loss` does.

    After backward such a graph holds few tensors, so no census would show it. Its nodes still pile up.
    """

    def __init__(self, line: Callable[[], str]) -> None:
        self._line = line
        self._passes: dict[int, int] = {}  # by autograd node: how many backward passes lie behind it
        self._after_backward = self._turn_start = 0  # the first node numbers since
        self.longest, self.source = 0, ""
        self.carrier = ""  # the latest line to use a scalar's graph from an earlier forward pass

    def backward_ended(self) -> None:
        self._after_backward, self.carrier = _torch.next_node_number(), ""

    def turn_began(self) -> None:
        self._turn_start = _torch.next_node_number()

    def see(self, operands: Iterable[Any]) -> None:
        """Follow an operator's operands, under a dispatch mode and before it runs."""
        numbers = [
            _torch.node_number(operand.grad_fn)
            for operand in operands
            if isinstance(operand, torch.Tensor) and operand.requires_grad and _has_scalar_graph(operand)
        ]
        if not numbers:
            return
        if min(numbers) < self._turn_start:
            self.carrier = self._line()
        if passes := max(self._passes.get(n, 0) + (n < self._after_backward) for n in numbers):
            self._passes[_torch.next_node_number() - 1] = passes
            if len(self._passes) > _NODES_KEPT:
                del self._passes[next(iter(self._passes))]
            if passes > self.longest:
                self.longest, self.source = passes, self._line()

    def finding(self) -> Finding | None:
        if self.longest < _CHAINED_PASSES:
            return None
        return Finding(
            "summed_graph",
            f"A running total at {self.source} keeps the graph of every step",
            f"It is built from a tensor that requires grad, and links the graphs of {self.longest} passes. "
            "Their nodes stay in host memory, with every tensor that backward did not free.",
            "Add up loss.detach() or loss.item() instead.",
        )


def _has_scalar_graph(tensor: torch.Tensor) -> bool:
    return not tensor.is_nested and tensor.numel() == 1 and tensor.grad_fn is not None


def _listed(piles: list[Pile]) -> str:
    shown = [f"{pile.source} ({pile.count} alive, {format_size(pile.bytes)})" for pile in piles[:3]]
    return ", ".join(shown) + (f" and {len(piles) - 3} more lines" if len(piles) > 3 else "")


def _rate(piles: list[Pile]) -> str:
    return format_size(sum(pile.bytes_per_turn for pile in piles))


def growth_finding(piles: list[Pile], turn: str) -> Finding:
    return Finding(
        "growth",
        f"Memory grows by {_rate(piles)} a {turn}",
        f"Tensors from earlier ones are kept. They were made at {_listed(piles)}.",
        "Find what holds them, often a list of losses or outputs. Keep .item() or .detach().cpu() instead: "
        "a tensor that requires grad also keeps the graph behind it.",
    )


def evaluation_finding(piles: list[Pile], caller: str, carrier: str, *, in_eval_mode: bool) -> Finding:
    holder = f" The line that keeps the graphs alive is {carrier}." if carrier else ""
    return Finding(
        "evaluation_graph",
        f"{'Evaluation' if in_eval_mode else 'The loop'} at {caller} records a graph, "
        f"and grows by {_rate(piles)} a batch",
        f"These forward passes ran with gradients on, and no backward pass freed what they saved: "
        f"{_listed(piles)}.{holder}",
        "Run it under torch.no_grad(): model.eval() does not turn gradients off."
        if in_eval_mode
        else "If this is evaluation, run it under torch.no_grad(). If it is an unrolled model, call backward "
        "every so often and detach the state that it carries.",
    )
