"""The table of cards, and the names that people and drivers give them."""

import csv
import dataclasses
import difflib
import json
import math
import os
import re
from importlib import resources
from pathlib import Path
from typing import Any

from leanstep.core.errors import UsageError
from leanstep.core.hardware import Hardware
from leanstep.units import GIB, MIB, parse_size

CARDS_VARIABLE = "LEANSTEP_CARDS"
_ACHIEVED_ARITHMETIC, _ACHIEVED_BANDWIDTH = 0.7, 0.85  # shares of the published figures
_CHECKED = {"H100 80GB"}
_DESKTOP_BYTES = 512 * MIB  # a screen or two and a browser
_SIZES_SOLD = (2, 3, 4, 6, 8, 10, 11, 12, 16, 20, 24, 32, 40, 48, 64, 80, 94, 96, 141, 180)  # "GB" on the box
_FILLER = re.compile(
    r"nvidia|geforce|tesla|quadro|[gr]tx|generation|blackwell|server|workstation|edition|desktop"
    r"|\bgpu\b|with|design|hbm\w*|sxm\d?|[^a-z0-9]"
)
_LAPTOP = re.compile(r"laptop|mobile|notebook|max.?q")
_SETTING = re.compile(r"[\s,(]+(?:on |under )?(windows|wsl|linux|headless)(?: ?\d+)?\)?\s*$", re.IGNORECASE)
_SECONDS_PER_OPERATOR = 2.6e-5  # of the host, in steps that only waited for it
_SYSTEMS = ("linux", "windows", "wsl")
_SIZES = {"capacity": "capacity_bytes", "context": "context_bytes", "desktop": "desktop_bytes"}
_RATES = (
    "fp32_flops",
    "tf32_flops",
    "half_flops",
    "memory_bandwidth",
    "link_bandwidth",
    "seconds_per_operator",
)


def is_geforce(name: str) -> bool:
    return bool(re.match(r"[GR]TX \d\d[3-9]0\b", name))


def _from_row(row: dict[str, str]) -> Hardware:
    """Capacities are what CUDA reports, and rates are dense. A family's bare name means its first row."""
    name, (major, minor) = row["name"], row["capability"].split(".")
    tera = 1e12 * _ACHIEVED_ARITHMETIC
    return Hardware(
        "cuda",
        name,
        int(row["capacity_mib"]) * MIB,
        fp32_flops=float(row["fp32_tflops"]) * tera,
        tf32_flops=float(row["tf32_tflops"]) * tera,
        half_flops=float(row["half_tflops"]) * tera,
        memory_bandwidth=float(row["memory_gbps"]) * 1e9 * _ACHIEVED_BANDWIDTH,
        link_bandwidth=float(row["link_gbps"]) * 1e9,
        seconds_per_operator=_SECONDS_PER_OPERATOR,
        context_bytes=int(row["context_mib"]) * MIB,
        capability=(int(major), int(minor)),
        checked=name in _CHECKED,
        multiprocessors=int(row["multiprocessors"]),
        desktop_bytes=_DESKTOP_BYTES if is_geforce(name) else 0,
    )


def _plain(name: str) -> str:
    """A name without what varies between spellings. "4070S" is "4070 Super", and "Laptop" comes first."""
    rest, laptop = _LAPTOP.subn(" ", name.lower())
    return "laptop" * bool(laptop) + _FILLER.sub("", rest).replace("gib", "gb").replace("super", "s")


def _model(card: Hardware) -> str:
    return _plain(re.sub(r" \d+GB$", "", card.name))


def _size_sold(card: Hardware) -> int:
    size = math.ceil(card.capacity_bytes / GIB)
    return next((sold for sold in _SIZES_SOLD if sold >= size), size)


def cards_named(name: str, cards: list[Hardware]) -> list[Hardware]:
    """The cards that a name may mean, the likeliest first. One that names a size means only that size."""
    wanted = _plain(name)
    # Some chips exist only in laptops, and a Max-Q design is as large as the card that it is made from.
    other = wanted.removeprefix("laptop") if re.search("max.?q", name.lower()) else f"laptop{wanted}"
    for key in (wanted, wanted.replace("pcie", ""), other):
        exact = [card for card in cards if _plain(card.name) == key]
        sized = [card for card in cards if re.fullmatch(f"{_model(card)}({_size_sold(card)}gb?)?", key)]
        if exact or sized:
            return exact + sized
        if any(re.fullmatch(rf"{_model(card)}\d+gb?", key) for card in cards) and "pcie" not in key:
            break
    return []


def _user_card(name: str, entry: Any, cards: list[Hardware], path: str) -> Hardware:
    where = f"The card {name!r} in {path}"
    allowed = {"like", "capability", "system", *_SIZES, *_RATES}
    if not isinstance(entry, dict) or not entry.keys() <= allowed:
        raise UsageError(f"{where} must be an object with keys among {', '.join(sorted(allowed))}.")
    base = next(iter(cards_named(str(entry.get("like", name)), cards)), None)
    if base is None:
        raise UsageError(
            f'{where} needs "like": the name of a known card, such as "RTX 3090", to start from.'
        )
    changes: dict[str, Any] = {
        field: 0
        if key == "desktop" and entry[key] in (0, "0")
        else parse_size(entry[key], what=f"{key} of {name!r} in {path}")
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
    if "system" in entry:
        if entry["system"] not in _SYSTEMS:
            raise UsageError(f"{where} has system {entry['system']!r}. Choose from {', '.join(_SYSTEMS)}.")
        changes["system"] = entry["system"]
    card = dataclasses.replace(base, name=name if "like" in entry else base.name, checked=False, **changes)
    if card.context_bytes + card.desktop_bytes >= card.capacity_bytes:
        raise UsageError(
            f"{where} has no room beside its context. Give a larger capacity or a smaller context."
        )
    return card


def all_cards() -> list[Hardware]:
    """The table, with the changes and additions in the JSON file that LEANSTEP_CARDS names."""
    table = resources.files(__package__).joinpath("cards.csv").read_text(encoding="utf-8")
    cards = {_plain(row["name"]): _from_row(row) for row in csv.DictReader(table.splitlines())}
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
    """The card of that name, which may end in "on Windows", "on WSL", "on Linux" or "headless"."""
    cards = all_cards()
    model, changes = name, dict[str, Any]()
    while not (found := cards_named(model, cards)) and (setting := _SETTING.search(model)):
        model, word = model[: setting.start()], setting[1].lower()
        changes |= {"desktop_bytes": 0} if word == "headless" else {"system": word}
    if found:
        card = dataclasses.replace(found[0], **changes)
        return dataclasses.replace(card, checked=card.checked and card.operating_system == "linux")
    close = _close_cards(model, cards)
    hint = f"Did you mean {' or '.join(close)}? " if close else ""
    raise UsageError(
        f"The card {name!r} is not known. {hint}`leanstep cards` lists the known ones, "
        f"and a JSON file named by {CARDS_VARIABLE} adds others."
    )


def _close_cards(name: str, cards: list[Hardware]) -> list[str]:
    """Cards of the size that is named, or else of the very model, misspelt. A neighbour's size may differ."""
    if size := re.search(r"(?<!\d)(\d{1,3}) ?gi?b", name.lower()):
        alike = [card for card in cards if _size_sold(card) == int(size[1])]
    else:
        marks = re.compile(r"\d+|ti|laptop|(?:(?<=\d)|(?<=ti))s")
        alike = [card for card in cards if marks.findall(_model(card)) == marks.findall(_plain(name))][:1]
    names = {_plain(card.name): card.name for card in alike}
    return [names[key] for key in difflib.get_close_matches(_plain(name), names, n=3, cutoff=0.5)]
