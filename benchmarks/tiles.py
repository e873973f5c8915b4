"""Time plain code under leanstep beside the hand-written method for it, on a CUDA device.

    python benchmarks/tiles.py contrastive preference graph

It needs sentence-transformers, trl and torch-geometric. Processes set up side by side, and then each is
timed with the device to itself. leanstep's budget follows from the peak that its peer has just reached.
"""

import argparse
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from forked import Job, run_forked  # isort: skip  # before torch

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from leanstep import LeanTrainer

GIB = 2**30


class Encoder(nn.Module):
    """MiniLM-L6 with mean pooling."""

    def __init__(self):
        super().__init__()
        config = transformers.BertConfig(
            hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
        )
        self.bert = transformers.BertModel(config, add_pooling_layer=False)

    def forward(self, text):
        hidden = self.bert(text["input_ids"], text["attention_mask"]).last_hidden_state
        mask = text["attention_mask"].unsqueeze(-1).to(hidden.dtype)
        return {"sentence_embedding": (hidden * mask).sum(1) / mask.sum(1)}


def contrastive(pairs=65_536):
    def texts(length):
        mask = torch.arange(length) < torch.randint(length // 2, length + 1, (pairs, 1))
        return {"input_ids": torch.randint(30_522, (pairs, length)) * mask, "attention_mask": mask.long()}

    def loss_fn(model, batch):
        queries, passages = (F.normalize(model(text)["sentence_embedding"]) for text in batch)
        return F.cross_entropy(20 * queries @ passages.T, torch.arange(len(queries), device=queries.device))

    return nn.Sequential(Encoder()), loss_fn, [texts(16), texts(96)]


def cached_loss(model, loss_fn):
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

    # As under its trainer. The second pass runs in backward, outside any autocast around the loss.
    model[0].forward = torch.autocast("cuda", torch.bfloat16)(model[0].forward)
    loss = CachedMultipleNegativesRankingLoss(model, mini_batch_size=512)
    return lambda model, batch: torch.autocast("cuda", torch.bfloat16)(loss)(batch, None)


def preference_loss(log_probabilities, batch):
    chosen, rejected = (log_probabilities.sum(1) - batch["reference"]).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def preference(length=8192):
    def loss_fn(model, batch):
        logits = model(batch["ids"]).logits[:, :-1].float()
        return preference_loss(logits.log_softmax(-1).gather(2, batch["ids"][:, 1:, None])[..., 0], batch)

    config = transformers.LlamaConfig(
        hidden_size=2048,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        intermediate_size=8192,
        vocab_size=128_256,
        tie_word_embeddings=True,
        use_cache=False,
    )
    batch = {"ids": torch.randint(128_256, (2, length)), "reference": torch.zeros(2)}
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), loss_fn, batch


def chunked_head(model, loss_fn):
    """What DPOTrainer runs by default, without the metrics that it also computes."""
    from trl.kernels import ChunkedLogProbFunction

    def chunked(model, batch):
        hidden, labels = model.model(batch["ids"]).last_hidden_state[:, :-1], batch["ids"][:, 1:]
        arguments = model.lm_head.weight, None, labels.flatten(), 1.0, 32_768, None, 1.0, ("log_probs",)
        picked = ChunkedLogProbFunction.apply(hidden.flatten(0, 1), *arguments)[0]
        return preference_loss(picked.view(labels.shape), batch)

    model.gradient_checkpointing_enable({"use_reentrant": False})
    return chunked


def graph(nodes=50_000, edges=2_000_000):
    from torch_geometric.nn import GAT

    def loss_fn(model, batch):
        return F.cross_entropy(model(batch["x"], batch["edges"]), batch["y"])

    batch = {
        "x": torch.randn(nodes, 128),
        "edges": torch.randint(nodes, (2, edges)),
        "y": torch.randint(40, (nodes,)),
    }
    return GAT(128, 256, num_layers=3, out_channels=40, heads=8), loss_fn, batch


@dataclass(frozen=True)
class Case:
    build: Callable
    peer: Callable  # from the model and the plain loss, the peer's loss
    budget: Callable[[int], int]  # from the peer's peak
    precision: str
    peer_cap: int | None = None
    timed_steps: int = 3


CASES = {
    "contrastive": Case(contrastive, cached_loss, lambda peak: 8 * GIB, "auto", 8 * GIB, timed_steps=1),
    "preference": Case(preference, chunked_head, lambda peak: peak, "auto"),
    "graph": Case(graph, lambda model, loss_fn: loss_fn, lambda peak: peak // 5, "no"),
}


def timed(step):
    torch.cuda.synchronize()
    start = time.perf_counter()
    loss = float(step())
    torch.cuda.synchronize()
    return time.perf_counter() - start, loss


def prepare(case, is_peer, peak):
    """Return the step, and a function for what else there is to say."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, loss_fn, batch = case.build()
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=is_peer or None)
    if not is_peer:
        budget = case.budget(peak.get() if case.peer_cap is None else 0)
        trainer = LeanTrainer(model, optimizer, loss_fn, budget=budget, mixed_precision=case.precision)

        def facts():
            report = trainer.report()
            plan = {
                name: {
                    key: len(value) if isinstance(value, list) else value for key, value in settings.items()
                }
                for name, settings in report.plan["strategies"].items()
            }
            return {"budget_mib": budget >> 20, "plan": plan, "verification": report.verification.detail}

        return lambda: trainer.step(batch).loss, facts
    if case.peer_cap:
        torch.cuda.set_per_process_memory_fraction(case.peer_cap / torch.cuda.mem_get_info()[1])
    loss_fn = case.peer(model, loss_fn)

    def step():
        (loss := loss_fn(model, batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, dict


def measure(case, is_peer, peak, ready, alone):
    try:
        step, facts = prepare(case, is_peer, peak)
        first_seconds, first_loss = timed(step)
        if case.timed_steps > 1:
            timed(step)  # the first with optimizer state
        torch.cuda.empty_cache()
    finally:
        if is_peer:
            peak.put(torch.cuda.max_memory_allocated())
        ready.wait()
    with alone:
        torch.cuda.reset_peak_memory_stats()
        seconds, losses = zip(*(timed(step) for _ in range(case.timed_steps)), strict=True)
        peak_mib = torch.cuda.max_memory_allocated() >> 20
        torch.cuda.empty_cache()
    row = {"ms": round(1000 * statistics.median(seconds)), "peak_mib": peak_mib}
    return row | {"first_step_s": round(first_seconds, 1), "losses": [first_loss, losses[-1]], **facts()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--seconds", type=float, default=300, help="the limit for each process")
    arguments = parser.parse_args()
    _ = transformers.BertModel, transformers.LlamaForCausalLM  # imported once, before the fork
    context = multiprocessing.get_context("fork")
    ready, alone, jobs = context.Barrier(2 * len(arguments.cases)), context.Lock(), []
    for name in arguments.cases:
        peak = context.Queue()
        for is_peer in (True, False):
            label = {"case": name, "run": "peer" if is_peer else "leanstep"}
            shared = (CASES[name], is_peer, peak, ready, alone)
            jobs.append(Job(label, measure, shared, seconds=arguments.seconds))
    for row in run_forked(jobs, processes=len(jobs)):
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
