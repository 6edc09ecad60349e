"""ONNX files for tests, and the source that a recipe makes of one."""

import numpy as np
import onnx

from tensorsmith.compiler.export.onnx_source import OnnxSource
from tensorsmith.compiler.recipe import load_recipe
from tensorsmith.progress import Progress


def parse(text, opset=23, domains="", **weights):
    """A model from ONNX's text form of a graph."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{domains}]> {text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in weights.items()
    )
    return model


def open_file(path):
    recipe = path.with_name("recipe.yaml")
    recipe.write_text(f"name: test\nmodel: {{onnx: {path.name}}}\n")
    return OnnxSource(load_recipe(recipe), Progress())


def open_proto(model, folder):
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return open_file(folder / "model.onnx")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)
