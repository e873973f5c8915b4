import copy
import errno
import json
import os
import random
import subprocess
import sys

import numpy
import pytest
import torch
from safetensors.torch import load_file, load_model
from torch import nn
from torch.optim import lr_scheduler as schedulers

from leanstep.core.errors import StateError
from leanstep.fit import store, weights_file
from leanstep.fit.state import load_state, save_state

CPU = torch.device("cpu")


class Noisy(nn.Module):
    """Has everything that is easy to leave out of a saved state."""

    def __init__(self, width=8):
        super().__init__()
        self.first, self.last, self.norm = (
            nn.Linear(width, width),
            nn.Linear(width, width),
            nn.BatchNorm1d(width),
        )
        self.last.weight = self.first.weight
        self.register_buffer("links", torch.rand(width, width).round().to_sparse())
        self.register_buffer("empty", torch.zeros(0, 3))
        self.generator = torch.Generator().manual_seed(random.getrandbits(30))
        self.sources = {"numpy": numpy.random.default_rng(), "python": random.Random()}
        self.calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def forward(self):
        self.calls += 1
        draws = [random.random(), numpy.random.rand(), *(source.random() for source in self.sources.values())]
        x = torch.randn(4, len(self.links)) * sum(draws) + torch.rand(4, 1, generator=self.generator)
        x = x.to(self.links.device) @ self.links.to_dense()
        return self.last(nn.functional.dropout(self.norm(self.first(x)))).square().mean() / self.calls


class Run:
    def __init__(self, model=None, optimizer=torch.optim.AdamW, scheduler=None, device=CPU):
        self.model, self.device = (model or Noisy()).to(device), device
        self.temperature = nn.Parameter(torch.rand((), device=device))
        self.optimizer = optimizer(
            [{"params": self.model.parameters()}, {"params": [self.temperature]}], lr=0.01
        )
        self.scheduler = scheduler and scheduler(self.optimizer)

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            (self.model() * self.temperature).backward()
            self.optimizer.step()
            if self.scheduler:
                self.scheduler.step(*[1.0] * isinstance(self.scheduler, schedulers.ReduceLROnPlateau))
        return self

    def parts(self):
        return {name: getattr(self, name) for name in ("model", "optimizer", "scheduler", "device")}

    def save(self, directory, **extra):
        save_state(directory, **self.parts(), extra=extra)
        return self

    def load(self, directory):
        return load_state(directory, **self.parts())

    def everything(self):
        state = self.optimizer.state_dict()
        rates = [group["lr"] for group in state["param_groups"]]
        return copy.deepcopy([dict(self.model.state_dict()), state["state"], rates, self.temperature.data])


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, check_device=False)


def folder_of(directory):
    return directory / json.loads((directory / "leanstep-state.json").read_text())["folder"]


class Warmup:
    def __init__(self):
        self.steps = 4

    def __call__(self, step):
        return numpy.minimum(1.0, (step + 1) / self.steps)


SCHEDULERS = {
    "none": None,
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: numpy.cos(step / 10)),
    "lambda object": lambda o: schedulers.LambdaLR(o, Warmup()),
    "multiplicative": lambda o: schedulers.MultiplicativeLR(o, lambda step: 0.9),
    "step": lambda o: schedulers.StepLR(o, 2),
    "multi-step": lambda o: schedulers.MultiStepLR(o, [2, 5]),
    "constant": lambda o: schedulers.ConstantLR(o),
    "linear": lambda o: schedulers.LinearLR(o),
    "exponential": lambda o: schedulers.ExponentialLR(o, 0.9),
    "polynomial": lambda o: schedulers.PolynomialLR(o, 9),
    "cosine": lambda o: schedulers.CosineAnnealingLR(o, 9),
    "restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2, 2),
    "cyclic": lambda o: schedulers.CyclicLR(o, 0.001, 0.1, 2, scale_fn=lambda x: 1 / x),
    "one cycle": lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=20),
    "plateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=3),
    "sequential": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o), schedulers.StepLR(o, 1)], [4]
    ),
    "chained": lambda o: schedulers.ChainedScheduler([schedulers.LinearLR(o), schedulers.StepLR(o, 2)]),
    "swa": lambda o: torch.optim.swa_utils.SWALR(o, 0.05),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_loaded_run_goes_on_exactly_as_the_saved_one(tmp_path, name):
    first = Run(scheduler=SCHEDULERS[name]).train(3).save(tmp_path, note=[1, "a"]).train(4)
    second = Run(scheduler=SCHEDULERS[name]).train(1)
    assert second.load(tmp_path) == {"note": [1, "a"]}
    assert_same(second.train(4).everything(), first.everything())
    assert second.model.last.weight is second.model.first.weight


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "NAdam", "ASGD", "Adafactor", "RMSprop", "Rprop"])
def test_other_optimizers_go_on_exactly(tmp_path, name):
    first = Run(optimizer=getattr(torch.optim, name)).train(2).save(tmp_path).train(2)
    second = Run(optimizer=getattr(torch.optim, name))
    second.load(tmp_path)
    assert_same(second.train(2).everything(), first.everything())


def test_a_generator_that_only_the_loss_knows_is_restored(tmp_path):
    def noisy_loss(seed):
        generator = torch.Generator().manual_seed(seed)
        return lambda: torch.rand(3, generator=generator)

    first, second = noisy_loss(1), noisy_loss(2)
    save_state(tmp_path, **Run().parts(), extra={}, loss_fn=first)
    load_state(tmp_path, **Run().parts(), loss_fn=second)
    assert_same(second(), first())


def test_views_into_one_buffer_are_saved_alone_and_filled_in_place(tmp_path, monkeypatch):
    monkeypatch.setattr(weights_file, "CHUNK_BYTES", 16)  # less than a row
    first, second, buffer = Run().train(1), Run(), torch.zeros(2**22, dtype=torch.uint8)
    state = first.optimizer.state[first.model.first.weight]
    state["exp_avg"] = buffer[256:512].view(torch.float32).view(8, 8).copy_(state["exp_avg"])
    second.model.first.weight.data = buffer[512:768].view(torch.float32).view(8, 8).t()
    first.save(tmp_path)
    second.load(tmp_path)
    assert_same(second.everything(), first.everything())
    assert second.model.first.weight.data_ptr() == buffer.data_ptr() + 512
    assert sum(file.stat().st_size for file in folder_of(tmp_path).iterdir()) < 100_000


def test_state_keeps_its_type_and_the_optimizer_its_kernel(tmp_path):
    first = Run(nn.Linear(2, 2).bfloat16(), optimizer=lambda p, lr: torch.optim.AdamW(p, fused=True))
    first.optimizer.state[first.model.weight] = {"master": torch.full((2, 2), 1.0001)}
    first.save(tmp_path)
    second = Run(nn.Linear(2, 2).bfloat16())
    second.load(tmp_path)
    assert_same(second.everything(), first.everything())
    assert not second.optimizer.param_groups[0]["fused"]


def test_a_lazy_model_is_loaded_and_cannot_be_saved_unshaped(tmp_path):
    lazy = Run(nn.LazyLinear(3))
    with pytest.raises(StateError, match="forward pass"):
        lazy.save(tmp_path)
    saved = Run(nn.Linear(5, 3)).save(tmp_path)
    lazy.load(tmp_path)
    assert_same(lazy.model.weight.data, saved.model.weight.data)


def test_a_plain_loop_loads_it_with_safetensors_and_torch(tmp_path):
    first, second = Run().train(2).save(tmp_path), Run()
    folder = folder_of(tmp_path)
    weights, rest = load_file(folder / "model.safetensors"), torch.load(folder / "training.pt")
    second.model.load_state_dict(weights | rest["model"] | {a: weights[b] for a, b in rest["tied"].items()})
    second.optimizer.load_state_dict(torch.load(folder / "optimizer.pt"))
    assert_same(second.everything()[:3], first.everything()[:3])

    tied = [nn.Sequential(layer := nn.Linear(3, 3), layer) for _ in range(2)]
    Run(tied[0]).save(tmp_path)
    load_model(tied[1], folder_of(tmp_path) / "model.safetensors")
    assert_same(tied[1].state_dict(), tied[0].state_dict())


def assert_refused(run, directory, message):
    before, generator = run.everything(), torch.get_rng_state()
    with pytest.raises(StateError, match=message):
        run.load(directory)
    assert_same([run.everything(), torch.get_rng_state()], [before, generator])


@pytest.mark.parametrize("name", [*store.FILES, store.MANIFEST])
@pytest.mark.parametrize("damage", ["truncated", "flipped", "missing"])
def test_a_damaged_state_is_refused_and_nothing_changes(tmp_path, name, damage):
    Run().train(1).save(tmp_path)
    path = (tmp_path if name == store.MANIFEST else folder_of(tmp_path)) / name
    data = path.read_bytes()
    path.unlink()
    if damage != "missing":
        path.write_bytes(data[:-9] + (bytes([data[-9] ^ 1]) + data[-8:] if damage == "flipped" else b""))
    assert_refused(Run().train(2), tmp_path, "damaged|no saved state")


def untied():
    model = Noisy()
    model.last.weight = nn.Parameter(torch.rand(8, 8))
    return model


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: Run(Noisy(9)), r"links is \[9, 9\] torch.float32, and was \[8, 8\]"),
        (lambda: Run(Noisy().double()), "float64"),
        (lambda: Run(nn.Linear(2, 2)), "the model has no"),
        (lambda: Run(untied()), "groups have"),
        (lambda: Run(optimizer=torch.optim.SGD), "the optimizer is SGD, and was AdamW"),
        (lambda: Run(scheduler=SCHEDULERS["step"]), "the scheduler is StepLR, and was none"),
    ],
)
def test_another_set_up_is_refused_and_nothing_changes(tmp_path, other, message):
    Run().train(1).save(tmp_path)
    assert_refused(other(), tmp_path, message)


def test_a_newer_format_and_a_missing_directory_are_named(tmp_path):
    (tmp_path / store.MANIFEST).write_text('{"format": 99}')
    assert_refused(Run(), tmp_path, "format 99.*Upgrade")
    assert_refused(Run(), tmp_path / "nowhere", "no saved state")


class Custom:
    pass


def test_state_that_needs_code_is_neither_saved_nor_loaded(tmp_path):
    run = Run().save(tmp_path, good=True)
    with pytest.raises(StateError, match="Custom"):
        run.save(tmp_path, thing=Custom())
    with pytest.raises(StateError, match="without running code"):
        run.save(tmp_path, things=[lambda: 0])
    assert run.load(tmp_path) == {"good": True}
    with torch.serialization.safe_globals([Custom]):
        run.save(tmp_path, thing=Custom())
    assert_refused(Run(), tmp_path, "without running code.*Custom")


@pytest.mark.parametrize("limit", [100, 3000, 12_000])
def test_a_write_that_fails_part_way_leaves_the_last_good_state(tmp_path, limit):
    resource = pytest.importorskip("resource")
    run = Run().train(1).save(tmp_path)
    saved, files = run.everything(), sorted(tmp_path.rglob("*"))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        with pytest.raises(StateError, match=r"File too large.*intact"):
            run.train(1).save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert sorted(tmp_path.rglob("*")) == files
    run.load(tmp_path)
    assert_same(run.everything(), saved)


def test_a_disk_that_fills_at_the_flush_is_reported(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run = Run().save(tmp_path, number=1)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StateError, match="No space left"):
        run.save(tmp_path, number=2)
    assert run.load(tmp_path) == {"number": 1}


def test_saving_clears_its_own_leftovers_and_nothing_else(tmp_path):
    run = Run().save(tmp_path)
    leftover = tmp_path / "leanstep-state-0123456789ab"
    leftover.mkdir()
    (leftover / "optimizer.pt").touch()
    theirs = [tmp_path / "model.safetensors", folder_of(tmp_path) / "notes.txt"]
    for path in theirs:
        path.write_text("mine")
    run.save(tmp_path)
    assert [path.read_text() for path in theirs] == ["mine", "mine"]
    assert list(tmp_path.rglob("optimizer.pt")) == [folder_of(tmp_path) / "optimizer.pt"]


SPIKE = """
import sys, torch
from leanstep.fit.state import load_state
from leanstep.fit.state import save_state
def peak():
    return int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]) // 1024
model = torch.nn.Linear(4096, 6144)
optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
optimizer.state[model.weight]["momentum_buffer"] = torch.ones(6144, 4096)
parts = dict(model=model, optimizer=optimizer, scheduler=None, device=torch.device("cpu"))
before = peak()
save_state(sys.argv[1], **parts, extra={})
load_state(sys.argv[1], **parts)
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_second_copy_of_a_96_mib_tensor_is_made(tmp_path):
    done = subprocess.run([sys.executable, "-c", SPIKE, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) < 32


@pytest.mark.gpu
def test_on_cuda_nothing_is_allocated_and_the_state_moves_to_the_cpu(tmp_path):
    cuda = torch.device("cuda", 0)
    first, second, third = (
        Run(Noisy(2048), device=cuda).train(2),
        Run(Noisy(2048), device=cuda),
        Run(Noisy(2048)),
    )
    state = first.optimizer.state[first.model.first.weight]
    state["exp_avg"] = torch.empty(2049, 2048, pin_memory=True)[1:].copy_(state["exp_avg"])
    state["exp_avg_sq"] = torch.empty(2049, 2048, device=cuda)[1:].copy_(state["exp_avg_sq"])
    for run in (first, second, third):
        del run.model.links  # a sparse buffer is replaced whole
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    first.save(tmp_path)
    expected = torch.cuda.get_rng_state()
    torch.cuda.manual_seed(5)
    second.load(tmp_path)
    assert torch.cuda.max_memory_allocated() == held
    assert torch.equal(torch.cuda.get_rng_state(), expected)
    assert not any(value.is_cuda for state in second.optimizer.state.values() for value in state.values())
    third.load(tmp_path)
    assert_same([second.everything(), third.everything()], [first.everything()] * 2)
