"""Trains a small transformer to continue number sequences, in float32 and in NVFP4, and prints each ten steps' loss."""

import copy

import torch
from torch import nn

import fastpath.nn

SYMBOLS, LENGTH, WIDTH, HEADS = 16, 8, 32, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def forward(self, x):
        q, k, v = self.attend(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.symbols, self.places = nn.Embedding(SYMBOLS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.body = nn.Sequential(Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, SYMBOLS))

    def forward(self, tokens):
        return self.body(self.symbols(tokens) + self.places.weight)


def train(model, steps):
    """The loss at each step. A sequence counts by 1, 2 or 3, which the model can learn only through attention."""
    optimizer, data = torch.optim.Adam(model.parameters(), lr=1e-2), torch.Generator().manual_seed(1)
    losses = []
    for _ in range(steps):
        start, stride = torch.randint(SYMBOLS, (32, 1), generator=data), torch.randint(1, 4, (32, 1), generator=data)
        tokens = (start + stride * torch.arange(LENGTH + 1)) % SYMBOLS
        loss = nn.functional.cross_entropy(model(tokens[:, :-1])[:, 1:].transpose(1, 2), tokens[:, 2:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def contenders():
    torch.manual_seed(0)
    model = Transformer()
    return {
        "float32": model,
        "nvfp4": fastpath.nn.convert(copy.deepcopy(model), "nvfp4"),
        "nvfp4 pretraining": fastpath.nn.convert(copy.deepcopy(model), "nvfp4", pretraining=True),
    }


if __name__ == "__main__":
    for name, model in contenders().items():
        losses = train(model, 60)
        print(f"{name:18}", *(f"{sum(losses[at : at + 10]) / 10:.3f}" for at in range(0, 60, 10)))
