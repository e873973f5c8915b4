"""Unmodified scripts: the baseline against the profiler, and the advice by following it."""

import multiprocessing
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import textwrap
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

from leanstep.cli import isolation
from leanstep.cli.main import main
from tests.profiled import profiled_peak

SCRIPTS = Path(__file__).parent / "scripts"
ON_CPU = ("--device", "cpu", "--json")
SET_UP = """\
import torch
from torch import nn
model = nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""
STEP = """\
    x = torch.randn(8, 4)
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
LOOP = "for step in range(100):\n" + STEP


as_python = partial(runpy.run_path, run_name="__main__")


@pytest.fixture
def python(monkeypatch, capfd):
    """Runs a script for real, on the CPU, and returns the figures that it prints."""

    def run(path, *arguments, start=as_python):
        capfd.readouterr()
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", [str(path), *arguments])
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.setattr(torch.accelerator, "is_available", lambda: False)
            start(str(path))
        printed = capfd.readouterr().out
        lines = [line.split()[1:] for line in printed.splitlines() if line[:7] == "figures"]
        return [[float(word) for word in line] for line in lines], printed

    return run


def follow(snippet, python):
    """Run the command that the report ends with, in a process of its own."""
    words = shlex.split(next(line[1:] for line in snippet.splitlines() if "leanstep run" in line))

    def start(_):
        child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(main(words[1:])))
        child.start()
        child.join()
        assert child.exitcode == 0

    return python(words[2], start=start)


def write(source, name="train.py"):
    Path(name).write_text(source)
    return name


@pytest.mark.parametrize(
    "name",
    [
        "functions_and_loader",
        "everything_at_import",
        "every_few_batches",
        "carried_state",
        "in_a_class",
        "slices_of_the_data",
    ],
)
def test_the_advice_gives_the_same_training_in_less_memory(command, python, name):
    script = shutil.copy(SCRIPTS / f"{name}.py", "train.py")
    budget = int(command("plan", script, *ON_CPU).report["baseline"]["peak_allocated_bytes"] * 0.85)
    report = command("plan", script, *ON_CPU, "--budget", budget, "--mixed-precision", "no").report
    assert report["fits"] and report["chosen"]["peak_allocated_bytes"] <= budget
    assert f'leanstep.attach(model, optimizer, budget="{budget}", mixed_precision="no")' in report["snippet"]

    expected, _ = python(script)
    figures, printed = follow(report["snippet"], python)
    assert len(expected) >= 3 and "Fits in" in printed
    torch.testing.assert_close(figures, expected, rtol=2e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "arguments", "data_bytes", "reason"),
    [
        ("functions_and_loader", [], 3 * 512 * (32 * 4 + 8), None),
        ("everything_at_import", [], 0, None),
        ("two_optimizers", [], 0, None),
        ("carried_state", ["--by-hand"], 41 * 48 * 8, "by hand (train.py:30)"),
    ],
)
def test_the_baseline_is_the_scripts_real_peak(command, python, name, arguments, data_bytes, reason):
    script = shutil.copy(SCRIPTS / f"{name}.py", "train.py")
    report = command("plan", script, *ON_CPU, "--", *arguments).report
    real = profiled_peak(lambda: python(script, *arguments)) - data_bytes
    assert report["baseline"]["peak_allocated_bytes"] == pytest.approx(real, rel=0.03)
    assert report["baseline"]["by_category"]["parameters"] > 0
    assert bool(report["snippet"]) == (reason is None)
    if reason:
        assert all(row["status"] == "unavailable" and reason in row["reason"] for row in report["strategies"])


def test_a_script_larger_than_the_hosts_memory_takes_its_cuda_path_with_no_gpu(command):
    script = shutil.copy(SCRIPTS / "everything_at_import.py", "train.py")
    settings = ["width = 30_000", "use_compile = True"]
    report = command("plan", script, "--gpu", "h100", "--json", "--", *settings).report
    held = report["baseline"]["by_category"]
    assert held["parameters"] == pytest.approx(4 * (2 * 30_000**2 + 1000 * 30_000), rel=0.001)
    assert held["optimizer_state"] == pytest.approx(2 * held["parameters"], rel=0.001)
    assert report["baseline"]["peak_phase"] != "optimizer"  # the update is fused
    assumptions = " ".join(report["assumptions"])
    assert "fp16 autocast" in assumptions and "torch.compile" in assumptions
    assert "6 backward passes per update" in assumptions


def test_the_replay_of_an_accumulating_script_takes_what_the_script_does(command):
    report = command("plan", shutil.copy(SCRIPTS / "every_few_batches.py", "train.py"), *ON_CPU).report
    own = report["baseline"]["peak_allocated_bytes"]
    alone = [row["before_bytes"] for row in report["strategies"] if row["status"] == "not_needed"]
    assert max(filter(None, alone)) == pytest.approx(own, rel=0.1)


def test_evaluation_is_left_out_of_the_baseline_and_flagged_if_it_does_not_fit(command):
    source = SET_UP + "with torch.no_grad():\n    model(torch.zeros(10**6, 4))\n" + LOOP
    report = command("plan", write(source), *ON_CPU, "--budget", "1MiB").report
    assert report["fits"] and report["baseline"]["peak_allocated_bytes"] < 1024
    assert report["findings"][0]["kind"] == "evaluation" and "7.63 MiB" in report["findings"][0]["evidence"]
    assert "fits_already" not in [finding["kind"] for finding in report["findings"]]
    assert command("plan", "train.py", *ON_CPU).report["findings"][0]["kind"] == "fits_already"


def test_the_data_set_stays_on_the_host_and_workers_run(command):
    script = shutil.copy(SCRIPTS / "functions_and_loader.py", "train.py")
    run = command("plan", script, "--gpu", "RTX 4090", "--json", "--", "--workers", 1, "--rows", 4096)
    assert run.report["baseline"]["by_category"]["inputs"] == 4096 * (32 * 4 + 8)
    assert "nothing on a GPU" not in run.out
    assert run.err.index("side effects happen") < run.err.index("figures")


def test_the_plan_leaves_room_for_a_teacher_and_for_data_on_the_gpu(command):
    source = SET_UP + (
        "torch.set_default_device('cuda')\n"
        "teacher = nn.Sequential(nn.Linear(4, 2**22), nn.Linear(2**22, 2)).requires_grad_(False)\n"
        "data = torch.randn(2**26, 4, generator=torch.Generator('cuda'))\n"
        "for i in range(0, 80, 8):\n"
        "    x = data[i : i + 8]\n"
        "    assert x.is_cuda\n"
        "    with torch.no_grad():\n        wanted = teacher(x)\n"
        "    (model(x) - wanted).square().mean().backward()\n"
        "    optimizer.step()\n"
    )
    report = command("plan", write(source), "--gpu", "t4", "--json").report
    peaks = [report[key]["peak_allocated_bytes"] for key in ("baseline", "chosen")]
    assert peaks[1] == pytest.approx(peaks[0], rel=0.01)
    assert peaks[0] > 2**30 + 7 * 2**24 + 2**27  # the data, the teacher, and its widest output


def test_a_loop_under_accelerate_keeps_its_settings(command):
    source = SET_UP + (
        "from accelerate import Accelerator\n"
        "accelerator = Accelerator(mixed_precision='bf16', gradient_accumulation_steps=2)\n"
        "model, optimizer = accelerator.prepare(model, optimizer)\n"
        "for x in torch.randn(9, 8, 4):\n"
        "    with accelerator.accumulate(model):\n"
        "        accelerator.backward(model(x).square().mean())\n"
        "        if accelerator.sync_gradients:\n"
        "            accelerator.clip_grad_norm_(model.parameters(), 0.5)\n"
        "        optimizer.step()\n"
    )
    report = command("plan", write(source), "--gpu", "a100", "--json").report
    assert "bf16 autocast, 2 backward passes per update" in report["assumptions"][0]
    assert "leanstep.attach(model, optimizer)" in report["snippet"]


TRAINER = """\
import transformers
from tests.contract.loops.test_transformers import arguments, llama, rows
args = arguments(transformers.TrainingArguments, "out", gradient_checkpointing=True)
transformers.Trainer(llama(2), args, train_dataset=rows()).train()
"""
LIGHTNING = """\
import lightning, torch
from tests import models
from tests.contract.loops.test_lightning import classifier
batches = torch.utils.data.DataLoader([models.labelled(128, 32)(step) for step in range(3)], None)
lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False).fit(classifier(lightning, 3), batches)
"""


@pytest.mark.parametrize(
    ("library", "source", "line"),
    [
        ("transformers.trainer", TRAINER, 'lean_trainer(Trainer, budget="850KiB")'),
        ("lightning", LIGHTNING, 'LeanStrategy(budget="850KiB")'),
    ],
    ids=["transformers", "lightning"],
)
def test_a_loop_inside_a_library_is_planned(command, library, source, line):
    pytest.importorskip(library)
    report = command("plan", write(source), *ON_CPU, "--budget", "850KiB").report
    assert report["fits"] and report["baseline"]["peak_allocated_bytes"] > 850 * 1024
    assert line in report["snippet"] and "leanstep run train.py --budget 850KiB" in report["snippet"]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (
            "optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)\n"
            "def closure():\n"
            "    optimizer.zero_grad()\n"
            "    loss = model(torch.ones(8, 4)).square().mean()\n"
            "    loss.backward()\n"
            "    return loss\n"
            "for _ in range(5):\n    optimizer.step(closure)\n",
            "LBFGS",
        ),
        (
            "w = torch.randn(4, 2, requires_grad=True)\n"
            "for _ in range(5):\n"
            "    (torch.randn(8, 4) @ w).sum().backward()\n"
            "    with torch.no_grad():\n        w -= 0.1 * w.grad\n",
            "by hand",
        ),
    ],
    ids=["lbfgs", "bare_tensors"],
)
def test_loops_that_nothing_can_attach_to_get_the_accounting_and_a_reason(command, source, reason):
    report = command("plan", write(SET_UP + source), *ON_CPU).report
    assert report["baseline"]["by_category"]["parameters"] >= 32
    assert reason in report["strategies"][0]["reason"]


def test_precision_is_lowered_only_if_nothing_else_fits(command):
    wide = "model = nn.Sequential(nn.Linear(4, 4096), nn.BatchNorm1d(4096), nn.Linear(4096, 2))"
    script = write(SET_UP.replace("model = nn.Linear(4, 2)", wide) + LOOP.replace("(8, 4)", "(512, 4)"))
    report = command("plan", script, *ON_CPU, "--budget", "17MiB").report
    assert report["fits"] and "--mixed-precision bf16" in report["snippet"]


def test_a_script_that_cannot_run_without_data_is_measured(command):
    operator = (
        "torch.library.define('mine::rows', '(Tensor x) -> Tensor')\n"
        "torch.library.impl('mine::rows', 'cpu', lambda x: x[:8].clone())\n"
        "rows = torch.ops.mine.rows\n"
    )
    loop = LOOP.replace("model(x)", "model(rows(x + 0 * model.bias.sum().detach()))").replace(
        "(8, 4)", "(2**21, 4)"
    )
    run = command("plan", write(SET_UP + operator + loop), *ON_CPU, "--mixed-precision", "no")
    assert "loaded again for real" in run.err
    assert run.report["baseline"]["source"] == "measured" and "leanstep run" in run.report["snippet"]
    assert run.report["baseline"]["peak_allocated_bytes"] == pytest.approx(2 * 2**25, rel=0.01)


def test_no_checkpoint_is_written_or_harmed(command):
    old = ["best.pt", "opened.model", "swapped.pt", "rotated.ckpt", "weights.safetensors"]
    for name in old:
        Path(name).write_bytes(b"precious")
        os.utime(name, (0, 0))
    saves = """\
        torch.save(model.state_dict(), "best.pt")
        torch.save(model.state_dict(), "new.pt")
        model.load_state_dict(torch.load("new.pt"))
        with open("opened.model", "wb") as file:
            torch.save(model, file)
        with open("partial.tmp", "wb") as file:
            torch.save(model, file)
        os.replace("partial.tmp", "swapped.pt")
        os.remove("rotated.ckpt")
        save_file(model.state_dict(), "weights.safetensors")
    """
    saves = textwrap.dedent(saves)
    source = (
        f"import atexit, os\nfrom safetensors.torch import save_file\n{SET_UP}"
        f"def save():\n{textwrap.indent(saves, '    ')}\natexit.register(save)\n"
        f"try:\n{textwrap.indent(LOOP + '    save()', '    ')}\n"
        "        print(step, file=open('log.txt', 'a'))\nfinally:\n    save()\n"
    )
    assert command("plan", write(source), *ON_CPU).report["fits"]
    assert sorted(os.listdir()) == sorted([*old, "train.py", "log.txt"])
    assert {Path(name).read_bytes() for name in old} == {b"precious"}
    assert Path("log.txt").read_text() == "0\n"  # stopped in the second update


RANKS = """\
import multiprocessing, sys, torch
from torch import distributed, nn

def train(rank, ranks):
    torch.save({}, "best.pt")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    distributed.init_process_group("nccl", "file:///absent/store", rank=rank, world_size=ranks)
    model = nn.parallel.DistributedDataParallel(nn.Linear(1024, 256, bias=False).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(9):
        x = torch.randn(8, 1024).to(device)
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        distributed.barrier()

def alone():
    torch.save({}, "best.pt")
    nn.Linear(4, 2)(torch.ones(4)).sum().backward()
    open("went on", "w")

def start(method):
    process = multiprocessing.get_context(method).Process(target=alone)
    process.start()
    process.join()

if __name__ == "__main__":
    exec(sys.argv[1])
"""


@pytest.mark.parametrize("options", [[], ["--gpus", "2"]], ids=["one", "two"])
def test_a_lone_rank_of_a_distributed_script_is_planned(command, options):
    Path("best.pt").write_bytes(b"precious")
    launch = "torch.multiprocessing.spawn(train, (1,), nprocs=torch.cuda.device_count())"
    report = command("plan", write(RANKS), "--gpu", "t4", "--json", *options, "--", launch).report
    assert report["baseline"]["by_category"]["parameters"] == 2**20
    assert ("LeanTrainer" if options else "leanstep run") in report["snippet"]
    assert any("DistributedDataParallel was left out" in line for line in report["assumptions"])
    assert Path("best.pt").read_bytes() == b"precious"


@pytest.mark.parametrize(
    ("launch", "cause"),
    [
        ("torch.multiprocessing.spawn(train, (2,), nprocs=2)", "starts 2 ranks"),
        ("train(0, 4)", "wait for 4 ranks"),
        ("start('spawn')", "trains in another process"),
        ("start('fork'); sys.exit(1)", "trains in another process"),
    ],
)
def test_training_in_other_processes_is_stopped_and_harms_nothing(command, launch, cause):
    Path("best.pt").write_bytes(b"precious")
    error = command("plan", write(RANKS), *ON_CPU, "--", launch).error
    assert cause in error and "--gpus N" in error
    assert sorted(os.listdir()) == ["best.pt", "train.py"]
    assert Path("best.pt").read_bytes() == b"precious"


SPAWN = """\
import os, subprocess, sys, time
sleep = [sys.executable, "-S", "-c", "import time; time.sleep(600)"]
children = [subprocess.Popen(sleep), subprocess.Popen(sleep, start_new_session=True)]
with open("pids", "w") as file:
    print(os.getpid(), *(child.pid for child in children), file=file)
time.sleep(0.4)
"""


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("sys.exit(3)\n" + LOOP, ["exited (3)", "train.py:11", "before it called backward()"]),
        ("os._exit(0)\n" + LOOP, ["ended the process early"]),
        ("os.kill(os.getpid(), 9)\n" + LOOP, ["killed"]),
        ("time.sleep(600)\n" + LOOP, ["stopped", "train.py:11", "--timeout"]),
        ("while True:\n    model(torch.ones(4))\n", ["did not call backward() for 2 s", "train.py:1"]),
        ("for _ in range(3):\n    model(torch.ones(4))\n", ["ended before it called backward()"]),
        ("import absent_package\n" + LOOP, ["absent_package", "Install", "train.py:11"]),
        ("for step in range(1):\n" + STEP, ["after one update"]),
        ("input('Go on?')\n" + LOOP, ["keyboard"]),
        ("os.environ['LOCAL_RANK']\n" + LOOP, ["launcher", "WORLD_SIZE=1"]),
    ],
    ids=[
        "exit",
        "hard_exit",
        "killed",
        "hang",
        "endless",
        "no_backward",
        "dependency",
        "one_update",
        "asks",
        "rank",
    ],
)
def test_a_script_that_does_not_train_gets_a_message_and_leaves_no_process(command, source, words):
    error = command("plan", write(SPAWN + SET_UP + source), *ON_CPU, "--timeout", 2).error
    assert all(word in error for word in words), error
    assert has_ended([int(word) for word in Path("pids").read_text().split()])


def test_killing_the_command_ends_the_script(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(f"import os, time\nprint(os.getpid(), flush=True)\ntime.sleep(600)\n{SET_UP}{LOOP}")
    arguments = [sys.executable, "-m", "leanstep", "plan", str(script)]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, cwd=SCRIPTS.parents[2]) as parent:
        pid = next(int(line) for line in parent.stderr if line.strip().isdecimal())
        parent.kill()
        assert parent.stderr.read() == ""  # the pipe closes only when the script has gone
    assert has_ended([pid])


def has_ended(pids):
    for _ in range(200):
        if not any(map(is_running, pids)):
            return True
        time.sleep(0.05)
    return False


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_an_idle_script_is_stopped_before_the_timeout(command, monkeypatch):
    monkeypatch.setattr(isolation, "_IDLE_SECONDS", 1.0)
    error = command("plan", write(f"import time\n{SET_UP}time.sleep(600)\n{LOOP}"), "--timeout", 4).error
    assert "hangs" in error and "time.sleep(600)" in error


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_script_that_insists_on_cuda_is_pointed_to_the_gpu_option(command, monkeypatch):
    if torch.version.cuda:  # this process has asked the driver, so a fork would fail in another way
        monkeypatch.setattr(isolation, "_can_fork", lambda: False)
    script = write(SET_UP + "model.cuda()\n" + LOOP.replace("randn(8, 4)", "randn(8, 4).cuda()"))
    assert "--gpu NAME" in command("plan", script).error
    assert command("plan", script, "--gpu", "t4", "--json").report["fits"]


def test_a_script_with_a_byte_order_mark_and_crlf_in_an_awkward_folder(command):
    Path("mes données").mkdir()
    Path("mes données/helper.py").write_text("ROWS = 8\n")
    source = f"from helper import ROWS  # été\n{SET_UP}{LOOP}".replace("(8,", "(ROWS,")
    Path("mes données/train it.py").write_bytes(b"\xef\xbb\xbf" + source.replace("\n", "\r\n").encode())
    snippet = command("plan", "mes données/train it.py", *ON_CPU).report["snippet"]
    assert "leanstep run 'mes données/train it.py'\n" in snippet


def test_bench_measures_the_scripts_own_loop_and_the_plan(command):
    script = shutil.copy(SCRIPTS / "slices_of_the_data.py", "train.py")
    report = command("bench", script, *ON_CPU, "--budget", "1.5MiB", "--mixed-precision", "no").report
    rows = {row["name"]: row for row in report["bench"]}
    for name in ("baseline", "chosen"):
        peaks = [rows[name][source]["peak_allocated_bytes"] for source in ("measured", "predicted")]
        assert peaks[0] == pytest.approx(peaks[1], rel=0.05)
    assert rows["chosen"]["measured"]["peak_allocated_bytes"] < 1.5 * 2**20 < peaks[0] * 4


@pytest.mark.gpu
def test_on_the_gpu_a_script_overflows_a_cap_that_its_plan_runs_under(command):
    script = shutil.copy(SCRIPTS / "everything_at_import.py", "train.py")
    report = command(
        "bench", script, "--json", "--budget", "600MiB", "--", "rows, width, micro_steps = 512, 2048, 2"
    ).report
    rows = {row["name"]: row for row in report["bench"]}
    assert (rows["baseline"]["outcome"], rows["chosen"]["outcome"]) == ("out_of_memory", "ran"), rows
