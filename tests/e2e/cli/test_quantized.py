"""`plan` on quantized models and with other optimizers, against what transformers really loads."""

from pathlib import Path

import pytest
import torch

from leanstep.backends.cards import find_card
from leanstep.cli.isolation import preload
from leanstep.tracing.simulation import without_data

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "num_attention_heads": 4}
STEP = ("--seq-len", 16, "--batch-size", 2, "--gpu", "h100", "--json")
SETTINGS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}


@pytest.fixture
def saved(command):
    transformers, _ = map(pytest.importorskip, ("transformers", "bitsandbytes"))
    preload(["peft", "transformers.models.llama.modeling_llama"])
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, vocab_size=64)).save_pretrained("llama")


def really_loaded(kind):
    transformers = pytest.importorskip("transformers")
    settings = transformers.BitsAndBytesConfig(**SETTINGS[kind])
    return transformers.LlamaForCausalLM.from_pretrained(
        "llama", quantization_config=settings, device_map="cpu"
    )


def layout(model):
    return [(name, type(p), p.shape, p.dtype) for name, p in model.named_parameters()]


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_quantized_repository_is_built_from_its_config_as_it_would_load(saved, kind):
    real = really_loaded(kind)
    real.config.save_pretrained("config_only")
    with without_data(find_card("h100")):
        built = type(real).from_pretrained("config_only")
    assert layout(built) == layout(real)


def test_qlora_with_8_bit_adam_and_clipping(command, saved):
    # It keeps other tests' overrides by the ids of their weights, which come round again.
    pytest.importorskip("bitsandbytes").optim.GlobalOptimManager.get_instance().initialize()
    options = ("--quantize", "NF4", "--optimizer", "adamw-8bit", "--max-grad-norm", 0.5, "--lora", 16)
    report = command("plan", "llama", *options, *STEP).report
    stored = sum(tensor.nbytes for tensor in really_loaded("nf4").state_dict().values())
    adapters, held = 16 * (4 * 512 + 3 * 768), report["baseline"]["by_category"]
    assert held["parameters"] == pytest.approx(stored + 4 * adapters, rel=0.03)
    assert held["optimizer_state"] == pytest.approx(2 * adapters, rel=0.15)
    rows = {row["name"]: row for row in report["strategies"]}
    assert "Clipping" in rows["update_in_backward"]["reason"] and "max_grad_norm=0.5" in report["snippet"]
    assert rows["gradient_accumulation"]["after_bytes"]


def test_muon_takes_the_hidden_matrices_and_adamw_the_rest(command):
    layers = "nn.Linear(64, 512), nn.Linear(512, 512), nn.Linear(512, 64)"
    Path("net.py").write_text(f"from torch import nn\n\ndef build():\n    return nn.Sequential({layers})")
    report = command("plan", "net.py:build", "--optimizer", "muon", "--device", "cpu", "--json").report
    hidden, rest = 64 * 512 + 512 * 512, 512 * 64 + 2 * 512 + 64
    state = report["baseline"]["by_category"]["optimizer_state"]
    assert state == pytest.approx(torch.float32.itemsize * (hidden + 2 * rest), rel=0.01)


def test_options_that_cannot_apply_are_refused(command):
    Path("net.py").write_text("from torch import nn\n\ndef build():\n    return nn.Linear(4, 4)")
    assert "--quantize" in command("plan", "net.py:build", "--quantize", "nf4").error
    assert "positive number" in command("plan", "net.py:build", "--max-grad-norm", "nan").error
    assert "hidden matrices" in command("plan", "net.py:build", "--optimizer", "muon").error


QLORA = """
import bitsandbytes, peft, torch, transformers
settings = transformers.BitsAndBytesConfig(load_in_4bit=True)
model = transformers.LlamaForCausalLM.from_pretrained("llama", quantization_config=settings, device_map=0)
model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), peft.LoraConfig()).train()
optimizer = bitsandbytes.optim.PagedAdamW8bit([p for p in model.parameters() if p.requires_grad])
for _ in range(3):
    tokens = torch.randint(64, (2, 16)).to("cuda")
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_qlora_script_is_planned_for_a_t4(command, saved):
    Path("train.py").write_text(QLORA)
    run = command("plan", "train.py", "--gpu", "t4", "--json")
    stored = sum(tensor.nbytes for tensor in really_loaded("nf4").state_dict().values())
    assert run.report["fits"] and stored < run.report["baseline"]["by_category"]["parameters"] < 1.2 * stored
    assert "Paged optimizers are not supported" not in run.err
