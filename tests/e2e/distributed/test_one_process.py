"""Real DDP and FSDP2 in this process: as the only rank, and as the first of eight that torch fakes."""

import gc
import weakref
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import leanstep
from leanstep.units import MIB
from tests.e2e.distributed.cases import LAYOUTS, assert_same, build, outcome, plain
from tests.e2e.distributed.test_planning import wide

FUSED = {"lean_update": {"fused": True}}
LEAN = FUSED | {
    "mixed_precision": {"dtype": "bf16"},
    "gradient_accumulation": {"pieces": 2},
    "activation_checkpointing": {},
}
OFFLOADED = FUSED | {"optimizer_offload": {}}


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")


@contextmanager
def job(backend, count):
    store = FakeStore() if backend == "fake" else dist.HashStore()
    dist.init_process_group(backend, store=store, rank=0, world_size=count)
    try:
        yield
    finally:
        dist.destroy_process_group()


def left_by_other_tests():
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    return torch.cuda.memory_allocated()


def compare(label, plan, device, others=0, **size):
    gc.collect()
    with torch.device(device):
        model, optimizer, loss_fn, batches = wide(steps=1, **size)
    trainer = leanstep.LeanTrainer(model, optimizer, loss_fn, "8GiB", device=device, plan=plan, verify=False)
    for _ in range(3):
        trainer.step(batches[0])
    predicted = trainer._controller.record.prediction().peak_allocated_bytes
    measured = trainer.peak_bytes - others
    print(
        f"{label} {', '.join(plan)}: predicted {predicted / MIB:.1f} MiB, measured {measured / MIB:.1f} MiB"
    )
    return predicted / measured


def test_the_first_of_eight_on_the_cpu():
    with job("fake", 8):
        ratios = [
            compare("8 faked:", LAYOUTS[name], "cpu", depth=6) for name in ("sharded_optimizer", "fsdp")
        ]
    assert ratios == pytest.approx([1, 1], abs=0.05)


@pytest.mark.gpu
def test_the_first_of_eight_on_a_gpu():
    plans = [{"ddp": {}}, {"sharded_optimizer": {}} | OFFLOADED, {"fsdp": {}}, {"fsdp": {}} | LEAN]
    others = left_by_other_tests()
    with job("fake", 8):
        ratios = [compare("8 faked:", plan, "cuda", others, width=2048, rows=4096) for plan in plans]
    assert ratios == pytest.approx([1] * len(plans), abs=0.05)


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("name", ["ddp", "sharded_optimizer", "fsdp"])
def test_a_dropped_trainer_lets_go_of_the_weights(name, closed):
    def train():
        model, optimizer, loss_fn, batches = wide(steps=1, width=16, depth=2)
        weights = [weakref.ref(weight) for weight in model.parameters()]
        trainer = leanstep.LeanTrainer(model, optimizer, loss_fn, "1GiB", device="cpu", plan=LAYOUTS[name])
        trainer.step(batches[0])
        if closed:
            trainer.close()
        return weights

    with job("gloo", 1):
        weights = train()
        gc.collect()
        assert not any(weight() is not None for weight in weights)


def train_alone(plan, device, folder):
    for last in (2, 3):
        model, optimizer, loss_fn, batches = build("tagger")
        options = {"plan": plan, "device": device, "max_grad_norm": 0.05}
        with leanstep.LeanTrainer(model, optimizer, loss_fn, "1GiB", **options) as trainer:
            if leanstep.has_state(folder):
                trainer.load_state(folder)
            for batch in batches[trainer.steps : last]:
                trainer.step(batch)
            trainer.save_state(folder)
    assert_same([outcome(model.cpu(), optimizer, [])], {"weights": plain("tagger", clip=0.05)["weights"]})


def test_the_only_rank_on_the_cpu(tmp_path):
    with job("gloo", 1):
        train_alone(LAYOUTS["fsdp"], "cpu", tmp_path)


@pytest.mark.gpu
def test_one_nccl_rank(tmp_path):
    others = left_by_other_tests()
    with job("nccl", 1):
        names = ("ddp", "sharded_optimizer", "fsdp")
        ratios = [
            compare("1 NCCL rank:", LAYOUTS[name], "cuda", others, width=2048, rows=4096) for name in names
        ]
        for name in names[1:]:
            train_alone(LAYOUTS[name], "cuda", tmp_path / name)
            print(f"1 NCCL rank: {name} reached the plain loop's weights across a save")
    assert ratios == pytest.approx([1] * len(names), abs=0.05)
