"""Residual bottleneck heads in front of a linear layer, and the LoRA on that layer that each one equals."""

from __future__ import annotations

import torch
from torch import Tensor, nn


class Heads(nn.Module):
    """Head `h` turns `x` into `x + up[h] @ down[h] @ x`. Each starts as the identity."""

    def __init__(self, count: int, width: int, rank: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(count, rank, width) / width**0.5)
        self.up = nn.Parameter(torch.zeros(count, width, rank))

    def forward(self, x: Tensor, shares: Tensor) -> Tensor:
        """Mixes the heads by `shares`, which is `[rows, count]`."""
        narrow = torch.einsum("nw,hrw->nhr", x, self.down) * shares.unsqueeze(2)
        return x + torch.einsum("nhr,hwr->nw", narrow, self.up)

    def as_lora(self, head: int, following: nn.Linear) -> tuple[Tensor, Tensor]:
        """PEFT's `A` and `B` for `following`, at a scaling of 1."""
        return self.down[head].detach(), (following.weight @ self.up[head]).detach()
