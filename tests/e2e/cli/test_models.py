"""Bare models and Hugging Face configs."""

import json
import runpy
import shlex
from pathlib import Path

import pytest
import torch

from leanstep.cli.isolation import preload

ON_CPU = ("--device", "cpu", "--json")
NETWORKS = """\
from torch import nn

class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1)
    def forward(self, x):
        return x + self.conv(x).relu()

class Net(nn.Module):
    def __init__(self, depth, num_classes=10):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 1), *(Block(4) for _ in range(depth)))
        self.head = nn.Linear(4 * 32 * 32, num_classes)
    def forward(self, x):
        return self.head(self.body(x).flatten(1))

def Net1():
    return Net(1)

def Net2():
    return Net(2)

class Masker(nn.Module):
    def __init__(self, n_channels, n_classes):
        super().__init__()
        self.conv = nn.Conv2d(n_channels, n_classes, 1)
    def forward(self, x):
        return {"out": self.conv(x)}
"""
LANGUAGE_MODEL = """\
from dataclasses import dataclass
from torch import nn

@dataclass
class LMConfig:
    block_size: int = 64
    vocab: int = 1000

class LM(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.embed, self.head = config, nn.Embedding(config.vocab, 8), nn.Linear(8, config.vocab)
    def forward(self, idx, targets=None):
        if targets is None:
            return self.head(self.embed(idx)[:, -1:]), None
        logits = self.head(self.embed(idx))
        return logits, nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
"""


def weights(report):
    return report["baseline"]["by_category"]["parameters"] // 4


def size_of(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_several_models_are_listed_with_a_command_that_works(command):
    Path("my nets.py").write_text(NETWORKS)
    error = command("plan", "my nets.py").error
    assert "Net1, Net2, Masker" in error and "Block" not in error
    suggested = shlex.split(error.splitlines()[-1])
    assert suggested == ["leanstep", "plan", "my nets.py:Net1", "--input", "8x3x32x32"]
    assert weights(command(*suggested[1:], *ON_CPU).report) == size_of(runpy.run_path("my nets.py")["Net1"]())


def test_a_call_with_options_and_its_printed_lines(command):
    Path("nets.py").write_text(NETWORKS)
    options = ["--input", "(4, 3, 16, 16)", "--batch-size", 6, "--optimizer", "momentum"]
    report = command("plan", "nets.py:Masker(3, 2)", *options, *ON_CPU).report
    assumptions = " ".join(report["assumptions"])
    assert all(words in assumptions for words in ("6x3x16x16 float32", "cross_entropy", "SGD with momentum"))
    assert report["baseline"]["by_category"]["optimizer_state"] == 4 * weights(report)

    model = runpy.run_path("nets.py")["Masker"](3, 2)
    images, labels = torch.randn(6, 3, 16, 16), torch.randint(2, (6, 16, 16))
    expected = torch.nn.functional.cross_entropy(model(images)["out"], labels).item()
    names = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "loader": [(images, labels)]}
    exec(report["snippet"], names)
    assert names["loss"].item() == pytest.approx(expected)


def test_the_only_model_is_planned_with_its_own_loss(command):
    Path("model.py").write_text(LANGUAGE_MODEL)
    report = command("plan", "model.py", *ON_CPU).report
    assumptions = " ".join(report["assumptions"])
    assert all(
        words in assumptions for words in ("LM(config=LMConfig())", "guessed", "8x64 int64", "`targets`")
    )
    assert report["largest_tensors"][0]["bytes"] == 8 * 64 * 1000 * 4  # logits for every position


def test_an_importable_factory_with_relative_imports(command):
    Path("zoo").mkdir()
    Path("zoo/parts.py").write_text(NETWORKS)
    Path("zoo/whole.py").write_text("from .parts import Net\n\ndef build():\n    return Net(1, 3)\n")
    reports = [
        command("plan", name, "--loss", "mse", *ON_CPU).report
        for name in ("zoo.whole:build", "zoo/whole.py:build")
    ]
    assert {weights(report) for report in reports} == {size_of(runpy.run_path("zoo/parts.py")["Net"](1, 3))}


def test_a_model_inside_a_script_is_taken_without_running_the_script(command):
    rest = "\nopen('ran', 'w')\nmodel = Net1()\nfor _ in range(9):\n    model(load()).sum().backward()\n"
    Path("train.py").write_text("import not_installed\n" + NETWORKS + rest)
    assert command("plan", "train.py:Net2", *ON_CPU).report["fits"]
    assert not Path("ran").exists()


def test_a_model_that_is_sized_by_the_scripts_arguments(command):
    Path("train.py").write_text(
        "import argparse\nfrom torch import nn\nparser = argparse.ArgumentParser()\n"
        "parser.add_argument('--width', type=int, required=True)\nargs = parser.parse_args()\n"
        "class Net(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
        "        self.norm, self.embed = nn.LayerNorm(args.width), nn.Embedding(10, args.width)\n"
        "    def forward(self, tokens):\n        return self.norm(self.embed(tokens))\n"
        "Net()(load()).sum().backward()\n"
    )
    assert "after `--`" in command("plan", "train.py:Net", *ON_CPU).error
    assert weights(command("plan", "train.py:Net", *ON_CPU, "--", "--width", 5).report) == 60


@pytest.mark.parametrize("kinds", [1, 2, 7])
def test_made_up_ids_suit_every_table(command, kinds):
    Path("pair.py").write_text(f"""\
from torch import nn
class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.kinds = nn.Embedding(500, 16), nn.Embedding({kinds}, 16)
    def forward(self, words, kinds):
        return self.words(words) + self.kinds(kinds)
""")
    assert weights(command("plan", "pair.py", *ON_CPU).report) == 16 * (500 + kinds)


def test_a_guessed_length_is_one_that_the_model_has_positions_for(command):
    Path("short.py").write_text("""\
import torch
from torch import nn
class Short(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(500, 16), nn.Embedding(100, 16)
    def forward(self, words):
        return self.words(words) + self.places(torch.arange(words.size(1)))
""")
    assert "8x32 int64" in " ".join(command("plan", "short.py", *ON_CPU).report["assumptions"])
    assert "out of range for 100" in command("plan", "short.py", "--input", "8x101", *ON_CPU).error


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nets.py:Net3"], "It has Net1, Net2"),
        (["nets.py:Net1("], "not a Python expression"),
        (["nets.py:Net1", "--input", "8x1x32x32"], "nets.py:16"),
        (["nets.py:Net1", "--input", "8xthree"], "not a shape"),
        (["nets.py:Net1", "--input-type", "floot"], "no tensor type"),
        (["nets.py:Net1", "--optimizer", "adamww"], "adamw"),
        (["nets.py:Net1", "--loss", "model"], "returns no loss"),
        (["nets.py:nn.ReLU"], "nothing to train"),
        (["absent.module:build"], "absent"),
    ],
)
def test_bad_bare_models(command, arguments, words):
    Path("nets.py").write_text(NETWORKS)
    assert words in command("plan", *arguments, *ON_CPU).error


@pytest.fixture
def transformers():
    module = pytest.importorskip("transformers")
    preload(
        ["peft", *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "bert", "t5", "vit"))]
    )
    return module


SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("LlamaForCausalLM", SMALL | {"vocab_size": 300}),
        ("BertForSequenceClassification", SMALL | {"vocab_size": 300}),
        (
            "T5ForConditionalGeneration",
            {"d_model": 32, "d_ff": 64, "num_layers": 1, "decoder_start_token_id": 0},
        ),
        ("ViTForImageClassification", SMALL | {"image_size": 32}),
    ],
)
def test_a_folder_with_only_a_config(command, transformers, name, settings):
    kind = getattr(transformers, name)
    config = kind.config_class(**settings, architectures=[name])
    Path("config.json").write_bytes(b"\xef\xbb\xbf" + config.to_json_string().encode())
    report = command(
        "plan", ".", "--batch-size", 2, "--seq-len", 16, "--mixed-precision", "no", *ON_CPU
    ).report
    assert weights(report) == size_of(kind(config))
    assert name in report["assumptions"][0] and "2 rows" in report["assumptions"][1]


def test_lora_trains_only_the_adapters(command, transformers):
    pytest.importorskip("peft")
    transformers.LlamaConfig(**SMALL, vocab_size=300, dtype="bfloat16").save_pretrained("llama")
    report = command(
        "plan", "hf:llama", "--lora", 4, "--weights-type", "fp32", "--seq-len", 16, *ON_CPU
    ).report
    adapters = 4 * (4 * (32 + 32) + 3 * (32 + 64))
    assert f"{adapters:,} parameters" in " ".join(report["assumptions"])
    assert report["baseline"]["by_category"]["optimizer_state"] == pytest.approx(8 * adapters, rel=0.01)


def test_remote_code_does_not_run_unless_asked_for(command, transformers):
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    Path("config.json").write_text(json.dumps({"model_type": "homemade", "auto_map": auto_map}))
    Path("custom.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')\n")
    assert "--trust-remote-code" in command("plan", ".").error
    assert not Path("ran").exists()


def test_bad_configs(command, transformers):
    transformers.BertConfig(**SMALL).save_pretrained(".")
    assert "at most 512 tokens" in command("plan", ".", "--seq-len", 4096).error
    Path("config.json").write_text("{not json")
    assert "Cannot read the config" in command("plan", ".").error
