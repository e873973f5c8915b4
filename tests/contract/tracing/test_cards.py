import json

import pytest
import torch

from leanstep.backends.cards import CARDS_VARIABLE, all_cards, detect, find_card
from leanstep.backends.host import available_host_bytes, total_host_bytes
from leanstep.core.errors import UsageError
from leanstep.units import GIB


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
    ],
)
def test_a_card_is_found_however_it_is_spelled(spelling, name):
    assert find_card(spelling).name == name


@pytest.mark.parametrize("name", ["", "h1000", "RTX 3060 48GB", "RTX 4090 Laptop GPU"])
def test_an_unknown_card_is_refused(name):
    with pytest.raises(UsageError, match=CARDS_VARIABLE):
        find_card(name)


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
    with pytest.raises(UsageError, match="mps"):
        detect(torch.device("mps"))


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
