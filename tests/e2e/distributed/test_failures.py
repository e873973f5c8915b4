"""Whatever goes wrong on one rank, all plan again or all stop. Nothing hangs."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import leanstep
from leanstep.core import tracer
from leanstep.distributed.process_group import ProcessGroup
from tests.e2e.distributed.cases import (
    LAYOUTS,
    assert_same,
    build,
    outcome,
    plain,
    share,
    warnings_of_leanstep,
)
from tests.e2e.distributed.crew import Crew


def trainer_for(layout, steps=3):
    model, optimizer, loss_fn, batches = build("tagger", steps)
    options = {"plan": LAYOUTS[layout], "mixed_precision": "no", "verify": False}
    return leanstep.LeanTrainer(model, optimizer, loss_fn, "1GiB", **options), [share(b) for b in batches]


def arm(module, phase, action):
    """On the last rank, `action` happens once, in the next real pass."""
    pending = [action] if dist.get_rank() == dist.get_world_size() - 1 else []

    def fire(*_):
        if pending and not tracer.simulated():
            pending.pop()()

    def hook(_, __, output):
        if phase == "forward":
            fire()
        elif output.requires_grad and pending and not tracer.simulated():
            output.register_hook(fire)

    module.register_forward_hook(hook)


def run_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def survive(layout, phase):
    trainer, batches = trainer_for(layout)
    with trainer, warnings_of_leanstep() as warnings:
        losses = [trainer.step(batches[0]).loss.item()]
        arm(trainer.model.layers[2][1], phase, run_out_of_memory)
        losses += [trainer.step(batch).loss.item() for batch in batches[1:]]
        plan = trainer._controller.record.decision.plan
    return outcome(trainer.model, trainer.optimizer, losses) | {"plan": plan, "warnings": warnings}


@pytest.mark.parametrize(
    ("layout", "phase"), [("in_place", "forward"), ("ddp", "backward"), ("fsdp", "backward")]
)
def test_out_of_memory_on_one_rank_makes_all_plan_again(two, layout, phase):
    results = two.run(survive, layout, phase)
    assert results[0]["plan"] == results[1]["plan"]
    assert "out of memory; retrying" in results[0]["warnings"][0] and not results[1]["warnings"]
    assert_same(results, plain("tagger"))


def fail_in_update(folder):
    trainer, batches = trainer_for("fsdp")
    trainer.step(batches[0])
    trainer.save_state(folder)
    if not trainer.is_main:
        trainer.optimizer.register_step_pre_hook(lambda *_: run_out_of_memory())
    with pytest.raises(leanstep.UpdateInterruptedError, match="Rank 1 ran out of memory"):
        trainer.step(batches[1])


def finish_alone(folder):
    model, optimizer, loss_fn, batches = build("tagger")
    with leanstep.LeanTrainer(model, optimizer, loss_fn, "1GiB", device="cpu") as trainer:
        trainer.load_state(folder)
        for batch in batches[trainer.steps :]:
            trainer.step(batch)
    expected = plain("tagger")
    del expected["losses"]
    assert_same([outcome(model, optimizer, [])], expected)


def test_out_of_memory_in_one_update_stops_all_and_the_saved_state_loads(two, tmp_path):
    two.run(fail_in_update, tmp_path)
    finish_alone(tmp_path)


def raise_own_error():
    trainer, batches = trainer_for("ddp")
    trainer.step(batches[0])
    arm(trainer.model.layers[2][1], "backward", lambda: {}["missing"])
    with pytest.raises(leanstep.RankError if trainer.is_main else KeyError, match="missing"):
        trainer.step(batches[1])
    with trainer:  # no weight has changed, so a script that catches it can go on
        losses = [trainer.step(batch).loss.item() for batch in batches[1:]]
    return outcome(trainer.model, trainer.optimizer, losses)


def test_an_error_on_one_rank_is_raised_on_all(two):
    expected = plain("tagger")
    assert_same(two.run(raise_own_error), expected | {"losses": expected["losses"][1:]})


def run_out_of_batches():
    trainer, batches = trainer_for("in_place")
    trainer.step(batches[0])
    with pytest.raises(leanstep.RankError, match="gone different ways"):
        trainer.step(batches[1]) if trainer.is_main else trainer.evaluate(batches)


def test_ranks_that_make_different_calls_stop(two):
    two.run(run_out_of_batches)


def lose_a_rank(folder, layout, number, words):
    trainer, batches = trainer_for(layout)
    trainer.step(batches[0])
    trainer.save_state(folder)
    arm(trainer.model.layers[2][1], "backward", lambda: os.kill(os.getpid(), number))
    with pytest.raises(leanstep.RankError, match=words), trainer:
        trainer.step(batches[1])


@pytest.mark.parametrize(
    ("layout", "number", "words", "timeout"),
    [
        ("fsdp", signal.SIGKILL, "exited or been killed", 900),
        ("ddp", signal.SIGKILL, "exited or been killed", 900),
        ("in_place", signal.SIGSTOP, "has not answered for 10 s", 10),
    ],
)
def test_a_lost_rank_stops_the_other_and_the_saved_state_loads(tmp_path, layout, number, words, timeout):
    crew = Crew(2, tmp_path, timeout)
    try:
        crew.run(lose_a_rank, tmp_path / "state", layout, number, words, answering=[0])
    finally:
        crew.stop()
    finish_alone(tmp_path / "state")


def fail_after(seconds, timeout):
    job = ProcessGroup(None, torch.device("cpu"))
    job.timeout = timeout
    with pytest.raises(leanstep.RankError) as caught, job.guarded():
        time.sleep(seconds)
        raise RuntimeError("Application timeout caused pair closure" if seconds else "Connection reset")
    return str(caught.value)


def test_a_silent_rank_is_told_from_a_dead_one_by_the_wait(two):
    assert "has not answered" in two.run(fail_after, 0.02, 0.01)[0]
    assert "exited" in two.run(fail_after, 0, 900)[0]


def use_different_weights():
    model, optimizer, loss_fn, batches = build("tagger")
    # Of one size, so that FSDP2 by itself would add one's gradient to the other's.
    model.biases = torch.nn.ParameterList(torch.ones(4) for _ in range(2))

    def loss_with_own_bias(model, batch):
        return loss_fn(model, batch) * model.biases[dist.get_rank()].mean()

    trainer = leanstep.LeanTrainer(model, optimizer, loss_with_own_bias, plan=LAYOUTS["fsdp"], verify=False)
    with pytest.raises(leanstep.RankError, match="same weights"):
        trainer.step(share(batches[0]))


def test_ranks_that_use_different_sharded_weights_stop(two):
    two.run(use_different_weights)
