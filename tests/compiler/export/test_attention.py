import numpy as np

from tests.graphs import op_types
from tests.sources import assert_same, floats, open_folder, write_model


def left_padded(rows, length):
    return np.arange(length) >= np.arange(rows)[:, None] % length


def test_masks_ranks_and_broadcasts_equal_pytorch(tmp_path):
    inputs = {
        "q": ("float32", "batch", 4, "queries", 6),
        "k": ("float32", "batch", 4, "keys", 6),
        "keep": ("bool", "batch", "keys"),
        "full": ("bool", "batch", 1, "queries", "keys"),
    }
    forward = """
        attend, v = F.scaled_dot_product_attention, k[..., :5] * 2
        def additive(low):
            return torch.zeros_like(full, dtype=q.dtype).masked_fill(~full, low)
        return {
            "plain": attend(q, k, v, scale=0.3),
            "causal": attend(q, k, v, is_causal=True),
            "padding": attend(q, k, v, keep[:, None, None]),
            "rows": attend(q, k, v, full[..., :1]),
            "bool": attend(q, k, v, full),
            "infinite": attend(q, k, v, additive(float("-inf"))),
            "lowest": attend(q, k, v, additive(torch.finfo(q.dtype).min)),
            "matrix": attend(q, k, v, q[0, 0] @ k[0, 0].T),
            "three": attend(q[:, 0], k[:, 0], v[:, 0], full[:, 0]),
            "five": attend(*(x.unflatten(1, (2, 2)) for x in (q, k, v)), full[:, None]),
            "shared": attend(q, k[:1, :1], v[:1, :1]),
            "grouped": attend(q, k[:, :2], v[:, :2], enable_gqa=True),
        }
    """

    def batch(rows, queries, keys):
        full = floats(rows, 1, queries, keys) > -0.5
        full[0, 0, -1] = False
        q, k = floats(rows, 4, queries, 6), floats(rows, 4, keys, 6)
        return {"q": q, "k": k, "keep": left_padded(rows, keys), "full": full}

    source = open_folder(write_model(tmp_path, inputs, "pass", forward))
    model = assert_same(source, batch(3, 4, 11), batch(2, 8, 3), batch(1, 1, 2))
    assert op_types(model).count("Attention") == 12


def test_pytorchs_own_transformer_layers(tmp_path):
    init = """
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(12, 3, 20, batch_first=True), 1)
        self.attention = nn.MultiheadAttention(12, 2, batch_first=True)
    """
    forward = """
        y = self.encoder(x, src_key_padding_mask=~keep)
        return self.attention(y, y, y, key_padding_mask=~keep)
    """
    inputs = {"x": ("float32", "batch", "tokens", 12), "keep": ("bool", "batch", "tokens")}
    source = open_folder(write_model(tmp_path, inputs, init, forward))
    model = assert_same(source, *({"x": floats(*s, 12), "keep": left_padded(*s)} for s in [(3, 9), (1, 1)]))
    assert "Attention" in op_types(model)


def test_a_transformer_takes_a_causal_mask_without_the_hint(tmp_path):
    init = "self.stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 7, batch_first=True), 1)"
    forward = "return self.stack(x, mask=nn.Transformer.generate_square_subsequent_mask(x.shape[1]))"
    write_model(tmp_path, {"x": ("float32", "batch", "tokens", 6)}, init, forward)
    assert_same(open_folder(tmp_path), {"x": floats(3, 9, 6)}, {"x": floats(1, 1, 6)})
