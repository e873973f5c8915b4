"""`leanstep run` ends as `python` would, with the same figures, in less memory."""

import multiprocessing
import runpy
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from leanstep.cli.main import main
from tests import models

pytestmark = pytest.mark.skipif(torch.cuda.is_initialized(), reason="the script is run in a forked process")
ROOT = Path(__file__).parents[3]
SET_UP = """\
import sys, torch
from tests import models, plain
from tests.profiled import profiled_peak
torch.manual_seed(0)
"""
GAN = """\
maker, judge = models.tower(32, 3, 32), models.tower(32, 3, 1)
optimizers = plain.adamw(judge), plain.adamw(maker)
def step():
    fake = maker(torch.randn(400, 32))
    for optimizer, x, wanted in zip(optimizers, (fake.detach(), fake), (0, 1)):
        optimizer.zero_grad()
        loss = (judge(x) - wanted).square().mean()
        loss.backward()
        optimizer.step()
        print("figures", loss.item())
with torch.no_grad():
    maker(torch.zeros(2, 32))
for _ in range(2):
    step()
maker.zero_grad(), judge.zero_grad()
held = plain.resident(maker, optimizers[1]) + plain.resident(judge, optimizers[0])
print("peak", held + profiled_peak(step))
torch.save(maker.state_dict(), sys.argv[1])
"""
TRAINER = """\
import transformers
from tests.contract.loops.test_transformers import arguments, llama, rows
class Own(transformers.Trainer):
    def log(self, logs, *args):
        print("figures", logs.get("loss", 0), logs.get("grad_norm", 0))
Own(llama(2), arguments(transformers.TrainingArguments, "out"), train_dataset=rows()).train()
"""
LIGHTNING = """\
import lightning
from tests.contract.loops.test_lightning import classifier
trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_progress_bar=False)
module = classifier(lightning, 3)
trainer.fit(module, torch.utils.data.DataLoader([models.labelled(128, 32)(step) for step in range(3)], None))
print("figures", trainer.global_step, module.net[0].weight.sum().item())
"""
LOOP = """\
for step in range(2):
    loss = models.classify(model, models.labelled()(step))
    loss.backward()
    {update}
    print("figures", loss.item())
"""
ONE_MODEL = "model = models.tower()\noptimizer = plain.sgd(model)\n" + LOOP.format(update="optimizer.step()")


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs a script in a child process: under `leanstep run` with options, or else as it is."""
    monkeypatch.chdir(tmp_path)
    import torch._dynamo  # noqa: F401  # once, and not in each child

    def child(options, arguments):
        if options is not None:
            sys.exit(main(["run", "train.py", *map(str, options), "--", *arguments]))
        sys.argv = ["train.py", *arguments]
        runpy.run_path("train.py", run_name="__main__")

    def run(source, options=None, arguments=()):
        Path("train.py").write_text(SET_UP + source)
        capfd.readouterr()
        process = multiprocessing.get_context("fork").Process(target=child, args=(options, arguments))
        process.start()
        process.join()
        out, err = capfd.readouterr()
        lines = [line.split() for line in out.splitlines() if line.startswith(("figures ", "peak "))]
        figures = [float(word) for name, *words in lines if name == "figures" for word in words]
        peak = sum(int(line[1]) for line in lines if line[0] == "peak")
        return SimpleNamespace(code=process.exitcode, out=out, err=err, figures=figures, peak=peak)

    return run


def assert_same(lean, stock):
    assert (lean.code, stock.code) == (0, 0), lean.err + stock.err
    assert stock.figures and lean.figures == pytest.approx(stock.figures, rel=1e-4)


def test_two_models_are_found_and_share_the_budget(run):
    stock = run(GAN, arguments=["stock.pt"])
    budget = int(0.6 * stock.peak)
    lean = run(GAN, ["--budget", budget, "--html", "report.html"], ["lean.pt"])
    assert_same(lean, stock)
    assert lean.peak <= budget
    torch.testing.assert_close(torch.load("lean.pt"), torch.load("stock.pt"), rtol=1e-4, atol=1e-5)
    assert "Fits in" in lean.out and "activation_checkpointing" in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("library", "source", "budget"),
    [("transformers.trainer", TRAINER, "1200KiB"), ("lightning", LIGHTNING, "850KiB")],
    ids=["transformers", "lightning"],
)
def test_a_librarys_trainer_gets_its_integration(run, library, source, budget):
    pytest.importorskip(library)
    shows = "print('through', [kind.__module__ for kind in type(trainer.strategy).__mro__][0])\n"
    lean = run(source + shows * (library == "lightning"), ["--budget", budget])
    assert_same(lean, run(source))
    assert "Fits in" in lean.out and "Recomputes" in lean.out
    assert ("through leanstep" in lean.out) == (library == "lightning")


def test_a_second_training_is_attached_too(run):
    source = ONE_MODEL + ONE_MODEL.replace("tower()", "tower(depth=9)")
    lean = run(source, ["--budget", "1GiB"])
    assert_same(lean, run(source))
    weights = 4 * sum(p.numel() for p in models.tower(depth=9).parameters())
    assert f"{weights / 1024:.1f} KiB" in lean.out


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (
            "model = models.tower()\n" + LOOP.format(update="model[0].bias.data -= model[0].bias.grad"),
            "built no",
        ),
        (ONE_MODEL, "does not fit in 1.00 KiB"),
        (
            ONE_MODEL.replace("plain.sgd(model)", "torch.optim.LBFGS(model.parameters())").replace(
                "step()", "step(lambda: loss)"
            ),
            "LBFGS",
        ),
        (
            ONE_MODEL.replace("for step", "import leanstep\nleanstep.attach(model, optimizer)\nfor step"),
            "uses leanstep",
        ),
    ],
    ids=["by_hand", "too_small", "lbfgs", "attached"],
)
def test_a_loop_that_cannot_be_helped_runs_as_it_is(run, source, reason):
    lean = run(source, ["--budget", "1KiB", "--mixed-precision", "no"])
    assert_same(lean, run(source))
    assert "as it is" in lean.err and reason in lean.err


@pytest.mark.parametrize(
    ("ending", "code", "said"),
    [
        ("sys.exit(7)", 7, ""),
        ("sys.exit('no data')", 1, "no data"),
        ("raise OSError(28, 'full')", 1, 'train.py", line 2'),
        ("os.kill(os.getpid(), signal.SIGTERM)", -signal.SIGTERM, ""),
        ("os.kill(os.getpid(), signal.SIGINT)", -signal.SIGINT, "KeyboardInterrupt"),
        ("signal.signal(15, lambda *_: sys.exit(3)); os.kill(os.getpid(), 15)", 3, ""),
        (
            "assert 'torch' not in sys.modules and __name__ == '__main__' and input() == 'yes'",
            0,
            "import torch",
        ),
    ],
)
def test_signals_and_exit_codes_pass_through(tmp_path, ending, code, said):
    (script := tmp_path / "train.py").write_text(f"import os, signal, sys\n{ending}\n")
    command = [sys.executable, "-m", "leanstep", "run", str(script)]
    ended = subprocess.run(command, cwd=ROOT, input="yes", capture_output=True, text=True)
    assert ended.returncode == code and said in ended.stderr
    assert "bug in leanstep" not in ended.stderr


def test_bad_usage_starts_nothing(run, capfd):
    assert "much" in (lean := run("print('figures', 1)", ["--budget", "much"])).err
    assert (lean.code, lean.figures) == (2, [])
    assert main(["run", "absent.py"]) == 2
    assert "no file absent.py" in capfd.readouterr().err
