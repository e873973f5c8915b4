"""Plans on disk, so that a second run need not search. What is found here is a hint, and is checked."""

import hashlib
import json
import math
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import torch
from platformdirs import user_cache_path

from leanstep import __version__
from leanstep.analysis.analysis import Analysis
from leanstep.core import trees
from leanstep.core.errors import UsageError
from leanstep.core.faults import logger
from leanstep.core.plans import Plan
from leanstep.planner.budget import Limits

SWITCH = "LEANSTEP_CACHE"
_MOST_FILES = 1000
_MOST_ON_HOST = 4  # times a pass's peak. More host memory than that changes no plan


def key_of(analysis: Analysis, limits: Limits, *others: Any) -> str:
    """A digest of what decides a plan. The profile stands for the user's code."""
    workload, profile, hardware = analysis.workload, analysis.profile, analysis.hardware
    tensors = (*workload.parameters(), *trees.tensors_in(workload.batch))
    host = min(limits.host or math.inf, _MOST_ON_HOST * profile.peak_bytes)
    facts = (
        (__version__, torch.__version__),
        (hardware.name, hardware.operating_system, hardware.lacks, hardware.pinnable_bytes),
        # Measured rates differ between runs on one machine. Real steps tell if the plan suits them.
        hardware.present or (hardware.link_bandwidth, hardware.seconds_per_operator),
        (_level(limits.room, 1.005), _level(host, 2)),  # what is free differs between runs
        (replace(analysis.options, explains=False), replace(analysis.traits, difference=0.0)),
        (workload.max_grad_norm is None, workload.on_gradients is None, workload.split_batch is None),
        [(tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in tensors if not tensor.is_nested],
        (sorted(profile.operators), len(profile.saves), sorted(profile.sizes.values())),
        (sorted(reason.text for reason in profile.unsafe.values()), sorted(analysis.barred_blocks)),
        others,
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _level(size: float, step: float) -> int:
    return round(math.log(max(size, 1), step))


def _folder() -> Path | None:
    is_off = os.environ.get(SWITCH, "").strip().lower() in ("0", "no", "false", "off")
    return None if is_off else user_cache_path("leanstep") / "plans"


def recall(key: str) -> Plan | None:
    if (folder := _folder()) is not None:
        with suppress(UsageError, RecursionError):  # absent, damaged, or of another format
            return Plan.load(folder / f"{key}.json")
    return None


def remember(key: str, plan: Plan) -> None:
    if (folder := _folder()) is None:
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile("w", dir=folder, delete=False) as file:
            json.dump(plan.to_dict(), file)
        os.replace(file.name, folder / f"{key}.json")  # so that another process never reads half of it
        for path in sorted(folder.iterdir(), key=os.path.getmtime)[:-_MOST_FILES]:
            path.unlink()
    except OSError as error:
        logger.debug("The plan was not cached: %s", error)
