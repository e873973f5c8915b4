"""Stores what a release writes, for every later version to read.

At the release's commit, run `python -m tests.compat.write tests/compat/COMMIT`. The tests find the new
folder by themselves. What a folder holds already is never written again: it is what users have on disk.
"""

import contextlib
import gzip
import json
import os
import re
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import leanstep
from tests.compat import programs, surface
from tests.compat.programs import batches, clipped_trainer, stack, tiny, trainer_for

# Every strategy with every setting, and with its defaults. Those that go together share a plan, for speed.
PLANS = {
    "plain": {},
    "defaults": {
        "set_to_none": {},
        "lean_update": {},
        "sliced_loss": {},
        "activation_checkpointing": {},
        "sparse_products": {},
    },
    "zero_filled": {"set_to_none": {"enabled": False}, "gradient_accumulation": {"pieces": 3}},
    "sliced": {
        "set_to_none": {"enabled": True},
        "lean_update": {"fused": True, "slice_bytes": 512},
        "sliced_loss": {"tile": 1024},
        "gradient_accumulation": {"micro_batch_size": 24},
    },
    "blocks": {
        "lean_update": {"fused": False},
        "activation_checkpointing": {"blocks": ["1", "2[0:2]"], "keep_products": True},
        "update_in_backward": {},
    },
    "segments": {"activation_checkpointing": {"segment_ratio": 2, "share": 0.5}},
    "default_precision": {"mixed_precision": {}},
    "bf16": {"mixed_precision": {"dtype": "bf16"}},
    "fp16": {"mixed_precision": {"dtype": "fp16"}},
    "compiled": {"compile": {}},
    "expandable": {"expandable_segments": {}},
    "offload_defaults": {"optimizer_offload": {}, "activation_offload": {}},
    "offload_part": {"optimizer_offload": {"share": 0.5}, "activation_offload": {"blocks": ["1", "2"]}},
    "streaming_defaults": {"weight_streaming": {}},
    "streaming_part": {"weight_streaming": {"blocks": ["1", "3"], "prefetch": False}},
    "replicas": {"ddp": {}, "sharded_optimizer": {}},
    "fsdp_defaults": {"fsdp": {}},
    "fsdp_units": {"fsdp": {"units": ["1", "2", "3"]}},
}
# For a model of 384 MiB. The last item is what the planner must choose for the report to be worth storing.
CARD_REPORTS = {
    "offloading": ({"budget": "1000MiB"}, "optimizer_offload"),
    "streaming": ({"budget": "440MiB"}, "weight_streaming"),
    "replicas": ({"budget": "8GiB", "gpus": 2}, "ddp"),
    "fsdp": ({"budget": "900MiB", "gpus": 8}, "fsdp"),
}


def write_program(path):
    callbacks = [programs.Count(), leanstep.EMA(0.9)]
    trainer = clipped_trainer(budget="900KiB")
    trainer.fit(batches(), steps=3, save_to=path, callbacks=callbacks, progress=False)
    Path("report.json").write_text(trainer.report().to_json())
    whole = clipped_trainer()
    whole.fit(batches(), steps=8, progress=False)
    torch.save(programs.weights(whole.model), "after_8_steps.pt")


def write_fp16(path):
    trainer = trainer_for(tiny(), programs.steep_loss, mixed_precision="fp16")
    updated = [trainer.step(batch).updated for batch in batches(64) * (programs.FP16_STEPS // 4)]
    assert not updated[0] and updated[-1], "the scale must have left its first value, and settled"
    trainer.save_state(path)


def write_sharded(path):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (f"file://{folder}/store", path), nprocs=2)
    assert any(path.glob("leanstep-shards-*")), "the model is too small to be sharded"


def _rank(rank, store, path):
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    with trainer_for(tiny(), plan={path.name.removeprefix("state_"): {}}, max_grad_norm=0.1) as trainer:
        trainer.fit(batches(64), steps=programs.SHARDED_STEPS, save_to=path, progress=False)
    dist.destroy_process_group()


def write_plans(path):
    model = tiny()
    report = leanstep.plan(model, torch.optim.AdamW(model.parameters()), programs.loss_fn, batches(64)[0])
    for row in report.strategies:
        used = [plan[row.name] for plan in PLANS.values() if row.name in plan]
        assert used and _setting_names(row.name) == set().union(*used), f"PLANS lacks part of {row.name}"
    _write_json(path, {name: leanstep.Plan(plan).to_dict() for name, plan in PLANS.items()})


def _setting_names(strategy):
    """The refusal of an unknown setting lists the known ones."""
    try:
        surface.settings_of({strategy: {"?": 0}})
    except leanstep.UsageError as error:
        return set(re.findall(r"\w+", str(error).partition("Settings:")[2])) - {"none"}
    raise AssertionError(f"{strategy} took an unknown setting")


def write_reports(path):
    texts, model = {}, stack(2048, 8192)
    parts = model, torch.optim.AdamW(model.parameters()), programs.loss_fn, batches(64)[0]
    for name, (options, wanted) in CARD_REPORTS.items():
        report = leanstep.plan(*parts, gpu="h100", mixed_precision="no", **options)
        assert report.fits and wanted in report.plan["strategies"], (name, report.fits, report.plan)
        texts[name] = report.to_json()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("workload.py").write_text(programs.WORKLOAD_FILE)
        _, texts["bench"] = programs.command(
            "bench", "workload.py", "--device=cpu", "--budget=1MiB", "--json"
        )
        _, texts["too_large"] = programs.command("plan", "workload.py", "--gpu=t4", "--budget=1KiB", "--json")
    path.mkdir()
    for name, text in texts.items():
        (path / f"{name}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def write_surface(path):
    found = {"strategies": surface.strategies(programs.stored_plans(Path()))}
    for name, part in surface.PARTS.items():
        with tempfile.TemporaryDirectory() as folder:
            found[name] = part(Path(folder))
    _write_json(path, found)


def _write_json(path, data):
    path.write_text(_lines(data) + "\n")


def _lines(data, indent=""):
    """JSON in which whatever is short stays on one line."""
    if len(text := json.dumps(data, separators=(",", ":"))) <= 200 or not isinstance(data, dict):
        return text
    items = [f"{indent} {json.dumps(key)}:{_lines(value, indent + ' ')}" for key, value in data.items()]
    return "{\n" + ",\n".join(items) + f"\n{indent}}}"


WRITERS = {
    "state": write_program,
    "state_fp16": write_fp16,
    "state_fsdp": write_sharded,
    "state_sharded_optimizer": write_sharded,
    "plans.json": write_plans,
    "reports": write_reports,
    "surface.json": write_surface,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    Path(sys.argv[1]).mkdir(exist_ok=True)
    os.chdir(sys.argv[1])  # a sharded state records the path that it was given, so that is kept relative
    for name, writer in WRITERS.items():
        if not Path(name).exists():
            writer(Path(name))
            print(f"wrote {name}")
