"""Other people's loops on a real card: tensors on the host, and models that are larger than the budget."""

import copy
import gc
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import leanstep
from tests import models, plain
from tests.contract.loops.conftest import detached  # noqa: F401
from tests.contract.loops.support import Seen
from tests.contract.loops.test_attach import muon_and_adamw

pytestmark = pytest.mark.gpu
MIB = 2**20
FUSED = {"lean_update": {"fused": True}}
PLANS = {
    "state": FUSED | {"optimizer_offload": {}, "sliced_loss": {}},
    "activations": {"activation_offload": {}, "activation_checkpointing": {}},
    "weights": FUSED | {"weight_streaming": {}, "sliced_loss": {}},
}


@pytest.fixture(autouse=True)
def clean_device():
    gc.collect()
    torch.cuda.empty_cache()


def compared(train, budget, tolerance=2e-3):
    runs = []
    for given in (None, budget):
        torch.manual_seed(0)
        runs.append(train(given))
        gc.collect()
        torch.cuda.empty_cache()
    runs[0].assert_same(runs[1], tolerance)
    return runs[1]


@pytest.fixture
def peak(monkeypatch):
    """Reads the most that was reserved since it was called with `anew`, whoever resets the counter."""
    reset = torch.cuda.reset_peak_memory_stats
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda *_: None)
    return lambda anew=False: reset() if anew else torch.cuda.max_memory_reserved()


@pytest.mark.parametrize("plan", PLANS)
def test_a_loop_clips_accumulates_evaluates_and_loads_with_tensors_on_the_host(plan):
    def train(budget):
        model, seen = models.LanguageModel(4099, 256, 4).cuda(), Seen()
        optimizer = plain.adamw(model)
        if budget:
            seen.lean = leanstep.attach(model, optimizer, budget, plan=PLANS[plan])
        with seen.weights_of(model):
            for step in range(8):
                tokens = torch.randint(4099, (8, 128), device="cuda")
                logits = model(tokens.to(next(model.parameters()).device))
                F.cross_entropy(logits.transpose(1, 2), tokens.roll(1, 1)).backward()
                if step % 2:
                    seen.log.append(nn.utils.clip_grad_norm_(model.parameters(), 0.3).item())
                    optimizer.step()
                    optimizer.zero_grad()
                if step == 5:
                    seen.log.append(logits.std().item())
                    with torch.no_grad():
                        seen.log.append(model(tokens[:2]).std().item())
                    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return seen

    assert compared(train, "2GiB").strategies() >= PLANS[plan].keys()


def test_a_grad_scaler_unscales_the_hosts_gradients_while_the_device_is_behind():
    def train(budget):
        model, seen = models.LanguageModel(4099, 256, 2).cuda(), Seen()
        optimizer, scaler = plain.sgd(model), torch.amp.GradScaler(init_scale=1024, growth_interval=1)
        if budget:
            seen.lean = leanstep.attach(model, optimizer, budget, plan={"weight_streaming": {}})
        with seen.weights_of(model):
            for _ in range(3):
                tokens = torch.randint(4099, (8, 128), device="cuda")
                loss = F.cross_entropy(model(tokens).transpose(1, 2), tokens.roll(1, 1))
                scaler.scale(loss).backward()
                torch.cuda._sleep(10**8)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                seen.log.append(loss.item())
        return seen

    assert "weight_streaming" in compared(train, "2GiB").strategies()


def test_muon_with_adamw_is_offloaded_and_updated_during_backward():
    plan = {"lean_update": {}, "optimizer_offload": {}, "update_in_backward": {}}
    case = models.classifier(rows=256, width=256)

    def train(budget):
        (model, make_batch, loss_fn), seen = case(), Seen()
        optimizers = muon_and_adamw(model.cuda())
        trainer = budget and leanstep.LeanTrainer(model, optimizers, loss_fn, budget, plan=plan)
        with seen.weights_of(model):
            for batch in ([part.cuda() for part in make_batch(step)] for step in range(3)):
                if trainer:
                    seen.log.append(trainer.step(batch).loss)
                    continue
                model.zero_grad()
                seen.log.append(loss_fn(model, batch))
                seen.log[-1].backward()
                for optimizer in optimizers:
                    optimizer.step()
        assert optimizers[0].state[model[1].body[0].weight]["momentum_buffer"].is_cpu == bool(budget)
        return seen

    compared(train, "1GiB", 2e-2)


def test_a_trainers_model_is_larger_than_the_budget(tmp_path, peak):
    transformers = pytest.importorskip("transformers")
    from leanstep.integrations.transformers import lean_trainer
    from tests.contract.loops.test_transformers import arguments, rows

    def train(budget):
        sizes = {"hidden_size": 512, "intermediate_size": 4096, "num_attention_heads": 8}
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=128, num_hidden_layers=12, **sizes)
        )
        kind, seen = lean_trainer(transformers.Trainer, budget) if budget else transformers.Trainer, Seen()
        args = arguments(
            transformers.TrainingArguments, tmp_path, use_cpu=False, save_strategy="steps", save_steps=2
        )
        peak(anew=True)
        with seen.weights_of(model):
            trainer = kind(model, args, train_dataset=rows())
            trainer.train(resume_from_checkpoint=budget and str(tmp_path / "checkpoint-2"))
        seen.log = [trainer.state.log_history[2]["grad_norm"], trainer.evaluate(rows(8))["eval_loss"]]
        seen.peak = peak()
        return seen

    assert compared(train, 300 * MIB).peak <= 300 * MIB  # the weights take 337 MiB


def test_a_trainer_scales_its_loss_with_state_on_the_host(tmp_path):
    transformers = pytest.importorskip("transformers")
    from tests.contract.loops.test_transformers import arguments, rows, trained

    def train(budget):
        sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=128, num_hidden_layers=2, **sizes)
        )
        args = arguments(transformers.TrainingArguments, tmp_path, use_cpu=False, fp16=True)
        lean = {"plan": {"weight_streaming": {}, "optimizer_offload": {}}}
        return trained(transformers.Trainer, budget, lean=lean, model=model, args=args, train_dataset=rows())

    compared(train, "1GiB", 2e-2)


def test_a_lightning_module_is_larger_than_the_budget(tmp_path, peak):
    lightning = pytest.importorskip("lightning")
    from leanstep.integrations.lightning import LeanStrategy

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.losses = models.tower(1024, 10), []

        def training_step(self, batch, _):
            noise = torch.randn(batch[0].shape, device=self.device)
            loss = F.cross_entropy(self.net(batch[0] + noise), batch[1])
            self.losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return plain.sgd(self)

    def train(budget):
        module, seen = Classifier(), Seen()
        strategy = LeanStrategy(budget) if budget else "auto"
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            max_epochs=1, devices=1, strategy=strategy, gradient_clip_val=0.3, **quiet
        )
        batches = [models.labelled(64, 1024)(step) for step in range(3)]
        peak(anew=True)
        with seen.weights_of(module):
            trainer.fit(module, torch.utils.data.DataLoader(batches, None))
        seen.log, seen.peak = module.losses, peak()
        return seen

    assert compared(train, 300 * MIB).peak <= 300 * MIB  # the weights take 324 MiB


def test_a_script_moves_a_model_that_is_larger_than_the_budget(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import torch\n"
        "from tests import models, plain\n"
        "torch.cuda.reset_peak_memory_stats = lambda *_: None\n"
        "torch.manual_seed(0)\n"
        "model = models.tower(1024, 10).to('cuda')\n"
        "optimizer = plain.sgd(model)\n"
        "for step in range(3):\n"
        "    loss = models.classify(model, [part.cuda() for part in models.labelled(64, 1024)(step)])\n"
        "    loss.backward()\n"
        "    optimizer.step()\n"
        "    optimizer.zero_grad()\n"
        "print(loss.item(), torch.cuda.max_memory_reserved())\n"
    )

    def figures(*command):
        ended = subprocess.run(
            [sys.executable, *command], cwd=Path(__file__).parents[2], capture_output=True, text=True
        )
        assert ended.returncode == 0, ended.stderr
        return list(map(float, ended.stdout.split()[:2]))

    loss, reserved = figures("-m", "leanstep", "run", script, "--budget", "300MiB")
    assert loss == pytest.approx(figures("-c", script.read_text())[0], rel=1e-3)
    assert reserved <= 300 * MIB
