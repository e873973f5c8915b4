"""Tell the user's code from libraries, and describe a failure by the user's own line."""

import ast
import functools
import linecache
import os
import sys
import tokenize
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from leanstep.core.errors import LeanstepError, UsageError
from leanstep.core.frames import Author, author_of

_LONGEST_MESSAGE = 700
_NO_GPU = ("not compiled with CUDA", "no NVIDIA driver", "No CUDA GPUs", "not linked with support for cuda")


@functools.cache
def _is_source_file(filename: str) -> bool:
    return os.path.isfile(filename) and not filename.endswith((".pyx", ".pxd", ".pyc"))


def is_users(frame: FrameType) -> bool:
    """Whether the frame runs the user's own code, from a file that can be quoted."""
    return author_of(frame) is Author.USER and _is_source_file(frame.f_code.co_filename)


def run_job(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a command's job. `frames_from` looks no further out than this."""
    return function(*arguments)


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """The stack, innermost first, up to where leanstep was entered."""
    while frame is not None and frame.f_code is not run_job.__code__:
        yield frame
        frame = frame.f_back


def short_path(filename: str | Path) -> str:
    path = Path(filename).absolute()
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def quote_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The first of these frames that is the user's, as two indented lines; empty if none is."""
    return next((_quote(frame.f_code.co_filename, number) for frame, number in frames if is_users(frame)), "")


def failed_line(error: BaseException) -> str:
    """The user's innermost line in a traceback, quoted."""
    return quote_line(reversed(list(traceback.walk_tb(error.__traceback__))))


def _quote(filename: str, number: int) -> str:
    return f"\n  {short_path(filename)}:{number}\n    {linecache.getline(filename, number).strip()}"


def cause_of(error: BaseException) -> str:
    """The error in words, then the user's own line where there is one."""
    text = str(error).strip()
    if not isinstance(error, LeanstepError):
        text = text[:_LONGEST_MESSAGE] + " ..." * (len(text) > _LONGEST_MESSAGE)
        text = type(error).__name__ + (f": {text}" if text else "")
    return text + failed_line(error)


def explain(error: BaseException) -> str:
    """The cause of an error, and the way out."""
    if isinstance(error, LeanstepError):
        return cause_of(error)
    text = str(error).strip()
    if isinstance(error, ModuleNotFoundError):
        way_out = f"Install the package that provides {error.name!r} in the environment that runs leanstep."
    elif any(sign in text for sign in _NO_GPU):
        way_out = (
            "It asks for CUDA, and there is none here. Pass --gpu NAME to plan for a card that is absent."
        )
    elif isinstance(error, EOFError) and "reading a line" in text:
        way_out = "Nobody is at the keyboard here: give the answer as an argument."
    elif isinstance(error, KeyError) and text.strip("'") in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        way_out = (
            "It expects a launcher. Set RANK=0 LOCAL_RANK=0 WORLD_SIZE=1, and use --gpus N for more cards."
        )
    elif isinstance(error, FileNotFoundError):
        way_out = f"Relative paths start from {Path.cwd()}: run leanstep where you would run python."
    elif failed_line(error):
        way_out = "Fix that and run again; --traceback shows the whole stack."
    else:
        way_out = "--traceback shows where it happened."
    return f"{cause_of(error)}\n{way_out}"


def read_source(path: str | Path) -> str:
    """Read a file as Python does: with any line ending, a byte-order mark or a coding line."""
    try:
        with tokenize.open(path) as file:
            source = file.read()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (SyntaxError, UnicodeError):
        source = "\0"
    if "\0" in source:
        raise UsageError(f"{path} is not UTF-8 text, so Python cannot run it. Save it as UTF-8.")
    return source


def as_main(path: Path, name: str, arguments: Sequence[str]) -> Callable[[], None]:
    """Set the process up as `python` does for a script, and return what runs it."""
    path, source = path.absolute(), read_source(path)
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__, main.__loader__ = str(path), SourceFileLoader("__main__", str(path))
    sys.argv = [name, *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    return lambda: exec(compile(source, str(path), "exec", dont_inherit=True), vars(main))


def parse_file(path: str | Path) -> ast.Module:
    try:
        return ast.parse(read_source(path), str(path))
    except SyntaxError as error:
        where = _quote(str(path), error.lineno or 1)
        raise UsageError(f"SyntaxError: {error.msg}{where}\nFix that and run again.") from None
