"""A script finds its launcher, and set-ups that cannot work are refused."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed as dist

import leanstep
from tests.e2e.distributed.cases import assert_same, build, outcome, plain, share

RECIPE = Path(__file__).parents[3] / "recipes" / "several_gpus.py"


def output_of(*arguments):
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    try:
        output, _ = process.communicate(timeout=180)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGTERM)  # torchrun passes it on to the ranks
        process.communicate(timeout=60)
        raise
    assert process.returncode == 0, output
    return output


def test_the_recipe_under_torchrun_shards_and_prints_once():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    output = output_of(*launcher, RECIPE, "--small", "--budget=11MiB", "--epochs=1")
    assert "with 2 ranks" in output and "Spreads" in output
    assert len(re.findall(r"6 steps in", output)) == len(re.findall("Last loss", output)) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="sets the priority of single threads")
def test_ranks_exit_cleanly_when_gloo_lags(tmp_path):
    assert "[0, 0, 0, 0]" in output_of(Path(__file__).with_name("late_exit.py"), tmp_path)


def under_accelerate():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    rank = str(dist.get_rank())
    launched = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", os.environ.copy() | launched)
        accelerator = Accelerator(cpu=True)
        model, optimizer, loss_fn, batches = build("tagger")
        with leanstep.LeanTrainer(model, optimizer, loss_fn, accelerator=accelerator) as trainer:
            losses = [trainer.step(share(batch)).loss.item() for batch in batches]
        with pytest.raises(leanstep.UsageError, match="Pass the plain"):
            leanstep.LeanTrainer(*accelerator.prepare(*build("tagger")[:2]), loss_fn, accelerator=accelerator)
        AcceleratorState._reset_state(reset_partial_state=True)
    return outcome(model, optimizer, losses)


def test_an_accelerator_is_followed(two):
    assert_same(two.run(under_accelerate), plain("tagger"))


def different_models():
    model, optimizer, loss_fn, _ = build("tagger" if dist.get_rank() else "experts")
    with pytest.raises(leanstep.UsageError, match="different models"):
        leanstep.LeanTrainer(model, optimizer, loss_fn)


def test_different_models_are_refused(two):
    two.run(different_models)


def accelerator_with(**changes):
    usual = {"device": "cpu", "num_processes": 1, "gradient_accumulation_steps": 1, "mixed_precision": "no"}
    return SimpleNamespace(**usual | {"distributed_type": SimpleNamespace(value="NO")} | changes)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"plan": {"fsdp": {}}}, "needs several processes"),
        ({"accelerator": "gpu"}, "Pass an accelerate.Accelerator"),
        ({"accelerator": accelerator_with(gradient_accumulation_steps=4)}, "one update"),
        ({"accelerator": accelerator_with(mixed_precision="bf16"), "mixed_precision": "no"}, "Change one"),
        ({"accelerator": accelerator_with(distributed_type=SimpleNamespace(value="DEEPSPEED"))}, "DEEPSPEED"),
    ],
)
def test_what_cannot_work_is_refused(options, words):
    with pytest.raises(leanstep.UsageError, match=words):
        leanstep.LeanTrainer(*build("tagger")[:3], **options)
