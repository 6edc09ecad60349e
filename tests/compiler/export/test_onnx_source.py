import os

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tensorsmith.errors import ModelError, RecipeError
from tensorsmith.graph.builder import MODULE
from tensorsmith.graph.tensors import FileTensor
from tests.graphs import op_types, run_standard
from tests.onnx_files import normal, open_file, open_proto, parse

AFFINE = "g (float[n, 40] x) => (float[n, 30] y) { y = MatMul(x, w) }"


def agreeing(source, **feeds):
    model = source.export()
    assert model.opset_imports[""] >= 23
    expected, found = source.run(feeds), run_standard(model, feeds)
    assert list(found) == list(expected)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-4, atol=1e-5, strict=True)
    return model


def shapes(values):
    return {
        value.name: [size if isinstance(size, int) else size.value for size in value.shape]
        for value in values
    }


def floats(name, *values):
    return f"{name} = Constant <value = float[{len(values)}] {{{', '.join(map(str, values))}}}> ()"


OLD_FORMS = [
    (7, 'y = Upsample <scales = [1.0, 1.0, 2.0, 1.5], mode = "nearest"> (x)'),
    (7, floats("c", 1, 2, 3, 4) + " y = BatchNormalization <spatial = 1> (x, c, c, c, c)"),
    (9, floats("s", 1, 1, 2, 3) + ' y = Upsample <mode = "linear"> (x, s)'),
    (9, "y = Slice <starts = [1, -3], ends = [3, 99], axes = [1, 3]> (x)"),
    (9, "y, i = TopK <k = 2, axis = 2> (x)"),
    (9, "y, mask = Dropout <ratio = 0.4> (x)"),
    (9, "i = ArgMax <axis = 1> (x) u = ReduceMin <axes = [1]> (x) y = Scatter <axis = 1> (x, i, u)"),
    (10, floats("s", 1, 1, 0.6, 1.7) + " y = Resize(x, s)"),
    (10, floats("s", 1, 1, 0.6, 1.7) + ' y = Resize <mode = "linear"> (x, s)'),
    (10, "y = Pad <pads = [0, 0, 1, 2, 0, 0, 0, 1], value = 1.5> (x)"),
    (10, 'y = Pad <pads = [0, 0, 1, 2, 0, 0, 0, 1], mode = "reflect"> (x)'),
    (
        10,
        "d = Cast <to = 11> (x) p = Pad <pads = [0, 0, 1, 2, 0, 0, 0, 1], value = 2.0> (d) y = Cast <to = 1> (p)",
    ),
    (10, "y = Clip <max = 0.3> (x)"),
    (11, floats("e") + " s = Constant <value = int64[4] {2, 4, 7, 3}> () y = Resize(x, e, e, s)"),
    (11, floats("e") + floats("s", 1, 1, 2, 0.7) + " y = Resize(x, e, s)"),
    (11, "y = Softmax(x)"),
    (11, "y = Softmax <axis = 3> (x)"),
    (12, "y = LogSoftmax <axis = -2> (x)"),
    (12, "y = Hardmax <axis = 2> (x)"),
    (12, "u = Unsqueeze <axes = [0, -1]> (x) y = Squeeze <axes = [0]> (u)"),
    (12, "a, y = Split <axis = 2, split = [2, 3]> (x)"),
    (12, "y = ReduceSum <axes = [1, -1], keepdims = 0> (x)"),
    (16, 'y = GridSample <mode = "bicubic"> (x, grid)'),
    (17, "a, y = Split <axis = 3> (x)"),
    *(
        (17, f"a = Abs(x) y = Reduce{kind} <axes = [2]> (a)")
        for kind in ("Mean", "Max", "L2", "LogSum", "Prod")
    ),
    (17, "y = ReduceMean(x)"),
    (15, "y = MeanVarianceNormalization(x)"),
    (17, "m = ReduceMax <axes = [3]> (x) y = DFT(m)"),
    (19, "m = ReduceMax(x, last) y = DFT <axis = 2> (m)"),
    (18, floats("s", 2, 3) + floats("b", -1, 4) + " y = GroupNormalization <num_groups = 2> (x, s, b)"),
    (
        14,
        floats("s", 1, 2, 3, 4, 5, 6) + " y = SimplifiedLayerNormalization <axis = -1, epsilon = 0.1> (x, s)",
    ),
    (21, "y = AveragePool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (x)"),
    (22, "y = Softmax <axis = 1> (x)"),
]


@pytest.mark.parametrize(("opset", "body"), OLD_FORMS)
@pytest.mark.parametrize("in_branch", [False, True])
def test_old_operators_keep_their_meaning(tmp_path, opset, body, in_branch):
    if in_branch:
        branch = f"b () => (y) {{ {body} }}"
        body = f"out = If(go) <then_branch = {branch}, else_branch = {branch}>"
    text = f"g (float[n, 4, 5, 6] x, bool go) => ({'out' if in_branch else 'y'}) {{ {body} }}"
    weights = {"grid": normal(2, 3, 3, 2), "last": np.array([3])}
    proto = parse(text.replace("[n,", "[2,") if "grid" in body else text, opset, **weights)
    agreeing(open_proto(proto, tmp_path), x=normal(2, 4, 5, 6), go=np.array(True))


def test_an_operator_that_the_runtime_has_only_in_old_versions_is_named(tmp_path):
    text = "g (float[1, 2, 5, 6] x, float[k, 4] boxes, int64[k] rows) => (y) { y = RoiAlign(x, boxes, rows) }"
    with pytest.raises(ModelError, match=r"lacks an operator.*RoiAlign"):
        open_proto(parse(text, 13), tmp_path).export()


def test_a_newer_operator_set_stays(tmp_path):
    model = parse("g (float[n, 40] x) => (float[n, 40] y) { y = Swish(x) }", 24)
    assert open_proto(model, tmp_path).export().opset_imports[""] == 24


def test_an_old_softmax_over_the_last_axis_stays_one_node_after_a_computed_reshape(tmp_path):
    text = """g (float[n, 40] x) => (y) { s = Shape(x) first = Constant <value = int64[1] {0}> ()
        n = Gather(s, first) rest = Constant <value = int64[2] {5, 8}> () shape = Concat <axis = 0> (n, rest)
        r = Reshape(x, shape) y = Softmax <axis = 2> (r) }"""
    assert "Flatten" not in op_types(agreeing(open_proto(parse(text, 11), tmp_path), x=normal(3, 40)))


def test_functions_constants_and_weights_listed_as_inputs(tmp_path):
    text = """g (float[n, 2] x, float[2] w) => (float[n, 2] y, float[n, 2] x) { h = local.twice(x) y = Add(h, w) }
    <domain: "local", opset_import: ["": 12]>
    twice (a) => (b) { k = Constant <value_float = 2.0> () s = Softmax(a) b = Mul(s, k) }"""
    model = agreeing(open_proto(parse(text, 12, ', "local": 1', w=normal(2)), tmp_path), x=normal(3, 2))
    assert op_types(model)[:3] == ["Softmax", "Mul", "Add"]
    assert [value.name for value in model.graph.inputs] == ["x"]
    assert not model.functions


def test_other_domains_stay_and_their_outputs_are_measured(tmp_path):
    text = """g (float[?, 3] x) => (float[1, 3] y) {
        s = ai.onnx.ml.Scaler <scale = [2.0], offset = [1.0]> (x) h = com.microsoft.Gelu(s) y = Relu(h) }"""
    model = agreeing(
        open_proto(parse(text, 15, ', "ai.onnx.ml": 2, "com.microsoft": 1'), tmp_path), x=normal(5, 3)
    )
    assert shapes(model.graph.outputs) == {"y": ["batch", 3]}
    assert model.graph.outputs[0].dtype == ir.DataType.FLOAT


def test_stale_shapes_are_dropped(tmp_path):
    text = """g (float[n, 2, 3] x) => (float[1, 6] y) <float[1, 2, 3] h> {
        h = Relu(x) rows = Shape <end = 1> (h) to = Concat <axis = 0> (rows, rest) y = Reshape(h, to) }"""
    model = agreeing(open_proto(parse(text, rest=np.array([-1])), tmp_path), x=normal(5, 2, 3))
    assert shapes(model.graph.outputs) == {"y": ["n", 6]}


@pytest.mark.parametrize("unknown", [None, -1, 0, "?", "unk__3", "-1"])
def test_unnamed_axes_share_a_name_only_where_they_must_be_equal(tmp_path, unknown):
    text = """g (float[a, a] items, float[a, a] mask, float[a] bag, float[a, a] user) => (y) {
        m = Mul(items, mask) s = ReduceSum(m, one) t = ReduceSum(bag) u = ReduceSum(user, one) y = Sum(s, t, u) }"""
    proto = parse(text, one=np.array([1]))
    for size in (size for value in proto.graph.input for size in value.type.tensor_type.shape.dim):
        size.Clear()
        if unknown is not None:
            setattr(size, "dim_param" if isinstance(unknown, str) else "dim_value", unknown)
    feeds = {"items": normal(3, 5), "mask": normal(3, 5), "bag": normal(9), "user": normal(3, 2)}
    model = agreeing(open_proto(proto, tmp_path), **feeds)
    assert shapes((*model.graph.inputs, *model.graph.outputs)) == {
        "items": ["batch", "items_1"],
        "mask": ["batch", "items_1"],
        "bag": ["bag_0"],
        "user": ["batch", "user_1"],
        "y": ["batch", 1],
    }


def test_a_name_used_loosely_stays_with_the_rows(tmp_path):
    text = "g (float[N] bag, float[N, N] x) => (float[N, N] y) { t = ReduceSum(bag) y = Add(x, t) }"
    source = open_proto(parse(text), tmp_path)
    assert shapes(source.export().graph.inputs) == {"bag": ["bag_0"], "x": ["N", "x_1"]}
    assert len(source.notes) == 2


def test_traced_axes_are_joined_where_they_must_be_equal_and_never_parted(tmp_path):
    text = """g (float[s1, s2] a, float[s3, s4] b, float[s1] c) => (y) {
        t = ReduceSum(c) both = Concat <axis = 1> (a, b) y = Add(both, t) }"""
    model = open_proto(parse(text), tmp_path).export()
    assert shapes(model.graph.inputs) == {"a": ["s1", "s2"], "b": ["s1", "s4"], "c": ["s1"]}


def test_a_size_that_depends_on_values_is_not_the_batch(tmp_path):
    model = open_proto(parse("g (float[n] x) => (y) { y = NonZero(x) }"), tmp_path).export()
    assert shapes(model.graph.outputs) == {"y": [1, "y_1"]}


def test_no_path_survives_and_the_module_does(tmp_path):
    proto, path = parse(AFFINE, w=normal(40, 30)), "/home/someone/train.py"
    for described in (proto, proto.graph, *proto.graph.node, *proto.graph.initializer, *proto.graph.input):
        described.doc_string = path
        described.metadata_props.add(key="trace", value=path)
    proto.graph.node[0].metadata_props.add(
        key="pkg.torch.onnx.name_scopes", value="['', 'top', 'top.fc', 'linear']"
    )
    model = open_proto(proto, tmp_path).export()
    assert path.encode() not in ir.to_proto(model).SerializeToString()
    assert model.graph[0].metadata_props == {MODULE: "top.fc"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g (string[n] x) => (string[n] y) { y = Identity(x) }", "input 'x' holds strings"),
        ("g (float[n] x) => (y) { y = Cast <to = 8> (x) }", "output 'y' holds strings"),
        ("g (float[n] x) => (seq(float[n]) y) { y = SequenceConstruct(x) }", "output 'y' is not a tensor"),
        ("g (bfloat16[n] x) => (float[n] y) { y = Cast <to = 1> (x) }", "input 'x' has type BFLOAT16"),
        ("g (float[] x) => (float[] y) { y = Relu(x) }", "input 'x' has no known rank"),
        ("g (float[n] x) => (float[n] y) { y = mine.Swizzle(x) }", "Swizzle"),
        ("g (float[n] x) => (float[n] y) { y = Add(x, ghost) }", "nothing computes 'ghost'"),
        ("g (float[n] x) => (float[n] y) { a = Relu(y) y = Add(x, a) }", "cycle"),
        ("g (float[n] x, int64[n] i) => (float[n] y) { y = Add(x, i) }", "int64"),
        ("g (float[n] x) => (float[n] y) { y = Relu(x) y = Neg(x) }", "not a valid ONNX model"),
    ],
)
def test_what_cannot_be_compiled_is_named(tmp_path, text, message):
    with pytest.raises(ModelError, match=message):
        open_proto(parse(text, domains=', "mine": 1'), tmp_path).export()


def test_a_failing_run_is_a_model_error(tmp_path):
    with pytest.raises(ModelError, match=r"x \[2, 3\]"):
        open_proto(parse(AFFINE, w=normal(40, 30)), tmp_path).run({"x": normal(2, 3)})


def test_a_missing_file_points_to_its_key(tmp_path):
    with pytest.raises(RecipeError, match="does not exist") as caught:
        open_file(tmp_path / "model.onnx")
    assert caught.value.key == ("model", "onnx")


def save_external(folder):
    (folder / "data").mkdir(parents=True)
    proto = parse(AFFINE, w=normal(40, 30))
    onnx.save(proto, folder / "model.onnx", save_as_external_data=True, location="data/w.bin")
    return folder / "model.onnx"


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_external_data_in_a_subfolder_and_behind_links(tmp_path, link):
    path = save_external(tmp_path / "snapshot")
    for number, file in enumerate([path, path.parent / "data/w.bin"] if link else []):
        link(file.rename(tmp_path / f"blob{number}"), file)
    source = open_file(path)
    model = agreeing(source, x=normal(3, 40))
    assert isinstance(model.graph.initializers["w"].const_value, FileTensor)
    assert list(source.hashes) == ["model.onnx", "data/w.bin"]
    np.testing.assert_allclose(
        source.run({"x": normal(3, 40)})["y"], normal(3, 40) @ normal(40, 30), atol=1e-4
    )


def test_the_key_follows_the_data(tmp_path):
    path = save_external(tmp_path / "a")
    key = open_file(path).key
    assert open_file(save_external(tmp_path / "b")).key == key
    (path.parent / "data/w.bin").write_bytes(bytes(4800))
    assert open_file(path).key != key


def test_large_inline_weights_stay_in_the_file(tmp_path):
    text = "g (float[n, 601] x) => (float[n, 503] y) { y = MatMul(x, w) }"
    source = open_proto(parse(text, w=normal(601, 503) / 25), tmp_path)
    model = agreeing(source, x=normal(3, 601))
    assert isinstance(model.graph.initializers["w"].const_value, FileTensor)
    assert list(source.hashes) == ["model.onnx"]


def test_the_operator_set_that_onnx_stamps_by_default_is_taken(tmp_path):
    model = parse(AFFINE, onnx.defs.onnx_opset_version(), w=normal(40, 30))
    assert agreeing(open_proto(model, tmp_path), x=normal(3, 40)).opset_imports[""] == 23
