"""Train random programs with a plain loop and with leanstep, on the CPU, and print those that differ.

    python benchmarks/random_programs.py --count 5000 --processes 8

Each program changes its behaviour at a random step. tests/programs makes them, from the seed alone.
"""

import argparse
import gc
import logging
import multiprocessing
import os
import sys
import warnings
from collections import Counter
from pathlib import Path

import torch
import torch._dynamo  # once, before the processes fork

import leanstep  # before the path changes, so that PYTHONPATH can name another version

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.programs.compare import Recipe, check


def checked(seed):
    return seed, check(Recipe.of(seed))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--all", action="store_true", help="print every program")
    options = parser.parse_args()
    os.environ |= {"LEANSTEP_STRICT": "1", "LEANSTEP_CACHE": "0", "CUDA_VISIBLE_DEVICES": ""}
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("leanstep").setLevel(logging.ERROR)
    print(f"leanstep from {Path(leanstep.__file__).parent}", flush=True)
    verdicts = Counter()
    checked(options.first)  # so that the processes share what it imports
    gc.freeze()
    with multiprocessing.get_context("fork").Pool(options.processes) as pool:
        for seed, outcome in pool.imap_unordered(
            checked, range(options.first, options.first + options.count)
        ):
            verdicts[outcome.verdict] += 1
            if outcome.is_fault or options.all:
                print(f"{outcome.verdict:8}{Recipe.of(seed)}. {outcome.detail}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    return int(bool(verdicts["wrong"] + verdicts["crashed"]))


if __name__ == "__main__":
    sys.exit(main())
