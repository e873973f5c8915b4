"""The large models, and the loops that their users would otherwise pick."""

import os
import tempfile

import filelock
import own_decoder
import torch

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
_SHARED = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
MODELS = {
    "llama": _SHARED | {"vocab_size": 128_256, "intermediate_size": 14_336, "num_hidden_layers": 32},
    "qwen3": _SHARED | {"vocab_size": 151_936, "intermediate_size": 12_288, "num_hidden_layers": 36},
    "gemma2": {"hidden_size": 3584, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256}
    | {"vocab_size": 256_000, "intermediate_size": 14_336, "num_hidden_layers": 42},
    "llama_1b": {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128_256}
    | {"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8},
    "experts": {"model_type": "mixtral", "hidden_size": 768, "intermediate_size": 2048, "vocab_size": 32_000}
    | {"num_hidden_layers": 8, "num_attention_heads": 12, "num_key_value_heads": 4},
}


def base_model(name):
    import transformers

    config = transformers.AutoConfig.for_model(
        **{"model_type": name} | MODELS[name], max_position_embeddings=2**18, use_cache=False
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def build(name, weights, kernels=None):
    import peft

    if name == "own":
        torch.set_default_dtype(torch.bfloat16)
        with torch.device("cuda"):
            model, adapted = own_decoder.Decoder(kernels), own_decoder.ADAPTED
        torch.set_default_dtype(torch.float32)
    else:
        model, adapted = base_model(name), PROJECTIONS
    if weights == "qlora":
        in_four_bits(model)
    adapters = peft.LoraConfig(r=16, lora_alpha=16, target_modules=adapted)
    return model if weights == "all" else peft.get_peft_model(model, adapters)


def in_four_bits(model):
    import bitsandbytes

    for parent in list(model.modules()):
        for key in set(PROJECTIONS) & dict(parent.named_children()).keys():
            weight = getattr(parent, key).weight.detach()
            layer = bitsandbytes.nn.Linear4bit(
                *weight.shape[::-1], False, torch.bfloat16, quant_type="nf4", device="meta"
            )
            layer.weight = bitsandbytes.nn.Params4bit(weight, False, quant_type="nf4", module=layer)
            setattr(parent, key, layer.cuda())
    model.is_loaded_in_4bit = True


def cap(gib):
    torch.cuda.set_per_process_memory_fraction(gib * 2**30 / torch.cuda.get_device_properties(0).total_memory)


def _loop(model, batch, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], 1e-4, fused=True
    )

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def liger(name, task, batch):
    """With checkpointing. Training all weights takes torchao's offloaded optimizer too, which cannot clip."""
    import liger_kernel.transformers.functional

    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    if name == "own":
        model = build(name, task.weights, liger_kernel.transformers.functional)
    else:
        getattr(liger_kernel.transformers, f"apply_liger_kernel_to_{name}")()
        model = build(name, task.weights)
        model.gradient_checkpointing_enable({"use_reentrant": False})
    cap(task.gib)
    if task.weights != "all":
        return _loop(model, batch)
    from torchao.optim import CPUOffloadOptimizer

    return _loop(
        model, batch, CPUOffloadOptimizer(model.parameters(), offload_gradients=True, fused=True, lr=1e-4)
    )


def unsloth(name, task, batch):
    """It loads from a folder, and sizes its chunks by the free memory, which a cap does not change."""
    os.environ.update(HF_HUB_OFFLINE="1", UNSLOTH_DISABLE_STATISTICS="1")
    os.chdir(tempfile.mkdtemp())  # for its compiled cache
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    folder = os.path.join(tempfile.gettempdir(), f"random-{name}")
    with filelock.FileLock(f"{folder}.lock"):
        if not os.path.exists(f"{folder}/tokenizer.json"):
            _save(name, folder)
    torch.cuda.empty_cache()
    cap(task.gib)
    torch.cuda.mem_get_info = lambda *_, **__: (
        task.gib * 2**30 - torch.cuda.memory_reserved(),
        task.gib * 2**30,
    )
    from unsloth import FastLanguageModel

    is_small = task.weights == "qlora"
    settings = {
        "dtype": torch.bfloat16,
        "load_in_4bit": is_small,
        "load_in_16bit": not is_small,
        "fix_tokenizer": False,
    }
    model, _ = FastLanguageModel.from_pretrained(folder, max_seq_length=task.length, **settings)
    model = FastLanguageModel.get_peft_model(model, 16, PROJECTIONS, 16, use_gradient_checkpointing="unsloth")
    return _loop(FastLanguageModel.for_training(model) or model, batch)


def _save(name, folder):
    import tokenizers
    import transformers

    base_model(name).save_pretrained(folder)
    special = {"unk_token": "<0>", "bos_token": "<1>", "eos_token": "<2>", "pad_token": "<3>"}
    words = tokenizers.models.WordLevel({f"<{n}>": n for n in range(MODELS[name]["vocab_size"])}, "<0>")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), **special)
    tokenizer.save_pretrained(folder)
