import numpy as np
import onnx

import tensorsmith
from tests.onnx_files import normal, parse


def test_slices_of_one_weight_are_smoothed_each_for_its_own_input(tmp_path):
    text = """g (float[n, 40] x, float[n, 70] z) => (float[n, 33] y) {
        sizes = Constant <value = int64[2] {40, 70}> () top, rest = Split(w, sizes)
        a = MatMul(x, top) b = MatMul(z, rest) y = Add(a, b) }"""
    loudness = np.where(np.arange(110) % 30 == 7, 300, 1).astype(np.float32)
    weight, rows = normal(110, 33) / loudness[:, None], normal(200, 110) * loudness
    feeds = {"x": rows[:, :40], "z": rows[:, 40:]}
    onnx.save(parse(text, w=weight), tmp_path / "model.onnx")
    np.savez(tmp_path / "rows.npz", **feeds)
    (tmp_path / "recipe.yaml").write_text(
        "name: m\nmodel: {onnx: model.onnx}\npasses: {quantize: {weights: int8}}\n"
        "data: {calibration: rows.npz, validation: rows.npz}\n"
    )
    with tensorsmith.load(tensorsmith.compile(tmp_path / "recipe.yaml", tmp_path / "out")) as engine:
        assert np.linalg.norm(engine.run(feeds)["y"] - rows @ weight) < 0.03 * np.linalg.norm(rows @ weight)
