"""Time `leanstep plan --gpu h100` from start to finish, with its peak host memory. Needs no GPU.

    python benchmarks/planning_time.py [NAME[@BUDGET] ...]

A name is a workload's, or one of Llama-3.1-8B's jobs as in large_models.py; "8b" stands for all of those.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORKLOADS = Path(__file__).parent / "workloads"
LLAMA = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM

BATCH_SIZE = 4

def build_model():
    return LlamaForCausalLM(LlamaConfig(use_cache=False, **{sizes}))

def build_batch(batch_size):
    return dict.fromkeys(("input_ids", "labels"), torch.randint(32_000, (batch_size, 2048)))
"""
NARROW = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
GENERATED = {
    "llama_7b": {},
    "8_layers": NARROW | {"num_hidden_layers": 8},
    "80_layers": NARROW | {"num_hidden_layers": 80},
}
LLAMA_8B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 131_072,
}
JOBS_8B = {
    "lora": "--lora 16 --batch-size 4 --seq-len 2048 --budget 24GiB",
    "lora_32k": "--lora 16 --batch-size 1 --seq-len 32768 --budget 24GiB",
    "qlora": "--lora 16 --quantize nf4 --batch-size 4 --seq-len 2048 --budget 8GiB",
    "lora_8gib": "--lora 16 --batch-size 4 --seq-len 2048 --budget 8GiB",
    "lora_128k": "--lora 16 --batch-size 1 --seq-len 131072 --budget 24GiB",
    "full": "--batch-size 4 --seq-len 2048 --budget 24GiB",
    "full_clipped": "--batch-size 4 --seq-len 2048 --budget 24GiB --max-grad-norm 1",
}


def targets(folder):
    """The arguments for each name."""
    found = {path.stem: [str(path)] for path in sorted(WORKLOADS.glob("*.py"))}
    for name, sizes in GENERATED.items():
        (path := Path(folder, f"{name}.py")).write_text(LLAMA.format(sizes=sizes))
        found[name] = [str(path)]
    Path(folder, "config.json").write_text(json.dumps(LLAMA_8B))
    shared = [f"hf:{folder}", "--mixed-precision", "bf16", "--host-memory", "120GiB"]
    return found | {name: shared + flags.split() for name, flags in JOBS_8B.items()}


def main():
    with tempfile.TemporaryDirectory() as folder:
        arguments = targets(folder)
        names = [name for word in sys.argv[1:] or arguments for name in (JOBS_8B if word == "8b" else [word])]
        for name in names:
            name, _, budget = name.partition("@")
            command = [sys.executable, "-m", "leanstep", "plan", *arguments[name], "--gpu", "h100"]
            start = time.perf_counter()
            process = subprocess.Popen(
                command + (["--budget", budget] if budget else []),
                env=os.environ | {"LEANSTEP_CACHE": "0"},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            _, status, usage = os.wait4(process.pid, 0)
            seconds, code = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
            times = f"{seconds:6.1f} s ({usage.ru_utime + usage.ru_stime:.1f} of CPU)"
            print(f"{name:21}{budget:8}{times} {usage.ru_maxrss / 2**20:5.2f} GiB  exit {code}", flush=True)


if __name__ == "__main__":
    main()
