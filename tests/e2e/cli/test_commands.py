"""plan, bench, show, cards and init on workload files, with good input and bad."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import leanstep
from leanstep.backends.cards import all_cards
from leanstep.cli import isolation
from leanstep.cli.arguments import make_request, parse

WORKLOAD = """\
import torch
from torch import nn

BATCH_SIZE = 1024

def build_model():
    return nn.Sequential(nn.Linear(16, 512), nn.Tanh(), nn.Linear(512, 4))

def build_batch(batch_size):
    return torch.randn(batch_size, 16), torch.randint(4, (batch_size,))

def loss_fn(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])
"""
EXACT = ("--device", "cpu", "--mixed-precision", "no")
ROOT = str(Path(leanstep.__file__).parents[1])


def write(source=WORKLOAD, name="workload.py"):
    Path(name).write_text(source)
    return name


def python(*arguments, timeout=60):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT, timeout=timeout
    )


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["plan", "--help"], ["plan", "absent.py"]])
def test_help_and_bad_usage_answer_without_torch(arguments):
    done = python("-X", "importtime", "-m", "leanstep", *arguments)
    assert done.returncode == (2 if "absent.py" in arguments else 0)
    assert "leanstep" in done.stdout + done.stderr.splitlines()[-1]
    assert not any(line.endswith(" torch") for line in done.stderr.splitlines())


def test_the_printed_lines_train_within_the_budget(command):
    run = command("plan", write(), *EXACT, "--budget", "3", "MiB")
    assert run.code == 0
    names = runpy.run_path("workload.py")
    model = names["build_model"]()
    loader = [names["build_batch"](1024)] * 3
    names |= {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "loader": loader}
    before = names["loss_fn"](model, loader[0]).item()
    exec(run.out[run.out.index("from leanstep import") :], names)
    assert names["loss"].item() < before
    assert names["trainer"].report().measured.peak_allocated_bytes <= 3 * 2**20


def test_what_does_not_fit_exits_1_and_can_be_shown_again(command):
    run = command("plan", write(), *EXACT, "--budget", "50KiB", "--json", "--html", "first.html")
    assert (run.code, run.report["fits"], run.report["snippet"]) == (1, False, "")
    Path("report.json").write_bytes(run.out.encode("utf-16"))  # as PowerShell redirects it
    shown = command("show", "report.json", "--html", "again.html")
    assert shown.code == 1 and "50.0 KiB" in shown.out
    assert Path("again.html").read_text() == Path("first.html").read_text()
    assert "overwrite" in command("show", "report.json", "--html", "report.json").error


def test_json_is_alone_on_stdout_whatever_the_file_prints(command):
    noise = (
        "import atexit, os, sys\nprint('one')\nos.write(1, b'two')\nos.system('echo three')\n"
        "print('four', file=sys.__stdout__, flush=True)\natexit.register(print, 'five')\n"
    )
    run = command("plan", write(noise + WORKLOAD), *EXACT, "--json", "--batch-size", 32)
    assert json.loads(run.out)["baseline"]["by_category"]["inputs"] == 32 * (16 * 4 + 8)
    assert all(word in run.err for word in ("one", "two", "three", "four"))


def test_weights_are_never_allocated(command):
    source = WORKLOAD.replace("nn.Tanh()", "nn.Linear(512, 512)").replace("512", "60_000")
    report = command("plan", write(source), "--gpu", "b200", "--json").report
    assert report["baseline"]["by_category"]["parameters"] > 4 * 60_000**2


def test_a_file_that_checks_its_own_numbers_is_loaded_for_real(command):
    source = WORKLOAD + "\nassert torch.ones(4_000_000).sum().item() == 4_000_000\n"
    report = command("plan", write(source), *EXACT, "--json").report
    assert report["fits"] and "loaded with real data" in " ".join(report["assumptions"])


def test_a_package_with_relative_imports_a_byte_order_mark_and_crlf(command):
    Path("projet à moi/pack").mkdir(parents=True)
    Path("projet à moi/pack/sizes.py").write_text("ROWS = 7\n")
    source = "from .sizes import ROWS\n" + WORKLOAD.replace("1024", "ROWS")
    Path("projet à moi/pack/work.py").write_bytes(b"\xef\xbb\xbf" + source.replace("\n", "\r\n").encode())
    report = command("plan", "projet à moi/pack/work.py", *EXACT, "--json").report
    assert report["batch"]["batch_size"] == 7


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("def build_batch", "def make_batch", ["build_batch(batch_size)", "leanstep init"]),
        ("build_model()", "build_model(size)", ["cannot be called as build_model()"]),
        ("BATCH_SIZE = 1024", "", ["BATCH_SIZE", "--batch-size"]),
        ("1024", "'many'", ["BATCH_SIZE", "whole number"]),
        ("return nn.Seq", "nn.Seq", ["returned None", "Module"]),
        ("nn.Tanh()", "nn.Tanhh()", ["AttributeError", "workload.py:7", "nn.Tanhh()"]),
        ("nn.Linear(512, 4)", "nn.Linear(500, 4)", ["workload.py:13"]),
        ("batch[1])", "batch[1], reduction='none')", ["not a scalar", ".mean()"]),
        ("def loss_fn(model, batch):", "def loss_fn(model, batch)", ["SyntaxError", "workload.py:12"]),
        ("import torch", "import torch, not_installed", ["not_installed", "Install", "workload.py:1"]),
        ("import torch", "raise SystemExit(0)", ["exited", "workload.py:1"]),
        (
            "def loss_fn",
            "build_optimizer = lambda model: torch.optim.SGD(build_model().parameters())\ndef loss_fn",
            ["optimizer", "model"],
        ),
    ],
)
def test_a_faulty_file_gets_the_cause_and_its_own_line(command, old, new, words):
    error = command("plan", write(WORKLOAD.replace(old, new)), *EXACT).error
    assert all(word in error for word in words), error
    assert len(error.splitlines()) <= 6


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["worklod.py"], "Did you mean workload.py"),
        (["openai-community/gpt2"], "hf:openai-community/gpt2"),
        (["."], "folder"),
        (["workload.py", "--budget", "lots"], "not a size"),
        (["workload.py", "--budget", "-1"], "not a size"),
        (["workload.py", "--budget", "-1GB"], "not a size"),
        (["workload.py", "--budget", "8"], "8GiB"),
        (["workload.py", "--batch-size", "0"], "1 or more"),
        (["workload.py", "--gpu", "rxt 3060"], "RTX 3060"),
        (["workload.py", "--device", "cuda:99"], "cuda" if torch.cuda.is_available() else "--gpu"),
        (["workload.py", "--gpu", "h100", "--device", "cpu"], "not allowed"),
        (["workload.py", "--lora"], "does not apply"),
        (["workload.py", "--lr", "3"], "after `--`"),
        (["workload.py", "--html", "no/such/page.html"], "no folder"),
        (["workload.py", "--html", "workload.py"], "overwrite"),
    ],
)
def test_bad_usage(command, arguments, words):
    write()
    assert words in command("plan", *arguments).error


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        (["8gb"], 8e9),
        (["8", "G"], 8 * 2**30),
        (["7.5GiB"], 7.5 * 2**30),
        (["7,5", "GB"], 7.5e9),
        (["7,5 GB"], 7.5e9),
    ],
)
def test_sizes_as_people_type_them(command, typed, size):
    request = make_request(parse(["plan", "--budget", *typed, write()]))
    assert leanstep.units.parse_size(request.budget) == size


def test_init_writes_a_file_that_plans_and_never_overwrites(command):
    assert command("init").code == 0
    assert command("plan", "workload.py", "--gpu", " rtx-4090", "--json").report["device"] == "RTX 4090"
    Path("workload.py").write_text("mine")
    assert "exists" in command("init").error
    assert Path("workload.py").read_text() == "mine"


def test_cards_lists_every_card(command):
    listed = command("cards").out
    assert all(card.name in listed for card in all_cards())
    assert len(json.loads(command("cards", "--json").out)) == len(all_cards())


def test_bench_measures_each_row_and_survives_a_killed_one(command):
    dies = "\n    if not tracer.simulated() and len(batch[0]) == 1024:\n        os.kill(os.getpid(), 9)"
    source = "import os\nfrom leanstep.core import tracer\n" + WORKLOAD
    arguments = (*EXACT, "--budget", "3MiB", "--json")
    rows = command("bench", write(source), *arguments).report["bench"]
    assert {"baseline", "gradient_accumulation", "chosen"} <= {row["name"] for row in rows}
    for row in rows:
        measured, predicted = (row[key]["peak_allocated_bytes"] for key in ("measured", "predicted"))
        assert measured == pytest.approx(predicted, rel=0.05), row["name"]

    run = command("bench", write(source.replace("(model, batch):", "(model, batch):" + dies)), *arguments)
    outcomes = {row["name"]: row["outcome"] for row in run.report["bench"]}
    assert (run.code, outcomes["baseline"], outcomes["chosen"]) == (0, "out_of_memory", "ran")


def test_it_works_where_processes_cannot_fork(command, monkeypatch):
    monkeypatch.setattr(isolation, "_can_fork", lambda: False)
    assert command("plan", write("print('noise')\n" + WORKLOAD), *EXACT, "--json").report["fits"]


def test_torch_still_says_whether_a_fork_spoils_cuda():
    assert torch.cuda._is_in_bad_fork() is False


def test_bench_refuses_an_absent_card(command):
    assert "leanstep plan" in command("bench", write(), "--gpu", "t4").error


@pytest.mark.gpu
def test_a_driver_that_another_library_started_rules_out_forking():
    code = (
        "import ctypes; from leanstep.cli import isolation; isolation.preload(['torch', 'torch._dynamo'])\n"
        "driver = ctypes.CDLL('libcuda.so.1'); print(isolation._can_fork())\n"
        "driver.cuInit(0); print(isolation._can_fork())"
    )
    assert python("-c", code).stdout.split() == ["True", "False"]


@pytest.mark.gpu
def test_on_the_gpu_the_budget_is_a_cap(tmp_path):
    (tmp_path / "wide.py").write_text(WORKLOAD.replace("1024", "262_144"))
    options = ["--budget", "600MiB", "--mixed-precision", "no", "--json"]
    done = python("-m", "leanstep", "bench", str(tmp_path / "wide.py"), *options, timeout=300)
    assert done.returncode == 0, done.stderr
    rows = {row["name"]: row for row in json.loads(done.stdout)["bench"]}
    assert (rows["baseline"]["outcome"], rows["chosen"]["outcome"]) == ("out_of_memory", "ran")
    assert rows["chosen"]["measured"]["peak_reserved_bytes"] <= 600 * 2**20
    assert all(row["outcome"] != "failed" for row in rows.values()), rows


def test_verbose_shows_the_childs_log_and_the_traceback(command):
    loud, quiet = command("plan", write(), *EXACT, "-v", "--json"), command("plan", write(), *EXACT, "--json")
    assert loud.report["fits"] and loud.err.count("Loaded workload.py") == 1 and not quiet.err
    assert "Traceback" in command("-v", "plan", write(WORKLOAD + "1 / 0\n"), *EXACT).err
    assert all(
        parse([*words, "-v"]).verbose for words in (["cards"], ["init"], ["show", "a"], ["bench", "a"])
    )


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full and a POSIX shell")
@pytest.mark.parametrize(("redirection", "words"), [(">/dev/full", "No space left"), (">&-", "is closed")])
def test_output_that_cannot_be_written_is_not_called_a_bug(redirection, words):
    line = ["sh", "-c", f'"$0" -m leanstep cards {redirection}', sys.executable]
    done = subprocess.run(line, capture_output=True, text=True, cwd=ROOT, timeout=60)
    assert done.returncode == 2 and words in done.stderr and len(done.stderr.splitlines()) == 1
