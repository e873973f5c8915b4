"""Lightning trains, counts and logs under `LeanStrategy` as it does without."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import leanstep
from leanstep.integrations.lightning import LeanStrategy
from tests import models, plain
from tests.contract.loops.support import Seen, in_half

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
REDO = {"activation_checkpointing": {}, "lean_update": {"fused": True}}
BATCHES = 6


@pytest.fixture(params=["lightning", "pytorch_lightning"])
def library(request):
    for name in ("lightning", "pytorch_lightning"):  # a strategy must serve either where both are imported
        pytest.importorskip(name)
    for name in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    return pytest.importorskip(request.param)


def classifier(library, depth):
    from torchmetrics.classification import MulticlassAccuracy

    class Classifier(library.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.accuracy = models.tower(32, depth), MulticlassAccuracy(5, average="micro")

        def training_step(self, batch, _):
            scores = self.net(batch[0])
            loss = F.cross_entropy(scores, batch[1])
            self.accuracy(scores, batch[1])
            self.log_dict({"loss": loss, "accuracy": self.accuracy}, on_step=True, on_epoch=True)
            return loss

        def validation_step(self, batch, _):
            self.log("validation", models.classify(self.net, batch))

        def configure_optimizers(self):
            optimizer = plain.adamw(self)
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    return Classifier()


def fitted(library, module, folder, strategy, *, resume=None, rows=16, **options):
    seen = Seen(lean=strategy)

    class Notes(library.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if index == BATCHES - 2:
                module.zero_grad()  # the profiler would not see these freed
                seen.begin_measuring(module, trainer.optimizers[0])

        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            seen.log.append((trainer.global_step, dict(trainer.callback_metrics)))
            if index == BATCHES - 1:
                seen.end_measuring()

        def on_train_end(self, trainer, module):
            seen.log.append(dict(trainer.callback_metrics))

    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    options = {"max_epochs": 1, "strategy": strategy or "auto", "callbacks": Notes(), **quiet, **options}
    trainer = library.Trainer(accelerator="cpu", default_root_dir=folder, **options)
    batches = [models.labelled(rows, 32)(step) for step in range(BATCHES)]
    loaders = [DataLoader(batches, None), DataLoader(batches[:1], None)][: 1 + module.automatic_optimization]
    with seen.weights_of(module):
        trainer.fit(module, *loaders, ckpt_path=resume)
    seen.checkpoint = trainer.checkpoint_callback.best_model_path
    return seen


@pytest.mark.parametrize("library", ["lightning"], indirect=True)
def test_automatic_optimisation_in_half_the_peak(library, tmp_path):
    def train(budget):
        strategy = budget and LeanStrategy(budget=budget)
        options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3, "rows": 512}
        return fitted(library, classifier(library, 8), tmp_path, strategy, **options)

    lean = in_half(train)
    assert lean.log[-2][0] == BATCHES // 2 and "validation" in lean.log[-1]
    assert lean.lean.report().fits


def test_checkpoints_pass_between_lean_and_stock(library, tmp_path):
    def train(*strategies):
        torch.manual_seed(0)
        runs = [Seen()]
        for epochs, strategy in enumerate(strategies, 1):
            folder, resume = tmp_path / f"{id(strategy)} {epochs}", getattr(runs[-1], "checkpoint", None)
            runs.append(
                fitted(library, classifier(library, 1), folder, strategy, resume=resume, max_epochs=epochs)
            )
        runs[-1].start = runs[1].start
        return runs[-1]

    train(None, None, None).assert_same(train(None, LeanStrategy(plan=REDO), None))


@pytest.mark.parametrize("library", ["pytorch_lightning"], indirect=True)
def test_manual_optimisation_of_two_models(library, tmp_path):
    class Adversaries(library.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.maker, self.judge = models.tower(32, 1, 32), models.tower(32, 1, 1)

        def training_step(self, batch, _):
            losses = (
                lambda: self.judge(self.maker(torch.randn_like(batch[0]))).square().mean(),
                lambda: (
                    (self.judge(batch[0]) - self.judge(self.maker(batch[0]).detach()) - 1).square().mean()
                ),
            )
            for number, (optimizer, loss_of) in enumerate(zip(self.optimizers(), losses, strict=True)):
                self.toggle_optimizer(optimizer)
                self.manual_backward(loss := loss_of())
                self.clip_gradients(optimizer, 0.3, "norm")
                optimizer.step()
                optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)
                self.log(f"loss {number}", loss)

        def configure_optimizers(self):
            return plain.adamw(self.maker), plain.adamw(self.judge)

    runs = []
    for strategy in (None, LeanStrategy(plan=REDO)):
        torch.manual_seed(0)
        runs.append(fitted(library, Adversaries(), tmp_path, strategy))
    runs[0].assert_same(runs[1])
    assert "activation_checkpointing" in runs[1].strategies()


def test_several_devices_are_refused(library, tmp_path):
    with pytest.raises(leanstep.UsageError, match="devices=1"):
        fitted(library, classifier(library, 1), tmp_path, LeanStrategy(), devices=2)
