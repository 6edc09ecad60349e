"""Writes the reply to an inference request."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import orjson

from tensorsmith.serving.calls import Answer, Refusal
from tensorsmith.serving.inference.tensors import TYPES
from tensorsmith.signature import Array

PIECE = 1 << 16
"""The values encoded in one call, during which no other thread runs."""
DATATYPES = {np.dtype(dtype): datatype for dtype, (datatype, _) in TYPES.items()}


def write_reply(
    model: str, request_id: str | None, answer: Answer, wanted: Mapping[str, bool]
) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary tensors follow that."""
    outputs, tail = [], []
    for name, binary in wanted.items():
        array = answer.outputs[name]
        entry: dict[str, object] = {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
        if binary:
            entry["parameters"] = {"binary_data_size": array.nbytes}
            tail.append(array.ravel().data)
        else:
            entry["data"] = array.ravel() if array.size <= PIECE else _in_pieces(array.ravel())
        outputs.append(entry)
    reply: dict[str, object] = {"model_name": model, "model_version": answer.version, "outputs": outputs}
    if (known := answer.id or request_id) is not None:
        reply["id"] = known
    if answer.parameters:
        reply["parameters"] = answer.parameters
    text = orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY)
    # That is how orjson writes NaN and infinity.
    if b"null" in text:
        for name, binary in wanted.items():
            if not binary and not np.isfinite(answer.outputs[name]).all():
                raise Refusal(
                    422,
                    f"output {name!r} holds NaN or infinity, which JSON cannot carry. Check the inputs, or ask for "
                    "it in binary with parameters.binary_data_output",
                )
    return (b"".join([text, *tail]), len(text)) if tail else (text, None)


def _in_pieces(flat: Array) -> orjson.Fragment:
    pieces = (
        orjson.dumps(flat[start : start + PIECE], option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]
        for start in range(0, len(flat), PIECE)
    )
    return orjson.Fragment(b"[%b]" % b",".join(pieces))
