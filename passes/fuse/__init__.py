"""Cleans a graph up and joins its operators into fewer, larger ones, without changing its answers."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import onnx_ir as ir

from tensorsmith.dialect import DOMAIN, VERSION
from tensorsmith.graph.checking import infer_shapes, prune
from tensorsmith.passes.base import Pass, PassLog
from tensorsmith.passes.fuse import (
    activation,
    attention,
    batch_norm,
    bias,
    conv_bias,
    gelu,
    heads,
    lookup_concat,
    lookups,
    norm_affine,
    norms,
    packed_heads,
    pooling,
    residual,
    rotary,
    siblings,
    swiglu,
)
from tensorsmith.passes.fuse.cleanup import clean_up
from tensorsmith.passes.fuse.editor import Editor, at_each_node, place
from tensorsmith.passes.fuse.matching import stored
from tensorsmith.passes.recognise.linear import recognise_linears

__all__ = ["ROUNDS", "Fuse", "find_rounding"]

# Whole formulas come first, since an epilogue would take the Add or the Mul at the edge of one.
FUSIONS: tuple[Callable[[Editor], None], ...] = (
    at_each_node("LayerNorm", norms.fuse_layer_norm),
    at_each_node("RMSNorm", norms.fuse_rms_norm),
    at_each_node("scale or shift into norm", norm_affine.fuse),
    at_each_node("GELU", gelu.fuse),
    at_each_node("attention", attention.fuse),
    at_each_node("head splitting into attention", heads.fuse),
    rotary.join,
    at_each_node("lookup with pooling", pooling.fuse),
    at_each_node("bias into convolution", conv_bias.fuse),
    at_each_node("batch norm into convolution", batch_norm.fuse),
    at_each_node("bias into linear layer", bias.fuse),
    siblings.join,
    at_each_node("packed heads into attention", packed_heads.fuse),
    at_each_node("SwiGLU", swiglu.fuse),
    at_each_node("residual into linear layer", residual.fuse),
    at_each_node("activation into linear layer", activation.fuse),
    lookups.merge,
    at_each_node("concatenation into lookups", lookup_concat.fuse),
)
MOST_ROUNDS = 10
"""One fusion can make way for another. Real models settle in two or three rounds."""
ROUNDS = "the source rounds its activations to integers, so a reordered sum would change its answers"


class Fuse(Pass):
    """Sibling layers are joined only if `precision_of` gives the same for their modules."""

    name = "fuse"

    def __init__(
        self, *, from_onnx: bool, precision_of: Callable[[str], Hashable] = lambda module: None
    ) -> None:
        super().__init__()
        self.from_onnx = from_onnx
        self.precision_of = precision_of

    def rewrite(self, model: ir.Model) -> None:
        prune(model)
        # Even the clean-up changes what ONNX Runtime fuses, and with that the last bits.
        if rounding := find_rounding(model):
            self.log.decline("every fusion", place(rounding), ROUNDS)
            return
        for _ in range(MOST_ROUNDS):
            # Only ONNX's inference sees through subgraphs, and it builds on what the last round found.
            infer_shapes(model)
            # What one round declines the next may do, so only the last round's reasons are kept.
            self.log.declined.clear()
            before = self.log.applied.total(), _known_axes(model)
            self._round(model)
            prune(model)
            if (self.log.applied.total(), _known_axes(model)) == before:
                break
        if any(node.domain == DOMAIN for node in model.graph):
            model.opset_imports[DOMAIN] = VERSION

    def _round(self, model: ir.Model) -> None:
        editor = Editor(model, self.log, self.from_onnx, self.precision_of)
        clean_up(editor)
        # The recognise pass has already reported the layers that it declines.
        recognised = PassLog(self.name, applied=self.log.applied)
        recognise_linears(model, recognised, self.from_onnx)
        prune(model)
        clean_up(editor)
        for fusion in FUSIONS:
            before = self.log.applied.total()
            fusion(editor)
            if self.log.applied.total() > before:
                clean_up(editor)


def find_rounding(model: ir.Model) -> ir.Node | None:
    return next(filter(_rounds_activations, model.graph.all_nodes()), None)


def _rounds_activations(node: ir.Node) -> bool:
    return node.op_type.startswith(("QuantizeLinear", "DynamicQuantize")) and stored(node.inputs[0]) is None


def _known_axes(model: ir.Model) -> int:
    """A count that grows with every rank and every size that is found."""
    shapes = [value.shape for node in model.graph for value in node.outputs if value.shape is not None]
    return sum(1 + sum(not shape.is_unknown_dim(axis) for axis in range(len(shape))) for shape in shapes)
