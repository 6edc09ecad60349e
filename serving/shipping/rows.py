"""Whether Triton's idea of a batch, a first axis that all tensors share, fits a model."""

from __future__ import annotations

from tensorsmith.signature import Signature


def rows_come_first(signature: Signature) -> bool:
    """True if requests can be joined end to end, and their outputs cut apart, with no change to an answer.

    Flat bags cannot: their offsets would have to be shifted.
    """
    name = signature.batch_name()
    return (
        signature.independent_rows
        and name is not None
        and signature.axes[name].lowest <= 1
        and all(
            spec.batch_axis == 0 and spec.shape[0] == name and name not in spec.shape[1:]
            for spec in signature.inputs
        )
        and all(spec.batch_axis == 0 and name not in spec.shape[1:] for spec in signature.outputs)
        and not any(spec.offsets for spec in signature.inputs)
    )
