"""The table of cards, and the device that is present."""

import dataclasses
import difflib
import functools
import json
import math
import os
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leanstep.backends.host import total_host_bytes
from leanstep.core.errors import UsageError
from leanstep.core.hardware import Hardware
from leanstep.units import MIB, parse_size

if TYPE_CHECKING:
    import torch

CARDS_VARIABLE = "LEANSTEP_CARDS"
_ACHIEVED_ARITHMETIC, _ACHIEVED_BANDWIDTH = 0.7, 0.85  # shares of the makers' figures
_PCIE3, _PCIE4, _PCIE5 = 12, 24, 50

# Name, MiB that CUDA reports, compute capability, dense TFLOP/s in fp32, TF32 and half precision,
# memory GB/s, host link GB/s, MiB of context. Where a family has several sizes, its bare name is the first.
_TABLE = (
    ("H100 80GB", 81_079, (9, 0), 67, 495, 989, 3350, _PCIE5, 750),
    ("H100 PCIe", 81_000, (9, 0), 51, 378, 756, 2000, _PCIE5, 700),
    ("H100 NVL", 95_300, (9, 0), 60, 418, 835, 3900, _PCIE5, 750),
    ("H200", 143_100, (9, 0), 67, 495, 989, 4800, _PCIE5, 750),
    ("B200", 182_600, (10, 0), 75, 1100, 2250, 7700, _PCIE5, 900),
    ("A100 40GB", 40_300, (8, 0), 19.5, 156, 312, 1555, _PCIE4, 600),
    ("A100 80GB", 81_000, (8, 0), 19.5, 156, 312, 1935, _PCIE4, 600),
    ("A10", 22_500, (8, 6), 31, 62, 125, 600, _PCIE4, 400),
    ("A10G", 22_500, (8, 6), 31, 35, 70, 600, _PCIE4, 400),
    ("A30", 24_000, (8, 0), 10.3, 82, 165, 933, _PCIE4, 400),
    ("A40", 45_400, (8, 6), 37, 75, 150, 696, _PCIE4, 450),
    ("L4", 22_500, (8, 9), 30, 60, 121, 300, _PCIE4, 350),
    ("L40", 45_400, (8, 9), 90, 90, 181, 864, _PCIE4, 600),
    ("L40S", 45_400, (8, 9), 91, 183, 362, 864, _PCIE4, 600),
    ("T4", 14_900, (7, 5), 8.1, 0, 65, 320, _PCIE3, 300),
    ("V100 16GB", 16_100, (7, 0), 15.7, 0, 125, 900, _PCIE3, 450),
    ("V100 32GB", 32_400, (7, 0), 15.7, 0, 125, 900, _PCIE3, 450),
    ("P100", 16_200, (6, 0), 9.3, 0, 18.7, 732, _PCIE3, 400),
    ("RTX A4000", 16_000, (8, 6), 19, 38, 77, 448, _PCIE4, 350),
    ("RTX A5000", 24_100, (8, 6), 28, 55, 111, 768, _PCIE4, 400),
    ("RTX A6000", 48_500, (8, 6), 39, 77, 155, 768, _PCIE4, 450),
    ("RTX 6000 Ada", 48_500, (8, 9), 91, 182, 364, 960, _PCIE4, 600),
    ("RTX PRO 6000", 97_200, (12, 0), 120, 240, 480, 1792, _PCIE5, 750),
    ("GTX 1060", 6_050, (6, 1), 4.4, 0, 4.4, 192, _PCIE3, 250),
    ("GTX 1080 Ti", 11_150, (6, 1), 11.3, 0, 11.3, 484, _PCIE3, 300),
    ("GTX 1650", 3_700, (7, 5), 3, 0, 6, 128, _PCIE3, 200),
    ("GTX 1660", 5_750, (7, 5), 5, 0, 10, 192, _PCIE3, 250),
    ("RTX 2060", 5_750, (7, 5), 6.5, 0, 26, 336, _PCIE3, 250),
    ("RTX 2070", 7_780, (7, 5), 7.5, 0, 30, 448, _PCIE3, 250),
    ("RTX 2080", 7_780, (7, 5), 10, 0, 40, 448, _PCIE3, 300),
    ("RTX 2080 Ti", 10_820, (7, 5), 13.4, 0, 54, 616, _PCIE3, 300),
    ("RTX 3050", 7_840, (8, 6), 9, 9, 18, 224, _PCIE3, 250),
    ("RTX 3060", 11_900, (8, 6), 12.7, 12.7, 25, 360, _PCIE4, 250),
    ("RTX 3060 Ti", 7_840, (8, 6), 16, 16, 32, 448, _PCIE4, 300),
    ("RTX 3070", 7_840, (8, 6), 20, 20, 41, 448, _PCIE4, 300),
    ("RTX 3080", 9_870, (8, 6), 30, 30, 60, 760, _PCIE4, 400),
    ("RTX 3080 Ti", 11_900, (8, 6), 34, 34, 68, 912, _PCIE4, 400),
    ("RTX 3090", 24_100, (8, 6), 36, 36, 71, 936, _PCIE4, 450),
    ("RTX 4060", 7_800, (8, 9), 15, 15, 30, 272, _PCIE3, 250),
    ("RTX 4060 Ti 8GB", 7_800, (8, 9), 22, 22, 44, 288, _PCIE3, 300),
    ("RTX 4060 Ti 16GB", 15_950, (8, 9), 22, 22, 44, 288, _PCIE3, 300),
    ("RTX 4070", 11_870, (8, 9), 29, 29, 58, 504, _PCIE4, 300),
    ("RTX 4070 Ti", 11_870, (8, 9), 40, 40, 80, 504, _PCIE4, 350),
    ("RTX 4080", 15_950, (8, 9), 49, 49, 97, 717, _PCIE4, 400),
    ("RTX 4090", 24_080, (8, 9), 83, 83, 165, 1008, _PCIE4, 550),
    ("RTX 5070", 11_750, (12, 0), 31, 31, 62, 672, _PCIE5, 350),
    ("RTX 5080", 15_830, (12, 0), 56, 56, 113, 960, _PCIE5, 450),
    ("RTX 5090", 32_100, (12, 0), 105, 105, 210, 1792, _PCIE5, 700),
)
_CHECKED = {"H100 80GB"}
_FILLER = re.compile(r"nvidia|geforce|tesla|quadro|generation|hbm\w*|sxm\d?|[^a-z0-9]")
_SIZES = {"capacity": "capacity_bytes", "context": "context_bytes"}
_RATES = (
    "fp32_flops",
    "tf32_flops",
    "half_flops",
    "memory_bandwidth",
    "link_bandwidth",
    "seconds_per_operator",
)


def _from_row(row: tuple[Any, ...]) -> Hardware:
    name, capacity, capability, fp32, tf32, half, bandwidth, link, context = row
    tera = 1e12 * _ACHIEVED_ARITHMETIC
    return Hardware(
        "cuda",
        name,
        capacity * MIB,
        fp32_flops=fp32 * tera,
        tf32_flops=tf32 * tera,
        half_flops=half * tera,
        memory_bandwidth=bandwidth * 1e9 * _ACHIEVED_BANDWIDTH,
        link_bandwidth=link * 1e9,
        context_bytes=context * MIB,
        capability=capability,
        checked=name in _CHECKED,
    )


def _plain(name: str) -> str:
    return _FILLER.sub("", name.lower()).replace("gib", "gb")


def _spellings(name: str) -> list[str]:
    """ "RTX 4060 Ti 8GB" also goes by "4060 Ti 8GB", "RTX 4060 Ti" and "4060 Ti"."""
    names = [name, re.sub(r" \d+GB$", "", name)]
    return [_plain(spelling) for full in names for spelling in (full, re.sub(r"^[RG]TX ", "", full))]


def _match(name: str, cards: list[Hardware]) -> Hardware | None:
    wanted = _plain(name)
    for candidate in (wanted, wanted.replace("pcie", "")):
        exact = (card for card in cards if _plain(card.name) == candidate)
        loose = (card for card in cards if candidate in _spellings(card.name))
        if found := next(exact, None) or next(loose, None):
            return found
    sized = re.fullmatch(r"(.+?)(\d{1,3})gb", wanted)
    for card in cards if sized else ():
        size = wanted.removeprefix(next((s for s in _spellings(card.name) if wanted.startswith(s)), ""))
        if re.fullmatch(r"\d+gb", size) and 0.9 < card.capacity_bytes / (int(size[:-2]) * 2**30) <= 1:
            return card
    return None


def _user_card(name: str, entry: Any, cards: list[Hardware], path: str) -> Hardware:
    where = f"The card {name!r} in {path}"
    allowed = {"like", "capability", *_SIZES, *_RATES}
    if not isinstance(entry, dict) or not entry.keys() <= allowed:
        raise UsageError(f"{where} must be an object with keys among {', '.join(sorted(allowed))}.")
    base = _match(str(entry.get("like", name)), cards)
    if base is None:
        raise UsageError(
            f'{where} needs "like": the name of a known card, such as "RTX 3090", to start from.'
        )
    changes: dict[str, Any] = {
        field: parse_size(entry[key], what=f"{key} of {name!r} in {path}")
        for key, field in _SIZES.items()
        if key in entry
    }
    for key in entry.keys() & set(_RATES):
        rate = entry[key]
        if (
            type(rate) not in (int, float)
            or not math.isfinite(rate)
            or rate < 0
            or (not rate and key != "tf32_flops")
        ):
            raise UsageError(f"{where} has {key} = {rate!r}. Give a positive number.")
        changes[key] = float(rate)
    if "capability" in entry:
        version = re.fullmatch(r"\W*(\d+)\W+(\d+)\W*", str(entry["capability"]))
        if version is None:
            raise UsageError(f'{where} has capability {entry["capability"]!r}. Write it like "8.6".')
        changes["capability"] = (int(version[1]), int(version[2]))
    card = dataclasses.replace(base, name=name if "like" in entry else base.name, checked=False, **changes)
    if card.context_bytes >= card.capacity_bytes:
        raise UsageError(
            f"{where} has no room beside its context. Give a larger capacity or a smaller context."
        )
    return card


def all_cards() -> list[Hardware]:
    """The table, with the changes and additions in the JSON file that LEANSTEP_CARDS names."""
    cards = {_plain(row[0]): _from_row(row) for row in _TABLE}
    path = os.environ.get(CARDS_VARIABLE)
    if not path:
        return list(cards.values())
    example = '{"my card": {"like": "RTX 3090", "capacity": "20GiB"}}'
    try:
        entries = json.loads(Path(path).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Cannot read {path}, which {CARDS_VARIABLE} names: {error}. It holds JSON such as {example}."
        ) from None
    if not isinstance(entries, dict):
        raise UsageError(f"{path} must map names to cards, such as {example}.")
    for name, entry in entries.items():
        card = _user_card(name, entry, list(cards.values()), path)
        cards[_plain(card.name)] = card
    return list(cards.values())


def find_card(name: str) -> Hardware:
    cards = all_cards()
    if card := _match(name, cards):
        return card
    names = {_plain(card.name): card.name for card in cards}
    close = [names[key] for key in difflib.get_close_matches(_plain(name), names, n=3)]
    hint = f"Did you mean {' or '.join(close)}? " if close else ""
    raise UsageError(
        f"The card {name!r} is not known. {hint}`leanstep cards` lists the known ones, "
        f"and a JSON file named by {CARDS_VARIABLE} adds others."
    )


def detect(device: "torch.device") -> Hardware:
    """The device that is present. Its capacity is all of its memory, not what is free."""
    import torch

    if device.type == "cpu":
        fp32, half = _cpu_flops(torch.get_num_threads())
        bandwidth = min(8e9 * torch.get_num_threads(), 60e9)
        return Hardware("cpu", "CPU", total_host_bytes(), fp32, half, bandwidth, present=True)
    if device.type != "cuda":
        raise UsageError(f"leanstep works on CUDA and on the CPU, not on {device.type!r}. Use device='cpu'.")
    found, cards = torch.cuda.get_device_properties(device), all_cards()
    capability = (found.major, found.minor)

    def distance(card: Hardware) -> tuple[float, int]:
        generations = abs(card.capability[0] - found.major) + abs(card.capability[1] - found.minor) / 10
        return generations, abs(card.capacity_bytes - found.total_memory)

    known = _match(found.name, cards)
    return dataclasses.replace(
        known or min(cards, key=distance),
        name=found.name,
        capacity_bytes=found.total_memory,
        capability=capability,
        present=True,
        checked=known is not None and known.checked,
    )


@functools.cache
def _cpu_flops(threads: int) -> tuple[float, float]:
    """Times a few small products. bf16 may be several times faster than fp32, or a hundred times slower."""
    import torch

    def rate(dtype: torch.dtype, side: int) -> float:
        matrix = torch.ones(side, side, dtype=dtype, device="cpu")
        fastest = math.inf
        for _ in range(4):
            start = time.perf_counter()
            torch.mm(matrix, matrix)
            fastest = min(fastest, time.perf_counter() - start)
        return 2.0 ** round(math.log2(2 * side**3 / fastest))  # coarse, so that plans repeat

    with torch.autocast("cpu", enabled=False):
        return rate(torch.float32, 256), rate(torch.bfloat16, 192)
