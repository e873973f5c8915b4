"""One forward pass and its backward pass as a graph, with the tensors that it reads and writes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.backends.graph_pool import Graph, GraphPool
from leanstep.core import tracer, trees
from leanstep.runtime.normalisers import Count, NormaliserCapture, Site
from leanstep.runtime.passes import Passes
from leanstep.runtime.reach import ATOMS
from leanstep.strategies.graphs.calls import CallRecord, Decisions, Unrepeatable
from leanstep.strategies.graphs.decisions import Assumed


class Gradients:
    """Graphs add to the same tensors on every step."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.tensors = {
            p: tracer.label(torch.empty_like(p, requires_grad=False), "gradients") for p in parameters
        }
        self._aliases = self._count_aliases()
        self._versions: list[int] = []

    def _count_aliases(self) -> list[int]:
        return list(map(_torch.aliases, self.tensors.values()))

    def are_kept_elsewhere(self) -> bool:
        """Whether the user still holds one from an earlier step, which must then stay as it is."""
        return self._count_aliases() != self._aliases

    def begin(self) -> None:
        _torch.zero_all(list(self.tensors.values()))
        for parameter, gradient in self.tensors.items():
            parameter.grad = gradient.detach()
        self.look()

    def look(self) -> None:
        self._versions = list(map(_torch.version, self.tensors.values()))

    def written(self) -> set[Tensor]:
        """The parameters that have had a gradient since the last `look`."""
        pairs = zip(self.tensors.items(), self._versions, strict=True)
        return {parameter for (parameter, gradient), then in pairs if _torch.version(gradient) != then}

    def are_in_place(self, parameters: list[Tensor]) -> bool:
        own = self.tensors
        return all(p.grad is None or (p in own and p.grad.is_set_to(own[p])) for p in parameters)

    def end(self, written: set[Tensor]) -> None:
        """An optimizer skips a weight with no gradient, and would not skip one of zeros."""
        for parameter in self.tensors.keys() - written:
            if parameter.grad is not None and parameter.grad.is_set_to(self.tensors[parameter]):
                parameter.grad = None


class Replayed(NamedTuple):
    loss: Tensor
    outputs: Any
    readings: Tensor | None


class GraphedPass:
    def __init__(
        self,
        pool: GraphPool,
        passes: Passes,
        batch: Any,
        gradients: Gradients,
        decisions: Decisions,
        watcher: NormaliserCapture | None,
        lead: Count | None,
    ) -> None:
        """`watcher` reads the loss's counts. The loss is weighted by `lead`, the one that it divides by."""
        self._inputs = {id(tensor): tensor.clone() for tensor in trees.tensors_in(batch)}
        self._plain = _plain_leaves(batch)
        self.batch = batch = trees.map_tensors(lambda tensor: self._inputs[id(tensor)], batch)
        with passes.hooks.detached():
            self.record = CallRecord(passes.plain_forward, batch, decisions, pool.device)
            if difference := self.record.difference(batch):
                raise Unrepeatable(difference)
        self._weight, self._scale = torch.ones((), device=pool.device), _loss_scale(passes)
        self._sites: list[Site] = []
        self._assumed: list[bool] = []
        self._result: Replayed

        def run(graph: Graph) -> None:
            assumed = Assumed(decisions)
            with passes.paired():
                with _as_if_not_capturing():
                    loss, outputs = passes.forward(batch, assumed, watcher)
                counts = {site: self._on_device(n) for site, n in (watcher.counts if watcher else {}).items()}
                if watcher is not None and counts.keys() != watcher.sites:
                    raise Unrepeatable("the loss does not count what it was traced to")
                self._sites, self._assumed = list(counts), [way for _, way in assumed.checks]
                values = [*counts.values(), *(self._on_device(truth) for truth, _ in assumed.checks)]
                self._result = Replayed(loss.detach(), outputs, torch.stack(values) if values else None)
                graph.mark()
                weight = self._weight
                if lead is not None:
                    weight = weight * (counts[lead.site].clamp(min=lead.floor) + lead.offset).float()
                passes.backward(loss * weight, 1.0, last=False)

        gradients.look()
        versions = list(map(_torch.version, self._inputs.values()))
        self.graph = pool.capture(run)
        self.written = gradients.written()
        if not gradients.are_in_place(passes.hooks.parameters):
            raise Unrepeatable("a weight has begun to get a gradient")
        if versions != list(map(_torch.version, self._inputs.values())):
            raise Unrepeatable("the step changes its batch in place")

    def _on_device(self, number: Tensor | int) -> Tensor:
        return (
            number.double()
            if isinstance(number, Tensor)
            else torch.full_like(self._weight, number, dtype=torch.float64)
        )

    def replay(self, passes: Passes, batch: Any, weight: float) -> Replayed:
        tensors = {id(tensor): tensor for tensor in trees.tensors_in(batch)}
        for target, source in zip(self._inputs.values(), tensors.values(), strict=True):
            target.copy_(source)
        self._weight.fill_(weight * _loss_scale(passes) / self._scale)
        self.graph.replay()
        return self._result

    def has_other_values(self, batch: Any) -> bool:
        """Whether anything in it but the tensors differs from the captured batch, or might."""
        return self._plain is None or _plain_leaves(batch) != self._plain

    def counts(self, readings: list[float]) -> dict[Site, float] | None:
        """None if the code would have branched the other way somewhere."""
        went = [bool(value) for value in readings[len(self._sites) :]]
        return dict(zip(self._sites, readings, strict=False)) if went == self._assumed else None


def signature(batch: Any, device: torch.device) -> Any:
    """Equal for batches that one graph can take; None if none can."""
    tensors = trees.tensors_in(batch)
    if not all(map(_is_ordinary, tensors)) or any(tensor.device != device for tensor in tensors):
        return None
    first = {id(tensor): place for place, tensor in reversed(list(enumerate(tensors)))}
    return tuple((first[id(t)], t.shape, t.stride(), t.dtype) for t in tensors)


def _is_ordinary(tensor: Tensor) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.requires_grad)
    )


def _plain_leaves(batch: Any) -> list[Any] | None:
    found = [(path, None if isinstance(v, Tensor) else v) for path, v in trees.leaves(batch).items()]
    return [(path, type(v), v) for path, v in found] if all(type(v) in ATOMS for _, v in found) else None


def _loss_scale(passes: Passes) -> float:
    return passes.hooks.scaler.scale if passes.hooks.scaler else 1.0


@contextmanager
def _as_if_not_capturing() -> Iterator[None]:
    """transformers asks, and would then build a mask where a plain step uses a causal kernel."""
    with _torch.patched(torch.cuda, "is_current_stream_capturing", lambda: False):
        yield
