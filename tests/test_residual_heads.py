"""The routed ranker's heads, `x + up(down(x))`, equal the LoRA that they are saved as."""

import runpy
from pathlib import Path

import torch
from torch import nn

Heads = runpy.run_path(str(Path(__file__).parent.parent / "recipes/routed-ranker/heads.py"))["Heads"]


def test_a_mix_of_heads_is_the_same_mix_of_loras_on_the_next_layer():
    torch.manual_seed(0)
    heads, layer, x = Heads(3, 13, 2), nn.Linear(13, 7), torch.randn(6, 13)
    nn.init.normal_(heads.up)
    shares = torch.cat([torch.eye(3), torch.randn(3, 3).softmax(1)])
    loras = [heads.as_lora(head, layer) for head in range(3)]
    folded = layer(x) + sum(shares[:, [head]] * (x @ a.T @ b.T) for head, (a, b) in enumerate(loras))
    torch.testing.assert_close(layer(heads(x, shares)), folded)
    torch.testing.assert_close(folded[1], layer(x[1] + heads.up[1] @ heads.down[1] @ x[1]))
