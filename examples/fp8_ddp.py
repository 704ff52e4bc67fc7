"""Fits a linear model on three local ranks whose gradients travel as FP8, and shows that they stay identical."""

import hashlib
import os
import sys
import tempfile

import torch
import torch.distributed as dist

from fastpath import comm

RANKS = 3


def train(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", RANKS), rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    truth, layer = torch.randn(64, 8), torch.nn.Linear(64, 8)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    model.register_comm_hook(comm.HookState(comm.Fp8Codec(backward=True)), comm.all_reduce_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)

    torch.manual_seed(1 + rank)  # each rank has its own data
    losses = []
    for _ in range(30):
        x = torch.randn(64, 64)
        loss = torch.nn.functional.mse_loss(model(x), x @ truth)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    digest = hashlib.sha256(layer.weight.detach().numpy().tobytes()).hexdigest()[:12]
    print(f"rank {rank}: loss {losses[0]:.3g} to {losses[-1]:.3g}, weights {digest}")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (folder,), RANKS)
