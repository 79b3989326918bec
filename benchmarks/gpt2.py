"""GPT-2 of 124 million parameters, without dropout, written alike in both libraries."""

from typing import Any

import torch
from torch import nn

import cysinga as cs
from cysinga import functional, initializer, layer, tensor

WORDS, POSITIONS, WIDTH, HEADS, BLOCKS = 50_257, 1024, 768, 12, 12
SMALL = {"initializer": initializer.Gaussian(0, 0.02)}


class Block(layer.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = layer.LayerNorm(WIDTH), layer.LayerNorm(WIDTH)
        self.qkv, self.out = layer.Linear(WIDTH, 3 * WIDTH), layer.Linear(WIDTH, WIDTH)
        self.up, self.down = layer.Linear(WIDTH, 4 * WIDTH), layer.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Any) -> Any:
        parts = self.qkv(self.ln_1(x)).split(3, 2)
        heads = [part.reshape(*x.shape[:2], HEADS, -1).swapaxes(1, 2) for part in parts]
        y = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(y.swapaxes(1, 2).reshape(x.shape))
        return x + self.down(functional.gelu(self.up(self.ln_2(x)), approximate="tanh"))


class GPT2(cs.Model):
    use_graph = True

    def __init__(self) -> None:
        super().__init__()
        self.wte = layer.Embedding(WORDS, WIDTH, weight_spec=SMALL)
        self.wpe = layer.Embedding(POSITIONS, WIDTH, weight_spec=SMALL)
        self.h = cs.FeedForwardNet([Block() for _ in range(BLOCKS)])
        self.ln_f = layer.LayerNorm(WIDTH)

    def forward(self, ids: Any) -> Any:
        x = self.wte(ids) + self.wpe(tensor.arange(ids.shape[1], device=ids.device))
        return functional.linear(self.ln_f(self.h(x)), self.wte.weight)


class TorchBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.qkv(self.ln_1(x)).chunk(3, 2)
        heads = [part.view(*x.shape[:2], HEADS, -1).transpose(1, 2) for part in parts]
        y = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(y.transpose(1, 2).reshape(x.shape))
        return x + self.down(nn.functional.gelu(self.up(self.ln_2(x)), approximate="tanh"))


class TorchGPT2(nn.Module):
    """It gives a row of scores for each token, which is the quickest form for the loss."""

    def __init__(self) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(WORDS, WIDTH), nn.Embedding(POSITIONS, WIDTH)
        self.h = nn.Sequential(*(TorchBlock() for _ in range(BLOCKS)))
        self.ln_f = nn.LayerNorm(WIDTH)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.wte(ids) + self.wpe(torch.arange(ids.shape[1], device=ids.device))
        return nn.functional.linear(self.ln_f(self.h(x)), self.wte.weight).flatten(0, 1)
