import copy
import itertools
import re

import pytest
import torch
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader

from leanstep.core.errors import StateError, UsageError
from leanstep.fit import progress
from leanstep.fit.callbacks import EMA, Callback, TensorBoard
from tests.e2e.fit.job import Augmented, build, loss_fn, new_trainer, shuffled


def plain_step(model, optimizer, batch):
    optimizer.zero_grad()
    loss = loss_fn(model, batch)[0]
    loss.backward()
    optimizer.step()
    return loss.item()


@pytest.mark.parametrize("on_plateau", [False, True])
def test_fit_is_the_plain_loop_with_validation_a_schedule_and_an_average(on_plateau):
    def schedule(optimizer):
        if on_plateau:
            return lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return lr_scheduler.StepLR(optimizer, 1, 0.5)

    validation = list(DataLoader(Augmented(8, noise=0), batch_size=4))
    model, optimizer = build()
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
    scheduler, losses, validated = schedule(optimizer), [], []
    for _ in range(3):
        for batch in shuffled():
            losses.append(plain_step(model.train(), optimizer, batch))
            average.update_parameters(model)
        validated.append(sum(loss_fn(model.eval(), batch)[0].item() for batch in validation) / 2)
        scheduler.step(*validated[-1:] * on_plateau)

    trainer, ema = new_trainer(), EMA(0.9)
    options = {"validation": validation, "epoch_scheduler": schedule(trainer.optimizer), "callbacks": [ema]}
    result = trainer.fit(shuffled(), epochs=3, **options)
    assert result.losses == pytest.approx(losses, rel=1e-4)
    assert [epoch["validation_loss"] for epoch in result.epochs] == pytest.approx(validated, rel=1e-4)
    assert result.epochs[1]["loss"] == pytest.approx(sum(losses[6:12]) / 6, rel=1e-4)
    assert trainer.optimizer.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"] < 0.01
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())
    ema.copy_to(twin := copy.deepcopy(trainer.model))
    torch.testing.assert_close(list(twin.parameters()), list(average.parameters()))


def test_steps_take_exactly_that_many_from_an_endless_iterator():
    batch, taken = next(iter(shuffled())), itertools.count()
    trainer = new_trainer()
    result = trainer.fit((batch for _ in taken), steps=7)
    assert (trainer.steps, len(result.losses), next(taken)) == (7, 7, 7)


@pytest.mark.parametrize(
    ("limits", "steps", "epochs"), [({}, 6, 1), ({"steps": 12}, 12, 2), ({"steps": 8, "epochs": 5}, 8, 1)]
)
def test_each_call_trains_what_it_asks_for(limits, steps, epochs):
    trainer = new_trainer()
    results = [trainer.fit(shuffled(), **limits) for _ in range(2)]
    assert [(len(result.losses), len(result.epochs)) for result in results] == [(steps, epochs)] * 2


def test_a_sampler_is_told_the_epoch():
    sampler = torch.utils.data.DistributedSampler(Augmented(), num_replicas=1, rank=0)
    new_trainer().fit(DataLoader(sampler.dataset, 11, sampler=sampler), epochs=3)
    assert sampler.epoch == 2


def test_a_callback_reads_outputs_adds_a_metric_and_stops_early():
    class Rows(Callback):
        trained = validated = 0

        def on_step(self, trainer, batch, result):
            self.trained += len(result.outputs)

        def on_validation_batch(self, trainer, batch, outputs):
            self.validated += len(outputs)

        def on_epoch(self, trainer, metrics):
            metrics["rows"] = (self.trained, self.validated)
            return self.trained > 30

    result = new_trainer().fit(shuffled(), epochs=9, validation=shuffled(), callbacks=[Rows()])
    assert [epoch["rows"] for epoch in result.epochs] == [(22, 22), (44, 44)]
    assert result.stopped


def test_tensorboard_reads_back_what_was_logged(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        options = {"validation": shuffled(), "validate_every": 4, "callbacks": [TensorBoard(writer, every=3)]}
        result = new_trainer().fit(shuffled(), steps=9, **options)
    log = events.EventAccumulator(str(tmp_path)).Reload()
    assert [(e.step, e.value) for e in log.Scalars("train/loss")] == [
        (n, result.losses[n - 1]) for n in (3, 6, 9)
    ]
    assert [event.step for event in log.Scalars("validation/loss")] == [4, 8]


def test_without_a_terminal_it_prints_plain_lines(capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    result = new_trainer().fit(shuffled())
    out, err = capsys.readouterr()
    assert re.search(rf"^step 2/6  loss {result.losses[1]:.4g}  [\d.]+ m?s/step", err, re.MULTILINE)
    assert "epoch 1  loss" in err
    assert not out and "\x1b" not in err and "\r" not in err
    new_trainer().fit(shuffled(), progress=False)
    assert capsys.readouterr() == ("", "")


def test_in_a_terminal_it_draws_a_bar_and_gives_the_cursor_back(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    new_trainer().fit(shuffled())
    err = capsys.readouterr().err
    assert "step 1/6" in err
    assert err.rindex("\x1b[?25h") > err.rindex("\x1b[?25l")


def test_losses_are_not_read_from_the_device_on_every_step(monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 1e9)
    unread = []

    class Peek(Callback):
        def on_step(self, trainer, batch, result):
            unread.append(len(trainer.position.unread_losses))

    new_trainer().fit(shuffled(), callbacks=[Peek()])
    assert unread == [1, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("loader", "options", "message"),
    [
        (list, {}, "gave no batches"),
        (lambda: iter(list(shuffled())), {"epochs": 2}, "can be read only once"),
        (lambda: iter(list(shuffled())), {"steps": 9}, "ran out after 6 steps"),
        (lambda: {"x": torch.ones(2)}, {}, r"pass \[batch\]"),
        (lambda: None, {}, "must yield batches"),
        (shuffled, {"epochs": 0}, "at least 1"),
        (shuffled, {"steps": 2.5}, "whole number"),
        (shuffled, {"save_every": 5}, "save_to"),
        (shuffled, {"validate_every": 5}, "validation="),
        (shuffled, {"validation": iter([])}, "only once"),
        (shuffled, {"callbacks": [print]}, "not a callback"),
        (shuffled, {"epoch_scheduler": lr_scheduler.StepLR(build()[1], 1)}, "own optimizer"),
    ],
)
def test_bad_input_names_its_cause(loader, options, message):
    with pytest.raises(UsageError, match=message):
        new_trainer().fit(loader(), **options)


def test_an_unwritable_directory_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    trainer = new_trainer()
    with pytest.raises(StateError, match="can be written"):
        trainer.fit(shuffled(), save_to=tmp_path / "file" / "run")
    assert trainer.steps == 0
