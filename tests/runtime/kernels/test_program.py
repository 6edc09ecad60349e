"""A program gives what its nodes give one by one, on any number of threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorsmith.dialect import causal_attention, linear
from tensorsmith.dialect.causal_attention import Attention, Heads
from tensorsmith.passes.page_kv import PageKV
from tensorsmith.targets.cpu import programs
from tests.graphs import Sketch, op_types, run_standard
from tests.paging import stale_pool
from tests.runtime.kernels.native import open_native

WIDTH, HEADS = 203, Heads(6, 2, 20, 12, 0.2)


def stack(format="fp32"):
    """Two layers with a node between them that no program takes. One value inside is also an output."""
    g, random = Sketch(), np.random.default_rng(0)

    def drawn(*shape, dtype=np.float32):
        return g.constant(random.normal(size=shape) / np.sqrt(shape[-1] if len(shape) > 1 else 1), dtype)

    def project(x, inputs, columns, **fields):
        weight, parts = drawn(columns, inputs, dtype=np.float16), (linear.Part("layer", columns),)
        return linear.write(g, linear.Linear(x, weight, parts, inputs, format="fp16", **fields))

    x, positions = g.input("x", ["tokens", WIDTH]), g.input("position_ids", ["tokens"], np.int64)
    for norm, vectors in ((g.RMSNormalization, 1), (g.LayerNormalization, 2)):
        normed = norm(x, *(drawn(WIDTH) for _ in range(vectors)), epsilon=0.3)
        normed.type, normed.shape = x.type, x.shape
        packed = project(normed, WIDTH, sum(HEADS.widths))
        mixed = causal_attention.write(g, Attention(HEADS, packed, None, None, positions))
        x = project(mixed, 72, WIDTH, residual=x)
        x = g.Neg(project(project(x, WIDTH, 900, activation="swiglu"), 450, WIDTH, residual=x))
        x.type, x.shape = normed.type, normed.shape
    return PageKV(format, 4, context=64)(g.finish(y=x, normed=normed)).model


def joined(model):
    model = model.clone()
    programs.join(model)
    return model


def step(model, tokens):
    x = np.random.default_rng(tokens).standard_normal((tokens, WIDTH), np.float32) + 0.5
    tables = {"sequence_ids": np.zeros(tokens, np.int64), "block_tables": np.arange(16)[None, ::-1].copy()}
    return {"x": x, "position_ids": np.arange(tokens), **tables, **stale_pool(model, 16)}


@pytest.mark.parametrize(("format", "tolerance"), [("fp32", 2e-5), ("int8", 2e-2)])
@pytest.mark.parametrize("tokens", [1, 61])
def test_it_equals_the_standard_definitions(format, tolerance, tokens):
    model = stack(format)
    assert op_types(joined(model)) == ["Program", "Neg"] * 2
    found, expected = (
        run(step(model, tokens)) for run in (open_native(joined(model)), lambda x: run_standard(model, x))
    )
    for name in ("y", "normed"):
        np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=tolerance)


@pytest.mark.parametrize("threads", [2, 7])
def test_calls_at_once_on_shared_threads_have_the_bits_of_one_thread(threads):
    model = stack()
    alone, shared = open_native(joined(model)), open_native(joined(model), threads)
    steps = [step(model, tokens) for tokens in (1, 9, 61)] * 8
    with ThreadPoolExecutor(3) as pool:
        for feeds, found in zip(steps, pool.map(shared, steps), strict=True):
            np.testing.assert_array_equal(found["y"], alone(feeds)["y"])


def test_a_parts_error_comes_out_and_the_next_call_runs():
    model = stack()
    run, feeds = open_native(joined(model), threads=2), step(model, 5)
    with pytest.raises(Exception, match="tensorsmith input: attention got the block 99"):
        run(feeds | {"block_tables": np.array([[0, 99]])})
    assert np.isfinite(run(feeds)["y"]).all()
