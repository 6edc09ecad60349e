"""Makes a step of a model that computes attention by itself, from its graph for whole sequences."""

from __future__ import annotations

import tempfile
from pathlib import Path

import onnx_ir as ir

from tensorsmith.compiler.export.as_decoder.ports import find_ports
from tensorsmith.compiler.export.as_decoder.positions import Limit
from tensorsmith.compiler.export.as_decoder.proof import prove
from tensorsmith.compiler.export.as_decoder.refusal import Refusal
from tensorsmith.compiler.export.as_decoder.step import make_step
from tensorsmith.compiler.export.source import Source
from tensorsmith.decoder import DecoderRecord


def step_from_graph(whole: ir.Model, record: DecoderRecord, source: Source) -> ir.Model:
    """Raises `Refusal` unless the step equals `source` and holds for the whole context."""
    with tempfile.TemporaryDirectory() as name:
        step = make_step(
            whole,
            find_ports(whole.graph),
            from_onnx=False,
            vocabulary=record.vocabulary,
            usual=record.context,
            bound=Limit(record.context),
            scratch=Path(name),
        )
        if step.context.tokens < record.context:
            raise Refusal(
                f"{step.context.reason}, so that only {step.context.tokens} of its {record.context} positions hold"
            )
        prove(step, source, record.vocabulary, Path(name))
    return step.model
