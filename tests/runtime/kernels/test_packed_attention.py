import numpy as np
import pytest
import torch

from tensorsmith.dialect import packed_attention
from tensorsmith.dialect.packed_attention import Heads, PackedAttention
from tests.graphs import Sketch, run_standard
from tests.onnx_files import normal
from tests.runtime.kernels.native import open_native

BATCH, LENGTH = 4, 45


def graph(heads, mask):
    g, widths = Sketch(), heads.widths
    q, kv = g.input("q", ["queries", widths[0]]), g.input("kv", ["keys", 3 + widths[1] + widths[2]])
    places = [g.input(name, [None], np.int64) for name in ("query_places", "key_places", "grid")]
    given = None if mask is None else g.input("mask", [None] * mask.ndim, mask.dtype)
    layer = PackedAttention(q, kv, kv, *places, heads, given, (0, 3, 3 + widths[1]))
    return g.finish(y=packed_attention.write(g, layer))


def case(heads, mask):
    """The feeds and PyTorch's answer. One sequence is whole, one has no query and one has no key."""
    random, widths = np.random.default_rng(0), heads.widths
    asked, given = random.random((2, BATCH, LENGTH)) < 0.3
    asked[0], given[0], asked[1], given[2] = True, True, False, False
    q, kv = normal(BATCH, LENGTH, widths[0]), normal(BATCH, LENGTH, 3 + widths[1] + widths[2])
    parts = [(q, heads.heads), *((x, heads.kv_heads) for x in np.split(kv[..., 3:], [widths[1]], -1))]
    added = 0 if mask is None else np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    bias = np.where(given[:, None, None], added + np.zeros((LENGTH, LENGTH)), -np.inf).astype(np.float32)
    y = torch.nn.functional.scaled_dot_product_attention(
        *(torch.tensor(x).view(BATCH, LENGTH, count, -1).transpose(1, 2) for x, count in parts),
        torch.tensor(bias),
        scale=heads.scale,
        enable_gqa=True,
    )
    feeds = {"q": q[asked], "kv": kv[given], "grid": np.array([BATCH, LENGTH])}
    feeds |= {"query_places": np.flatnonzero(asked), "key_places": np.flatnonzero(given)}
    return feeds | ({} if mask is None else {"mask": mask}), y.transpose(1, 2).flatten(2).numpy()[asked]


@pytest.mark.parametrize(
    ("heads", "mask"),
    [
        (Heads(2, 2, 64, 64, 0.125), None),
        (Heads(6, 2, 7, 37, 0.6), normal(BATCH, 1, LENGTH, LENGTH) > 0.5),
        (Heads(3, 1, 33, 5, 0.2), 3 * normal(3, LENGTH, LENGTH)),
    ],
)
def test_it_equals_pytorch(each_path, heads, mask):
    model, (feeds, expected) = graph(heads, mask), case(heads, mask)
    found = open_native(model)(feeds)["y"]
    np.testing.assert_allclose(found, expected, 1e-4, 1e-5)
    np.testing.assert_array_equal(open_native(model, threads=2)(feeds)["y"], found)
    np.testing.assert_allclose(run_standard(model, feeds)["y"], expected, 1e-4, 1e-5)


def test_nan_stays_in_its_own_sequence():
    heads = Heads(1, 1, 5, 5, 1.0)
    feeds, expected = case(heads, None)
    feeds["kv"][7, 4] = np.nan
    found = open_native(graph(heads, None))(feeds)["y"]
    assert np.isnan(found[:LENGTH]).all()
    np.testing.assert_allclose(found[LENGTH:], expected[LENGTH:], 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("key_places", lambda x: x[::-1].copy(), "Places must rise"),
        ("query_places", lambda x: x - 1, "Places must rise"),
        ("grid", lambda x: x - 1, "stay below 132"),
        ("kv", lambda x: x[1:], "It must have"),
        ("mask", lambda x: x[:, 1:].copy(), "must broadcast"),
    ],
)
def test_bad_operands_are_refused(name, change, words):
    heads, mask = Heads(1, 1, 5, 5, 1.0), normal(LENGTH, LENGTH)
    feeds, _ = case(heads, mask)
    with pytest.raises(Exception, match=words):
        open_native(graph(heads, mask))(feeds | {name: change(feeds[name])})
