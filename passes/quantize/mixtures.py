"""Encodes a mixture's experts one by one, each from the tokens that were routed to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect.experts import Experts, Gating
from tensorsmith.graph.builder import tensor_of
from tensorsmith.graph.tensors import concatenate_rows, dims, read_rows, slice_rows
from tensorsmith.passes.quantize.choices import Choice
from tensorsmith.passes.quantize.decoding import decode_rows
from tensorsmith.passes.quantize.encoding import Encoded, encode, gather_for
from tensorsmith.passes.quantize.statistics import Seen
from tensorsmith.signature import Array

GROUP_ROWS = 2048
"""An expert's share of a batch is small, so shares are joined until products with them are efficient."""


@dataclass(frozen=True)
class Routed:
    """One batch at a mixture."""

    x: Array
    exact_x: Array | None
    chosen: Array
    shares: Array


def encode_gate_up(mixture: Experts, choice: Choice, batches: Callable[[], Iterable[Routed]]) -> Encoded:
    return _encode_stack(mixture, mixture.gate_up.weight, choice, lambda expert: _tokens(expert, batches()))


def encode_down(
    mixture: Experts,
    choice: Choice,
    batches: Callable[[], Iterable[Routed]],
    gate_up: tuple[Choice, Encoded] | None,
) -> Encoded:
    """`gate_up` is how the first stack was encoded, if calibration did that."""

    def hidden(expert: int) -> Iterator[Seen]:
        span = 2 * mixture.hidden * expert, 2 * mixture.hidden * (expert + 1)
        exact = narrow = read_rows(tensor_of(mixture.gate_up.weight), *span)
        if gate_up is not None:
            narrow = decode_rows(*gate_up, mixture.features, *span)
        for seen in _tokens(expert, batches()):
            wanted = None if seen.exact_x is None else _gate(seen.exact_x @ exact.T, mixture.activation)
            yield Seen(_gate(seen.x @ narrow.T, mixture.activation), wanted, shares=seen.shares)

    return _encode_stack(mixture, mixture.down.weight, choice, hidden)


def _encode_stack(
    mixture: Experts, weight: ir.Value, choice: Choice, inputs: Callable[[int], Iterable[Seen]]
) -> Encoded:
    stack = tensor_of(weight)
    height, width = dims(stack)[0] // mixture.experts, dims(stack)[1]
    parts = []
    for expert in range(mixture.experts):
        statistics = gather_for(choice, width)
        for seen in inputs(expert):
            statistics.add(seen)
        parts.append(encode(slice_rows(stack, expert * height, (expert + 1) * height), choice, statistics))
    factors = [
        np.ones(width, np.float32) if each.input_scale is None else each.input_scale.numpy() for each in parts
    ]
    return Encoded(
        concatenate_rows([each.weight for each in parts]),
        ir.Tensor(np.concatenate([each.scales.numpy() for each in parts if each.scales is not None])),
        ir.Tensor(np.stack(factors)) if any(each.input_scale is not None for each in parts) else None,
        [expert for expert, each in enumerate(parts) if each.starved],
    )


def _tokens(expert: int, batches: Iterable[Routed]) -> Iterator[Seen]:
    group: list[tuple[Array, Array | None, Array]] = []
    for batch in batches:
        tokens, slots = np.nonzero(batch.chosen == expert)
        exact = (
            None if batch.exact_x is None or batch.exact_x.shape != batch.x.shape else batch.exact_x[tokens]
        )
        group.append((batch.x[tokens], exact, batch.shares[tokens, slots]))
        if sum(len(x) for x, _, _ in group) >= GROUP_ROWS:
            yield _joined(group)
            group = []
    if group:
        yield _joined(group)


def _joined(group: Sequence[tuple[Array, Array | None, Array]]) -> Seen:
    x, exact, shares = zip(*group, strict=True)
    wanted = None if any(each is None for each in exact) else np.concatenate(exact)
    return Seen(np.concatenate(x), wanted, shares=np.concatenate(shares))


def _gate(both: Array, activation: Gating) -> Array:
    """NumPy has no erf. For statistics, GELU's tanh form is near enough to the exact one."""
    gate, up = np.split(both, 2, axis=1)
    if activation == "relu":
        return np.asarray(np.maximum(gate, 0) * up)
    slope = gate / 2 if activation == "silu" else 0.7978846 * gate * (1 + 0.044715 * gate * gate)
    return np.asarray(gate * (1 + np.tanh(slope)) / 2 * up)
