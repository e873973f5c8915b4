"""A stand-in for a card, on the CPU. It tells the host's memory from its own, and refuses to mix them.

A copy on a side stream is put off until something waits for it, so a missing wait gives wrong numbers.
"""

from collections import Counter, defaultdict, deque
from contextlib import contextmanager
from functools import partial
from weakref import WeakSet

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from leanstep.backends.backend import Backend
from leanstep.backends.present import detect
from leanstep.core import tracer
from leanstep.runtime import hooks
from leanstep.runtime.attempt import Attempts

COPY = torch.ops.aten.copy_.default


class TwoMemories(Backend):
    def __init__(self):
        super().__init__(detect(torch.device("cpu")))
        self.host = WeakSet()
        self.up, self.down = Counter(), Counter()  # bytes, by the address of the storage on the host
        self.largest = 0  # of the tensors that operators have made on the device
        self._current, self._queues = None, defaultdict(deque)

    def install(self, monkeypatch):
        """From now on, trainers run their steps on it."""
        for user in ("leanstep.trainer", "leanstep.attachment.plans"):
            monkeypatch.setattr(f"{user}.backend_for", lambda *_: self)
        real = Attempts.run

        def run(*args, **kwargs):
            if tracer.simulated():
                return real(*args, **kwargs)
            with self.running():
                return real(*args, **kwargs)

        def move_model(model, parameters, where, but=()):
            self.host -= {p.untyped_storage() for p in parameters if p not in but}

        monkeypatch.setattr(Attempts, "run", run)
        monkeypatch.setattr(hooks, "move_model", move_model)
        return self

    def running(self):
        self.up, self.down, self.largest = Counter(), Counter(), 0
        return _Operators(self)

    def trips(self, tensor):
        """How many times it has gone up in the latest step, and how many times down."""
        return tuple(way[tensor.untyped_storage().data_ptr()] / tensor.nbytes for way in (self.up, self.down))

    def on_host(self, tensor):
        with torch._C.DisableTorchFunction():
            return tensor.untyped_storage() in self.host

    def to_host(self, tensor):
        self.host.add(tensor.untyped_storage())
        return tensor

    def host_scratch(self, shape, dtype):
        return self.to_host(torch.empty(shape, dtype=dtype))

    def record_event(self):
        event = self._current, object()
        if self._current is not None:
            self._queues[self._current].append(event)
        return event

    @contextmanager
    def _on_stream(self, name):
        before, self._current = self._current, name
        try:
            yield
        finally:
            self._current = before

    def _wait(self, event):
        self.queue(partial(self._block_on, event))

    def _block_on(self, event):
        queue = self._queues[event[0]]
        while event in queue:
            if callable(work := queue.popleft()):
                work()

    def queue(self, work):
        work() if self._current is None else self._queues[self._current].append(work)


class _Operators(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        card, kwargs = self.card, kwargs or {}
        hosts = [card.on_host(t) for t in _tensors((args, kwargs)) if t.dim()]
        if op is COPY and len(set(hosts)) == 2:
            way, home = (card.down, args[0]) if hosts[0] else (card.up, args[1])
            way[home.untyped_storage().data_ptr()] += home.nbytes
            card.queue(partial(_copy, args[0].data, args[1].data))
            return args[0]
        is_list = op is torch.ops.aten._foreach_mul_.Scalar  # real devices' tensors are grouped first
        assert is_list or len(set(hosts)) < 2, f"{op} mixes the host's tensors with the device's"
        card._block_on(card.record_event())
        result = op(*args, **kwargs)
        for tensor in _tensors(result):
            if any(hosts) and kwargs.get("device") is None:
                card.to_host(tensor)
            elif not op.is_view and op is not torch.ops.aten.empty.memory_format:  # which the host's are too
                card.largest = max(card.largest, tensor.nbytes)
        return result


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _copy(target, source):
    with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        target.data.copy_(source)
