import numpy as np
import pytest

from tensorsmith.decoder import PoolRecord
from tensorsmith.dialect import causal_attention, paged_attention
from tensorsmith.dialect.causal_attention import Attention, Heads
from tensorsmith.errors import RecipeError
from tensorsmith.passes.page_kv import PageKV
from tests.graphs import Sketch, op_types, run_standard
from tests.paging import FORMATS, GROUPED, stale_pool, unpaged

BLOCK_BYTES = 16 * 2 * (16 + 16) * 4


def two_unlike_layers():
    g = Sketch()
    x, positions = g.input("x", ["tokens", 40]), g.input("position_ids", ["tokens"], np.int64)
    for shape in Heads(4, 1, 7, 5, 0.5, window=2), Heads(1, 1, 6, 8, 0.2):
        x = causal_attention.write(g, Attention(shape, x, None, None, positions))
    return g.finish(y=x)


def pool_of(**options):
    page = PageKV("fp32", **{"context": 100} | options)
    page(unpaged(GROUPED))
    return page


def test_layers_of_unlike_shapes_and_windows_give_what_they_gave_without_a_pool():
    model = two_unlike_layers()
    paged = PageKV("fp32", 2, context=8)(model).model
    assert op_types(paged) == ["PagedAttention"] * 2
    assert [paged_attention.read(node).attention.shape for node in paged.graph] == [
        causal_attention.read(node).shape for node in model.graph
    ]
    feeds = {
        "x": np.random.default_rng(0).standard_normal((7, 40), np.float32),
        "position_ids": np.array([0, 1, 2, 3, 4, 0, 1]),
    }
    step = {"sequence_ids": np.array([0] * 5 + [1] * 2), "block_tables": np.array([[4, 1, 3], [2, 0, 0]])}
    result = run_standard(paged, feeds | step | stale_pool(paged, 5))["y"]
    np.testing.assert_allclose(result, run_standard(model, feeds)["y"], atol=1e-6)


@pytest.mark.parametrize("format", FORMATS)
def test_the_record_and_the_outputs_describe_the_pools_inputs(format):
    page = PageKV(format, 3, blocks=7, context=8)
    paged = page(two_unlike_layers()).model
    pool = stale_pool(paged, 1)
    assert page.pool == PoolRecord(format, 3, 7, sum(array.nbytes for array in pool.values()))
    assert [value.name for value in paged.graph.outputs] == ["y", *(f"updated_{name}" for name in pool)]
    assert page.log.applied == {"paged attention": 2}


@pytest.mark.parametrize(
    ("options", "blocks"),
    [
        ({}, 256 * 7),
        ({"context": 1 << 20}, (1 << 30) // BLOCK_BYTES),
        ({"memory": 3 * BLOCK_BYTES - 1}, 2),
        ({"memory": BLOCK_BYTES}, 1),
        ({"blocks": 5}, 5),
    ],
)
def test_the_pools_size(options, blocks):
    page = pool_of(**options)
    assert page.pool.blocks == blocks
    assert f"{blocks:,} blocks" in page.log.notes[0]
    assert any("short of the context" in note for note in page.log.notes) == (blocks < 7)


@pytest.mark.parametrize(
    ("options", "message", "key"),
    [
        ({"memory": BLOCK_BYTES - 1}, "does not hold one block.*4,096 bytes", "memory"),
        ({"memory": 1 << 20, "blocks": 3}, "Keep one", "blocks"),
        ({"block_size": 1, "blocks": 1}, "holds one token", "blocks"),
        ({"block_size": 1, "memory": BLOCK_BYTES // 16}, "holds one token", "memory"),
    ],
)
def test_a_size_that_cannot_be_is_refused(options, message, key):
    with pytest.raises(RecipeError, match=message) as caught:
        pool_of(**options)
    assert caught.value.key == ("passes", "page_kv", key)


def test_a_model_without_causal_attention_is_refused():
    g = Sketch()
    with pytest.raises(RecipeError, match="no causal attention"):
        PageKV("fp16", context=8)(g.finish(y=g.Relu(g.input("x", [3]))))
