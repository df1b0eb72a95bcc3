"""A Llama's block in PyTorch, with its own norm and attention, and with tables of the angles."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn

from tools.benchmarks.workload import Workload


class Block(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        width, inner = workload.width, workload.gated_width
        self.size = width // workload.heads
        self.norm1, self.norm2 = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        keys = workload.key_heads * self.size
        self.q, self.out = (nn.Linear(width, width, False) for _ in range(2))
        self.k, self.v = (nn.Linear(width, keys, False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, inner, False) for _ in range(2))
        self.down = nn.Linear(inner, width, False)
        rates = 1e4 ** (torch.arange(0, self.size, 2) / -self.size)
        turns = torch.outer(torch.arange(workload.tokens), rates).tile(1, 2)
        self.cos, self.sin = turns.cos(), turns.sin()

    def rotated(self, x: torch.Tensor) -> torch.Tensor:
        first, second = x.chunk(2, -1)
        return x * self.cos + torch.cat([-second, first], -1) * self.sin

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        z = self.norm1(x)
        parts = (each(z) for each in (self.q, self.k, self.v))
        q, k, v = (part.unflatten(-1, (-1, self.size)).transpose(1, 2) for part in parts)
        q, k = self.rotated(q), self.rotated(k)
        seen = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(seen.transpose(1, 2).flatten(2))
        z = self.norm2(x)
        return x + self.down(F.silu(self.gate(z)) * self.up(z))
