import numpy as np

from tests.language_graphs import assert_steps_like
from tests.sources import open_folder, write_model

PAGED = {"page_kv": True}

GPT = """
self.words, self.places = nn.Embedding(53, 24), nn.Embedding(31, 24)
self.qkv = nn.ModuleList(nn.Linear(24, 72) for _ in range(2))
self.norm, self.head = nn.LayerNorm(24), nn.Linear(24, 53, bias=False)
self.head.weight = self.words.weight
self.register_buffer("visible", torch.ones(1, 1, 31, 31).tril())
"""
GPT_FORWARD = """
b, t = idx.shape
x = self.words(idx) + self.places(torch.arange(t))
for layer, qkv in enumerate(self.qkv):
    q, k, v = (each.view(b, t, 3, 8).transpose(1, 2) for each in qkv(x).split(24, dim=2))
    if layer:
        scores = (q @ k.transpose(-2, -1) / 8**0.5).masked_fill(self.visible[:, :, :t, :t] == 0, -torch.inf)
        y = scores.softmax(-1) @ v
    else:
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    x = x + y.transpose(1, 2).reshape(b, t, 24)
return self.head(self.norm(x))
"""

ROTARY = """
self.words, self.qkv, self.head = nn.Embedding(53, 24), nn.Linear(24, 60), nn.Linear(36, 53)
angles = torch.outer(torch.arange(40.0), torch.rand(3))
self.register_buffer("turns", torch.stack([angles.cos(), angles.sin()], -1))
"""
ROTARY_FORWARD = """
b, t = ids.shape
cos, sin = self.turns[:t, None].unbind(-1)
def turn(x):
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(3)
q, k, v = (each.view(b, t, -1, 6) for each in self.qkv(self.words(ids)).split([36, 12, 12], -1))
q, k, v = (each.transpose(1, 2) for each in (turn(q), turn(k), v))
k, v = (each.repeat_interleave(3, dim=1) for each in (k, v))
behind = torch.arange(t)[:, None] - torch.arange(t)
y = F.scaled_dot_product_attention(q, k, v, (behind >= 0) & (behind < 7))
return self.head(y.transpose(1, 2).flatten(2))
"""


def compare(folder, name, init, forward, dtype):
    """With the same module as a source that is no decoder."""
    inputs = {name: (dtype, "batch", "sequence")}
    plain = open_folder(write_model(folder / "plain", inputs, init, forward))
    source = open_folder(write_model(folder / "paged", inputs, init, forward, passes=PAGED))
    return source, assert_steps_like(source, lambda ids: plain.run({name: ids.astype(dtype)})["output"])


def test_learned_positions_a_tied_head_and_attention_written_out(tmp_path):
    source, layers = compare(tmp_path, "idx", GPT, GPT_FORWARD, "int64")
    assert source.decoder.context == 31
    assert [(layer.heads, layer.window) for layer in layers] == [(3, 0), (3, 0)]
    weights = source.export().graph.initializers.values()
    assert [np.prod(value.shape) for value in weights].count(53 * 24) == 1


def test_rotary_positions_a_window_and_repeated_heads(tmp_path):
    source, [layer] = compare(tmp_path, "ids", ROTARY, ROTARY_FORWARD, "int32")
    assert (source.decoder.context, layer.heads, layer.kv_heads, layer.window) == (40, 6, 2, 7)
