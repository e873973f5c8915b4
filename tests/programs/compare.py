"""Make the program for a seed, train it with a plain loop and with leanstep, and compare after each step."""

import os
import random
from contextlib import nullcontext
from dataclasses import dataclass

import numpy
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import leanstep
from tests.programs import hooks, losses, state
from tests.programs.program import Program

STEPS, TOLERANCE = 5, 1e-7
TWISTS = [*state.TWISTS, *losses.TWISTS, *hooks.TWISTS]
SPLIT = {"gradient_accumulation": {"micro_batch_size": 4}}
BLOCKS = {"activation_checkpointing": {"blocks": ["blocks.0", "blocks.1"]}}
SLICES = {"lean_update": {"slice_bytes": 128}}
PLANS = [
    *[SPLIT] * 6,
    *[BLOCKS] * 4,
    SPLIT | BLOCKS,
    {"gradient_accumulation": {"pieces": 3}},  # through split_batch
    {"activation_checkpointing": {"segment_ratio": 2}},
    {"activation_checkpointing": {"segment_ratio": 2, "nested": True}},
    {"tiling": {"tile": 1024, "keep_draws": True}},
    {"tiling": {"tile": 1024, "keep_draws": True, "across_blocks": True}},
    {"lean_update": {"fused": True}},
    SLICES,
    SLICES | {"update_in_backward": {}},
    SLICES | {"update_in_backward": {}} | BLOCKS,
    SLICES | {"update_in_backward": {}} | SPLIT,
    "room to spare",
    "tight",
]
TIGHT_ROWS, TIGHT_BYTES = 128, 110_000  # the plain step takes about 160,000
_CLOCK = "PROGRAM_STEP"


class When:
    """Says whether a twist is on. The step's number is in the environment, where nothing can watch it."""

    def __init__(self, choices):
        self.start = choices.choice([0, 1, 2, 2, 3, 3])
        self.period = choices.choice([1, 1, 1, 2])

    def at(self, step):
        return step >= self.start and (step - self.start) % self.period == 0

    def __call__(self):
        return self.at(int(os.environ[_CLOCK]))


class FailOnce(TorchDispatchMode):
    """Runs out of memory in the backward pass."""

    armed = True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if self.armed and op is torch.ops.aten.tanh_backward.default:
            self.armed = False
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return op(*args, **(kwargs or {}))


def chunked(batch, pieces):
    return list(zip(*(tensor.chunk(pieces) for tensor in batch), strict=True))


def interleaved(batch, pieces):
    """No trace can follow rows through this."""
    return [tuple(t[first::pieces] for t in batch) for first in range(min(pieces, len(batch[0])))]


@dataclass(frozen=True)
class Recipe:
    seed: int
    twists: tuple
    plan: object
    clip: float | None
    verify: bool
    fails_at: int | None
    device: str = "cpu"

    @classmethod
    def of(cls, seed):
        choices = random.Random(seed)
        twists = tuple(dict.fromkeys(choices.choices(TWISTS, k=choices.choice([1, 1, 2, 2, 3]))))
        exact = losses.dropout not in twists  # micro-batches would draw in another order
        plan = choices.choice(
            [p for p in PLANS if exact or not ("gradient_accumulation" in p or p == "tight")]
        )
        retries = exact and "update_in_backward" not in plan and choices.random() < 0.06
        clip = 0.5 if "update_in_backward" not in plan and choices.random() < 0.15 else None
        return cls(
            seed, twists, plan, clip, choices.random() < 0.7, choices.choice([2, 4]) if retries else None
        )

    def __str__(self):
        plan = self.plan if isinstance(self.plan, str) else " + ".join(self.plan)
        failure = "" if self.fails_at is None else f", out of memory at step {self.fails_at}"
        return f"{self.seed}: {', '.join(twist.__name__ for twist in self.twists)} under {plan}{failure}"

    def build(self):
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(self.seed)
        choices = random.Random(-self.seed - 1)
        program = Program(choices, TIGHT_ROWS if self.plan == "tight" else choices.choice([11, 12, 16]))
        for twist in self.twists:
            twist(program, When(choices))
        program.model.to(self.device)
        program.on_batch.append(lambda step, *batch: tuple(tensor.to(self.device) for tensor in batch))
        program.optimizer = choices.choice(hooks.OPTIMIZERS)(list(program.model.parameters()))
        return program

    def trainer(self, program):
        options = {
            "max_grad_norm": self.clip,
            "verify": self.verify,
            "mixed_precision": "no",
            "device": self.device,
        }
        if not isinstance(self.plan, str):
            options["plan"] = self.plan
            if "pieces" in self.plan.get("gradient_accumulation", {}):
                options["split_batch"] = interleaved if self.seed % 2 else chunked
        budget = TIGHT_BYTES if self.plan == "tight" else "1GiB"
        return leanstep.LeanTrainer(program.model, program.optimizer, program.loss, budget, **options)


@dataclass(frozen=True)
class Outcome:
    verdict: str  # same, refused, wrong, crashed, or invalid if the plain loop cannot run it
    detail: str = ""

    @property
    def is_fault(self):
        return self.verdict in ("wrong", "crashed")


def _observe(program, loss):
    parts = {"loss": loss, **program.model.state_dict()}
    parts |= {f"observer {number}": read() for number, read in enumerate(program.observers)}
    return {
        name: torch.as_tensor(value, dtype=torch.float64).detach().clone() for name, value in parts.items()
    }


def _difference(found, expected):
    for name in found.keys() | expected.keys():
        if name not in found or name not in expected or found[name].shape != expected[name].shape:
            return f"{name} is missing or has another shape"
        if not torch.allclose(found[name], expected[name], TOLERANCE, TOLERANCE):
            return f"{name} is off by {float((found[name] - expected[name]).abs().max()):.2g}"
    return ""


def _train(recipe, make_step):
    """Yields what can be observed after each step."""
    program = recipe.build()
    batches, step = [program.batch(number) for number in range(STEPS)], make_step(program)
    with program.undo:
        program.undo.callback(os.environ.pop, _CLOCK)
        for number, batch in enumerate(batches):
            os.environ[_CLOCK] = str(number)
            for action in program.before:
                action(number)
            yield _observe(program, step(number, batch))


def check(recipe):
    def plain(program):
        def step(number, batch):
            program.optimizer.zero_grad()
            loss = program.loss(program.model, batch)
            loss.backward()
            if recipe.clip:
                nn.utils.clip_grad_norm_(program.model.parameters(), recipe.clip)
            program.optimizer.step()
            return loss

        return step

    def lean(program):
        trainer = recipe.trainer(program)

        def step(number, batch):
            with FailOnce() if number == recipe.fails_at else nullcontext():
                return trainer.step(batch).loss

        return step

    try:
        expected = list(_train(recipe, plain))
    except (RuntimeError, AttributeError, ZeroDivisionError) as error:
        return Outcome("invalid", repr(error))
    if not all(value.abs().lt(1e4).all() for step in expected for value in step.values()):
        return Outcome("invalid", "the plain loop diverges")
    done, run = 0, _train(recipe, lean)
    try:
        for found in run:
            if difference := _difference(found, expected[done]):
                return Outcome("wrong", f"after step {done}, {difference}")
            done += 1
    except Exception as error:
        refuses = isinstance(error, leanstep.DoesNotFitError | leanstep.UsageError)
        # With room to spare, only a plan that was asked for may be turned down, and only at the start.
        may = recipe.plan == "tight" or (recipe.plan != "room to spare" and not done)
        # Or a large tensor was first written to in the very step that failed, and there was no copy.
        may |= "it cannot be retried. No update was made" in str(error)
        return Outcome("refused" if refuses and may else "crashed", f"at step {done}, {error!r}"[:300])
    finally:
        run.close()
    return Outcome("same")
