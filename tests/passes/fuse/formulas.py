"""The formulas that fuse, as frameworks write them out, each with the knobs that make it a near miss."""

import math

import numpy as np

GELU_ORDERS = [
    lambda g, x, gate, half: g.Mul(g.Mul(x, gate), half),
    lambda g, x, gate, half: g.Mul(g.Mul(half, x), gate),
    lambda g, x, gate, half: g.Mul(x, g.Mul(half, gate)),
    lambda g, x, gate, half: g.Div(g.Mul(gate, x), g.Reciprocal(half)),
]


def gelu(g, x, form="erf", order=0, factor=1.0, half=0.5, dtype=np.float32):
    """Gives the result and one of its intermediates."""

    def c(value):
        return g.constant(value, dtype)

    slope = math.sqrt(2 / math.pi)
    if form == "erf":
        curve = g.Erf(g.Div(x, c(math.sqrt(2) * factor)))
    elif form == "tanh":
        curve = g.Tanh(g.Mul(c(slope), g.Add(x, g.Mul(c(0.044715 * factor), g.Pow(x, c(3))))))
    else:
        curve = g.Tanh(g.Mul(g.Mul(x, c(slope)), g.Add(c(1), g.Mul(g.Mul(c(0.044715 * factor), x), x))))
    return GELU_ORDERS[order](g, x, g.Add(c(1), curve), c(half)), curve


def norm(g, x, centred, style=0, axis=-1, epsilon=1e-3, keepdims=1):
    """Gives the result, without scale or shift, and one of its intermediates."""

    def mean(value):
        return g.ReduceMean(value, g.ints(axis), keepdims=keepdims)

    def centre():
        return g.Sub(x, mean(x)) if centred else x

    d = centre()
    variance = mean(g.Mul(d, d) if style % 2 else g.Pow(d, g.number(2)))
    total = g.Add(*(variance, g.number(epsilon))[:: 1 if style < 2 else -1])
    result = [
        lambda: g.Div(centre(), g.Sqrt(total)),
        lambda: g.Mul(d, g.Reciprocal(g.Sqrt(total))),
        lambda: g.Mul(g.Div(g.number(1), g.Sqrt(total)), d),
        lambda: g.Mul(d, g.Pow(total, g.number(-0.5))),
    ][style]()
    return result, variance


def attend(g, q, k, v, rank=4, scale="scores", masked=lambda scores: scores, guard=False, axis=-1):
    """Gives the result and the softmax's."""
    q = g.Mul(q, g.number(0.6)) if scale in ("q", "both") else q
    k = g.Div(k, g.number(1.7)) if scale == "k" else k
    k = g.Transpose(k, perm=[*range(rank - 2), rank - 1, rank - 2])
    scores = g.MatMul(q, g.Mul(g.number(0.6), k) if scale == "both" else k)
    weights = g.Softmax(masked(g.Div(scores, g.number(2.3)) if scale == "scores" else scores), axis=axis)
    return g.MatMul(g.Where(g.IsNaN(weights), g.number(0), weights) if guard else weights, v), weights


def split_heads(g, x, heads, width):
    return g.Transpose(g.Reshape(x, g.ints(0, 0, heads, width)), perm=[0, 2, 1, 3])


def join_heads(g, x):
    return g.Reshape(g.Transpose(x, perm=[0, 2, 1, 3]), g.ints(0, 0, -1))


def gated(g, gate, up, order=0):
    sigmoid = g.Sigmoid(gate)
    return [
        lambda: g.Mul(g.Mul(gate, sigmoid), up),
        lambda: g.Mul(gate, g.Mul(up, sigmoid)),
        lambda: g.Mul(sigmoid, g.Mul(up, gate)),
    ][order]()
