"""`Route`: turns a router's logits into the slots and shares that `GroupedLora` takes.

Its inputs are `logits` float32 [rows, heads], and the graph's `SLOTS` and `HEADS`. Its attributes are those of
`Policy`. Its outputs are `slots` int64 [rows, top_k], `shares` float32 [rows, top_k] and `chosen` int64 [rows].

| A row whose | takes | `chosen` |
| entry in `SLOTS` is not `ROUTED` | that slot alone | its first place in `HEADS`, or `BASE` |
| logits are not all finite | the `fallback` head alone | `fallback` |
| logits are finite | the `top_k` best, ties to the lower index, by their softmax | the best |

A slot that is taken alone has a share of exactly 1, and is followed by `BASE` with shares of 0.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorsmith.adapters import BASE, ROUTED
from tensorsmith.dialect import DOMAIN
from tensorsmith.graph.builder import Builder, required

OP_TYPE = "Route"


@dataclass(frozen=True)
class Policy:
    heads: int
    temperature: float = 1.0
    top_k: int = 1
    fallback: int = BASE
    """A head's index, or `BASE`."""


def matches(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type == OP_TYPE


def read(node: ir.Node) -> Policy:
    heads, top_k, fallback = (node.attributes[name].as_int() for name in ("heads", "top_k", "fallback"))
    return Policy(heads, node.attributes["temperature"].as_float(), top_k, fallback)


def write(
    build: Builder, logits: ir.Value, asked: ir.Value, heads: ir.Value, policy: Policy
) -> Sequence[ir.Value]:
    # An attribute is a float32, in which a temperature must become neither 0 nor infinite.
    floats = np.finfo(np.float32)
    attributes = {
        "heads": policy.heads,
        "temperature": min(max(float(policy.temperature), float(floats.tiny)), float(floats.max)),
        "top_k": policy.top_k,
        "fallback": policy.fallback,
    }
    outputs = build.node(OP_TYPE, [logits, asked, heads], attributes, domain=DOMAIN, outputs=3).outputs
    slots, shares, chosen = outputs
    rows = asked.shape[0] if asked.shape else None
    slots.dtype, slots.shape = ir.DataType.INT64, ir.Shape([rows, policy.top_k])
    shares.dtype, shares.shape = ir.DataType.FLOAT, ir.Shape([rows, policy.top_k])
    chosen.dtype, chosen.shape = ir.DataType.INT64, ir.Shape([rows])
    return outputs


def define(build: Builder, node: ir.Node) -> list[ir.Value]:
    policy, logits, heads = read(node), required(node, 0), required(node, 2)
    across, base, zero = build.ints(1), build.constant(BASE, np.int64), build.constant(0, np.float32)
    asked = build.Unsqueeze(required(node, 1), across)
    routed = build.Equal(asked, build.constant(ROUTED, np.int64))

    finite = build.Less(build.Abs(logits), build.constant(np.inf, np.float32))
    faults = build.ReduceSum(build.Cast(build.Not(finite), to=ir.DataType.FLOAT), across)
    scored = build.And(routed, build.Equal(faults, zero))
    ranked = [build.Where(finite, logits, zero), build.ints(policy.top_k)]
    scores, best = build.node("TopK", ranked, {"axis": 1}, outputs=2).outputs
    # Subtracting before dividing keeps a tiny temperature from making infinities of the best scores.
    gaps = build.Sub(scores, build.Gather(scores, build.ints(0), axis=1))
    shares = build.Softmax(build.Div(gaps, build.constant(policy.temperature, np.float32)), axis=1)

    fallback = build.constant(policy.fallback, np.int64)
    alone = build.Where(routed, base if policy.fallback == BASE else build.Gather(heads, fallback), asked)
    first = np.arange(policy.top_k) == 0
    unscored = build.Where(routed, fallback, _place(build, asked, heads, policy.heads))
    chosen = build.Where(scored, build.Gather(best, build.ints(0), axis=1), unscored)
    return [
        build.Where(scored, build.Gather(heads, best), build.Where(build.constant(first, bool), alone, base)),
        build.Where(scored, shares, build.constant(first, np.float32)),
        build.Squeeze(chosen, across),
    ]


def _place(build: Builder, asked: ir.Value, heads: ir.Value, count: int) -> ir.Value:
    """Where each of `asked`, `[rows, 1]`, first stands in `heads`, or `BASE`."""
    base, nowhere = build.constant(BASE, np.int64), build.constant(count, np.int64)
    same = build.And(build.Equal(asked, heads), build.Greater(asked, base))
    place = build.ReduceMin(build.Where(same, build.ints(*range(count)), nowhere), build.ints(1))
    return build.Where(build.Equal(place, nowhere), base, place)
