"""What makes the first step quick: the cache on disk, room to spare, and few plans for many shapes."""

import copy
import json
import random
import signal
import threading
import time
from dataclasses import replace

import pytest
import torch
from torch import nn

import leanstep
from leanstep.backends.backend import Backend
from leanstep.backends.present import detect
from leanstep.core import progress
from leanstep.core.options import Options
from leanstep.planner.budget import Limits
from leanstep.planner.planner import Planner
from leanstep.planner.predictor import Predictor
from leanstep.planner.selection import Selection
from leanstep.runtime.workload import Workload

BUDGET = 1_500_000


def stack():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16)) for _ in range(4)))


def loss_fn(model, x):
    return model(x).square().mean()


def trainer_of(model, loss=loss_fn, budget=BUDGET, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return leanstep.LeanTrainer(
        model, optimizer, loss, budget=budget, device="cpu", mixed_precision="no", **options
    )


def plain_steps(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        loss_fn(model, batch).backward()
        optimizer.step()
    return model.state_dict()


@pytest.fixture
def counted(monkeypatch):
    def count(owner, name):
        calls, real = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(1) or real(*args, **kwargs))
        return calls

    return count


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.delenv("LEANSTEP_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "leanstep" / "plans"


def first_step(**options):
    """The plan, after checking the step against the plain loop's."""
    trainer, batch = trainer_of(model := stack(), **options), torch.randn(64, 32, 16)
    trainer.step(batch)
    torch.testing.assert_close(model.state_dict(), plain_steps(stack(), [batch]))
    report = trainer.report()
    assert report.measured.peak_allocated_bytes <= report.budget_bytes
    return report.plan


def test_a_second_run_takes_the_cached_plan_and_another_budget_does_not(cache, counted):
    searches = counted(Selection, "best")
    assert first_step() == first_step() and len(searches) == 1
    first_step(budget=2 * BUDGET)
    assert len(searches) == 2


@pytest.mark.parametrize(
    "content",
    [
        b"\xff\x00",
        b"[1]",
        json.dumps({"schema": 99, "strategies": {}}).encode(),
        b"{}",  # the plain loop, which does not fit
        json.dumps({"gone": {}}).encode(),
        json.dumps({"gradient_accumulation": {"micro_batch_size": "four"}}).encode(),
        json.dumps({"gradient_accumulation": {"micro_batch_size": 1}, "mixed_precision": {}}).encode(),
    ],
)
def test_a_damaged_or_stale_cache_changes_nothing(cache, content):
    plan = first_step()
    (file,) = cache.iterdir()
    file.write_bytes(content)
    assert first_step() == plan


def test_a_cache_that_cannot_be_written_or_is_turned_off_changes_nothing(cache, monkeypatch):
    monkeypatch.setenv("LEANSTEP_CACHE", "off")
    plan = first_step()
    assert not cache.parent.exists()
    monkeypatch.delenv("LEANSTEP_CACHE")
    cache.parent.write_text("a file where the folder should be")
    assert first_step() == plan


def test_with_room_to_spare_no_step_is_traced_until_a_report_is_asked_for(counted):
    traces, trainer = counted(Predictor, "_run"), trainer_of(stack(), budget="1GiB")
    trainer.step(torch.randn(64, 32, 16))
    assert not traces
    report = trainer.report()
    assert report.chosen.peak_allocated_bytes == pytest.approx(report.measured.peak_allocated_bytes, rel=0.05)


def test_batches_whose_rows_and_lengths_both_vary_share_a_few_plans(counted):
    plans, pick = counted(Planner, "decide"), random.Random(0)
    batches = [torch.randn(pick.randint(2, 48), pick.randint(8, 96), 16) for _ in range(400)]
    trainer = trainer_of(model := stack(), budget=BUDGET // 2)
    for batch in batches:
        trainer.step(batch)
    assert len(plans) <= 12
    torch.testing.assert_close(model.state_dict(), plain_steps(stack(), batches))


def test_a_signal_handler_that_saves_during_planning_sees_the_real_weights():
    model, saved = stack(), []

    def interrupted(model, batch):
        signal.raise_signal(signal.SIGUSR1)
        return loss_fn(model, batch)

    before = signal.signal(signal.SIGUSR1, lambda *_: saved.append(model[0][0].weight.tolist()))
    try:
        leanstep.plan(model, torch.optim.SGD(model.parameters()), interrupted, torch.randn(4, 16), gpu="h100")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert saved and all(weights == stack()[0][0].weight.tolist() for weights in saved)


@pytest.mark.parametrize("where", [{"device": "cpu"}, {"gpu": "h100"}])
def test_other_threads_train_and_save_while_one_plans(where):
    batches, planned, saved = [torch.randn(64, 32, 16) for _ in range(3)], stack(), []
    trainer = trainer_of(model := stack())
    trainer.step(batches[0])
    inside, go = threading.Event(), threading.Event()

    def slow(model, batch):
        inside.set()
        go.wait(30)
        return loss_fn(model, batch)

    arguments = planned, torch.optim.SGD(planned.parameters()), slow, batches[0]
    planning = threading.Thread(target=leanstep.plan, args=arguments, kwargs=where)
    saving = threading.Thread(target=lambda: saved.append(copy.deepcopy(planned.state_dict())))
    planning.start()
    inside.wait()
    saving.start()
    try:
        for batch in batches[1:]:
            trainer.step(batch)
    finally:
        go.set()
        planning.join()
        saving.join()
    torch.testing.assert_close(model.state_dict(), plain_steps(stack(), batches))
    torch.testing.assert_close(saved, [stack().state_dict()])


def test_a_long_wait_says_what_it_is_for_and_a_short_one_says_nothing(capsys, monkeypatch):
    with progress.shown():
        progress.say("searching")
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.05)
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0.05)
    written = ""
    with progress.shown():
        progress.say("checking the [plan]")
        for _ in range(600):
            written += capsys.readouterr().err
            if "plan" in written.removeprefix("leanstep: planning"):
                break
            time.sleep(0.05)
    assert "leanstep: checking the [plan] (" in written


def test_the_cached_plan_outlasts_a_change_in_the_hosts_free_memory(cache, counted):
    searches = counted(Selection, "best")
    assert first_step(host_memory="90GiB") == first_step(host_memory="20GiB") and len(searches) == 1


def test_the_cached_plan_outlasts_noise_in_measured_rates_but_not_their_correction(cache, counted):
    searches, model = counted(Selection, "best"), stack()
    workload = Workload(model, torch.optim.SGD(model.parameters(), lr=0.1), loss_fn, torch.randn(64, 32, 16))

    def decide(slowdown, **options):
        hardware = detect(torch.device("cpu"))
        hardware = replace(hardware, seconds_per_operator=slowdown * hardware.seconds_per_operator)
        return Planner(workload, Backend(hardware), Options("no")).decide(Limits(BUDGET), {}, **options)

    assert decide(1).plan == decide(2).plan and len(searches) == 1
    assert decide(2, afresh=True).fits and len(searches) == 2


@pytest.mark.parametrize(("blocks", "searches"), [(["3", "1", "2"], 1), (["1", "2", "gone"], 2), (7, 2)])
def test_a_cached_plan_may_have_its_blocks_in_another_combination(cache, counted, blocks, searches):
    searched = counted(Selection, "best")
    first_step()
    (file,) = cache.iterdir()
    hint = {"gradient_accumulation": {"micro_batch_size": 4}, "activation_checkpointing": {"blocks": blocks}}
    file.write_text(json.dumps(hint))
    first_step()
    assert len(searched) == searches
