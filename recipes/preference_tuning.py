"""Tune distilgpt2 on preferences with DPO, written as the paper has it.

    python recipes/preference_tuning.py [--small] [--budget SIZE]

The loss takes the log-softmax over the whole vocabulary, for the model and for its frozen reference.
The trainer sees that only one number for each token is used, and never holds the logits.
Needs transformers.
"""

import argparse
import copy
from functools import partial
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

from leanstep import LeanTrainer

NAME, BETA = "distilbert/distilgpt2", 0.1


def log_likelihood(model, ids):
    logits = model(ids, use_cache=False).logits[:, :-1]
    return logits.log_softmax(-1).gather(2, ids[:, 1:, None]).sum((1, 2))


def dpo(reference, model, batch):
    ids = torch.cat([batch["chosen"], batch["rejected"]])
    with torch.no_grad():
        before = log_likelihood(reference, ids)
    chosen, rejected = (log_likelihood(model, ids) - before).chunk(2)
    margin = BETA * (chosen - rejected)
    return -F.logsigmoid(margin).mean(), {"accuracy": (margin > 0).float().mean()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="a tiny model, for a few seconds")
    parser.add_argument("--budget")
    args = parser.parse_args()

    torch.manual_seed(0)
    text, device = "\n".join(topics.values()), "cuda" if torch.cuda.is_available() else "cpu"
    if args.small:
        sizes = {"vocab_size": 4096, "n_positions": 256, "n_embd": 16, "n_layer": 1, "n_head": 2}
        model = AutoModelForCausalLM.from_config(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
        tokens, length, rate, budget = list(text.encode()), 256, 1e-3, "12MiB" if device == "cpu" else "auto"
    else:
        model = AutoModelForCausalLM.from_pretrained(NAME)
        tokens = AutoTokenizer.from_pretrained(NAME)(text, verbose=False).input_ids
        length, rate, budget = 1024, 1e-6, "2GiB"
    reference = copy.deepcopy(model.eval()).requires_grad_(False).to(device)  # eval: no dropout
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)

    # Real text is preferred to the same text backwards.
    rows = torch.tensor(tokens).unfold(0, length, length)[:6]
    batches = [{"chosen": row[None], "rejected": row[None].flip(1)} for row in rows]
    budget = args.budget or budget
    with LeanTrainer(
        model, optimizer, partial(dpo, reference), budget=budget, mixed_precision="no"
    ) as trainer:
        results = [trainer.step(batch) for batch in batches]
        print(trainer.report())
    print(f"Loss: {results[0].loss:.3f} at first, {results[-1].loss:.3f} at the end")
    assert results[-1].loss < results[0].loss


if __name__ == "__main__":
    main()
