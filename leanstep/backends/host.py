"""How much memory this process may still take on the host."""

import re
from collections.abc import Iterator
from pathlib import Path

_CGROUP_FILES = (  # the limit, the use, and the prefix of the statistics of the page cache
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _field(text: str, name: str) -> int | None:
    match = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else None


def _cgroup_limits(root: Path) -> Iterator[tuple[int, int]]:
    """The limit and the use of each control group that holds this process."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        for controller, limit_file, use_file, prefix in _CGROUP_FILES:
            if controller not in controllers.split(","):
                continue
            inner = Path(group.lstrip("/"))
            for level in (inner, *inner.parents):
                folder = root / "sys/fs/cgroup" / controller / level
                limit, used = _read(folder / limit_file).strip(), _read(folder / use_file).strip()
                if limit.isdigit() and used.isdigit():
                    # The kernel drops cached files to make room, even those that were read lately.
                    statistics = _read(folder / "memory.stat")
                    cached = (
                        _field(statistics, f"{prefix}{age}_file") or 0 for age in ("active", "inactive")
                    )
                    yield int(limit), int(used) - sum(cached)


def _physical_bytes(root: Path) -> tuple[int, int]:
    """The host's total and available memory."""
    information = _read(root / "proc/meminfo")
    total, available = _field(information, "MemTotal"), _field(information, "MemAvailable")
    if total is not None and available is not None:
        return total * 1024, available * 1024
    import psutil  # type: ignore[import-untyped]  # accelerate brings it

    memory = psutil.virtual_memory()
    return memory.total, memory.available


def usable_host_bytes() -> int:
    """What is free, less a share for the loader and the interpreter."""
    return int(available_host_bytes() * 0.9)


def total_host_bytes(root: Path = Path("/")) -> int:
    return min([_physical_bytes(root)[0], *(limit for limit, _ in _cgroup_limits(root))])


def available_host_bytes(root: Path = Path("/")) -> int:
    """What is free now, within a container's or a job's limit."""
    return max(0, min([_physical_bytes(root)[1], *(limit - used for limit, used in _cgroup_limits(root))]))
