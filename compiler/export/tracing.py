"""Runs PyTorch's exporter on a module, and checks that the axes stayed dynamic."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

import onnx_ir as ir
import torch
from torch.export._patches import (
    register_gru_while_loop_decomposition,
    register_lstm_while_loop_decomposition,
)

from tensorsmith.compiler.export.attention import translate_attention
from tensorsmith.compiler.export.bounds import Bounds
from tensorsmith.compiler.export.calling import Caller
from tensorsmith.compiler.export.complex_axes import UnsqueezeAsReal
from tensorsmith.compiler.export.example import Example, Limits
from tensorsmith.compiler.export.failures import explain_export
from tensorsmith.compiler.export.lookups import MarkLookups
from tensorsmith.compiler.export.pooling import ReduceWholeWindows
from tensorsmith.compiler.export.tidying import tidy
from tensorsmith.dialect import OPSET
from tensorsmith.errors import ModelError
from tensorsmith.signature import TensorSpec


class _MarkingCaller(Caller):
    def forward(self, inputs: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        with MarkLookups(), ReduceWholeWindows(), UnsqueezeAsReal():
            return super().forward(inputs)


def _is_said_to_be_causal(mask: object, is_causal: bool | None = None, size: object = None) -> bool:
    """PyTorch's transformers branch on a mask's values to find a causal one. Applying it gives the same answer."""
    return bool(is_causal)


def trace(
    caller: Caller, specs: Sequence[TensorSpec], limits: Mapping[str, Limits], example: Example
) -> tuple[ir.Model, Bounds]:
    """The graph, whose weights are views of the module's, and the sizes of each axis that the trace holds for."""
    dynamic = [
        {
            index: torch.export.Dim.AUTO
            for index, axis in enumerate(spec.shape)
            if isinstance(axis, str) and not limits.get(axis, Limits()).fixed
        }
        for spec in specs
    ]
    try:
        # On a failure the tracer prints the graph so far.
        with (
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
            torch.no_grad(),
            # The exporter uses these for its first trace only, and its second gives outputs the example's length.
            register_lstm_while_loop_decomposition(),
            register_gru_while_loop_decomposition(),
            patch.object(torch.nn.modules.transformer, "_detect_is_causal_mask", _is_said_to_be_causal),
        ):
            program = torch.onnx.export(
                _MarkingCaller(caller.model, caller.names, widen=caller.widen),
                ([each.clone() for each in example.inputs],),
                dynamic_shapes=(dynamic,),
                opset_version=OPSET,
                dynamo=True,
                optimize=False,
                verbose=False,
                custom_translation_table={
                    torch.ops.aten.scaled_dot_product_attention.default: translate_attention
                },
            )
    except Exception as error:
        raise explain_export(error, caller.model) from error
    if program is None or program.exported_program is None:
        raise RuntimeError("the exporter returned no program")
    model: ir.Model = program.model
    traced = _axis_symbols(model, specs)
    # Axes that the model ties share a symbol, which goes by `batch` if that is one of them.
    symbols = {symbol: axis for axis, symbol in sorted(traced, key=lambda pair: pair[0] == "batch")}
    ranges: Bounds = {}
    for symbol, span in program.exported_program.range_constraints.items():
        if axis := symbols.get(str(symbol)):
            ranges[axis] = int(max(span.lower, 0)), int(span.upper) if span.upper < 2**31 else None
    for axis, size in example.sizes.items():
        frozen = axis not in dict(traced) or ranges.get(axis) == (size, size)
        if frozen and not limits.get(axis, Limits()).fixed:
            raise ModelError(
                f"the model freezes axis {axis!r} at {size}, the size that it was traced with. Look in "
                "forward() for int() or a Python loop over that size, and use x.shape and tensor operators "
                "instead; or give the inputs a fixed size there"
            )
    tidy(model, caller.model, specs, list(example.outputs), symbols)
    return model, ranges


def _axis_symbols(model: ir.Model, specs: Sequence[TensorSpec]) -> list[tuple[str, str]]:
    """Each dynamic axis, with the exporter's symbol or expression for it, once for each input that has it."""
    return [
        (axis, str(size))
        for value, spec in zip(model.graph.inputs, specs, strict=True)
        for size, axis in zip(value.shape or (), spec.shape, strict=True)
        if isinstance(axis, str) and not str(size).isdigit()
    ]
