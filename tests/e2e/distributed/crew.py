"""Real ranks on loopback, started once and given one case after another."""

import gc
import multiprocessing
import os
import pickle
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from unittest.mock import patch

import torch
import torch.distributed as dist

DEADLINE = 120
# Ranks are forked from a server that has imported torch, which takes longer than most cases.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "torch._dynamo",
        "leanstep.trainer",
        "leanstep.distributed.rank",
        "leanstep.distributed.shard_files",
        "pytest",
    ]
)


def _serve(pipe, rank, count, store, timeout):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LEANSTEP_RANK_TIMEOUT=str(timeout))
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=f"file://{store}",
        rank=rank,
        world_size=count,
        timeout=timedelta(seconds=DEADLINE),
    )
    gc.freeze()  # so that collections are quick
    while task := pipe.recv():
        function, arguments = task
        try:
            result = True, function(*arguments)
        except Exception:
            traceback.print_exc()
            result = False, traceback.format_exc()
        pipe.send_bytes(pickle.dumps(result))


class Crew:
    def __init__(self, count, folder, timeout=DEADLINE, on_gpu=False):
        self.pipes, self.processes, self.is_sound = [], [], True
        for rank in range(count):
            near, far = _context.Pipe()
            process = (multiprocessing.get_context("spawn") if on_gpu else _context).Process(
                target=_serve, args=(far, rank, count, folder / "store", timeout), daemon=True
            )
            with patch.dict(os.environ, {} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}):
                process.start()
            far.close()
            self.pipes.append(near)
            self.processes.append(process)

    def run(self, function, *arguments, answering=None):
        """Each answering rank's result."""
        self.is_sound, deadline = False, time.monotonic() + DEADLINE
        for pipe in self.pipes:
            pipe.send((function, arguments))
        waiting, results = {self.pipes[rank]: rank for rank in answering or range(len(self.pipes))}, {}
        while waiting:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            assert ready, f"ranks {list(waiting.values())} hang"
            rank = waiting.pop(ready[0])
            passed, results[rank] = ready[0].recv()
            if not passed:
                raise AssertionError(f"rank {rank}: {results[rank]}")
        self.is_sound = answering is None
        return [results[rank] for rank in sorted(results)]

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
