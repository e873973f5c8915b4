"""Time `leanstep plan --gpu h100` from start to finish, with its peak host memory. Needs no GPU.

python benchmarks/planning_time.py [NAME[@BUDGET] ...]
"""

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


def main():
    with tempfile.TemporaryDirectory() as folder:
        files = {path.stem: path for path in sorted(WORKLOADS.glob("*.py"))}
        for name, sizes in GENERATED.items():
            files[name] = Path(folder, f"{name}.py")
            files[name].write_text(LLAMA.format(sizes=sizes))
        for name in sys.argv[1:] or files:
            name, _, budget = name.partition("@")
            command = [sys.executable, "-m", "leanstep", "plan", str(files[name]), "--gpu", "h100"]
            start = time.perf_counter()
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = subprocess.Popen(command + (["--budget", budget] if budget else []), **quiet)
            _, status, usage = os.wait4(process.pid, 0)
            seconds, code = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
            print(
                f"{name:21}{budget:8}{seconds:6.1f} s {usage.ru_maxrss / 2**20:5.2f} GiB  exit {code}",
                flush=True,
            )


if __name__ == "__main__":
    main()
