"""Runs a function on several gloo ranks, each in its own process, over loopback."""

import os
import pickle
import sys
from datetime import timedelta

from fpsim.harness.sources.arguments import map_arrays
from fpsim.records.arguments import to_numpy


def run_ranks(function, count, folder):
    """What `function(rank)` returns on each rank, with its tensors as NumPy arrays."""
    import torch.multiprocessing

    # One server imports these for every rank of every test. It skips any that is not installed.
    torch.multiprocessing.set_forkserver_preload([__name__, "fastpath.comm", "fastpath.cpu.hfp8", "torchrec"])
    torch.multiprocessing.start_processes(_main, (function, count, folder), count, start_method="forkserver")
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(count)]


def _main(rank, function, count, folder):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), count)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timedelta(seconds=120))
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(map_arrays(to_numpy, function(rank))))
    dist.barrier()
    dist.destroy_process_group()
