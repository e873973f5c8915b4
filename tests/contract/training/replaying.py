"""A stand-in for CUDA graphs on the CPU: it records operators, and replays them with no Python between."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from leanstep import _torch


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.before, self.storages, self.replays = [], [], [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _torch.op_name(op) in ("_local_scalar_dense", "nonzero", "equal"):
            raise RuntimeError("operation not permitted when stream is capturing")
        written = tree_leaves(_torch.written_arguments(op, args, kwargs))
        self.before += [(tensor.detach(), tensor.clone()) for tensor in written if tensor is not None]
        result = op(*args, **kwargs)
        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            self.calls.append((op, *tree_map_only(torch.Tensor, self.by_address, (args, kwargs, result))))
        return result

    def by_address(self, tensor):
        """As a kernel has it: no alias that torch would count, and no count of changes in common."""
        self.storages.append(storage := tensor.untyped_storage())
        memory = _torch.storage_at(storage.data_ptr(), tensor.device, storage.nbytes())
        return torch.empty(0, dtype=tensor.dtype).set_(
            memory, tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    def mark(self):
        pass

    def replay(self):
        self.replays += 1
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, args, kwargs, result in self.calls:
                for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old is not new and not old.is_set_to(new):
                        old.copy_(new)

    def read(self, tensors):
        return [tensor.tolist() for tensor in tensors]


class Pool:
    device = torch.device("cpu")

    def __init__(self):
        self.contents, self.graphs, self.captured = {}, [], []

    @property
    def has_graphs(self):
        return bool(self.graphs)

    @property
    def replays(self):
        return sum(graph.replays for graph in self.captured)

    def close(self):
        self.contents.clear()
        self.graphs.clear()

    def stay_open(self):
        pass

    close_for_other_models = stay_open

    def allocated_bytes(self):
        return 0

    def lent(self):
        return nullcontext()

    def capture(self, run):
        graph, draws = Graph(), torch.get_rng_state()
        try:
            with graph:
                run(graph)
        finally:  # a capture runs no kernel
            torch.set_rng_state(draws)
            while graph.before:
                tensor, values = graph.before.pop()
                tensor.data.copy_(values)
        self.graphs.append(graph)
        self.captured.append(graph)
        return graph
