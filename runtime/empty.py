"""Answers a batch of no rows, which some of ONNX Runtime's operators refuse."""

from __future__ import annotations

from collections.abc import Callable

from tensorsmith.errors import RunError
from tensorsmith.signature import Batch, Signature
from tensorsmith.synthetic import synthetic_batch


def run_empty(run: Callable[[Batch], Batch], signature: Signature, batch: Batch) -> Batch:
    """Where it is refused, its answer is any row's, without the row."""
    try:
        return run(batch)
    except RunError:
        if not signature.independent_rows:
            raise
    sizes = {
        axis: size
        for spec in signature.inputs
        for axis, size in zip(spec.shape, batch[spec.name].shape, strict=True)
        if isinstance(axis, str)
    }
    sizes[signature.batch_name() or ""] += 1
    outputs = run(synthetic_batch(signature, sizes))
    return {spec.name: outputs[spec.name].take([], spec.batch_axis) for spec in signature.outputs}
