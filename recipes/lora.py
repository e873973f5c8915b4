"""Train LoRA adapters on distilgpt2 within a budget, and save only the adapters.

    python recipes/lora.py [--small] [--budget SIZE] [--out FOLDER]

LoRA removes most gradients and optimizer state, and leaves the activations: those are what the
trainer cuts down. Needs transformers and peft.
"""

import argparse
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

from leanstep import LeanTrainer

NAME = "distilbert/distilgpt2"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="a tiny model, for a few seconds")
    parser.add_argument("--budget")
    parser.add_argument("--out", help="where to save the adapters")
    args = parser.parse_args()

    torch.manual_seed(0)
    text = "\n".join(topics.values())
    if args.small:
        sizes = {"vocab_size": 256, "n_positions": 128, "n_embd": 32, "n_layer": 2, "n_head": 2}
        base = AutoModelForCausalLM.from_config(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
        tokens, budget = list(text.encode()), "auto" if torch.cuda.is_available() else "12MiB"
    else:
        base = AutoModelForCausalLM.from_pretrained(NAME)
        tokens, budget = AutoTokenizer.from_pretrained(NAME)(text, verbose=False).input_ids, "800MiB"
    base.config.use_cache = False
    model = get_peft_model(base, LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)

    sequences = torch.tensor(tokens).unfold(0, 128, 128)
    batches = [
        {"input_ids": ids, "labels": ids} for ids in sequences[torch.randperm(len(sequences))].split(8)
    ]
    held_out, batches = batches[:2], batches[2:]

    with LeanTrainer(model, optimizer, budget=args.budget or budget, mixed_precision="no") as trainer:
        before = trainer.evaluate(held_out)
        trainer.fit(batches, steps=10)
        after = trainer.evaluate(held_out)
        print(trainer.report())
    print(f"Loss on held-out text: {before:.3f} before, {after:.3f} after")
    assert after < before
    if args.out:
        model.save_pretrained(args.out)


if __name__ == "__main__":
    main()
