"""One attention layer with a pool, random sequences for it, and their attention computed plainly in NumPy."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect import causal_attention
from tensorsmith.dialect.causal_attention import Attention, Heads
from tensorsmith.passes.page_kv import PageKV
from tests.graphs import Sketch

FORMATS = ["fp32", "fp16", "int8", "fp8"]
GROUPED = Heads(6, 2, 16, 16, 0.3, rotary="halves", rotary_size=16)
SHAPES = {
    "grouped": GROUPED,
    "one kv head, odd sizes": Heads(5, 1, 7, 11, 0.4),
    "ungrouped, partly turned": Heads(2, 2, 22, 56, 0.2, rotary="pairs", rotary_size=10),
    "wide": Heads(8, 2, 80, 48, 0.1, rotary="halves", rotary_size=36),
    "small window": replace(GROUPED, window=3),
    "large window, capped": replace(GROUPED, window=37, softcap=1.5),
}


def unpaged(shape, packed=False):
    g = Sketch()
    widths = {"q": sum(shape.widths)} if packed else dict(zip("qkv", shape.widths, strict=True))
    if shape.rotary != "none":
        widths |= dict.fromkeys(["cos", "sin"], shape.rotary_size // 2)
    given = {name: g.input(name, [1, "tokens", width]) for name, width in widths.items()}
    positions = g.input("position_ids", ["tokens"], np.int64)
    q, k, v, cos, sin = (given.get(name) for name in ["q", "k", "v", "cos", "sin"])
    return g.finish(y=causal_attention.write(g, Attention(shape, q, k, v, positions, cos, sin)))


def paged(shape, format, block_size, packed=False):
    return PageKV(format, block_size, context=1024)(unpaged(shape, packed)).model


@dataclass
class Sequence:
    shape: Heads
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    angles: np.ndarray

    @classmethod
    def random(cls, shape, length, seed):
        rng = np.random.default_rng(seed)
        widths = [*shape.widths, shape.rotary_size // 2]
        return cls(shape, *(rng.standard_normal((length, width), np.float32) for width in widths))

    def feeds(self, first, last, packed):
        arrays = (
            {"q": np.hstack([self.q, self.k, self.v])} if packed else {"q": self.q, "k": self.k, "v": self.v}
        )
        if self.shape.rotary != "none":
            arrays |= {"cos": np.cos(self.angles), "sin": np.sin(self.angles)}
        return {name: array[first:last] for name, array in arrays.items()}

    def expected(self, format="fp32"):
        shape, length = self.shape, len(self.q)
        q = self._turn(self.q.reshape(length, shape.heads, -1))
        k = self._turn(self.k.reshape(length, shape.kv_heads, -1))
        v = self.v.reshape(length, shape.kv_heads, -1)
        k, v = (np.repeat(rounded(each, format), shape.heads // shape.kv_heads, axis=1) for each in (k, v))
        scores = np.einsum("thc,shc->hts", q, k, dtype=np.float64) * shape.scale
        if shape.softcap:
            scores = shape.softcap * np.tanh(scores / shape.softcap)
        behind = np.arange(length)[:, None] - np.arange(length)
        scores[:, (behind < 0) | (behind >= (shape.window or length))] = -np.inf
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return np.einsum("hts,shc->thc", weights / weights.sum(-1, keepdims=True), v).reshape(length, -1)

    def _turn(self, x):
        size = self.shape.rotary_size
        halves = slice(0, size // 2), slice(size // 2, size)
        a, b = (slice(0, size, 2), slice(1, size, 2)) if self.shape.rotary == "pairs" else halves
        cos, sin, turned = np.cos(self.angles)[:, None], np.sin(self.angles)[:, None], x.copy()
        turned[..., a], turned[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., b] * cos + x[..., a] * sin
        return turned


def rounded(x, format):
    if format == "fp32":
        return x
    if format == "fp16":
        return x.astype(np.float16).astype(np.float32)
    scale = np.abs(x).max(-1, keepdims=True) / np.float32(127 if format == "int8" else 448)
    e4m3 = ir.DataType.FLOAT8E4M3FN.numpy()
    return (np.rint(x / scale) if format == "int8" else (x / scale).astype(e4m3).astype(np.float32)) * scale


def join(sequences, spans, packed=False):
    """The feeds of one step, but for the pool's. `spans` maps a sequence's number to its first and last token."""
    parts = [sequences[number].feeds(*span, packed) for number, span in spans.items()]
    feeds = {name: np.concatenate([part[name] for part in parts])[None] for name in parts[0]}
    return feeds | {"position_ids": np.concatenate([np.arange(*span) for span in spans.values()])}


def stale_pool(model, blocks):
    """A pool in which every byte is 255: NaN as a float of any width, and as E4M3."""
    pool = {
        value.name: np.empty((blocks, *value.shape.dims[1:]), value.dtype.numpy())
        for value in model.graph.inputs
        if value.name.startswith("pool.")
    }
    for array in pool.values():
        array.view(np.uint8)[...] = 255
    return pool


def play(run, model, block_size, sequences, chunks):
    """Each sequence's results and the last pool. `chunks` has, for each sequence, its tokens in each step."""
    needs = [-(-len(sequence.q) // block_size) for sequence in sequences]
    free = iter(np.random.default_rng(0).permutation(sum(needs)) + 1)
    tables = np.zeros((len(sequences), max(needs) + 1), np.int64)
    for row, need in enumerate(needs):
        tables[row, :need] = [next(free) for _ in range(need)]
    pool, results = stale_pool(model, sum(needs) + 1), [[] for _ in sequences]
    packed = all(value.name != "k" for value in model.graph.inputs)
    for step in range(max(map(len, chunks))):
        spans = {
            number: (sum(sizes[:step]), sum(sizes[: step + 1]))
            for number, sizes in enumerate(chunks)
            if step < len(sizes) and sizes[step]
        }
        owners = np.concatenate([np.full(last - first, number) for number, (first, last) in spans.items()])
        outputs = run(
            join(sequences, spans, packed) | pool | {"sequence_ids": owners, "block_tables": tables}
        )
        pool = {name: outputs[f"updated_{name}"] for name in pool}
        for number in spans:
            results[number].append(outputs["y"][0, owners == number])
    return [np.concatenate(parts) for parts in results], pool


MIXED = [[15, 1, 1, 47, 1, 1, 70], [1, 1, 0, 30, 1], [0, 64, 1, 1], [0, 0, 0, 0, 0, 0, 1]]
"""Prefill beside decode, with lengths on both sides of the edges of blocks and of the kernel's tiles."""


def mixed_sequences(shape):
    return [Sequence.random(shape, sum(sizes), seed) for seed, sizes in enumerate(MIXED)]
