"""Fine-tune distilgpt2 on Python's own manual, in half the memory of a plain loop.

    python recipes/finetune_language_model.py [--small] [--steps N] [--dropout P]

It runs the plain loop first, to measure its peak and to compare the losses. With --dropout, each
micro-batch draws its own mask, so the losses agree only on average. Needs transformers.
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

import leanstep
from leanstep import LeanTrainer
from leanstep.units import format_size

NAME = "distilbert/distilgpt2"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load_batches(args):
    text = "\n".join(topics.values())
    tokens = (
        list(text.encode())
        if args.small
        else AutoTokenizer.from_pretrained(NAME)(text, verbose=False).input_ids
    )
    rows, length = (16, 64) if args.small else (8, 256)
    sequences = torch.tensor(tokens).unfold(0, length, length)
    order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": ids, "labels": ids} for ids in sequences[order].split(rows)[: args.steps]]


def load_model(args):
    torch.manual_seed(0)
    settings = {"use_cache": False} | dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), args.dropout)
    if args.small:  # random weights, one token for each byte, and no download
        sizes = {"vocab_size": 256, "n_positions": 64, "n_embd": 32, "n_layer": 2, "n_head": 2}
        model = AutoModelForCausalLM.from_config(
            GPT2Config(**sizes, **settings, bos_token_id=0, eos_token_id=0)
        )
    else:
        model = AutoModelForCausalLM.from_pretrained(NAME, **settings)
    return model.train(), torch.optim.AdamW(model.parameters(), lr=5e-5)


def plain_loop(model, optimizer, batches):
    model.to(DEVICE)
    for batch in batches:
        loss = model(**{key: value.to(DEVICE) for key, value in batch.items()}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="a tiny model, for a few seconds")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--dropout", type=float, default=0.0)
    args = parser.parse_args()
    batches = load_batches(args)

    with leanstep.watch() as watcher:
        plain = list(plain_loop(*load_model(args), batches))
    peak = watcher.report().peak.peak_allocated_bytes

    budget = "auto" if args.small and DEVICE == "cuda" else peak // 2  # cuBLAS alone outweighs the tiny model
    with LeanTrainer(*load_model(args), budget=budget, mixed_precision="no") as trainer:
        lean = trainer.fit(batches).losses
        report = trainer.report()
    print(report)

    print("\n   plain      lean")
    for pair in zip(plain, lean, strict=True):
        print("{:.6f}  {:.6f}".format(*pair))
    print(
        f"Measured peak: {format_size(peak)} plain, {format_size(report.measured.peak_allocated_bytes)} lean"
    )
    if not args.dropout:
        torch.testing.assert_close(lean, plain, rtol=1e-4, atol=0)


if __name__ == "__main__":
    main()
