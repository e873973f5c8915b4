import dataclasses
import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import leanstep
from leanstep.api import plan_baseline_only
from leanstep.backends.cards import find_card
from leanstep.core.figures import Footprint
from leanstep.core.trace import Allocation, Trace
from leanstep.reporting.findings import find
from leanstep.reporting.report import Report
from leanstep.runtime.workload import Workload
from leanstep.tracing.simulation import simulate, without_data
from leanstep.units import GIB

WORKLOADS = Path(__file__).parents[3] / "benchmarks" / "workloads"


def texts(report):
    return {
        finding.kind: f"{finding.title}. {finding.evidence} {finding.remedy}" for finding in report.findings
    }


def findings(model, batch, optimizer=torch.optim.SGD, budget="40GiB"):
    def loss_fn(model, batch):
        return model(batch).mean()

    options = {"gpu": "h100", "budget": budget, "mixed_precision": "no"}
    return texts(leanstep.plan(model, optimizer(model.parameters()), loss_fn, batch, **options))


def planned(workload, budget):
    command = [sys.executable, "-m", "leanstep", "plan", WORKLOADS / workload, "--gpu", "h100", "--json"]
    done = subprocess.run([*command, "--budget", budget], capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr
    return done.returncode, texts(Report.from_dict(json.loads(done.stdout)))


def test_a_dense_backward_is_named_with_its_line_and_no_batch_size_helps():
    code, found = planned("graph_dense_backward.py", "4GiB")
    lines = (WORKLOADS / "graph_dense_backward.py").read_text().splitlines()
    line = next(number for number, text in enumerate(lines, start=1) if "every_pair =" in text)
    assert code == 1
    assert "40943 x 40943" in found["large_tensor"]
    assert f"graph_dense_backward.py:{line}." in found["large_tensor"]
    assert "batch size will not help" in found["batch_will_not_help"]


def test_a_huge_vocabulary_is_named_and_the_growth_after_step_one_explained():
    pytest.importorskip("transformers")
    file, card = runpy.run_path(str(WORKLOADS / "bert_huge_vocab.py")), find_card("h100")
    with without_data(card):
        model, batch = file["build_model"](), file["build_batch"](1)
    workload = Workload(model, file["build_optimizer"](model), file["loss_fn"], batch)
    with simulate(workload, card, attribute=True) as simulation:
        for _ in range(2):
            workload.optimizer.zero_grad()
            workload.loss_fn(model, simulation.batch).backward()
            workload.optimizer.step()
        trace = simulation.trace()
    report = plan_baseline_only(trace, card, budget="7GiB", reason="Only the findings matter here.")
    report.findings = find(report, trace, workload)
    found = texts(report)
    assert "embedding table is 97% of the weights" in found["large_weight"]
    assert "word_embeddings.weight is 3478030 x 108" in found["large_weight"]
    assert "triples after step 1" in found["optimizer_state"]
    assert "gradients are held too it is fourfold" in found["optimizer_state"]


def test_the_multiple_follows_the_optimizer_and_what_is_frozen():
    def stack():
        return nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(4)))

    batch = torch.randn(2, 2048)
    assert "optimizer_state" not in findings(stack(), batch)
    found = findings(stack(), batch, torch.optim.RMSprop)
    assert "doubles" in found["optimizer_state"] and "threefold: 192 MiB" in found["optimizer_state"]
    assert "64.0 MiB of temporaries" in found["update_temporary"]
    assert "large_weight" not in found
    partly_frozen = stack()
    partly_frozen[0].requires_grad_(False)
    assert "grows 2.5 times" in findings(partly_frozen, batch, torch.optim.Adam)["optimizer_state"]


class Attention(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.project = kind, nn.Linear(32, 32)

    def forward(self, x):
        q = self.project(x)
        if self.kind == "by hand":
            return (q @ q.mT).softmax(-1) @ q
        k = q[:, :2] if self.kind == "grouped" else q
        return F.scaled_dot_product_attention(q, k, k, enable_gqa=self.kind == "grouped")


@pytest.mark.parametrize(
    ("kind", "release", "title"),
    [
        ("by hand", torch.__version__, "written out"),
        ("fused", torch.__version__, None),
        ("grouped", "2.13.0", "fell to"),
        ("grouped", "2.14.0", None),  # from which on the efficient kernel takes them
    ],
)
def test_square_attention_is_told_from_a_fused_kernel(kind, release, title, monkeypatch):
    monkeypatch.setattr("leanstep.tracing.cuda.attention.torch_release", lambda: release)
    found = findings(Attention(kind), torch.randn(2, 4, 2048, 32))
    assert "large_tensor" not in found
    if title is None:
        assert "square_attention" not in found
    else:
        assert title in found["square_attention"] and "S = 2048" in found["square_attention"]


def test_an_ordinary_network_is_not_told_that_batch_size_will_not_help():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(16)))
    assert list(findings(model, torch.randn(64, 1024, 128), budget="300MiB")) == ["saved_activations"]


def test_fragmentation_is_blamed_only_when_it_is_the_obstacle():
    trace = Trace([Allocation(GIB // 8, "parameters", shape=(number,)) for number in range(24)])
    peak = Footprint("predicted", 3 * GIB, 5 * GIB)
    report = Report(
        True, 4 * GIB, {"strategies": {"expandable_segments": {}}}, peak, peak, device_kind="cuda"
    )

    def kinds(**changes):
        return [finding.kind for finding in find(dataclasses.replace(report, **changes), trace, None)]

    assert kinds() == ["fragmentation"]
    assert kinds(budget_bytes=6 * GIB) == []
    assert kinds(budget_bytes=2 * GIB) == ["batch_will_not_help"]


def test_a_smaller_batch_that_would_fit_is_named_and_does_fit():
    def planned_at(rows):
        model = nn.Sequential(nn.Linear(8, 256), nn.BatchNorm1d(256), nn.Linear(256, 1))
        optimizer, batch = torch.optim.SGD(model.parameters()), torch.randn(rows, 8)
        options = {"budget": "2MiB", "device": "cpu", "mixed_precision": "no"}
        return leanstep.plan(model, optimizer, lambda model, x: model(x).square().mean(), batch, **options)

    report = planned_at(2048)
    rows, found = report.batch.largest_with_strategies, texts(report)
    assert not report.fits and "batch_will_not_help" not in found
    assert f"A batch of {rows} would fit" in found["smaller_batch"]
    assert planned_at(rows).fits
