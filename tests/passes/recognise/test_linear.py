import itertools
import json

import numpy as np
import onnx_ir as ir
import pytest

from tensorsmith.dialect import embedding_bag, linear
from tensorsmith.graph.builder import ALIASES, MODULE
from tensorsmith.graph.tensors import RowTensor
from tensorsmith.passes.recognise import Recognise
from tests.graphs import Sketch, op_types, run_standard
from tests.onnx_files import normal, parse


def recognised(model, feeds, from_onnx=True):
    recognise = Recognise(from_onnx=from_onnx)
    result = recognise(model).model
    expected = run_standard(model, feeds)
    for name, array in run_standard(result, feeds).items():
        np.testing.assert_allclose(array, expected[name], rtol=1e-5, atol=1e-5, strict=True)
    return result, recognise.log


def layers(model):
    return [linear.read(node) for node in model.graph if linear.matches(node)]


@pytest.mark.parametrize("added", [None, (), (5,), (1, 5), (3, 1), (3, 5), "input"])
@pytest.mark.parametrize(("alpha", "beta"), [(1.0, 1.0), (1.0, 0.3), (-0.7, 2.0), (1.0, 0.0)])
def test_every_form_of_gemm(added, alpha, beta):
    for trans_a, trans_b in itertools.product((0, 1), repeat=2):
        g, feeds = Sketch(), {"x": normal(7, 3) if trans_a else normal(3, 7)}
        if added == "input":
            c, feeds["c"] = g.input("c", [5]), normal(5)
        else:
            c = None if added is None else g.named("c", np.asarray(normal(*added)))
        w = g.named("w", normal(5, 7) if trans_b else normal(7, 5))
        y = g.Gemm(
            g.input("x", feeds["x"].shape), w, c, alpha=alpha, beta=beta, transA=trans_a, transB=trans_b
        )
        model, _ = recognised(g.finish(y=y), feeds)
        [layer] = layers(model)
        assert "Gemm" not in op_types(model)
        assert (layer.bias is not None) == (alpha == 1 and beta != 0 and added in ((), (5,), (1, 5)))


@pytest.mark.parametrize("shape", [(7,), (3, 7), (2, 0, 7), (2, 3, 4, 7)])
def test_matmul_of_any_rank_reads_a_lazy_transpose(shape):
    g = Sketch()
    y = g.MatMul(g.input("x", shape), g.named("fc.weight", normal(7, 5)))
    model, _ = recognised(g.finish(y=y), {"x": normal(*shape)})
    assert op_types(model) == ["Linear"]
    assert layers(model)[0].name == "fc.weight"
    assert isinstance(layers(model)[0].weight.const_value, RowTensor)


def test_slices_of_a_packed_projection_get_stable_names():
    g = Sketch()
    x, w = g.input("x", ["n", 4]), g.named("attn.in_proj_weight", normal(11, 4).astype(np.float16))
    wide, bias = g.Cast(w, to=ir.DataType.FLOAT), g.named("b", normal(11))
    thirds = g.node("Split", [wide], {"num_outputs": 3}, outputs=3).outputs
    end = g.Reshape(g.Neg(g.constant(1, np.int64)), g.ints(1))
    q = g.Gemm(x, thirds[2], g.Slice(bias, g.ints(8), g.ints(99)), transB=1)
    k = g.MatMul(x, g.Slice(g.Transpose(g.Identity(wide)), g.ints(4), end, g.ints(-1)))
    model, _ = recognised(g.finish(q=q, k=k), {"x": normal(3, 4)}, from_onnx=False)
    assert op_types(model) == ["Linear", "Linear"]
    assert [layer.name for layer in layers(model)] == ["attn.in_proj_weight.8:11", "attn.in_proj_weight.4:10"]


def test_bounds_that_come_from_a_fixed_size_of_a_dynamic_input():
    g = Sketch()
    x = g.input("x", ["n", 4])
    part = g.Slice(g.named("w", normal(12, 4)), g.ints(0), g.Gather(g.Shape(x), g.ints(-1)))
    model, _ = recognised(g.finish(y=g.Gemm(x, part, transB=1)), {"x": normal(3, 4)})
    assert op_types(model) == ["Linear"]


def test_columns_of_a_weight():
    g = Sketch()
    halves = g.node("Split", [g.named("w", normal(4, 9)), g.ints(2, 7)], {"axis": 1}, outputs=2).outputs
    model, _ = recognised(g.finish(y=g.MatMul(g.input("x", ["n", 4]), halves[1])), {"x": normal(3, 4)})
    assert op_types(model) == ["Linear"]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_table_tied_to_a_head_is_one_weight(dtype):
    g = Sketch()
    table = g.named("table", normal(11, 4).astype(dtype))
    rows = g.Cast(g.Gather(table, g.input("ids", ["n"], np.int64)), to=ir.DataType.FLOAT)
    y = g.MatMul(rows, g.Transpose(g.Cast(table, to=ir.DataType.FLOAT)))
    model, _ = recognised(g.finish(y=y), {"ids": np.array([3, 10])})
    assert len(model.graph.initializers) == 1
    assert layers(model)[0].weight is embedding_bag.read(model.graph[0])[0].table


def test_a_layer_called_twice_is_one_weight_and_named_by_its_caller():
    g = Sketch()
    w = g.named("a.weight", normal(6, 6))
    w.metadata_props[ALIASES] = json.dumps(["a.weight", "block.b.weight"])
    y = g.MatMul(g.MatMul(g.input("x", ["n", 6]), w), w)
    y.producer().metadata_props[MODULE] = "block.b"
    model, _ = recognised(g.finish(y=y), {"x": normal(3, 6)}, from_onnx=False)
    assert [layer.name for layer in layers(model)] == ["a", "block.b"]
    assert len(model.graph.initializers) == 1


def test_a_weight_read_both_ways_is_still_stored_once():
    g = Sketch()
    w = g.named("w", normal(3, 6))
    y = g.MatMul(g.Gemm(g.input("x", ["n", 6]), w, transB=1), w)
    model, log = recognised(g.finish(y=y), {"x": normal(2, 6)})
    assert op_types(model) == ["Linear", "MatMul"]
    assert list(model.graph.initializers) == ["w"]
    assert "stored once" in log.declined[0].reason


@pytest.mark.parametrize(
    "right",
    [
        lambda g: g.named("w", normal(2, 4, 3)),
        lambda g: g.named("w", normal(4)),
        lambda g: g.Slice(g.named("w", normal(8, 3)), g.ints(0), g.ints(8), g.ints(0), g.ints(2)),
        lambda g: g.Cast(g.Cast(g.named("w", normal(4, 3)), to=ir.DataType.FLOAT16), to=ir.DataType.FLOAT),
    ],
)
def test_near_misses_stay(right):
    g = Sketch()
    model, _ = recognised(g.finish(y=g.MatMul(g.input("x", ["n", 4]), right(g))), {"x": normal(5, 4)})
    assert op_types(model)[-1] == "MatMul"


def test_a_branch_keeps_its_own_product_and_the_weight():
    text = """g (float[n, 4] x, bool c) => (float[n, 3] y, float[n, 3] z) {
        y = MatMul(x, w)
        z = If(c) <then_branch = a () => (float[n, 3] p) { p = MatMul(x, w) },
                   else_branch = b () => (float[n, 3] q) { q = Neg(y) }> }"""
    source = ir.from_proto(parse(text, w=normal(4, 3)))
    model, _ = recognised(source, {"x": normal(5, 4), "c": np.array(True)})
    assert [node.op_type for node in model.graph.all_nodes()] == ["Linear", "If", "MatMul", "Neg"]
