"""Runs that are really killed. Each is a fork of this process, which has imported torch once."""

import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch

from leanstep.fit.callbacks import Callback
from leanstep.fit.store import has_state
from tests.e2e.fit.job import assert_same_weights, new_trainer, shuffled

KILLS, EPOCHS = 20, 25
FORK = multiprocessing.get_context("fork")


class Heartbeat(Callback):
    """Says when three steps are done, and never lets the run get far beyond that."""

    def __init__(self, ready):
        self.ready, self.steps = ready, 0

    def on_step(self, trainer, batch, result):
        self.steps += 1
        if self.steps == 3:
            self.ready.send(True)
        if self.steps == 7:
            time.sleep(600)


def script(directory, *callbacks, workers=0, epochs=EPOCHS, save_every=1):
    trainer = new_trainer()
    if has_state(directory):
        trainer.load_state(directory)
    options = {"save_to": directory, "save_every": save_every, "callbacks": callbacks, "progress": False}
    trainer.fit(shuffled(num_workers=workers), epochs=epochs, **options)
    return trainer


def kill(directory):
    whole = script(directory / "whole", save_every=1000)
    started = time.monotonic()
    whole.save_state(directory / "whole")
    save_seconds, moments, during_saves = time.monotonic() - started, random.Random(0), 0
    for _ in range(KILLS):
        listen, ready = FORK.Pipe(duplex=False)
        child = FORK.Process(target=script, args=(directory / "run", Heartbeat(ready)))
        child.start()
        ready.close()
        listen.recv()
        time.sleep(moments.uniform(0, 3 * save_seconds))
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        during_saves += len(list((directory / "run").iterdir())) > 2
    print(f"{during_saves} of {KILLS} kills landed in a save")
    assert during_saves
    assert_same_weights(script(directory / "run").model, whole.model)
    assert len(list((directory / "run").iterdir())) == 2


def terminate_group(directory):
    """As a job scheduler does it: the loader's workers get the signal too."""

    class Terminate(Callback):
        def on_step(self, trainer, batch, result):
            if trainer.position.step == 8:
                ready.send(True)
                while multiprocessing.active_children():
                    time.sleep(0.01)

    def in_own_group():
        os.setpgid(0, 0)
        script(directory / "run", Terminate(), **options)

    options = {"workers": 1, "epochs": 2, "save_every": 1000}
    whole = script(directory / "whole", **options)
    listen, ready = FORK.Pipe(duplex=False)
    child = FORK.Process(target=in_own_group)
    child.start()
    ready.close()
    listen.recv()
    os.killpg(child.pid, signal.SIGTERM)
    child.join()
    assert child.exitcode == 128 + signal.SIGTERM
    resumed = script(directory / "run", **options)
    assert len(resumed.position.losses) == 4
    assert_same_weights(resumed.model, whole.model)


if __name__ == "__main__":
    torch.set_num_threads(1)
    {"kill": kill, "terminate_group": terminate_group}[sys.argv[1]](Path(sys.argv[2]))
