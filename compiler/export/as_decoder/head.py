"""Has a step give logits for the wanted rows only, and pick those before the output head where it can."""

from __future__ import annotations

import onnx_ir as ir

from tensorsmith.compiler.export.as_decoder.flow import downstream
from tensorsmith.decoder import LOGITS
from tensorsmith.dialect import linear
from tensorsmith.graph.builder import Builder, replace, required
from tensorsmith.passes.fuse.matching import is_op
from tensorsmith.passes.fuse.views import RESHAPES

BY_ELEMENT = ("Identity", "Cast", "Add", "Sub", "Mul", "Div", "Tanh", "Clip", "Min", "Max", "Where")


def pick_rows(graph: ir.Graph, vocabulary: int) -> bool:
    """Returns whether the head runs on the wanted rows alone."""
    rows, chain = graph.inputs[2], _from_head(graph, vocabulary)
    build = Builder(graph)
    if chain:
        before = Builder.before(chain[0])
        chain[0].replace_input_with(0, before.Gather(before.Flatten(chain[0].inputs[0], axis=-1), rows))
    result = graph.outputs.pop()
    for node in chain:
        result = node.outputs[0]
        result.shape = None
        if is_op(node, *RESHAPES):
            result = required(node, 0)
            replace(node.outputs[0], result)
    result = build.Cast(build.Reshape(result, build.ints(-1, vocabulary)), to=ir.DataType.FLOAT)
    result = result if chain else build.Gather(result, rows)
    result.name, result.dtype, result.shape = LOGITS, ir.DataType.FLOAT, ir.Shape(["rows", vocabulary])
    graph.outputs.append(result)
    return bool(chain)


def _from_head(graph: ir.Graph, vocabulary: int) -> list[ir.Node]:
    """The last product with a weight and the nodes after it, if those treat each row alike. Otherwise nothing."""
    varying = downstream(graph, graph.inputs)
    chain: list[ir.Node] = []
    value = graph.outputs[0]
    while (node := value.producer()) and value.shape is not None and value.shape[-1:] == (vocabulary,):
        operands = [each for each in node.inputs if each in varying]
        if len(value.uses()) != bool(chain) or (len(operands) != 1 and not is_op(node, *RESHAPES)):
            break
        chain.insert(0, node)
        if (linear.matches(node) or is_op(node, "MatMul")) and operands[0] is node.inputs[0]:
            return chain
        by_row = is_op(node, "LogSoftmax") and node.attributes.get_int("axis", -1) == -1
        if not (by_row or is_op(node, *BY_ELEMENT, *RESHAPES)) or operands[0] is None:
            break
        value = operands[0]
    return []
