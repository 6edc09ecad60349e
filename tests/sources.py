"""Writes small PyTorch models and their recipes, and compares their exports with PyTorch."""

import textwrap

import numpy as np
import yaml

from tensorsmith.compiler.export import open_source
from tensorsmith.compiler.recipe import load_recipe
from tensorsmith.dialect.standard import lower
from tensorsmith.graph.checking import check
from tensorsmith.progress import Progress
from tests.graphs import run_standard

MODEL = """\
import torch
from torch import nn
from torch.nn import functional as F
{top}
class Net(nn.Module):
    def __init__(self):
        super().__init__()
{init}
    def forward(self, {arguments}):
{forward}
def build():
    return Net()
"""


def write_model(folder, inputs, init, forward, *, top="", weights=None, arguments=None, **recipe):
    """`inputs` maps each name to its dtype and then its shape."""
    folder.mkdir(exist_ok=True)
    init, forward = (textwrap.indent(textwrap.dedent(code).strip(), " " * 8) for code in (init, forward))
    code = MODEL.format(top=top, init=init, forward=forward, arguments=arguments or ", ".join(inputs))
    (folder / "model.py").write_text(code)
    recipe["model"] = {"torch": "model.py:build"} | ({"weights": weights} if weights else {})
    recipe["inputs"] = {name: {"dtype": dtype, "shape": shape} for name, (dtype, *shape) in inputs.items()}
    (folder / "recipe.yaml").write_text(yaml.safe_dump({"name": "net", **recipe}, sort_keys=False))
    return folder


def open_folder(folder, progress=None):
    return open_source(load_recipe(folder / "recipe.yaml"), progress or Progress())


def assert_same(source, *batches):
    model = source.export()
    check(lower(model))
    for batch in batches:
        expected, found = source.run(batch), run_standard(model, batch)
        assert list(found) == list(expected)
        for name in expected:
            np.testing.assert_allclose(found[name], expected[name], 1e-4, 2e-5, err_msg=name, strict=True)
    return model


def floats(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def ids(high, *shape, dtype=np.int64):
    return np.random.default_rng(sum(shape)).integers(0, high, shape).astype(dtype)
