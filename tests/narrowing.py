"""Inputs like a real layer's, and a short way to calibrate and run `quantize`."""

import numpy as np
import onnx_ir as ir

from tensorsmith.compiler.calibration import calibrate
from tensorsmith.dialect import linear
from tensorsmith.dialect.linear import Linear, Part
from tensorsmith.passes.quantize import Quantize
from tensorsmith.passes.quantize.plan import WeightPlan
from tensorsmith.progress import Progress
from tests.onnx_files import normal


def correlated(rows, channels, seed=0):
    """A few shared causes and some noise, with every 23rd channel far louder. Only the rows depend on `seed`."""
    random = np.random.default_rng(seed)
    causes = random.standard_normal((rows, channels // 6)) @ normal(channels // 6, channels)
    x = causes / np.sqrt(channels // 6) + 0.25 * random.standard_normal((rows, channels))
    return (x * np.where(np.arange(channels) % 23 == 5, 12, 1)).astype(np.float32)


def dense(g, x, name, weight, rank=2, **fields):
    """`weight` is an array, or a value that other nodes read too."""
    value = g.named(f"{name}.weight", weight) if isinstance(weight, np.ndarray) else weight
    x.dtype, x.shape = ir.DataType.FLOAT, x.shape or ir.Shape([None] * rank)
    return linear.write(g, Linear(x, value, (Part(name, value.shape[0]),), value.shape[1], **fields))


def narrow(model, *plan, batches=None, scratch=None, **options):
    """The narrowed model, and the pass. The scratch folder's name keeps one test's cache from another's."""
    narrowing = Quantize(WeightPlan(*plan, **options), from_onnx=False)
    if batches:
        calibrate(narrowing, model, batches, str(scratch), scratch, Progress())
    return narrowing(model).model, narrowing


def error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)
