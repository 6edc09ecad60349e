import numpy as np
import onnx
import onnx_ir as ir
import pytest

import tensorsmith
from tests.graphs import run_standard
from tests.onnx_files import normal, parse

NORM = """m = ReduceMean <axes = [-1], keepdims = {keep}> (x) d = Sub({centred})
    p = Constant <value = float {{{power}}}> () e = Constant <value = float{rank} {{0.25}}> ()
    q = Pow(d, p) v = ReduceMean <axes = [-1], keepdims = {keep}> (q) a = Add(v, e) r = Sqrt(a)
    n = Div({ratio}) s = Mul(n, scale) y = Add(s, shift)"""
REGULAR = {"keep": 1, "centred": "x, m", "power": 2, "rank": "", "ratio": "d, r"}
CHANGES = [{"keep": 0}, {"centred": "m, x"}, {"power": 4}, {"rank": "[1, 1, 1, 1]"}, {"ratio": "r, d"}]
LOOKALIKES = [
    *(NORM.format(**REGULAR | change) for change in CHANGES),
    "a = Add(x, z) y = LayerNormalization <axis = 1> (a, scale, shift)",
    "o = Constant <value = float[1] {1.5}> () a = Add(x, z) y = LayerNormalization(a, o)",
    "o = Constant <value = float[1, 1, 1, 1] {1}> () i = Div(o, x) p = Mul(i, z) y = Abs(p)",
]


def compiled(body, folder):
    text = f"g (float[6, 6, 6] x, float[6, 6, 6] z) => (y) {{ {body} }}"
    model = parse(text, 17, scale=normal(6), shift=normal(7)[1:])
    onnx.save(model, folder / "model.onnx")
    (folder / "recipe.yaml").write_text("name: m\nmodel: {onnx: model.onnx}\npasses: {fuse: false}\n")
    return model, tensorsmith.compile(folder / "recipe.yaml", folder / "out")


@pytest.mark.parametrize("body", LOOKALIKES, ids=range(len(LOOKALIKES)))
def test_a_lookalike_keeps_its_answer(body, tmp_path):
    model, artifact = compiled(body, tmp_path)
    x, z = normal(2, 6, 6, 6)
    with tensorsmith.load(artifact) as engine:
        found = engine.run({"x": x, "z": z})["y"]
    expected = run_standard(ir.from_proto(model), {"x": x, "z": z})["y"]
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4, strict=True)


def test_a_regular_norm_is_left_for_onnx_runtime_to_fuse(tmp_path):
    _, artifact = compiled(NORM.format(**REGULAR), tmp_path)
    assert "Sum" not in [node.op_type for node in onnx.load(artifact / "cpu/model.onnx").graph.node]
