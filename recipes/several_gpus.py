"""Train one small language model on several GPUs, or on several CPU processes.

    torchrun --standalone --nproc-per-node 2 recipes/several_gpus.py [--small] [--budget SIZE] [--save DIR]
    accelerate launch --num_processes 2 recipes/several_gpus.py
    python recipes/several_gpus.py

The script is the same for one process and for many, and so are the losses that it prints. A lower budget
makes the plan shard the optimizer's state, and then the weights. With --save, a second run goes on where
the first stopped, on any number of ranks.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import leanstep

VOCABULARY, IGNORED = 96, -100


class LanguageModel(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.size(1), device=tokens.device)
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(x)


def loss_fn(model, batch):
    tokens, labels = batch
    return F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten(), ignore_index=IGNORED)


def counting(rows, length):
    """Rows that count upwards, each with its own length, so that ranks get unequal numbers of labels."""
    positions = torch.arange(length)
    tokens = (torch.randint(VOCABULARY, (rows, 1)) + positions) % VOCABULARY
    is_padding = positions >= torch.randint(1, length + 1, (rows, 1))
    return TensorDataset(tokens, ((tokens + 1) % VOCABULARY).masked_fill(is_padding, IGNORED))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="a model that a CPU trains in seconds")
    parser.add_argument("--budget", default="auto", help="for each rank, such as 6GiB")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--save", metavar="DIR")
    options = parser.parse_args()
    width, depth, batch_size, length = (128, 5, 6, 8) if options.small else (1024, 16, 64, 256)

    torch.manual_seed(0)
    model = LanguageModel(width, depth)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    # The batch size is that of the whole job. fit gives each rank its share of every batch.
    loader = DataLoader(counting(5 * batch_size + 1, length), batch_size=batch_size, shuffle=True)

    with leanstep.LeanTrainer(model, optimizer, loss_fn, options.budget, max_grad_norm=1.0) as trainer:
        if options.save and leanstep.has_state(options.save):
            trainer.load_state(options.save)
        result = trainer.fit(loader, epochs=options.epochs, save_to=options.save)
        if trainer.is_main and result.losses:
            print(trainer.report())
            print(f"Last loss: {result.losses[-1]:.4f}")
    # Here the model is a plain module again, with whole weights on every rank.


if __name__ == "__main__":
    main()
