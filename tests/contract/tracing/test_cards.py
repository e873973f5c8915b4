import json
import re

import pytest
import torch

import leanstep
from leanstep.backends.cards import CARDS_VARIABLE, all_cards, find_card
from leanstep.backends.host import available_host_bytes, total_host_bytes
from leanstep.backends.present import detect
from leanstep.core.errors import UsageError
from leanstep.units import GIB
from tests import models
from tests.plain import sgd


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("h100", "H100 80GB"),
        ("NVIDIA H100 80GB HBM3", "H100 80GB"),
        ("h100-pcie", "H100 PCIe"),
        ("a100", "A100 40GB"),
        ("NVIDIA A100-SXM4-80GB", "A100 80GB"),
        ("NVIDIA A100 80GB PCIe", "A100 80GB"),
        ("Tesla V100-SXM2-32GB", "V100 32GB"),
        ("a10", "A10"),
        ("Tesla T4", "T4"),
        ("4090", "RTX 4090"),
        ("rtx_3060 12GB", "RTX 3060"),
        ("3060ti", "RTX 3060 Ti"),
        ("NVIDIA GeForce RTX 4060 Ti", "RTX 4060 Ti 8GB"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada"),
        ("Tesla P100-PCIE-16GB", "P100"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "RTX PRO 6000"),
        ("a10g", "A10G"),
        ("1080", "GTX 1080"),
        ("NVIDIA GeForce GTX 1060 3GB", "GTX 1060 3GB"),
        ("gtx1660ti", "GTX 1660 Ti"),
        ("GeForce RTX 2070 with Max-Q Design", "RTX 2070 Laptop"),
        ("3060 8gb", "RTX 3060 8GB"),
        ("RTX 3080 12 GB", "RTX 3080 12GB"),
        ("3050 ti", "RTX 3050 Ti Laptop"),
        ("NVIDIA GeForce RTX 3050 6GB Laptop GPU", "RTX 3050 Laptop 6GB"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "RTX 4070 Ti Super"),
        ("4070S", "RTX 4070 Super"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "RTX 4090 Laptop"),
        ("5060 ti 16G", "RTX 5060 Ti 16GB"),
        ("rtx 5070 ti mobile", "RTX 5070 Ti Laptop"),
        ("RTX 5060 (Windows 11)", "RTX 5060"),
        ("4090 headless on WSL2", "RTX 4090"),
    ],
)
def test_a_card_is_found_however_it_is_spelled(spelling, name):
    assert find_card(spelling).name == name


@pytest.mark.parametrize(
    "name", ["", "h1000", "RTX 3060 48GB", "RTX 3090 Laptop GPU", "4090 16GB", "2080 ti 12gb"]
)
def test_an_unknown_card_is_refused(name):
    with pytest.raises(UsageError, match=CARDS_VARIABLE):
        find_card(name)


@pytest.mark.parametrize(
    ("name", "hints"),
    [("rxt 3060", ["RTX 3060"]), ("RTX 3040", []), ("5080 Super", []), ("3090 laptop", [])],
)
def test_a_misspelling_is_corrected_but_no_other_model_is_suggested(name, hints):
    with pytest.raises(UsageError) as refusal:
        find_card(name)
    assert re.findall(r"Did you mean (.*)\?", str(refusal.value)) == hints


def test_only_cards_of_the_named_size_are_suggested():
    with pytest.raises(UsageError) as refusal:
        find_card("RTX 4070 16GB")
    hints = re.findall(r"Did you mean (.*)\?", str(refusal.value))[0].split(" or ")
    assert all(15 * GIB < find_card(hint).capacity_bytes < 16 * GIB for hint in hints)


def test_the_table_names_each_card_once_and_claims_one_check():
    assert all(find_card(card.name) == card for card in all_cards())
    assert [card.name for card in all_cards() if card.checked] == ["H100 80GB"]


@pytest.fixture
def cards_file(tmp_path, monkeypatch):
    monkeypatch.setenv(CARDS_VARIABLE, str(tmp_path / "cards.json"))
    return tmp_path / "cards.json"


def test_a_file_changes_cards_and_adds_others(cards_file):
    mine = {"like": "t4", "capacity": "3GiB", "capability": "8.6", "half_flops": 1e12}
    cards_file.write_text(json.dumps({"h100": {"context": "1GiB"}, "My Card": mine}))
    changed, added = find_card("H100 80GB"), find_card("my-card")
    assert changed.context_bytes == GIB and not changed.checked
    assert (added.capacity_bytes, added.capability, added.half_flops) == (3 * GIB, (8, 6), 1e12)
    assert added.memory_bandwidth == find_card("T4").memory_bandwidth


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (None, "Cannot read"),
        ("{", "Cannot read"),
        ("[]", "must map names"),
        ('{"new": {"capacity": "8GiB"}}', '"like"'),
        ('{"t4": {"size": 1}}', "keys among"),
        ('{"t4": {"capacity": "lots"}}', "not a size"),
        ('{"t4": {"capacity": "100MiB"}}', "no room"),
        ('{"t4": {"half_flops": 0}}', "positive"),
        ('{"t4": {"system": "dos"}}', "windows"),
        ('{"t4": {"capability": "new"}}', "8.6"),
    ],
)
def test_a_bad_file_is_explained(cards_file, text, complaint):
    if text is not None:
        cards_file.write_text(text)
    with pytest.raises(UsageError, match=complaint):
        all_cards()


def test_detecting_the_cpu_leaves_random_state_alone():
    before = torch.get_rng_state()
    hardware = detect(torch.device("cpu"))
    assert (
        hardware.present and hardware.fp32_flops > 0 and hardware.capacity_bytes >= available_host_bytes() > 0
    )
    assert torch.equal(torch.get_rng_state(), before)
    with pytest.raises(UsageError, match="xla"):
        detect(torch.device("xla"))


@pytest.mark.parametrize(
    ("group", "folder", "files"),
    [
        ("0::/job/task", "job", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/unseen",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_host_memory_honours_the_control_group(tmp_path, group, folder, files):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/meminfo").write_text("MemTotal:  67108864 kB\nMemAvailable:  33554432 kB\n")
    assert (total_host_bytes(tmp_path), available_host_bytes(tmp_path)) == (64 * GIB, 32 * GIB)
    (tmp_path / "proc/self/cgroup").write_text(f"{group}\n")
    (limits := tmp_path / "sys/fs/cgroup" / folder).mkdir(parents=True)
    (limits / files[0]).write_text(f"{8 * GIB}\n")
    (limits / files[1]).write_text(f"{3 * GIB}\n")
    (limits / "memory.stat").write_text(f"anon 5\n{files[2]} {GIB}\n")
    assert (total_host_bytes(tmp_path), available_host_bytes(tmp_path)) == (8 * GIB, 6 * GIB)
    with (limits / "memory.stat").open("a") as statistics:
        statistics.write(f"{files[2].replace('inactive', 'active')} {GIB}\n")
    assert available_host_bytes(tmp_path) == 7 * GIB


def test_an_autocast_that_was_made_earlier_counts_on_a_card():
    early = torch.autocast("cpu", torch.bfloat16)
    early.device = "cuda"  # as it would be where there is a card

    def peak(scope):
        def loss_fn(model, batch):
            with scope():
                return models.classify(model, batch)

        model = models.tower(64)
        report = leanstep.plan(model, sgd(model), loss_fn, models.labelled(8192, 64)(0), gpu="a100")
        return report.baseline.peak_allocated_bytes

    assert peak(lambda: early) == peak(lambda: torch.autocast("cuda", torch.bfloat16))
