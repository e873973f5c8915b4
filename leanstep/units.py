"""Sizes and times, as people type and read them."""

import math
import numbers
import re
from typing import cast

from leanstep.core.errors import UsageError

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40

_SIZE = re.compile(r"(?P<number>(?:\d[\d_.,]*|\.\d+)(?:e\d+)?)\s*(?P<unit>[a-z%]*)")
_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1}
for _power, _letter in enumerate("kmgt", start=1):
    # A bare letter is binary, as in nvidia-smi, docker and Slurm.
    _UNITS |= {_letter + ending: 1024**_power for ending in ("", "i", "ib")}
    _UNITS[_letter + "b"] = 1000**_power
_SMALLEST_BARE_NUMBER = 1024


def parse_size(size: object, *, whole: int | None = None, what: str = "budget") -> int:
    """Bytes from a number or from text. A percentage is a share of `whole`."""
    example = "such as '6GiB', '500 MB'" + (", '80%'" if whole else "") + " or a number of bytes"
    unreadable = UsageError(f"The {what} {size!r} is not a size. Give a positive size, {example}.")
    if isinstance(size, numbers.Real) and not isinstance(size, bool):
        number, unit = float(size) if abs(cast(float, size)) < 2**1000 else math.inf, ""
    elif isinstance(size, str) and (match := _SIZE.fullmatch(size.strip().lower())):
        number, unit = _read_number(match["number"], size, what), match["unit"]
    else:
        raise unreadable
    if not math.isfinite(number) or number <= 0:
        raise unreadable
    if unit == "%" and whole:
        if number > 100:
            raise UsageError(f"The {what} {size!r} is more than all the memory. Give at most 100%.")
        return int(whole * number / 100)
    if unit not in _UNITS or not math.isfinite(number * _UNITS[unit]):
        raise unreadable
    if isinstance(size, str) and not unit and number < _SMALLEST_BARE_NUMBER:
        raise UsageError(f"The {what} {size!r} has no unit. Did you mean '{size.strip()}GiB'?")
    if number * _UNITS[unit] < 1:
        raise UsageError(f"The {what} {size!r} is less than one byte. Give a size, {example}.")
    return int(number * _UNITS[unit])


def _read_number(text: str, size: str, what: str) -> float:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise UsageError(
            f"The {what} {size!r} is ambiguous: the comma may mark thousands or decimals. "
            f"Write {text.replace(',', '')} or {text.replace(',', '.')}."
        )
    thousands = re.fullmatch(r"\d{1,3}(,\d{3})+(\.\d+)?", text) and not text.startswith("0")
    try:
        return float(text.replace(",", "" if thousands else "."))
    except ValueError:
        return math.nan


def format_size(size: float) -> str:
    """Three significant digits, in binary units."""
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        value = size / unit
        if abs(value) >= 1:
            return f"{value:.{2 if abs(value) < 10 else 1 if abs(value) < 100 else 0}f} {name}"
    return f"{size:.0f} B"


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s" if seconds < 100 else f"{seconds:.0f} s"
    return f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f} ms"
