import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch.optim import lr_scheduler

from leanstep.core.errors import UsageError
from leanstep.fit.callbacks import EMA, Callback
from tests.e2e.fit.job import assert_same_weights, new_trainer, shuffled


@pytest.fixture(autouse=True)
def interruptible():
    """A shell starts background jobs with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


class Crash(Exception):
    pass


class At(Callback):
    def __init__(self, step, action=None):
        self.step, self.action = step, action

    def on_step(self, trainer, batch, result):
        if trainer.position.step == self.step:
            if self.action is None:
                raise Crash
            self.action()


def endless():
    loader = shuffled(noise=0)
    while True:
        yield from loader


class Stateful:
    def __init__(self):
        self.batches, self.read = list(shuffled(noise=0, generator=torch.Generator().manual_seed(0))), 0

    def __iter__(self):
        while True:
            self.read += 1
            yield self.batches[self.read % 6]

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.read = state["read"]


LOADERS = {
    "shuffled and augmented": shuffled,
    "own generator": lambda: shuffled(generator=torch.Generator().manual_seed(3)),
    "worker": lambda: shuffled(num_workers=1),
    "persistent worker": lambda: shuffled(noise=0, num_workers=1, persistent_workers=True),
    "endless": endless,
    "stateful": Stateful,
}


def train(trainer, loader, *callbacks, **options):
    ema = EMA(0.8)
    scheduler = lr_scheduler.LinearLR(trainer.optimizer, 0.2, total_iters=3)
    result = trainer.fit(
        loader, steps=20, epoch_scheduler=scheduler, callbacks=[ema, *callbacks], progress=False, **options
    )
    return result, ema


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize(("save_every", "saved"), [(9, 9), (6, 12), (None, 12)])
def test_a_crashed_run_resumes_to_the_uninterrupted_one(tmp_path, name, save_every, saved):
    if save_every is None and name in ("endless", "stateful"):
        save_every = saved  # they have no epochs to save after
    whole = new_trainer()
    expected, expected_ema = train(whole, LOADERS[name]())
    with pytest.raises(Crash):
        train(new_trainer(), LOADERS[name](), At(15), save_to=tmp_path, save_every=save_every)
    resumed = new_trainer(seed=9)
    resumed.load_state(tmp_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Read again")
        result, ema = train(resumed, LOADERS[name]())
    assert result.losses == expected.losses[saved:]
    assert result.epochs == expected.epochs[len(expected.epochs) - len(result.epochs) :]
    assert_same_weights(resumed.model, whole.model)
    torch.testing.assert_close(ema.weights, expected_ema.weights, rtol=0, atol=0)


def test_patience_on_a_plateau_survives(tmp_path):
    def run(trainer, *callbacks):
        scheduler = lr_scheduler.ReduceLROnPlateau(trainer.optimizer, patience=1, threshold=0.9)
        trainer.fit(
            shuffled(),
            epochs=3,
            validation=shuffled(),
            epoch_scheduler=scheduler,
            callbacks=callbacks,
            save_to=tmp_path,
        )

    with pytest.raises(Crash):
        run(new_trainer(), At(14))
    resumed = new_trainer()
    resumed.load_state(tmp_path)
    run(resumed)
    assert resumed.optimizer.param_groups[0]["lr"] == pytest.approx(0.001)


def test_a_script_with_two_calls_resumes_in_the_second_and_then_has_nothing_left(tmp_path):
    def script(trainer, *callbacks):
        options = {"save_to": tmp_path, "save_every": 2, "callbacks": callbacks}
        return [len(trainer.fit(shuffled(), epochs=1, **options).losses) for _ in range(2)]

    script(whole := new_trainer())
    with pytest.raises(Crash):
        script(new_trainer(), At(9))
    for expected in ([0, 4], [0, 0]):
        resumed = new_trainer(seed=9)
        resumed.load_state(tmp_path)
        assert script(resumed) == expected
        assert_same_weights(resumed.model, whole.model)


def test_a_finished_run_is_extended_by_asking_for_more(tmp_path):
    (whole := new_trainer()).fit(shuffled(), epochs=3)
    new_trainer().fit(shuffled(), steps=8, save_to=tmp_path)
    resumed = new_trainer(seed=9)
    resumed.load_state(tmp_path)
    resumed.fit(shuffled(), epochs=3)
    assert_same_weights(resumed.model, whole.model)


def test_other_data_on_resuming_is_noticed(tmp_path):
    new_trainer().fit(shuffled(), steps=4, save_to=tmp_path)
    trainer = new_trainer()
    trainer.load_state(tmp_path)
    with pytest.raises(UsageError, match=r"reached batch 4.*ends after 2"):
        trainer.fit(list(shuffled())[:2])
    with pytest.warns(UserWarning, match="not the one that was trained on"):
        trainer.fit(shuffled(noise=0.2))


@pytest.mark.parametrize("name", ["shuffled and augmented", "endless"])
def test_after_ctrl_c_the_same_call_goes_on(name):
    (whole := new_trainer()).fit(LOADERS[name](), steps=10)
    trainer, loader = new_trainer(), LOADERS[name]()
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(loader, steps=10, callbacks=[At(3, lambda: signal.raise_signal(signal.SIGINT))])
    assert trainer.steps == 3
    trainer.fit(loader, steps=10)
    assert_same_weights(trainer.model, whole.model)


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_in_mid_step_saves_at_its_end(tmp_path, number, raised):
    def signal_once(optimizer, *_):
        if trainer.position.step == 7:
            signal.raise_signal(number)

    (whole := new_trainer()).fit(shuffled(), epochs=2)
    trainer, handler = new_trainer(), signal.getsignal(number)
    trainer.optimizer.register_step_pre_hook(signal_once)
    with pytest.raises(raised):
        trainer.fit(shuffled(), epochs=2, save_to=tmp_path)
    assert signal.getsignal(number) is handler
    resumed = new_trainer(seed=9)
    resumed.load_state(tmp_path)
    assert len(resumed.fit(shuffled(), epochs=2).losses) == 4
    assert_same_weights(resumed.model, whole.model)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("scenario", ["kill", "terminate_group"])
def test_runs_that_really_die_resume_to_the_uninterrupted_weights(tmp_path, monkeypatch, scenario):
    command = [sys.executable, "-m", "tests.e2e.fit.dying", scenario, tmp_path]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # beside a GPU, autograd has threads that no fork survives
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.gpu
def test_resuming_on_cuda_replays_dropout(tmp_path):
    (whole := new_trainer(device="cuda")).fit(shuffled(), epochs=2)
    new_trainer(device="cuda").fit(shuffled(), steps=8, save_to=tmp_path)
    resumed = new_trainer(seed=9, device="cuda")
    resumed.load_state(tmp_path)
    resumed.fit(shuffled(), epochs=2)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
