"""bitsandbytes' and torchao's own CUDA kernels, under the strategies that move or repeat them."""

import gc

import pytest
import torch

from tests import models
from tests.plain import adamw, lean, plain
from tests.quantized import KINDS, OPTIMIZERS, adapted, trained_weights

pytestmark = pytest.mark.gpu
SIZES = {"vocabulary": 2048, "width": 1024, "depth": 4, "rows": 4, "length": 512}
MIB = 2**20


def predicted_and_measured_rise(run, case):
    """Of one more step, above what is held between steps."""
    batch = case()[1](2)
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run.trainer.step(batch)
    predicted = run.trainer._controller.record.prediction()
    return predicted.peak_allocated_bytes - predicted.at_rest_bytes[
        -1
    ], torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("strategy", ["activation_checkpointing", "activation_offload", "weight_streaming"])
@pytest.mark.parametrize("kind", KINDS)
def test_quantized_weights_train_alike_at_the_predicted_peak(kind, strategy):
    case = adapted(kind, "cuda", **SIZES)
    reference = plain(case, optimizer=adamw, device="cuda")
    run = lean(case, steps=2, optimizer=adamw, device="cuda", plan={strategy: {}})
    predicted, measured = predicted_and_measured_rise(run, case)
    run.trainer.close()
    assert torch.allclose(trained_weights(run), trained_weights(reference), atol=3e-4)
    assert predicted == pytest.approx(measured, rel=0.03, abs=2 * MIB)
    batch = {key: value.cuda() for key, value in case()[1](0).items()}
    losses = [models.next_token(each.model, batch).item() for each in (run, reference)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.parametrize("kind", ["nf4", "torchao int8"])
def test_weights_that_were_quantized_on_the_cpu_are_moved_with_their_scales(kind):
    case = adapted(kind, width=128, depth=2)
    run = lean(case, optimizer=adamw, device="cuda")
    assert run.losses == pytest.approx(plain(case, optimizer=adamw, device="cuda").losses, rel=1e-4)


@pytest.mark.parametrize("placement", ["optimizer_offload", "weight_streaming"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_whole_parameters_are_updated_from_the_host(name, placement):
    case = models.language(**SIZES | {"depth": 2, "rows": 1, "length": 128})

    def optimizer(model):
        for weight in model.parameters() if name == "torchao" else ():
            weight.requires_grad_(weight.shape == (4096, 1024))  # each shape takes seconds to compile
        return OPTIMIZERS[name](model)

    reference = plain(case, optimizer=optimizer, device="cuda")
    run = lean(
        case, steps=2, optimizer=optimizer, device="cuda", plan={placement: {}, "update_in_backward": {}}
    )
    predicted, measured = predicted_and_measured_rise(run, case)

    def nudged():  # Muon works in bfloat16, which makes 2% of another last bit in a gradient
        model, make_batch, loss_fn = case()
        return model, make_batch, lambda *args: loss_fn(*args) * (1 + 2**-23)

    rounding = reference.error(plain(nudged, optimizer=optimizer, device="cuda"))
    assert reference.error(run) < 0.01 + 2 * rounding
    assert predicted == pytest.approx(measured, rel=0.05, abs=2 * MIB)


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_qlora_from_transformers_and_peft_trains_in_half_its_peak(tmp_path, bits):
    transformers, peft, _ = map(pytest.importorskip, ("transformers", "peft", "bitsandbytes"))
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 5, "vocab_size": 8192}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=8, use_cache=False)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    settings = transformers.BitsAndBytesConfig(
        **{bits: True}, bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=torch.bfloat16
    )
    tokens = torch.randint(8192, (4, 1024))

    def case():
        load = transformers.LlamaForCausalLM.from_pretrained
        model = load(tmp_path, quantization_config=settings, device_map="cuda")
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).train()
        return model, lambda _: {"input_ids": tokens, "labels": tokens}, lambda m, batch: m(**batch).loss

    reference = plain(case, optimizer=adamw, device="cuda", measure=True)
    losses, budget = reference.losses, reference.peak // 2
    del reference
    gc.collect()
    run = lean(case, steps=2, optimizer=adamw, device="cuda", budget=budget)
    predicted, measured = predicted_and_measured_rise(run, case)
    assert run.losses == pytest.approx(losses[:2], rel=2e-3) and run.losses[1] < run.losses[0]
    assert predicted == pytest.approx(measured, rel=0.03)
