"""A directory that always holds one whole state, whenever the process dies.

Each save fills a new folder. Only when that is on the disk does the manifest, replaced in one step,
point to it. The previous folder goes last. A folder holds its manifest-to-be until then, so one without is
known to have been a whole state.
"""

import json
import logging
import os
import re
import secrets
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from leanstep.core.errors import StateError
from leanstep.units import MIB

logger = logging.getLogger("leanstep")
STATE_FORMAT = 1
MANIFEST = "leanstep-state.json"
WEIGHTS, OPTIMIZER, TRAINING = FILES = ("model.safetensors", "optimizer.pt", "training.pt")
_FOLDER = re.compile(r"leanstep-state-[0-9a-f]{12}")


def has_state(directory: str | os.PathLike[str]) -> bool:
    """Whether there is a saved state to resume from.

    Args:
        directory: What `save_state` or `fit(save_to=...)` was given. It need not exist.
    """
    return (Path(directory) / MANIFEST).is_file() or bool(_finished_folders(Path(directory)))


def _finished_folders(directory: Path) -> list[Path]:
    folders = (path for path in directory.glob("leanstep-state-*") if _FOLDER.fullmatch(path.name))
    return [path for path in folders if (path / WEIGHTS).exists() and not (path / MANIFEST).exists()]


def _set_aside_orphans(directory: Path) -> None:
    """Move a state whose manifest is lost or damaged to where no save will clear it away."""
    if not (folders := _finished_folders(directory)):
        return
    with suppress(StateError):
        _read_manifest(directory)
        return
    rescued = directory / f"leanstep-rescued-{secrets.token_hex(6)}"
    rescued.mkdir()
    for path in (*folders, *directory.glob("leanstep-shards-*"), *directory.glob(MANIFEST)):
        if path in folders or path.name == MANIFEST or path.stat().st_mtime <= folders[0].stat().st_mtime:
            path.rename(rescued / path.name)
    logger.warning(
        "leanstep: %s held a state with no readable manifest. It is now in %s.", directory, rescued
    )


class _SummingFile:
    """Keeps the size and checksum of what is written, and the OSError that torch.save would obscure."""

    def __init__(self, file: IO[bytes]) -> None:
        self.flush, self._file = file.flush, file
        self.size = self.checksum = 0
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            count = self._file.write(data)
        except OSError as error:
            self.error = error
            raise
        self.size, self.checksum = self.size + count, zlib.crc32(data, self.checksum)
        return count


def _write_file(path: Path, writer: Callable[[Any], object]) -> dict[str, int]:
    with path.open("wb") as file:
        summing = _SummingFile(file)
        try:
            writer(summing)
        finally:
            if summing.error is not None:
                raise summing.error from None
        file.flush()
        os.fsync(file.fileno())
    return {"bytes": summing.size, "crc32": summing.checksum}


def _sync_directory(path: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _locked(directory: Path) -> Iterator[None]:
    """Keeps one process from clearing away a folder that another is writing or opening."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                descriptor = os.open(directory, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _remove_folder(folder: Path) -> None:
    """Remove what a save writes. A folder that the user has put something in stays, with that in it."""
    with suppress(OSError):
        for name in (*FILES, MANIFEST):
            (folder / name).unlink(missing_ok=True)
        folder.rmdir()


def _remove_unused(directory: Path, attempt: Path) -> None:
    try:
        current = _read_manifest(directory)["folder"]
    except StateError:
        _remove_folder(attempt)  # with no readable manifest, any other folder may be worth rescuing
        return
    for folder in directory.iterdir():
        if _FOLDER.fullmatch(folder.name) and folder.name != current and not folder.is_symlink():
            _remove_folder(folder)


def write_state(
    directory: Path, writers: Mapping[str, Callable[[Any], object]], check: Callable[[Path], None]
) -> None:
    """Write a new state and make it the current one, unless `check` raises on the finished folder."""
    folder = directory / f"leanstep-state-{secrets.token_hex(6)}"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with _locked(directory):
            _set_aside_orphans(directory)
            _remove_unused(directory, folder)  # what a killed save left may be what fills the disk
            try:
                folder.mkdir()
                (folder / MANIFEST).touch()
                files = {name: _write_file(folder / name, writer) for name, writer in writers.items()}
                check(folder)
                manifest = json.dumps(
                    {"format": STATE_FORMAT, "folder": folder.name, "files": files}, indent=2
                )
                _write_file(folder / MANIFEST, lambda file: file.write(manifest.encode()))
                _sync_directory(folder)
                _sync_directory(directory)
                os.replace(folder / MANIFEST, directory / MANIFEST)
                _sync_directory(directory)
            finally:
                _remove_unused(directory, folder)
    except OSError as error:
        raise StateError(
            f"Cannot save to {directory}: {error.strerror or error}. Any state saved there before is "
            "intact, and training can go on. Make room, or save to another directory."
        ) from None


def _damaged(directory: Path, problem: str) -> StateError:
    return StateError(
        f"The state in {directory} is damaged: {problem}. Nothing was loaded. "
        "If it is a copy, copy the whole directory again."
    )


def _read_manifest(directory: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((directory / MANIFEST).read_bytes())
        if manifest["format"] != STATE_FORMAT:
            raise StateError(
                f"The state in {directory} has format {manifest['format']!r}, and this leanstep reads "
                f"format {STATE_FORMAT}. Upgrade leanstep."
            )
        sums = {name: (manifest["files"][name]["bytes"], manifest["files"][name]["crc32"]) for name in FILES}
        if not _FOLDER.fullmatch(manifest["folder"]):
            raise ValueError
    except (FileNotFoundError, NotADirectoryError):
        for folder in _finished_folders(directory):
            raise StateError(
                f"The state in {directory} has lost its {MANIFEST}. Nothing was loaded. If it is a copy, "
                f"copy the whole directory again. Otherwise the weights are in {folder / WEIGHTS}."
            ) from None
        raise StateError(
            f"There is no saved state in {directory}: it has no {MANIFEST}. Give the directory that "
            "save_state was given, or ask leanstep.has_state(directory) first."
        ) from None
    except OSError as error:
        raise StateError(f"Cannot read the state in {directory}: {error}.") from None
    except (ValueError, KeyError, TypeError):
        raise _damaged(directory, f"{MANIFEST} is cut short or edited") from None
    return {"folder": manifest["folder"], "sums": sums}


@contextmanager
def read_state(directory: Path) -> Iterator[dict[str, IO[bytes]]]:
    """The current state's files, open, and each checked against its size and checksum."""
    with ExitStack() as stack:
        stack.enter_context(_locked(directory))
        manifest = _read_manifest(directory)
        files: dict[str, IO[bytes]] = {}
        for name, (size, checksum) in manifest["sums"].items():
            try:
                file = files[name] = stack.enter_context((directory / manifest["folder"] / name).open("rb"))
                found = 0
                while data := file.read(MIB):
                    found = zlib.crc32(data, found)
            except OSError as error:
                raise _damaged(directory, f"cannot read {name} ({error.strerror})") from None
            if file.tell() != size:
                raise _damaged(directory, f"{name} has {file.tell()} bytes, and was saved with {size}")
            if found != checksum:
                raise _damaged(directory, f"{name} does not match its checksum")
            file.seek(0)
        yield files
