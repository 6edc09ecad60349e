import numpy as np
import pytest

from tensorsmith.dialect import causal_attention
from tests.passes.fuse.fusing import Net, fused

HEADS, KV_HEADS, SIZE, FEATURES = 6, 2, 12, 10
ROTARY, PACKED = "rotary into attention", "packed heads into attention"


class Step(Net):
    """Two sequences of 9 and 4 tokens, up to the attention's operands."""

    def __init__(self):
        super().__init__(sizes={"tokens": 13})
        ids = self.fed("input_ids", ["tokens"], dtype=np.int64)
        self.positions = self.fed("position_ids", ["tokens"], np.r_[0:9, 0:4])
        self.x = self.lookup(self.Unsqueeze(ids, self.ints(0)), FEATURES)

    def tables(self, angles, spread=lambda self, each: self.Concat(each, each, axis=-1)):
        places = self.Cast(self.Unsqueeze(self.positions, self.ints(1)), to=1)
        turned = spread(self, self.Mul(places, self.drawn(angles)))
        return self.Cos(turned), self.Sin(turned)

    def cut(self, x, start, stop, step=1):
        return self.Slice(x, self.ints(start), self.ints(stop), self.ints(-1), self.ints(step))

    def halves(self, x, tables, size=SIZE, sign=1):
        low, high = self.cut(x, 0, size // 2), self.cut(x, size // 2, size)
        other = self.Concat(
            *((self.Neg(high), low) if sign > 0 else (self.Neg(high), self.Neg(low))), axis=-1
        )
        turned = self.Add(self.Mul(self.cut(x, 0, size), tables[0]), self.Mul(other, tables[1]))
        return turned if size == SIZE else self.Concat(turned, self.cut(x, size, SIZE), axis=-1)

    def pairs(self, x, tables):
        a, b = self.cut(x, 0, SIZE, 2), self.cut(x, 1, SIZE, 2)
        first = self.Sub(self.Mul(a, tables[0]), self.Mul(b, tables[1]))
        second = self.Add(self.Mul(b, tables[0]), self.Mul(a, tables[1]))
        stacked = self.Concat(*(self.Unsqueeze(each, self.ints(-1)) for each in (first, second)), axis=-1)
        return self.Reshape(stacked, self.Shape(x))

    def project(self, name, heads, turn=None):
        y = self.layer(self.x, FEATURES, heads * SIZE, name, bias=True)
        if turn is None:
            return y
        split = self.Transpose(self.Reshape(y, self.ints(1, -1, heads, SIZE)), perm=[0, 2, 1, 3])
        return self.Reshape(self.Transpose(turn(split), perm=[0, 2, 1, 3]), self.ints(1, -1, heads * SIZE))

    def attend(self, query, key, value):
        shape = causal_attention.Heads(HEADS, KV_HEADS, SIZE, SIZE, scale=0.2)
        return causal_attention.write(
            self, causal_attention.Attention(shape, query, key, value, self.positions)
        )

    def attend_turned(self, turn, turn_keys=None):
        query, key = self.project("q", HEADS, turn), self.project("k", KV_HEADS, turn_keys or turn)
        return self.attend(query, key, self.project("v", KV_HEADS))


@pytest.mark.parametrize(("kind", "size"), [("halves", SIZE), ("halves", 4), ("pairs", SIZE)])
def test_rotation_and_layout_go_into_the_attention(kind, size):
    g = Step()
    if kind == "halves":
        tables = g.tables(size // 2)
        result = fused(g, y=g.attend_turned(lambda x: g.halves(x, tables, size)))
    else:
        tables = g.tables(size // 2, lambda g, each: each)
        result = fused(g, y=g.attend_turned(lambda x: g.pairs(x, tables)))
    layer = causal_attention.read(result.node("CausalAttention"))
    assert (layer.shape.rotary, layer.shape.rotary_size) == (kind, size)
    assert layer.key is None and layer.query is result.node("Linear").outputs[0]
    assert not {"Transpose", "Neg", "Split"} & set(result.ops)


def test_layers_share_their_tables():
    g = Step()
    tables = g.tables(SIZE // 2)
    g.x = g.layer(g.attend_turned(lambda x: g.halves(x, tables)), HEADS * SIZE, FEATURES)
    result = fused(g, y=g.attend_turned(lambda x: g.halves(x, tables)))
    assert [result.counts[op] for op in ("CausalAttention", "Cos", "Sin", "Slice")] == [2, 1, 1, 2]


@pytest.mark.parametrize("fault", ["sign", "unequal halves"])
def test_a_lookalike_stays(fault):
    g = Step()
    tables = g.tables(SIZE // 2) if fault == "sign" else g.tables(SIZE, lambda g, each: each)
    result = fused(g, y=g.attend_turned(lambda x: g.halves(x, tables, sign=-1 if fault == "sign" else 1)))
    assert "not turned by halves or by pairs" in result.reasons(ROTARY)


def test_keys_with_tables_of_their_own_stay():
    g = Step()
    first, second = g.tables(SIZE // 2), g.tables(SIZE // 2)
    result = fused(g, y=g.attend_turned(lambda x: g.halves(x, first), lambda x: g.halves(x, second)))
    assert "the same two tables" in result.reasons(ROTARY)


def test_turned_keys_that_are_read_again_stay():
    g = Step()
    tables = g.tables(SIZE // 2)
    query, key = (
        g.project(name, n, lambda x: g.halves(x, tables)) for name, n in (("q", HEADS), ("k", KV_HEADS))
    )
    result = fused(g, y=g.attend(query, key, g.project("v", KV_HEADS)), keys=g.Neg(key))
    assert "second reader" in result.reasons(ROTARY)


def test_values_before_keys_are_not_read_in_place():
    g = Step()
    query, value, key = g.project("q", HEADS), g.project("v", KV_HEADS), g.project("k", KV_HEADS)
    result = fused(g, y=g.attend(query, key, value))
    assert "in that order" in result.reasons(PACKED)
