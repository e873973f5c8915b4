"""What goes wrong around a step is said, and loses nothing."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import leanstep
from leanstep import LeanTrainer, UpdateInterruptedError, UsageError
from leanstep.units import parse_size
from tests.contract.same_result.jobs import AMPLE, CLASSES, WIDTH, classify, flat, labelled, stack


def trainer_for(model, optimizer=None, loss=classify, budget=AMPLE, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05)
    return LeanTrainer(model, optimizer, loss, budget, **{"device": "cpu", "mixed_precision": "no"} | options)


def small_job():
    torch.manual_seed(0)
    return stack(depth=1), [labelled(rows=16) for _ in range(4)]


@pytest.mark.parametrize("name", ["optimizer", "model"])
def test_a_trainer_does_not_ignore_an_assignment(name):
    model, batches = small_job()
    trainer = trainer_for(model)
    trainer.step(batches[0])
    with pytest.raises(UsageError, match="new LeanTrainer"):
        setattr(trainer, name, getattr(trainer_for(stack()), name))


@pytest.mark.parametrize(("name", "value"), [("loss_fn", classify), ("max_grad_norm", 1.0)])
def test_nor_one_to_an_argument_that_it_has_taken(name, value):
    with pytest.raises(UsageError, match="new LeanTrainer"):
        setattr(trainer_for(stack(depth=1)), name, value)


@pytest.mark.parametrize("kind", [torch.OutOfMemoryError, ValueError])
def test_half_an_update_through_data_is_not_made_again(kind):
    class OldStyle(torch.optim.Optimizer):
        def step(self):
            for number, weight in enumerate(self.param_groups[0]["params"]):
                if number == 2 and armed:
                    raise armed.pop()
                weight.data.add_(weight.grad.data, alpha=-0.1)

    (model, batches), armed = small_job(), []
    trainer = trainer_for(model, OldStyle(model.parameters(), {}))
    trainer.step(batches[0])
    armed.append(kind("CUDA out of memory." if kind is torch.OutOfMemoryError else "bad"))
    with pytest.raises(UpdateInterruptedError):
        trainer.step(batches[1])


@pytest.mark.parametrize("kind", [RuntimeError, ValueError, KeyboardInterrupt])
def test_any_error_after_an_update_has_begun_says_so(kind):
    armed = []

    class Fails(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())

        @staticmethod
        def backward(context, gradient):
            if armed:
                raise kind("bad gradient")
            return gradient

    model, batches = small_job()

    def loss(model, batch):
        return F.cross_entropy(model[1:](Fails.apply(model[0](batch[0]))), batch[1])

    trainer = trainer_for(
        model, loss=loss, plan={"lean_update": {"slice_bytes": 64}, "update_in_backward": {}}
    )
    trainer.step(batches[0])
    before = flat(model.parameters())
    armed.append(True)
    with pytest.raises(UpdateInterruptedError, match="bad gradient") as caught:
        trainer.step(batches[1])
    assert not torch.equal(before, flat(model.parameters()))
    assert isinstance(caught.value, KeyboardInterrupt) == (kind is KeyboardInterrupt)


def test_a_lost_manifest_does_not_lead_to_a_fresh_start(tmp_path):
    def script(epochs):
        model, batches = small_job()
        trainer = trainer_for(model)
        if leanstep.has_state(tmp_path):
            trainer.load_state(tmp_path)
        trainer.fit(batches, epochs=epochs, save_to=tmp_path, progress=False)

    script(2)
    (tmp_path / "leanstep-state.json").unlink()
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(leanstep.LeanstepError, match=r"leanstep-state\.json"):
        script(1)
    assert files and all(path.read_bytes() == content for path, content in files.items())


def test_fit_goes_on_after_validation_has_raised():
    class FailsOnce(leanstep.Callback):
        armed = True

        def on_validation(self, trainer, loss):
            if self.armed:
                self.armed = False
                raise OSError

    def script(callbacks):
        model, _ = small_job()
        data, trainer = TensorDataset(*labelled(rows=96)), trainer_for(model)
        loader = DataLoader(data, 16, shuffle=True)
        options = {"epochs": 3, "validation": DataLoader(data, 48), "callbacks": callbacks, "progress": False}
        if callbacks:
            with pytest.raises(OSError):
                trainer.fit(loader, **options)
        trainer.fit(loader, **options)
        return flat(model.parameters())

    assert torch.equal(script([FailsOnce()]), script([]))


def test_the_state_of_a_loss_module_is_resumed(tmp_path):
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(CLASSES))

        def forward(self, model, batch):
            scores = model(batch[0])
            loss = F.cross_entropy(scores - self.centre, batch[1])
            self.centre.lerp_(scores.detach().mean(0), 0.1)
            return loss

    def script(folder, epochs):
        model, batches = small_job()
        trainer = trainer_for(model, loss=Centred())
        if leanstep.has_state(folder):
            trainer.load_state(folder)
        trainer.fit(batches, epochs=epochs, progress=False, save_to=folder)
        return flat(model.parameters())

    script(tmp_path / "resumed", 2)
    assert torch.equal(script(tmp_path / "resumed", 4), script(tmp_path / "whole", 4))


@pytest.mark.parametrize("dies_at", [6, 10, 14])
def test_an_edit_between_two_fits_is_made_once(tmp_path, dies_at):
    class Dies(leanstep.Callback):
        def on_step(self, trainer, batch, result):
            if trainer.steps == dies_at:
                raise InterruptedError

    def script(folder, callbacks=()):
        model, batches = small_job()
        model[0].requires_grad_(False)
        trainer = trainer_for(model, optimizer := torch.optim.AdamW(model.parameters(), lr=0.01))
        if leanstep.has_state(folder):
            trainer.load_state(folder)
        trainer.fit(batches, epochs=2, progress=False, save_to=folder, callbacks=callbacks)
        model[0].requires_grad_(True)
        optimizer.param_groups[0]["lr"] *= 0.1
        trainer.fit(batches, epochs=4, progress=False, save_to=folder, callbacks=callbacks)
        return flat(model.parameters())

    with pytest.raises(InterruptedError):
        script(tmp_path / "resumed", [Dies()])
    assert torch.equal(script(tmp_path / "resumed"), script(tmp_path / "whole"))


def test_fp16_says_that_it_has_stalled_and_recovers(caplog):
    model, ((x, labels), *_) = small_job()
    trainer = trainer_for(model, mixed_precision="fp16")
    with caplog.at_level(logging.WARNING, "leanstep"):
        updated = [trainer.step((x * (1e6 if 5 <= step < 45 else 1), labels)).updated for step in range(45)]
    assert not any(updated[5:]) and "overflowed in fp16" in caplog.text
    moves = []
    for _ in range(12):
        before = flat(model.parameters())
        updated = trainer.step((x, labels)).updated
        moves.append(float((flat(model.parameters()) - before).norm()))
        assert updated == (moves[-1] > 1e-3)
    assert moves[-1]


def test_fp16_stops_once_it_has_stalled_for_good():
    model, ((x, labels), *_) = small_job()
    trainer = trainer_for(model, mixed_precision="fp16", verify=False)
    with pytest.raises(UsageError, match="has stalled"):
        for _ in range(1000):
            trainer.step((x * 1e6, labels))


def test_the_difference_of_bf16_is_not_taken_from_a_shortened_sample():
    """Rotary angles from a matrix product lose their positions in bf16, but only in a long sequence."""

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)
            self.register_buffer("rates", 100 ** -(torch.arange(8) / 8))

        def forward(self, x):
            angle = torch.arange(x.shape[1]).float()[:, None] @ self.rates[None]
            cos, sin = angle.cos(), angle.sin()
            q, k, v = self.qkv(x)[:, None].chunk(3, -1)
            halves = (3 * q).chunk(2, -1), (3 * k).chunk(2, -1)
            q, k = (torch.cat([a * cos - b * sin, a * sin + b * cos], -1) for a, b in halves)
            return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0])

    def loss(model, x):
        return F.mse_loss(model(x).float(), x.roll(1, 1))

    def gradient(low):
        with torch.autocast("cpu", torch.bfloat16, low):
            return flat(torch.autograd.grad(loss(model, x), list(model.parameters())))

    model, x = Attention(), torch.randn(2, 2048, 16)
    exact = gradient(False)
    real = float((gradient(True) - exact).norm() / exact.norm())
    trainer = trainer_for(model, loss=loss, budget="3.8MiB", mixed_precision="bf16")
    trainer.step(x)
    reported = trainer.report().verification.precision_difference
    assert real > 0.2 and (reported is None or reported > real / 2)


def test_batch_norm_never_gets_a_micro_batch_of_one_row():
    model, seen = nn.Sequential(nn.Linear(WIDTH, 8), nn.BatchNorm1d(8)), []

    def loss(model, x):
        seen.append(len(x))
        return model(x).sin().square().mean()

    plan = {"gradient_accumulation": {"micro_batch_size": 2}}
    trainer = trainer_for(model, loss=loss, plan=plan, allow_inexact_split=True)
    for rows in (8, 7):
        trainer.step(torch.randn(rows, WIDTH))
    assert sorted(seen[-3:]) == [2, 2, 3]


@pytest.mark.parametrize("text", ["1e308T", "1e999", "nan"])
def test_a_size_beyond_any_number_is_a_usage_error(text):
    with pytest.raises(UsageError):
        parse_size(text)
