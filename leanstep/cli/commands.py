"""One function for each command. Each returns False only for "does not fit", or a failed check."""

import dataclasses
import json
import shlex
import sys
from argparse import Namespace
from importlib import resources
from pathlib import Path

from rich.console import Console
from rich.table import Table

from leanstep.cli.arguments import make_request
from leanstep.cli.check_result import CheckResult
from leanstep.cli.isolation import ChildDiedError, ChildFailedError, preload, run_isolated
from leanstep.cli.log import logger
from leanstep.cli.outcome import Planned
from leanstep.core.errors import UsageError
from leanstep.core.figures import BenchRow
from leanstep.reporting.report import Report
from leanstep.targets.request import Request
from leanstep.units import format_size


def plan(options: Namespace) -> bool:
    report = _plan(_checked_request(options), for_bench=False).report
    present(report, options.html, options.json)
    return report.fits


def bench(options: Namespace) -> bool:
    request = _checked_request(options)
    if request.gpus > 1:
        raise UsageError("bench measures one device. Leave out --gpus, or use `leanstep plan`.")
    preload(["torch", "torch._dynamo", "leanstep.cli.jobs"])
    planned = _plan(request, for_bench=True)
    report = planned.report
    preload(planned.libraries)
    if request.target.kind == "script":
        say(f"{request.target.name} runs again for each row.")
    rows: list[BenchRow] = []
    for number, row in enumerate(report.bench, start=1):
        say(f"Measuring {row.name} ({number} of {len(report.bench)})")
        rows.append(_measure(request, planned, row))
    report = dataclasses.replace(report, bench=rows, snippet="")
    present(report, options.html, options.json)
    last = rows[-1]  # the chosen plan; or the script's own loop, where nothing can be chosen
    if last.measured is None:
        return False
    return planned.hardware.is_gpu or last.measured.peak_allocated_bytes <= report.budget_bytes


def check(options: Namespace) -> bool:
    result: CheckResult = run_isolated("leanstep.cli.check:run_check", options.device)
    print(result.to_json() if options.json else result)
    return result.passed


def show(options: Namespace) -> bool:
    report = Report.load(options.report)
    check_destination(options.html, options.report)
    present(report, options.html, as_json=False)
    return report.fits


def cards(options: Namespace) -> bool:
    from leanstep.backends.cards import all_cards

    if options.json:
        print(json.dumps([dataclasses.asdict(card) for card in all_cards()], indent=2))
        return True
    table = Table("card", box=None, pad_edge=False)
    for heading in ("memory", "context", "arch", "16-bit TFLOP/s", "GB/s", "checked"):
        table.add_column(heading, justify="right")
    for card in all_cards():
        table.add_row(
            card.name,
            format_size(card.capacity_bytes),
            format_size(card.context_bytes),
            "sm_{}{}".format(*card.capability),
            f"{card.half_flops / 1e12:.0f}",
            f"{card.memory_bandwidth / 1e9:.0f}",
            "yes" if card.checked else "no",
        )
    console = Console(markup=False, highlight=False)
    console.print(table)
    console.print("\nRates are what large operators reach, not the maker's peak.")
    console.print("Checked: predictions were compared with the real card.")
    return True


def init(options: Namespace) -> bool:
    path: Path = options.file if options.file.suffix == ".py" else Path(f"{options.file}.py")
    template = resources.files("leanstep.cli").joinpath("workload.py.j2").read_text(encoding="utf-8")
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(template)
    except FileExistsError:
        raise UsageError(f"{path} exists, and was left as it is. Give another name.") from None
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Give another path.") from None
    print(f"Wrote {path}. Put your model, batch and loss in it, then run:")
    print(f"  leanstep plan {shlex.quote(str(path))} --gpu h100")
    return True


def _checked_request(options: Namespace) -> Request:
    request = make_request(options)
    check_destination(options.html, request.target.path)
    return request


def check_destination(page: Path | None, source: Path) -> None:
    """Refuse a page that cannot be written, before any work is done."""
    if page is None:
        return
    if page.is_dir() or not page.parent.is_dir():
        problem = "it is a folder" if page.is_dir() else f"there is no folder {page.parent}"
        raise UsageError(f"Cannot write {page}: {problem}. Give --html another path.")
    if page.suffix == ".py" or page.resolve() == source.resolve():
        raise UsageError(f"--html would overwrite {page}. Give it a name such as report.html.")


def _plan(request: Request, *, for_bench: bool) -> Planned:
    if request.target.kind == "script":
        say(
            f"Running {request.target.name} up to its second update. Its own side effects happen "
            "(downloads, logs, new files), but torch.save and safetensors write nothing. "
            "The losses that it prints are placeholders."
        )
    planned = run_isolated("leanstep.cli.jobs:plan_target", request, for_bench, None)
    if isinstance(planned, str):
        say(f"It cannot run without data, so it is loaded again for real. The cause: {planned}")
        planned = run_isolated("leanstep.cli.jobs:plan_target", request, for_bench, planned)
    assert isinstance(planned, Planned)
    return planned


def _measure(request: Request, planned: Planned, row: BenchRow) -> BenchRow:
    try:
        measured: BenchRow = run_isolated("leanstep.cli.jobs:bench_row", request, planned, row, quiet=True)
    except ChildDiedError as error:
        outcome = "out_of_memory" if error.killed else "failed"
        return dataclasses.replace(row, outcome=outcome, detail=str(error))  # type: ignore[arg-type]
    except ChildFailedError as error:
        logger.debug("The row %s failed:\n%s", row.name, error.stack)
        return dataclasses.replace(row, outcome="failed", detail=str(error))
    return measured


def present(report: Report, page: Path | None, as_json: bool) -> None:
    if as_json:
        print(report.to_json())
    else:
        if hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(errors="replace")  # an ASCII terminal, and a path with accents
        Console().print(report)
    if page is not None:
        try:
            page.write_text(report.to_html(), encoding="utf-8")
        except OSError as error:
            raise UsageError(f"Cannot write {page}: {error.strerror}. Give --html another path.") from None


def say(message: str) -> None:
    print(f"leanstep: {message}", file=sys.stderr, flush=True)
