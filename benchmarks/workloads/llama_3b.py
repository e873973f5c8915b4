"""Full fine-tuning of a 3.21 B-parameter Llama with tied embeddings, 2,048-token sequences."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

BATCH_SIZE = 4


def build_model():
    return LlamaForCausalLM(
        LlamaConfig(
            hidden_size=3072,
            num_hidden_layers=28,
            num_attention_heads=24,
            num_key_value_heads=8,
            intermediate_size=8192,
            vocab_size=128_256,
            tie_word_embeddings=True,
            use_cache=False,
        )
    )


def build_batch(batch_size):
    ids = torch.randint(128_256, (batch_size, 2048))
    return {"input_ids": ids, "labels": ids.clone()}


def loss_fn(model, batch):
    return model(**batch).loss


def build_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-5)
