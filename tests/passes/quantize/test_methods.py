"""Each method on one matrix, judged on rows that it has not seen."""

from itertools import pairwise

import numpy as np
import onnx_ir as ir
import pytest

from tensorsmith.dialect.weight_formats import HEADROOM, HEADROOM_RUN
from tensorsmith.graph import tensors
from tensorsmith.passes.quantize.blocks import Grid, to_blocks
from tensorsmith.passes.quantize.choices import Choice
from tensorsmith.passes.quantize.encoding import encode, gather_for
from tensorsmith.passes.quantize.plan import WeightPlan
from tensorsmith.passes.quantize.search import search_scales
from tensorsmith.passes.quantize.statistics import Seen
from tests.narrowing import correlated, error
from tests.onnx_files import normal

METHODS = ["rtn", "search", "smooth", "awq", "gptq"]
WEIGHT, SEEN, UNSEEN = normal(45, 139), correlated(1500, 139), correlated(400, 139, seed=1)


def encoded(weight, choice, *batches):
    statistics = gather_for(choice, weight.shape[1])
    for batch in batches:
        statistics.add(batch if isinstance(batch, Seen) else Seen(batch))
    return encode(ir.Tensor(weight), choice, statistics)


def restored(weight, choice, *batches):
    stored = encoded(weight, choice, *batches)
    assert (stored.scales.numpy() > 0).all()
    rows = choice.grid.restore(stored.weight.numpy(), stored.scales.numpy(), weight.shape[1])
    return rows if stored.input_scale is None else rows * stored.input_scale.numpy()


def loss(method, *batches, format="int4", unseen=UNSEEN):
    return error(unseen @ restored(WEIGHT, Choice(format, 32, method=method), *batches).T, unseen @ WEIGHT.T)


@pytest.mark.parametrize("format", ["int4", "int8"])
def test_each_method_beats_the_one_before(format):
    rtn, search = (error(restored(WEIGHT, Choice(format, 32, method=each)), WEIGHT) for each in METHODS[:2])
    assert search < 0.96 * rtn
    losses = [loss(method, SEEN, format=format) for method in ("search", "awq", "gptq")]
    assert all(after < 0.75 * before for before, after in pairwise(losses))


@pytest.mark.parametrize("grid", [Grid("int4", 16), Grid("int8", 64), Grid("int8", 32, headroom=True)])
def test_no_searched_block_is_worse_than_plain_rounding(grid):
    weight = np.random.default_rng(0).standard_t(3, (60, 139)).astype(np.float32)
    searched, plain = (
        to_blocks(np.square(grid.round(weight, scales) - weight), grid.block_size).sum(axis=2)
        for scales in (search_scales(grid, weight), None)
    )
    assert (searched <= 1.001 * plain).all()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "weight", [WEIGHT, 1 + WEIGHT / 300, -1 + WEIGHT / 300], ids=["mixed", "plus", "minus"]
)
def test_int8_keeps_its_headroom(method, weight):
    codes = encoded(weight, Choice("int8", 32, "int8", method), SEEN).weight.numpy()
    runs = to_blocks(codes.astype(int), HEADROOM_RUN)
    heaviest = max(runs.clip(min=0).sum(axis=2).max(), -runs.clip(max=0).sum(axis=2).min())
    assert HEADROOM - 4 <= heaviest <= HEADROOM


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("weights", "inputs"), [(1e-12, 1e20), (1e12, 1e-20), (1, 1)])
def test_zero_rows_zero_blocks_and_extreme_sizes(method, weights, inputs):
    weight = WEIGHT * np.float32(weights)
    weight[3] = weight[5, 32:64] = 0
    found = restored(weight, Choice("int4", 32, "auto", method), SEEN * np.float32(inputs)) / weights
    assert error(UNSEEN @ found.T, UNSEEN @ weight.T / weights) < 0.12
    assert not found[3].any()


@pytest.mark.parametrize("method", ["awq", "gptq"])
@pytest.mark.parametrize(
    "rows",
    [SEEN[:20], SEEN * (np.arange(139) % 7 != 0), SEEN[:, np.arange(139) // 2 * 2], SEEN[:9].repeat(200, 0)],
    ids=["fewer rows than channels", "dead channels", "twin channels", "repeated rows"],
)
def test_poor_data_does_little_harm(method, rows):
    assert loss(method, rows) < 1.5 * loss("search")


@pytest.mark.parametrize("rows", [SEEN[:0], SEEN[:5], 0 * SEEN])
def test_next_to_no_data_falls_back_to_search(rows):
    assert encoded(WEIGHT, Choice("int4", 32, method="gptq"), rows).starved == [0]
    assert loss("gptq", rows) == loss("search")


def test_one_massive_row_does_not_drown_the_rest():
    rows = SEEN.copy()
    rows[0] = 1e4 * normal(139)
    assert loss("gptq", rows) < 1.1 * loss("gptq", SEEN)


def test_gptq_makes_up_for_drift_in_the_input_and_in_the_residual():
    bend, leak = np.eye(139, dtype=np.float32) + normal(139, 139) / 60, normal(139, 45) / 5
    residual = 100 * normal(1500, 45)
    seen = Seen(SEEN @ bend, SEEN, residual + SEEN @ leak, residual)

    def miss(batch):
        found = UNSEEN @ bend @ restored(WEIGHT, Choice("int4", 32, method="gptq"), batch).T + UNSEEN @ leak
        return error(found, UNSEEN @ WEIGHT.T)

    assert miss(seen) < 0.5 * miss(Seen(seen.x, SEEN)) < 0.45 * miss(seen.x)


def test_gptq_in_chunks_of_rows_is_as_good(monkeypatch):
    seen = Seen(SEEN, SEEN, normal(1500, 45) * 99 + SEEN[:, :45], normal(1500, 45) * 99)
    whole = restored(WEIGHT, Choice("int8", 32, method="gptq"), seen)
    monkeypatch.setattr(tensors, "CHUNK_ELEMENTS", 139 * 7)
    assert (
        error(restored(WEIGHT, Choice("int8", 32, method="gptq"), seen), whole) < 0.01 < error(whole, WEIGHT)
    )


@pytest.mark.parametrize(
    ("plan", "format", "without", "with_data"),
    [
        (WeightPlan("int4"), "int4", "search", "gptq"),
        (WeightPlan("int4"), "int8", "rtn", "gptq"),
        (WeightPlan("int8"), "int8", "rtn", "smooth"),
        (WeightPlan("int8", "float"), "int8", "rtn", "rtn"),
        (WeightPlan("int8", "float", layers={"a": "int4"}), "int4", "search", "gptq"),
        (WeightPlan("int4", method="rtn"), "int4", "rtn", "rtn"),
    ],
)
def test_default_methods(plan, format, without, with_data):
    assert [plan.method_for(format, has_data=each) for each in (False, True)] == [without, with_data]
    assert plan.reads_data == (with_data != "rtn")
