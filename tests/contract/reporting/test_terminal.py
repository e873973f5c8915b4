import dataclasses
import io
import os
import subprocess
import sys

import pytest
from rich.cells import cell_len
from rich.console import Console

from leanstep.core.figures import Footprint, TimelinePoint
from leanstep.reporting.report import Report
from leanstep.reporting.terminal import render_text
from leanstep.reporting.timeline import resample
from tests.contract.reporting.samples import MARKUP, SNIPPET, sample_report


def flowing(report):
    return " ".join(render_text(report, width=80).split())


def test_the_verdict_is_first_and_the_snippet_last():
    text = render_text(sample_report(), width=80)
    assert text.splitlines()[0] == "Fits in 6.00 GiB on NVIDIA H100"
    assert text.endswith(SNIPPET)
    headings = [
        "Memory at the peak",
        "Strategies",
        "Effect on",
        "Largest tensors",
        "Findings",
        "Bench",
        "Assum",
    ]
    places = [text.index("\n" + heading) for heading in headings]
    assert places == sorted(places)


def test_when_nothing_fits_it_gives_the_floor_its_holders_and_the_shortfall():
    text = flowing(sample_report(fits=False))
    assert text.startswith("Does not fit in 4.00 GiB")
    assert "smallest reachable peak is 5.14 GiB (predicted): 1.37 GiB short" in text
    assert "Held by: saved activations 3.00 GiB" in text
    assert "16 x 1024 x 50257 float32, 3.00 GiB: log_softmax in blocks.0 at train.py:41" in text


def test_every_strategy_has_its_figures_or_its_reason():
    text = flowing(sample_report()).replace("->", "→")
    assert "activation_checkpointing 11.0 GiB → 5.14 GiB 90 ms → 210 ms" in text
    assert "Rejected gradient_accumulation blocks.0 mixes the rows" in text


def test_measured_figures_stand_beside_predictions():
    report = sample_report()
    report.measured = Footprint("measured", report.chosen.peak_allocated_bytes * 100 // 98, 0)
    assert "Measured in training: peak 5.25 GiB (prediction -2.0%)" in flowing(report)
    report.chosen.source = "measured"
    assert "(measured against predicted)" in flowing(report)


@pytest.mark.parametrize("encoding", ["utf-8", "ascii", "cp1252"])
@pytest.mark.parametrize("width", [80, 120])
def test_only_the_snippet_may_be_wider_than_the_terminal(width, encoding):
    text = render_text(sample_report("模型.très." * 30, fits=False), width=width, encoding=encoding)
    text.encode(encoding)
    assert max(map(cell_len, text.removesuffix(SNIPPET).splitlines())) <= width


def test_rich_neither_cuts_the_snippet_nor_reads_names_as_markup():
    console = Console(file=io.StringIO(), width=80)
    console.print(sample_report("[/x][red]a\x1b[2J"))
    text = console.file.getvalue()
    assert text.endswith(SNIPPET + "\n")
    assert "[/x][red]a\\x1b[2J" in text
    assert "\x1b" not in text


def test_printing_to_an_ascii_stream_needs_no_torch(tmp_path):
    (tmp_path / "r.json").write_text(sample_report("é" + MARKUP).to_json())
    code = "import sys, leanstep; print(leanstep.Report.load('r.json')); assert 'torch' not in sys.modules"
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"\\xe9</script>" in done.stdout


def test_a_bare_report_renders():
    empty = Footprint("measured", 0, 0)
    assert "nothing is changed" in flowing(Report(True, 1024, {}, empty, dataclasses.replace(empty)))


def test_the_timeline_keeps_a_spike_narrower_than_a_column():
    points = [TimelinePoint("forward", {"inputs": 900 if i == 333 else 1}) for i in range(1000)]
    assert [point.by_category["inputs"] for point in resample(points, 10)] == [1, 1, 1, 900, 1, 1, 1, 1, 1, 1]
