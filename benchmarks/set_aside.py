"""Architectures that nothing was tuned on. Each is built like a workload file, from a configuration alone."""

import torch


def _text(rows, length, vocabulary, labels):
    return {"input_ids": torch.randint(5, vocabulary, (rows, length)), "labels": labels}


def _images(rows, side=224):
    return {"pixel_values": torch.randn(rows, 3, side, side), "labels": torch.randint(1000, (rows,))}


def _causal(rows, length, vocabulary):
    return dict.fromkeys(("input_ids", "labels"), torch.randint(vocabulary, (rows, length)))


QWEN = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12, "vocab_size": 32_000}
QWEN |= {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64, "use_cache": False}
# The class in transformers, its configuration, and a batch.
SET_ASIDE = {
    "distilbert": (
        "DistilBertForSequenceClassification",
        {},
        lambda: _text(96, 384, 30_000, torch.randint(2, (96,))),
    ),
    "electra_small": (
        "ElectraForTokenClassification",
        {},
        lambda: _text(64, 512, 30_000, torch.randint(2, (64, 512))),
    ),
    "qwen3_small": ("Qwen3ForCausalLM", QWEN, lambda: _causal(16, 1024, 32_000)),
    "segformer_b0": ("SegformerForImageClassification", {"num_labels": 1000}, lambda: _images(128)),
    "poolformer_s12": ("PoolFormerForImageClassification", {"num_labels": 1000}, lambda: _images(128)),
    "dinov2_small": (
        "Dinov2ForImageClassification",
        {"num_labels": 1000, "hidden_size": 384, "num_attention_heads": 6},
        lambda: _images(96),
    ),
}


def contents(name):
    import transformers

    kind, settings, batch = SET_ASIDE[name]
    kind = getattr(transformers, kind)
    return {
        "build_model": lambda: kind(kind.config_class(**settings)),
        "build_batch": lambda _: batch(),
        "BATCH_SIZE": len(batch()["labels"]),
        "loss_fn": lambda model, batch: model(**batch).loss,
    }
