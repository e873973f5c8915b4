"""Plans and reports that a release wrote open, and mean what they meant."""

import json

import pytest
import torch

from leanstep import Plan, Report
from tests.compat import programs
from tests.compat.programs import RELEASES, batches, lost, plain_weights, stack, trainer_for, weights
from tests.compat.surface import one_rank, settings_of

NEED_CUDA = {"optimizer_offload", "activation_offload", "weight_streaming", "expandable_segments"}
NEED_RANKS = {"ddp", "sharded_optimizer", "fsdp"}


def plans(wanted=lambda names: True):
    return [
        pytest.param(plan, id=f"{release.name}-{name}")
        for release in RELEASES
        for name, plan in programs.stored_plans(release).items()
        if wanted(plan["strategies"].keys())
    ]


def trained_and_plain(plan, device="cpu"):
    loader, strategies = batches(64), plan["strategies"]
    precision = (
        strategies["mixed_precision"].get("dtype", "bf16") if "mixed_precision" in strategies else None
    )
    with trainer_for(stack(), device=device, plan=plan, compile="compile" in strategies) as trainer:
        for batch in loader:
            trainer.step(batch)
    return weights(trainer.model), plain_weights(stack(), loader, 4, precision=precision, device=device)


@pytest.mark.parametrize("plan", plans())
def test_a_plan_loads_with_all_its_settings(plan, tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    assert Plan.load(tmp_path / "plan.json") == Plan.load(plan) == Plan.load(plan["strategies"])
    assert lost(plan["strategies"], Plan.load(plan).to_dict()["strategies"]) == []
    settings = settings_of(plan)
    assert lost(plan["strategies"], settings) == []
    assert settings_of(settings) == settings


@pytest.mark.parametrize("plan", plans(lambda names: not names & (NEED_CUDA | NEED_RANKS)))
def test_a_plan_reaches_the_plain_loops_weights(plan):
    with torch.compiler.set_stance("force_eager"):  # compiling would take longer than all the other tests
        torch.testing.assert_close(*trained_and_plain(plan), atol=1e-4, rtol=0)


@pytest.mark.parametrize("plan", plans(lambda names: names & NEED_RANKS and not names & NEED_CUDA))
def test_a_plan_for_ranks_reaches_them_in_a_job_of_one(plan):
    with one_rank():
        torch.testing.assert_close(*trained_and_plain(plan), atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("plan", plans(lambda names: names & NEED_CUDA and not names & NEED_RANKS))
def test_an_offloading_plan_reaches_them_on_cuda(plan):
    torch.testing.assert_close(*trained_and_plain(plan, "cuda"), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(text, id=f"{release.name}-{name}")
        for release in RELEASES
        for name, text in [
            ("trainer", (release / "report.json").read_text()),
            *programs.stored_reports(release).items(),
        ]
    ],
)
def test_a_report_opens_whole_and_is_shown(text, tmp_path):
    stored, path, page = json.loads(text), tmp_path / "report.json", tmp_path / "report.html"
    path.write_text(text)
    assert lost(stored, json.loads(Report.load(path).to_json())) == []
    assert Plan.load(path) == Plan.load(stored["plan"])
    code, shown = programs.command("show", path, "--html", page)
    assert code == (0 if stored["fits"] else 1)
    assert stored["device"] in shown and "<html" in page.read_text(encoding="utf-8")
