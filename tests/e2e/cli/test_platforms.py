"""`leanstep check`, and what scripts and Hub models meet on other machines than this one."""

import json
import platform
from pathlib import Path

import pytest
import torch

from leanstep.cli import check
from leanstep.strategies.registry import STRATEGIES

LOOP = """
model = torch.nn.Linear(8, 8).cuda()
optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
for _ in range(3):
    torch.cuda.nvtx.range_push("step")
    with torch.cuda.nvtx.range("forward"):
        loss = model(torch.randn(4, 8, device="cuda")).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.nvtx.range_pop()
"""
QUESTIONS = """
import sys, torch
assert torch.cuda.is_bf16_supported() and not torch.cuda.is_bf16_supported(including_emulation=False)
assert torch.cuda.get_device_properties(0).multi_processor_count == 40
assert torch.cuda.get_device_name() == "Tesla T4"
assert not torch.backends.mps.is_available() and torch.backends.cudnn.is_available()
assert torch.cuda.memory_stats()["allocated_bytes.all.peak"] == 0
torch.cuda.ipc_collect()
torch.distributed.init_process_group("nccl", rank=0, world_size=1)
sys.path.append("site-packages")
import with_kernels
"""


def test_a_script_hears_a_t4_even_on_a_mac_or_windows(command, monkeypatch):
    library = Path("site-packages/with_kernels")
    library.mkdir(parents=True)
    (library / "libkernels.so").touch()
    # As bitsandbytes does: told of a GPU, it reaches for what only a CUDA build of torch has.
    (library / "__init__.py").write_text(
        f"import torch\nassert torch.cuda.is_available() == {torch.cuda.is_available()}"
    )
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.delattr(torch.distributed, "HashStore")
    Path("train.py").write_text(QUESTIONS + LOOP)
    assert command("plan", "train.py", "--gpu", "t4", "--json").report["fits"]


def test_a_repository_that_is_quantized_already_is_not_built_at_full_size(tmp_path):
    transformers = pytest.importorskip("transformers")
    from leanstep.backends.cards import find_card
    from leanstep.core.errors import TraceError
    from leanstep.tracing.simulation import without_data

    config = {"model_type": "gpt2", "n_layer": 1, "quantization_config": {"quant_method": "gptq", "bits": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(TraceError, match="quantized"), without_data(find_card("t4")):
        transformers.GPT2LMHeadModel.from_pretrained(tmp_path)


def test_the_cache_of_a_nested_text_model_is_turned_off(tmp_path):
    transformers = pytest.importorskip("transformers")
    from leanstep.targets.hub import load_hub_model
    from leanstep.targets.request import Request, TargetSpec

    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.Gemma3Config(text_config=small | {"vocab_size": 64}, vision_config=small)
    config.save_pretrained(tmp_path)
    loaded = load_hub_model(Request(TargetSpec("hub", str(tmp_path)), seq_len=8))
    assert not loaded.workload.model.config.text_config.use_cache
    assert "model.config.get_text_config().use_cache = False" in loaded.advise({})


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setattr(check, "_ON_CPU", (1024, 8, 32))
    monkeypatch.setattr(check, "_LAYERS", 2)


def test_check_tries_every_strategy_and_names_nobody(command, tiny):
    run = command("check", "--device", "cpu", "--json")
    rows = {row["name"]: row for row in run.report["rows"]}
    assert run.code == 0 and set(STRATEGIES) < set(rows)
    assert {rows[name]["status"] for name in ("sliced_loss", "half the memory")} == {"passed"}
    assert f'"{platform.node()}"' not in run.out and str(Path.cwd()) not in run.out


def test_check_fails_on_wrong_weights_a_wrong_peak_and_an_error(command, tiny, monkeypatch):
    real = check.measure

    def faulty(workload, plan, *args, **kwargs):
        if "sliced_loss" in plan:
            raise RuntimeError("CUDA error: no kernel image is available")
        found = real(workload, plan, *args, **kwargs)
        if "lean_update" in plan:
            workload.model[0].weight.data[0] += 1
        found.peak_allocated_bytes *= 1 + ("mixed_precision" in plan)
        return found

    monkeypatch.setattr(check, "measure", faulty)
    monkeypatch.setattr(
        check, "STRATEGIES", {n: STRATEGIES[n] for n in ("lean_update", "mixed_precision", "sliced_loss")}
    )
    run = command("check", "--device", "cpu")
    assert run.code == 1 and "3 failed" in run.out
    assert all(words in run.out for words in ("weights differ", "% off", "no kernel image"))
