"""A made-up report with every section filled in."""

from leanstep.core.figures import (
    BatchScaling,
    BenchRow,
    Candidate,
    Finding,
    Footprint,
    StrategyRow,
    TensorInfo,
    TimelinePoint,
    Verification,
)
from leanstep.reporting.report import Report
from leanstep.units import GIB, MIB

MARKUP = '</script><img src=x onerror="document.title=1">[bold red]{{7*7}}&amp;'
SNIPPET = (
    'trainer = LeanTrainer(model, optimizer, loss_fn, budget="6GiB", mixed_precision="bf16")\n'
    "for batch in loader:\n    loss = trainer.step(batch).loss  # batch[0]"
)


def footprint(activations, seconds, module="blocks.0", source="predicted"):
    fixed = {"parameters": 475 * MIB, "optimizer_state": 950 * MIB, "inputs": 1 * MIB}
    rising = [TimelinePoint("forward", fixed | {"activations": activations * i // 40}) for i in range(40)]
    peak = fixed | {"activations": activations, "temporaries": activations // 4}
    falling = [
        TimelinePoint(
            "backward", fixed | {"activations": activations * (60 - i) // 60, "gradients": i * 8 * MIB}
        )
        for i in range(60)
    ]
    update = [TimelinePoint("optimizer", fixed | {"gradients": 475 * MIB, "temporaries": 475 * MIB})] * 12
    total = sum(peak.values())
    return Footprint(
        source,
        total,
        total + 200 * MIB,
        peak_phase="backward",
        by_category=peak,
        by_module={module: total // 2, "blocks.1.mlp": total // 4, "": total - total // 2 - total // 4},
        by_phase={"forward": total - activations // 4, "backward": total, "optimizer": 2376 * MIB},
        timeline=[*rising, TimelinePoint("backward", peak), *falling, *update],
        step_seconds=seconds,
    )


def sample_report(name="blocks.0", fits=True):
    before, after = footprint(12 * GIB, 0.15, name), footprint(3 * GIB, 0.21, name)
    high, low = before.peak_allocated_bytes, after.peak_allocated_bytes
    logits = TensorInfo(
        3 * GIB, [16, 1024, 50257], "float32", "activations", "log_softmax", name, "train.py:41"
    )
    return Report(
        fits,
        (6 if fits else 4) * GIB,
        {"schema": 1, "strategies": {}},
        before,
        after,
        device="NVIDIA H100",
        device_kind="cuda",
        shortfall_bytes=0 if fits else 1400 * MIB,
        strategies=[
            StrategyRow("set_to_none", "chosen", "torch's default.", high + 475 * MIB, high, in_total=False),
            StrategyRow(
                "mixed_precision", "chosen", "bf16 autocast.", high, 11 * GIB, 0.15, 0.09, "lower_precision"
            ),
            StrategyRow(
                "gradient_accumulation",
                "rejected",
                f"{name} mixes the rows of a batch, so micro-batches would give other gradients.",
            ),
            StrategyRow(
                "activation_checkpointing", "chosen", "Recomputes 9 of 12 blocks.", 11 * GIB, low, 0.09, 0.21
            ),
            StrategyRow("optimizer_offload", "not_needed", "The plan fits without it."),
        ],
        largest_tensors=[logits, logits],
        chosen_largest_tensors=[logits],
        findings=[
            Finding("large_tensor", f"One tensor in {name} is large", "It takes 3.00 GiB.", "Slice it.")
        ],
        assumptions=[f"The workspace of {name} was guessed."],
        verification=Verification("verified", "Gradients and buffers match on 4 rows.", 3e-7, 4e-3),
        batch=BatchScaling(16, 1426 * MIB, 960 * MIB, 4, None),
        candidates=[
            Candidate("plain loop", high, 0.15, False),
            Candidate(name, 11 * GIB, 0.09, False),
            Candidate("both", low, 0.21, fits),
        ],
        bench=[
            BenchRow("baseline", {}, "out_of_memory", predicted=before),
            BenchRow(
                "activation_checkpointing",
                {},
                "ran",
                "",
                after,
                footprint(3 * GIB + 50 * MIB, 0.2, source="measured"),
            ),
        ],
        snippet=SNIPPET,
    )
