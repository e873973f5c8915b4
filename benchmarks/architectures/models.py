"""Whole models, in the form of a workload file's contents."""

import runpy
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

WORKLOADS = Path(__file__).parent.parent / "workloads"


def text(length, vocabulary=30_000, *, padded=False, targets=None):
    def build(rows):
        ids = torch.randint(5, vocabulary, (rows, length))
        batch = {"input_ids": ids, "labels": torch.randint(5, vocabulary, (rows, targets or length))}
        if padded:
            lengths = torch.linspace(length, length // 4, rows).long()
            batch["attention_mask"] = (torch.arange(length) < lengths[:, None]).long()
        return batch

    return build


def images(side=224, labels=()):
    return lambda rows: {
        "pixel_values": torch.randn(rows, 3, side, side),
        "labels": torch.randint(2, (rows, *labels)),
    }


def audio(rows):
    return {"input_values": torch.randn(rows, 80_000), "labels": torch.randint(1, 30, (rows, 40))}


def spectrograms(rows):
    return {"input_features": torch.randn(rows, 80, 3000), "labels": torch.randint(50_000, (rows, 64))}


def captions(rows):
    ids = torch.randint(40_000, (rows, 64))
    return {"pixel_values": torch.randn(rows, 3, 224, 224), "input_ids": ids, "return_loss": True}


def workload(build_model, build_batch, rows, loss_fn=lambda model, batch: model(**batch).loss):
    return {
        "build_model": build_model,
        "build_batch": build_batch,
        "BATCH_SIZE": rows,
        "loss_fn": loss_fn,
        "build_optimizer": lambda model: torch.optim.AdamW(p for p in model.parameters() if p.requires_grad),
    }


def hub(name, build_batch, rows, **settings):
    def build():
        import transformers

        kind = getattr(transformers, name)
        return kind(kind.config_class(**settings))

    return workload(build, build_batch, rows) | {"transformers_class": name}


def classify(model, batch):
    scores = model(batch["pixel_values"])
    return functional.cross_entropy(scores["out"] if isinstance(scores, dict) else scores, batch["labels"])


def vision(name, build_batch, rows, **settings):
    def build():
        import torchvision

        return torchvision.models.get_model(name, **settings)

    return workload(build, build_batch, rows, classify)


def timm_model(name, rows):
    def build():
        import timm

        return timm.create_model(name)

    return workload(build, images(), rows, classify)


DECODER = {
    "hidden_size": 768,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
    "intermediate_size": 2048,
    "vocab_size": 32_000,
    "use_cache": False,
}
GROUPED = DECODER | {"num_key_value_heads": 4}
EXPERTS = GROUPED | {"num_hidden_layers": 4, "intermediate_size": 1024, "num_experts_per_tok": 2}
SEQUENCE_PAIR = {
    "d_model": 512,
    "encoder_layers": 6,
    "decoder_layers": 6,
    "encoder_attention_heads": 8,
    "decoder_attention_heads": 8,
    "encoder_ffn_dim": 2048,
    "decoder_ffn_dim": 2048,
}


def lora():
    import peft

    base = hub("LlamaForCausalLM", None, 0, **GROUPED)["build_model"]().bfloat16()
    return peft.get_peft_model(base, peft.LoraConfig(r=16, lora_dropout=0.1, target_modules="all-linear"))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(8000, 512), nn.Linear(512, 8000)
        self.body = nn.Transformer(512, 8, 4, 4, batch_first=True)

    def forward(self, input_ids, labels, attention_mask):
        causal = nn.Transformer.generate_square_subsequent_mask(labels.shape[1], device=labels.device)
        padding = attention_mask == 0
        states = self.body(self.embed(input_ids), self.embed(labels), None, causal, None, padding)
        return functional.cross_entropy(self.head(states).flatten(0, 1), labels.flatten())


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(30_000, 300), nn.Linear(1024, 50)
        self.body = nn.GRU(300, 512, num_layers=3, dropout=0.2, bidirectional=True, batch_first=True)

    def forward(self, input_ids, labels, attention_mask):
        lengths = attention_mask.sum(1).cpu()
        packed = nn.utils.rnn.pack_padded_sequence(self.embed(input_ids), lengths, True, False)
        states, _ = nn.utils.rnn.pad_packed_sequence(self.body(packed)[0], batch_first=True)
        real = attention_mask.bool()
        return functional.cross_entropy(self.head(states)[real], labels[real] % 50)


def volumes():
    layers = []
    for inputs, outputs in ((1, 32), (32, 64), (64, 64)):
        layers += [nn.Conv3d(inputs, outputs, 3, padding=1), nn.InstanceNorm3d(outputs, affine=True)]
        layers += [nn.LeakyReLU(), nn.MaxPool3d(2)]
    return nn.Sequential(*layers, nn.Upsample(scale_factor=8, mode="trilinear"), nn.Conv3d(64, 1, 1))


def call(model, batch):
    return model(**batch)


# The rules were written with these in view.
STUDIED = {
    "vit": hub("ViTForImageClassification", images(), 16),
    "convnext": hub("ConvNextForImageClassification", images(), 24),
    "swin": hub("SwinForImageClassification", images(), 24),
    "mobilenet_v2": hub("MobileNetV2ForImageClassification", images(), 32),
    "segformer": hub("SegformerForSemanticSegmentation", images(512, (512, 512)), 6, num_labels=19),
    "clip": hub("CLIPModel", captions, 32),
    "t5": hub(
        "T5ForConditionalGeneration", text(256, padded=True, targets=128), 12, decoder_start_token_id=0
    ),
    "bart": hub("BartForConditionalGeneration", text(384, padded=True, targets=128), 12, **SEQUENCE_PAIR),
    "whisper": hub("WhisperForConditionalGeneration", spectrograms, 8),
    "wav2vec2": hub("Wav2Vec2ForCTC", audio, 6, layerdrop=0.0),
    "mixtral": hub("MixtralForCausalLM", text(512), 6, num_local_experts=8, **EXPERTS),
    "qwen3": hub("Qwen3ForCausalLM", text(512, padded=True), 6, head_dim=64, **GROUPED),
    "gpt_neox": hub("GPTNeoXForCausalLM", text(1024), 4, **DECODER),
    "deberta_v2": hub(
        "DebertaV2ForMaskedLM",
        text(256, padded=True),
        12,
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        **DECODER,
    ),
    "mamba": hub("MambaForCausalLM", text(128), 8, hidden_size=512, num_hidden_layers=4),
    "llama_lora": workload(lora, text(1024), 4),
    "nn_transformer": workload(Translator, text(200, 8000, padded=True, targets=150), 24, call),
    "packed_gru": workload(Tagger, text(200, padded=True), 128, call),
    "conv3d": workload(
        volumes, lambda rows: torch.randn(rows, 1, 96, 96, 96), 3, lambda m, x: functional.mse_loss(m(x), x)
    ),
    "densenet121": vision("densenet121", images(), 24),
    "deeplab_v3": vision("deeplabv3_resnet50", images(320, (320, 320)), 6, weights_backbone=None),
    "regnet_y": timm_model("regnety_016", 32),
}
# These were measured once, and compared only after the rules were fixed.
SET_ASIDE = {
    "beit": hub("BeitForImageClassification", images(), 16, use_relative_position_bias=True),
    "efficientnet": vision("efficientnet_b2", images(260), 16),
    "maxvit": timm_model("maxvit_tiny_rw_224", 12),
    "hubert": hub(
        "HubertForCTC", audio, 6, layerdrop=0.0, feat_extract_norm="layer", do_stable_layer_norm=True
    ),
    "pegasus": hub(
        "PegasusForConditionalGeneration", text(300, padded=True, targets=100), 12, **SEQUENCE_PAIR
    ),
    "olmoe": hub("OlmoeForCausalLM", text(512), 6, num_experts=8, **EXPERTS),
    "gemma2": hub("Gemma2ForCausalLM", text(768), 3, head_dim=64, sliding_window=256, **GROUPED),
    "electra": hub("ElectraForMaskedLM", text(384, padded=True), 16),
}


def load(name):
    return (STUDIED | SET_ASIDE).get(name) or runpy.run_path(str(WORKLOADS / f"{name}.py"))


def import_libraries():
    """Before forking, so that each process need not."""
    import contextlib

    import transformers

    transformers.logging.set_verbosity_error()
    for entry in (STUDIED | SET_ASIDE).values():
        getattr(transformers, entry.get("transformers_class", "LlamaForCausalLM"))
    for name in ("torch._dynamo", "peft", "torchvision", "timm"):
        with contextlib.suppress(ImportError):
            __import__(name)
