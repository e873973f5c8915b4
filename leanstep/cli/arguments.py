"""The command's options, and their checks. Nothing here imports torch."""

import argparse
import contextlib
import math
import re
from pathlib import Path
from typing import Any

from leanstep import __version__
from leanstep.core.errors import UsageError
from leanstep.targets.identify import identify
from leanstep.targets.request import InputSpec, Kind, Request
from leanstep.units import TIB, parse_size

_TARGETS = """\
TARGET is one of:
  train.py [-- ARGS]          an unmodified training script
  workload.py                 a file written by `leanstep init`
  model.py:'UNet(3, 2)'       a bare model, or package.module:factory
  hf:openai-community/gpt2    a Hugging Face model, or a folder with its config

exit codes: 0 fits, 1 does not fit, 2 bad usage or the target did not load
"""
_VERBOSE = "log what leanstep is doing, with tracebacks"
_DEVICE = "cpu, cuda, cuda:N, mps or xpu (default: a GPU if there is one)"
_KIND_NAMES = {"workload": "a workload file", "script": "a script", "model": "a bare model"}
_KIND_NAMES["hub"] = "a Hugging Face model"
_ONLY_FOR: dict[str, tuple[Kind, ...]] = {
    "batch_size": ("workload", "model", "hub"),
    "input": ("model",),
    "input_type": ("model",),
    "loss": ("model",),
    "optimizer": ("model", "hub"),
    "max_grad_norm": ("workload", "model", "hub"),
    "quantize": ("hub",),
    "seq_len": ("hub",),
    "lora": ("hub",),
    "weights_type": ("hub",),
    "trust_remote_code": ("hub",),
}
_WAYS_OUT = {"script": "Pass the script's own options after `--`.", "workload": "Set it in the file."}
_PRECISIONS = {"none": "no", "fp32": "no", "float32": "no", "bfloat16": "bf16", "float16": "fp16"}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="leanstep",
        description="Run the same PyTorch training inside a memory budget, and see where every byte goes.",
    )
    parser.add_argument("--version", action="version", version=f"leanstep {__version__}")
    parser.add_argument("-v", dest="verbose", action="store_true", help=_VERBOSE)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def add(name: str, summary: str, **more: Any) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False, **more)
        command.add_argument("-v", "--verbose", action="store_true", default=argparse.SUPPRESS, help=_VERBOSE)
        command.set_defaults(traceback=False)
        return command

    for name, summary in (
        ("plan", "predict the memory of a training step, and find the fastest way to fit"),
        ("bench", "run the baseline, each strategy and the plan, beside the predictions"),
    ):
        usage = f"leanstep {name} TARGET [options] [-- script arguments]"
        layout = argparse.RawDescriptionHelpFormatter
        _add_target_options(add(name, summary, usage=usage, epilog=_TARGETS, formatter_class=layout))
    summary = "run an unedited script to its end inside a budget"
    _add_run_options(add("run", summary, usage="leanstep run SCRIPT [options] [-- script arguments]"))
    add("cards", "list the cards that --gpu knows").add_argument("--json", action="store_true")
    check = add("check", "try each strategy on this device, and print a result for a bug report")
    check.add_argument("--device", metavar="DEV", help=_DEVICE)
    check.add_argument("--json", action="store_true", help="print the result as JSON, and nothing else")
    show = add("show", "print a saved report again")
    show.add_argument("report", metavar="REPORT.json", type=Path)
    _add_html(show)
    init = add("init", "write a workload file to fill in")
    init.add_argument("file", metavar="FILE", type=Path, nargs="?", default=Path("workload.py"))
    return parser


def _add_html(parser: Any) -> None:
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write a self-contained page")


def _add_limits(parser: argparse.ArgumentParser) -> None:
    add, precisions = parser.add_argument, ["auto", "no", "bf16", "fp16"]
    add("--budget", metavar="SIZE", default="auto", help="such as 6GiB or 80%% (default: what is free)")
    add("--mixed-precision", type=_precision, choices=precisions, default="auto", help="(default: auto)")
    add("--host-memory", metavar="SIZE", help="the most that offloading may use")


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", metavar="SCRIPT", help="what you would give to python")
    _add_limits(parser)
    _add_html(parser)


def _add_target_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help="see below")
    add = parser.add_argument
    _add_limits(parser)
    place = parser.add_mutually_exclusive_group().add_argument
    place("--gpu", metavar="NAME", help="a card that need not be present; see `leanstep cards`")
    place("--device", metavar="DEV", help=_DEVICE)
    add("--gpus", metavar="N", type=_count, default=1, help="plan for N cards; figures are per card")
    add("--batch-size", metavar="N", type=_count, help="rows per update")
    add("--max-grad-norm", metavar="X", type=_norm, help="clip gradients to this norm (default: no clipping)")
    add("--json", action="store_true", help="print the report as JSON, and nothing else")
    _add_html(parser)
    add("--traceback", action="store_true", help="show the whole stack of an error")

    add = parser.add_argument_group("scripts").add_argument
    wait = "how long to wait for a backward pass (default: %(default)g)"
    add("--timeout", metavar="SECONDS", type=_seconds, default=Request.timeout, help=wait)

    add = parser.add_argument_group("bare models").add_argument
    shape = "such as 64x3x224x224 or 8x512:int64; repeat it for each argument"
    add("--input", metavar="SHAPE", type=_input, action="append", help=shape)
    add("--input-type", metavar="DTYPE", help="such as float32 or int64 (default: from the first layer)")
    losses = ["cross_entropy", "mse", "bce", "model"]
    add("--loss", type=_word, choices=losses, help="`model`: it returns its own (default: from the output)")
    add(
        "--optimizer",
        metavar="NAME",
        help="adamw (default), adamw8bit, muon, momentum or another of torch.optim",
    )

    add = parser.add_argument_group("Hugging Face models (--optimizer too)").add_argument
    add("--seq-len", metavar="N", type=_count, help="tokens per row")
    add("--lora", metavar="RANK", type=_count, nargs="?", const=8, help="train adapters (default rank: 8)")
    quantize = "frozen weights in 4 or 8 bits, under adapters (default: the config's)"
    add("--quantize", type=_word, choices=["nf4", "int8"], help=quantize)
    add("--weights-type", metavar="DTYPE", help="such as float32 or bfloat16 (default: the config's)")
    add("--trust-remote-code", action="store_true", help="let the repository's own code run")


def parse(argv: list[str]) -> argparse.Namespace:
    split = argv.index("--") if "--" in argv else len(argv)
    parser = build_parser()
    options, unknown = parser.parse_known_args(_join_sizes(argv[:split]))
    options.script_args = argv[split + 1 :]
    if unknown:
        way_out = (
            "A script's own arguments go after `--`." if "target" in options or "script" in options else ""
        )
        raise UsageError(
            f"Unknown arguments: {' '.join(unknown)}. See `leanstep {options.command} --help`. {way_out}"
        )
    return options


def _join_sizes(argv: list[str]) -> list[str]:
    """Accept `--budget 8 GB` unquoted, and keep `--budget -1GB` from being read as an option."""
    joined: list[str] = []
    for word in argv:
        last = joined[-1] if joined else ""
        if last in ("--budget", "--host-memory") and not word.startswith("--"):
            joined[-1] += "=" + word
        elif re.fullmatch(r"--(budget|host-memory)=[\d.,]+", last) and re.fullmatch(
            r"(?i)[kmgt]i?b?|b|%", word
        ):
            joined[-1] += " " + word
        else:
            joined.append(word)
    return joined


def checked_sizes(options: argparse.Namespace) -> str:
    """Returns the budget."""
    budget = "auto" if options.budget.strip().lower() == "auto" else options.budget.strip()
    if budget != "auto":
        parse_size(budget, whole=TIB)
    if options.host_memory is not None:
        parse_size(options.host_memory, whole=TIB, what="host memory")
    return budget


def make_request(options: argparse.Namespace) -> Request:
    """Check the options, and refuse at once whatever can be refused without torch."""
    budget = checked_sizes(options)
    target = identify(
        options.target, has_inputs=bool(options.input), has_script_args=bool(options.script_args)
    )
    what = f"{options.target} is {_KIND_NAMES[target.kind]}"
    for name, kinds in _ONLY_FOR.items():
        if getattr(options, name) and target.kind not in kinds:
            way_out = _WAYS_OUT.get(target.kind, "Leave it out.")
            raise UsageError(f"--{name.replace('_', '-')} does not apply: {what}. {way_out}")
    if (
        options.script_args
        and target.kind != "script"
        and not (target.kind == "model" and target.path.is_file())
    ):
        raise UsageError(f"Arguments after `--` are for scripts, and {what}. Leave them out.")
    same = {name: value for name, value in vars(options).items() if name in Request.__dataclass_fields__}
    own: dict[str, Any] = {"target": target, "budget": budget, "script_args": tuple(options.script_args)}
    return Request(**(same | own), inputs=tuple(options.input or ()))


def _word(text: str) -> str:
    return text.strip().lower().replace("-", "_")


def _precision(text: str) -> str:
    return _PRECISIONS.get(_word(text), _word(text))


def _count(text: str) -> int:
    if not re.fullmatch(r"\d{1,3}([,_]\d{3})+|\d+", text.strip()) or not int(text.replace(",", "")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text.replace(",", ""))


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d+(\.\d+)?\s*s?", text) or not float(text.rstrip("s")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return float(text.rstrip("s"))


def _norm(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number. Leave it out for no clipping")


def _input(text: str) -> InputSpec:
    shape, _, dtype = text.partition(":")
    sizes = re.split(r"\s*[xX\u00d7*,]\s*|\s+", shape.strip("()[], "))
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape. Write the batch first: 64x3x224x224")
    return InputSpec(tuple(map(int, sizes)), dtype.strip() or None)
