"""The native Linear equals its standard definition, row by row."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest

from tensorsmith.dialect import linear
from tensorsmith.dialect.linear import Activation, Linear, Part
from tensorsmith.dialect.packing import pack
from tensorsmith.dialect.weight_formats import BLOCK_SIZES, HEADROOM, HEADROOM_RUN, INT4_OFFSET
from tests.graphs import Sketch, run_standard
from tests.runtime.kernels.native import open_native

KINDS = [("fp16", "float"), ("int8", "float"), ("int4", "float"), ("int8", "int8"), ("int4", "int8")]


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def random_codes(format, precision, columns, inputs):
    rng = np.random.default_rng(0)
    if format == "fp16":
        return normal(columns, inputs) / np.sqrt(inputs)
    if format == "int4":
        return rng.integers(-8, 8, (columns, inputs))
    runs = rng.integers(-127, 128, (columns, -(-inputs // HEADROOM_RUN), HEADROOM_RUN))
    if precision != "float":
        load = np.maximum(runs.clip(0).sum(2), -runs.clip(None, 0).sum(2))[..., None]
        runs = np.trunc(runs * HEADROOM / np.maximum(load, HEADROOM))
    return runs.reshape(columns, -1)[:, :inputs]


def layer(format, precision, codes, *, block=32, scales=np.float32, rank=2, extras=(), **fields):
    """`scales` is an array, or the type of random ones. `extras` names the optional inputs to have."""
    g, (columns, inputs) = Sketch(), codes.shape
    leading = [f"axis{axis}" for axis in range(rank - 1)]
    if format == "int4":
        weight = pack((codes + INT4_OFFSET).astype(np.uint8), 4)
    else:
        weight = codes.astype(np.float16 if format == "fp16" else np.int8)
    if format != "fp16":
        if not isinstance(scales, np.ndarray):
            spread = 0.5 + abs(normal(columns, -(-inputs // block)))
            scales = (spread / np.sqrt(inputs) / (60 if format == "int8" else 5)).astype(scales)
        fields.update(scales=g.named("scales", scales), block_size=block)
    for name, size in [("bias", columns), ("input_scale", inputs)]:
        if name in extras:
            fields[name] = g.named(name, normal(size))
    for name in {"addend", "residual"} & set(extras):
        fields[name] = g.input(name, [*leading, f"{name}_width"])
    x, parts = g.input("x", [*leading, "features"]), (Part("a", 1), Part("b", columns - 1))
    plain = Linear(x, g.named("w", weight), parts, inputs, format=format, input_precision=precision)
    return g.finish(y=linear.write(g, replace(plain, **fields)))


def compare(model, *cases, threads=1):
    run = open_native(model, threads)
    for feeds in cases:
        expected = run_standard(model, feeds)["y"]
        np.testing.assert_allclose(run(feeds)["y"], expected, rtol=2e-5, atol=2e-5, strict=True)


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize(("format", "precision"), KINDS)
@pytest.mark.parametrize("activation", get_args(Activation))
def test_every_format_and_activation_with_all_inputs(format, precision, activation):
    extras = ["bias", "input_scale", "addend", "residual"]
    codes, width = random_codes(format, precision, 70, 77), 35 if activation == "swiglu" else 70
    model = layer(format, precision, codes, extras=extras, activation=activation, alpha=0.3)
    cases = [{"x": normal(n, 77), "addend": normal(n, 70), "residual": normal(n, width)} for n in (3, 17)]
    compare(model, *cases)


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize(("format", "precision"), KINDS)
@pytest.mark.parametrize("block", BLOCK_SIZES)
def test_every_block_size_from_one_input_to_several_slices(format, precision, block):
    for columns, inputs, scales in [(1, 1, np.float32), (16, 256, np.float32), (37, 2101, np.float16)]:
        codes = random_codes(format, precision, columns, inputs)
        model = layer(format, precision, codes, block=block, scales=scales)
        compare(model, {"x": normal(4, inputs)}, {"x": normal(103, inputs)}, threads=2)


@pytest.mark.parametrize(("format", "precision"), KINDS)
@pytest.mark.parametrize("leading", [(), (2, 3), (0,), (2, 0)])
def test_any_rank_and_no_rows(format, precision, leading):
    codes = random_codes(format, precision, 9, 40)
    model = layer(format, precision, codes, rank=len(leading) + 1, extras=["residual"])
    feeds = {"x": normal(*leading, 40), "residual": normal(*leading, 9)}
    if 0 in leading:
        assert open_native(model)(feeds)["y"].shape == (*leading, 9)
    else:
        compare(model, feeds)


@pytest.mark.parametrize(("format", "same_as"), [("int8", "int8"), ("int4", "int8"), ("fp16", "float")])
def test_auto_rounds_the_input_for_integer_weights_only(format, same_as):
    codes, feeds = random_codes(format, "auto", 9, 40), {"x": normal(5, 40)}
    expected = run_standard(layer(format, same_as, codes), feeds)["y"]
    np.testing.assert_allclose(open_native(layer(format, "auto", codes))(feeds)["y"], expected, atol=1e-5)


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize(("format", "precision"), KINDS)
@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(format, precision, activation):
    codes, x = random_codes(format, precision, 1100, 300), normal(195, 300)
    model = layer(format, precision, codes, block=64, extras=["bias"], activation=activation)
    compare(model, {"x": x}, threads=3)
    whole, run = open_native(model)({"x": x})["y"], open_native(model, threads=3)
    spans = [slice(7, 7 + rows) for rows in (1, 2, 3, 4, 5, 11, 97)]
    with ThreadPoolExecutor(4) as pool:
        for span, part in zip(spans, pool.map(lambda span: run({"x": x[span]})["y"], spans), strict=True):
            np.testing.assert_array_equal(part, whole[span])


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.parametrize("rows", [4, 12])
def test_the_largest_products_are_exact(format, rows):
    if format == "int8":
        runs = np.array(
            [[127, 1, 0, 0], [0, 0, 1, 127], [32, 32, 32, 32], [64, -64, 64, -64], [127, 0, 0, 1]]
        )
        runs = np.concatenate([runs, -runs])
        # Every pair of runs, so that a sum across two of them would overflow.
        codes = np.array([np.tile(np.r_[first, second], 32) for first in runs for second in runs])
    else:
        codes = np.tile([[7, 7], [-8, -8], [7, -8]], 128)
    x = np.tile([[127, 127], [-127, -127], [127, -127], [-127, 127]], (rows // 4, 128))
    model = layer(format, "int8", codes, block=256, scales=np.ones((len(codes), 1), np.float32))
    np.testing.assert_array_equal(open_native(model)({"x": x.astype(np.float32)})["y"], x @ codes.T)


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_halves_round_to_even(format):
    x = np.r_[127, np.arange(-15, 16) + 0.5].astype(np.float32)[None]
    model = layer(format, "int8", np.eye(32), scales=np.ones((32, 1), np.float32))
    np.testing.assert_array_equal(open_native(model)({"x": x})["y"], np.rint(x))


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_a_row_that_is_not_finite_gives_nan_and_leaves_the_others_alone(format):
    model, x = layer(format, "int8", random_codes(format, "int8", 21, 45), activation="relu"), normal(6, 45)
    x[0, 3], x[1, 44], x[2, 31], x[3], x[4] = np.nan, np.inf, -np.inf, 0, x[4] * 1e-35
    y = open_native(model)({"x": x})["y"]
    assert np.isnan(y[:3]).all()
    np.testing.assert_allclose(y[3:], run_standard(model, {"x": x[3:]})["y"], atol=1e-5)


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("activation", [name for name in get_args(Activation) if name != "swiglu"])
def test_activations_over_the_whole_range(activation):
    large = np.logspace(-20, 38, 300)
    x = np.r_[np.linspace(-100, 100, 40001), large, -large, np.inf, -np.inf, np.nan].astype(np.float32)[
        :, None
    ]
    exact = {
        "none": lambda v: v,
        "relu": lambda v: np.maximum(v, 0),
        "leaky_relu": lambda v: np.where(v < 0, v * 0.25, v),
        "gelu": lambda v: v * np.vectorize(math.erfc)(-v / math.sqrt(2)) / 2,
        "gelu_tanh": lambda v: v * (1 + np.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v**3))) / 2,
        "silu": lambda v: v / (1 + np.exp(-v)),
        "sigmoid": lambda v: 1 / (1 + np.exp(-v)),
        "tanh": np.tanh,
    }[activation]
    model = layer("fp16", "float", np.ones((1, 1)), activation=activation, alpha=0.25)
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64))
    np.testing.assert_allclose(open_native(model)({"x": x})["y"], expected, rtol=1e-6, atol=5e-7)


@pytest.mark.parametrize("run", [[127, 0, 0, 2], [-43, -43, 100, -43]])
def test_codes_without_headroom_are_refused(run):
    codes = np.zeros((3, 16))
    codes[2, 4:8] = run
    with pytest.raises(Exception, match=r"layer 'w' lack the headroom.*\[2, 4\]"):
        open_native(layer("int8", "auto", codes))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"block": 24}, "block size of 16"),
        ({"scales": np.ones((3, 1), np.float32)}, r"scales of shape \[3, 2\]"),
        ({"in_features": 41}, r"of shape \[3, 41\]"),
        ({"activation": "swiglu"}, "even number of columns"),
        ({"activation": "mish"}, "activation is 'mish'"),
    ],
)
def test_a_malformed_node_is_refused_when_it_is_loaded(fields, message):
    with pytest.raises(Exception, match=message):
        open_native(layer("int8", "float", np.ones((3, 40)), **fields))


@pytest.mark.parametrize("name", ["x", "addend", "residual"])
def test_a_wrong_shape_is_refused(name):
    run = open_native(layer("fp16", "float", np.ones((3, 8)), extras=["addend", "residual"]))
    feeds = {"x": normal(2, 8), "addend": normal(2, 3), "residual": normal(2, 3), name: normal(2, 1)}
    with pytest.raises(Exception, match=r"tensorsmith input: layer 'w' got .* of shape \[2, 1\]"):
        run(feeds)
