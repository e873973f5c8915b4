import html
import json
import os
import re
import shutil
import subprocess

import pytest

from leanstep.core.figures import Footprint
from leanstep.reporting import charts
from leanstep.reporting.report import Report
from tests.contract.reporting.samples import MARKUP, SNIPPET, sample_report

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync", "--window-size=1000,800",
]  # fmt: skip

PROBE = """
const all = (selector) => [...document.querySelectorAll(selector)];
const height = (svg) => {
    const boxes = [...svg.querySelectorAll("polygon")].map((polygon) => polygon.getBBox());
    return Math.max(...boxes.map((box) => box.y + box.height)) - Math.min(...boxes.map((box) => box.y));
};
addEventListener("load", () => document.body.dataset.facts = JSON.stringify({
    title: document.title,
    foreign: all(".leanstep :is(img, script, a, [src], [href], [onerror])").length,
    modules: all(".tree code").map((name) => name.textContent),
    heights: all(".timelines svg").map(height),
    plans: all(".plans circle").map((dot) => dot.getAttribute("class")),
    savings: all(".strategies .track").map((track) => [...track.children].map((bar) => bar.offsetWidth)),
    overflows: document.documentElement.scrollWidth > innerWidth,
    snippet: document.querySelector("pre").textContent,
    outside: getComputedStyle(document.querySelector("#outside")).fontSize,
}));
"""


def in_chromium(page, tmp_path):
    """The document once it has loaded."""
    if CHROMIUM is None:
        pytest.skip("chromium is not on PATH")
    (tmp_path / "page.html").write_text(page)
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [CHROMIUM, *FLAGS, *as_root, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    done = subprocess.run([*command, (tmp_path / "page.html").as_uri()], capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def test_in_a_browser_markup_stays_text_and_the_pictures_are_to_scale(tmp_path):
    name = MARKUP.replace(".", "_") + "é模"
    report = Report.from_dict(json.loads(sample_report(name).to_json()))
    notebook = f"<!DOCTYPE html><title>notebook</title><h1 id=outside>h</h1>{report._repr_html_()}"
    document = in_chromium(f"{notebook}<script>{PROBE}</script>", tmp_path)
    facts = json.loads(html.unescape(re.search(r'data-facts="([^"]*)"', document)[1]))
    assert (facts["title"], facts["foreign"], facts["overflows"], facts["outside"]) == (
        "notebook",
        0,
        False,
        "32px",
    )
    assert name in facts["modules"]
    assert facts["snippet"] == SNIPPET
    ratio = report.chosen.peak_allocated_bytes / report.baseline.peak_allocated_bytes
    assert facts["heights"][1] / facts["heights"][0] == pytest.approx(ratio, rel=0.01)
    assert facts["plans"] == ["plan-over", "plan-over", "plan-chosen"]
    before, after = facts["savings"][-1]
    assert after / before == pytest.approx(5.14 / 11, abs=0.02)


def test_the_whole_page_loads_with_nothing_to_run_or_fetch(tmp_path):
    report = sample_report(MARKUP, fits=False)
    report.device = MARKUP
    document = in_chromium(report.to_html(), tmp_path)
    assert "<h1>Does not fit in 4.00 GiB on &lt;/script&gt;&lt;img" in document
    assert not re.search(r"<(img|script|link|iframe)|url\(|@import|https?:", document)


def test_the_module_tree_adds_up():
    by_module = {"": 1, "net.a": 2, "net.b.0.fc": 8, "net": 4}
    net, outside = charts.module_tree([Footprint("predicted", 15, 15, by_module=by_module)]).children.values()
    assert (net.sizes, outside.sizes) == ([14], [1])
    assert [(node.name, node.sizes) for node in net.children.values()] == [("b.0.fc", [8]), ("a", [2])]


def test_a_bare_report_renders():
    empty = Footprint("measured", 0, 0)
    assert "nothing is changed" in Report(True, 1024, {}, empty, empty).to_html()
