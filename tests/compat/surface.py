"""Lists the public surface of the leanstep that is installed, as facts that a later one must keep.

Nothing is listed by its module, or by a class name that users cannot import, so code is free to move.
"""

import argparse
import dataclasses
import inspect
import json
import os
import typing
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import leanstep
from leanstep.strategies.registry import strategies_of
from leanstep.units import format_size
from tests.compat.programs import WORKLOAD_FILE, batches, command, loss_fn, stack, tiny, trainer_for

# `fit` takes these as **options, so they are tried instead of being read from its signature.
FIT_DEFAULTS = {
    "epochs": None,
    "steps": None,
    "validation": None,
    "validate_every": None,
    "epoch_scheduler": None,
    "callbacks": (),
    "save_to": None,
    "save_every": None,
    "progress": True,
}
_PROTOCOLS = {"__enter__", "__exit__", "__contains__", "__hash__", "__str__", "__rich__"}
_PROTOCOLS |= {"_repr_html_", "_repr_pretty_"}


def present(names):
    return dict.fromkeys(sorted(names), True)


def arguments(function):
    found = {}
    for position, argument in enumerate(inspect.signature(function).parameters.values()):
        if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD) or argument.name == "self":
            continue
        facts = found[argument.name] = {}
        if argument.kind != argument.KEYWORD_ONLY:
            facts["position"] = position
        if argument.kind != argument.POSITIONAL_ONLY:
            facts["keyword"] = True
        if argument.default is not argument.empty:
            facts["default"] = repr(argument.default)
    return found


def members(kind):
    found = {}
    for name in dir(kind):
        member = getattr(kind, name)
        if (name in _PROTOCOLS and member is None) or any(
            member is getattr(base, name, None) for base in (object, Exception)
        ):
            continue
        if name in _PROTOCOLS or not name.startswith("_"):
            is_method = inspect.isfunction(member) or inspect.ismethod(member)
            found[name] = {"arguments": arguments(member)} if is_method and name not in _PROTOCOLS else {}
    if dataclasses.is_dataclass(kind):
        found |= {field.name: {} for field in dataclasses.fields(kind)}
    return found


def api(folder):
    found = {"units.format_size": {"arguments": arguments(format_size)}}
    for name in leanstep.__all__:
        thing = getattr(leanstep, name)
        facts = found[name] = {}
        if not inspect.isclass(thing):
            facts["arguments"] = arguments(thing)
            continue
        facts["members"] = members(thing)
        public = [base for base in thing.__mro__[1:] if getattr(leanstep, base.__name__, None) is base]
        builtin = [base for base in thing.__mro__[1:-1] if base.__module__ == "builtins"]
        facts["bases"] = present(base.__name__ for base in public + builtin)
        if inspect.isfunction(thing.__init__):
            facts["arguments"] = arguments(thing)
    watcher = _watched()
    found["watch()"] = {"members": members(type(watcher))}
    found["watch().report()"] = {"members": members(type(watcher.report()))}
    return found


def attributes(folder):
    """Those that only an instance has."""
    things = {
        "LeanTrainer": trainer_for(tiny()),
        "EMA": leanstep.EMA(),
        "TensorBoard": leanstep.TensorBoard(mock.Mock()),
        "DoesNotFitError": leanstep.DoesNotFitError("", None),
    }
    # `position` is fit's own bookkeeping, which no page documents.
    return {
        name: present(key for key in dir(thing) if _is_own(thing, key) and key != "position")
        for name, thing in things.items()
    }


def _is_own(thing, key):
    is_data = key in vars(thing) or isinstance(getattr(type(thing), key, None), property)
    return is_data and not key.startswith("_")


def fields(folder):
    """From the types, so that parts which need a GPU or a benchmark are listed too."""

    def paths(kind, path):
        if dataclasses.is_dataclass(kind):
            for name, hint in typing.get_type_hints(kind).items():
                yield f"{path}.{name}"
                yield from paths(hint, f"{path}.{name}")
        elif typing.get_origin(kind) is typing.Literal:
            yield from (f"{path}={value}" for value in typing.get_args(kind))
        else:
            for inner in typing.get_args(kind):
                yield from paths(inner, path)

    return present([*paths(leanstep.Report, "report"), *paths(type(_watched().report()), "watch")])


def fit_options(folder):
    trainer, found = trainer_for(tiny()), {}
    for name, default in FIT_DEFAULTS.items():
        result = trainer.fit(batches(16), **{name: default})
        found[name] = {"given": repr(default), "steps": len(result.losses), "stopped": result.stopped}
    return found


def commands(folder):
    parse = argparse.ArgumentParser.parse_known_args
    with mock.patch.object(argparse.ArgumentParser, parse.__name__, autospec=True, side_effect=parse) as spy:
        command("--version")
    return _options(spy.call_args_list[0].args[0])


def _options(parser):
    found, positionals = {}, 0
    for action in parser._actions:
        if isinstance(action.choices, dict):
            found |= {name: _options(inner) for name, inner in action.choices.items()}
            continue
        facts = {"values": 1 if action.nargs is None else action.nargs, "required": action.required}
        if action.default not in (None, argparse.SUPPRESS) and action.nargs != 0:
            facts["default"] = str(action.default)
        if action.nargs == "?" and action.const is not None:
            facts["alone"] = action.const
        if action.choices:
            facts["choices"] = present(action.choices)
        if isinstance(action, argparse._AppendAction):
            facts["repeats"] = True
        positionals += not action.option_strings
        found |= dict.fromkeys(action.option_strings or [f"argument {positionals}"], facts)
    return found


def exit_codes(folder):
    workload = folder / "workload.py"
    workload.write_text(WORKLOAD_FILE)
    found = {}
    for name, budget in (("fits", "1MiB"), ("does not fit", "1KiB")):
        found[f"plan {name}"], text = command("plan", workload, "--device=cpu", "--budget", budget, "--json")
        (folder / "report.json").write_text(text)
        found[f"show {name}"], _ = command("show", folder / "report.json")
    others = {
        "help": ["--help"],
        "version": ["--version"],
        "cards": ["cards"],
        "init": ["init", folder / "new.py"],
        "init over a file": ["init", workload],
        "no command": [],
        "unknown flag": ["plan", workload, "--no-such-flag"],
        "missing target": ["plan", folder / "missing.py"],
        "missing report": ["show", folder / "missing.json"],
        "bench on several cards": ["bench", workload, "--gpus", 2],
    }
    return found | {name: command(*words)[0] for name, words in others.items()}


@contextmanager
def one_rank():
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo" if os.uname().sysname == "Linux" else "lo0"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield
        finally:
            dist.destroy_process_group()


def environment(folder):
    rates = ["fp32_flops", "tf32_flops", "half_flops", "memory_bandwidth", "link_bandwidth"]
    card = {"like": "T4", "capacity": "5GiB", "context": "400MiB", "capability": "8.6"}
    card |= dict.fromkeys(rates, 1e12) | {"seconds_per_operator": 1e-5}
    (folder / "cards.json").write_text(json.dumps({"mine": card}))
    with mock.patch.dict(os.environ, LEANSTEP_CARDS=str(folder / "cards.json")):
        cards = {row["name"]: row for row in json.loads(command("cards", "--json")[1])}
    shown = ["capacity_bytes", "context_bytes", "capability", "seconds_per_operator", *rates]
    with (
        one_rank(),
        mock.patch.dict(os.environ, LEANSTEP_RANK_TIMEOUT="soon"),
        pytest.raises(leanstep.LeanstepError, match="LEANSTEP_RANK_TIMEOUT") as refusal,
    ):
        trainer_for(tiny(), plan={"ddp": {}}).step(batches(16)[0])
    return {
        "LEANSTEP_CARDS": {key: cards["mine"][key] for key in shown},
        "LEANSTEP_RANK_TIMEOUT": {"not a number": refusal.type.__name__},
    }


def cards(folder):
    return present(row["name"] for row in json.loads(command("cards", "--json")[1]))


def settings_of(plan):
    return {strategy.name: strategy.settings() for strategy in strategies_of(leanstep.Plan.load(plan))}


def strategies(plans):
    """What each stored plan is read as, with the defaults of the settings that it leaves out."""
    return {name: settings_of(plan) for name, plan in plans.items()}


def json_keys(folder):
    trainer, loader = trainer_for(stack(), budget="900KiB", mixed_precision="no"), batches()
    result = trainer.fit(loader, validation=loader[:1], save_to=folder, progress=False)
    manifest = json.loads((folder / "leanstep-state.json").read_text())
    training = torch.load(folder / manifest["folder"] / "training.pt")
    report = json.loads(trainer.report().to_json())
    documents = {
        "report": report,
        "plan": leanstep.Plan.load(report).to_dict(),
        "cards": json.loads(command("cards", "--json")[1]),
        "watch": json.loads(_watched().report().to_json()),
        "manifest": manifest,
        "epoch metrics": result.epochs,
    }
    found = {name: present(set(_keys(document))) for name, document in documents.items()}
    # Only these two are documented, for loading a state without leanstep.
    return found | {"training.pt": present(training.keys() & {"model", "tied"})}


def _keys(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            # What these hold depends on the plan that was chosen and the moment of its peak.
            varies = key in ("by_module", "by_category", "held_by_category", "strategies")
            if not (varies and isinstance(item, dict)) or f"{path}.{key}" == ".baseline.by_category":
                yield from _keys(item, f"{path}.{key}")


def _watched():
    model, total = tiny(), 0
    optimizer = torch.optim.AdamW(model.parameters())
    with leanstep.watch(device="cpu") as watcher:
        for batch in batches(16):
            loss = loss_fn(model, batch)
            loss.backward()
            optimizer.step()
            total += loss  # a leak, so that there is a finding
    return watcher


# Each takes an empty folder.
PARTS = {
    part.__name__: part
    for part in (api, attributes, fields, fit_options, commands, exit_codes, environment, cards, json_keys)
}
