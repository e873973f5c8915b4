"""What a user would write by hand to fit a budget: the loops that leanstep is timed against."""

import os
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import partial

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint


@dataclass(frozen=True)
class Recipe:
    """All use a fused optimizer."""

    micro_batch: int | None = None
    checkpointed: float = 0.0  # the share of blocks, from the first on
    liger: bool = False  # needs liger-kernel
    offload: str = ""  # "torchao" needs torchao; "fsdp2" is torch's own

    def __str__(self):
        parts = [
            self.offload and f"{self.offload} offload",
            self.liger and "Liger",
            self.checkpointed and f"{self.checkpointed:.0%} checkpointed",
            self.micro_batch and f"micro-batch {self.micro_batch}",
        ]
        return ", ".join(filter(None, parts)) or "whole batch"

    def before_building(self):
        # Only now: transformers imports torchao if it can, and that starts CUDA before the fork.
        sys.path.append(os.environ.get("PEER_PACKAGES", ""))
        if self.liger:
            from liger_kernel.transformers import apply_liger_kernel_to_llama

            apply_liger_kernel_to_llama()

    def step_function(self, model, workload, batch, precision):
        blocks = repeated_blocks(model)
        for block in blocks[: round(self.checkpointed * len(blocks))]:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        optimizer = self._optimizer(model, blocks, workload["build_optimizer"])
        rows = workload["BATCH_SIZE"]
        size = self.micro_batch or rows
        pieces = [batch]
        if size < rows:
            starts = range(0, rows, size)
            pieces = [tree_map_only(torch.Tensor, lambda t, i=i: t[i : i + size], batch) for i in starts]
        casts = precision == "bf16" and self.offload != "fsdp2"

        def step():
            for piece in pieces:
                with torch.autocast("cuda", torch.bfloat16, enabled=casts):
                    loss = workload["loss_fn"](model, piece)
                (loss / len(pieces) if len(pieces) > 1 else loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        return step

    def _optimizer(self, model, blocks, build):
        if self.offload == "fsdp2":
            _shard(model, blocks)
        else:
            model.cuda()
        optimizer = build(model)
        settings = {key: value for key, value in optimizer.defaults.items() if key in ("lr", "momentum")}
        if self.offload == "torchao":
            from torchao.optim import CPUOffloadOptimizer

            kind = type(optimizer)
            return CPUOffloadOptimizer(
                model.parameters(), kind, offload_gradients=True, fused=True, **settings
            )
        return type(optimizer)(model.parameters(), fused=True, **settings)


def repeated_blocks(model):
    """The modules of the model's own class that repeats and holds the most weights."""
    weights = Counter()
    counts = Counter(type(module) for module in model.modules())
    for module in model.modules():
        if counts[type(module)] > 1 and not type(module).__module__.startswith("torch."):
            weights[type(module)] += sum(parameter.numel() for parameter in module.parameters())
    return [module for module in model.modules() if weights and type(module) is weights.most_common(1)[0][0]]


def _shard(model, blocks):
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.FileStore(os.path.join(tempfile.mkdtemp(), "store"), 1)
    torch.distributed.init_process_group("cuda:nccl,cpu:gloo", store=store, rank=0, world_size=1)
    for module in (*blocks, model):
        fully_shard(module, offload_policy=CPUOffloadPolicy(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
