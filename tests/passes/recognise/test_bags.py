import numpy as np
import pytest
import torch

from tensorsmith.dialect import embedding_bag
from tensorsmith.passes.recognise import Recognise
from tests.graphs import op_types, run_standard
from tests.onnx_files import normal, open_file, open_proto, parse

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = 307


class Features(torch.nn.Module):
    """Every kind of bag in one model, since an export takes seconds."""

    def __init__(self, padding):
        super().__init__()
        torch.manual_seed(0)

        def bag(mode, padding_idx=None, **options):
            return torch.nn.EmbeddingBag(
                ROWS, 7, mode=mode, padding_idx=padding_idx if padding else None, **options
            )

        self.plain = torch.nn.ModuleList(
            [bag("sum"), bag("mean"), bag("max"), bag("mean", 0), bag("max", -4)]
        )
        self.closed = torch.nn.ModuleList(
            [bag("mean", include_last_offset=True), bag("max", 5, include_last_offset=True)]
        )
        self.weighted = bag("sum", 5)

    def forward(self, dense, ids, offsets, weights, bounds, grid, grid_weights):
        return (
            *(bag(ids, offsets) for bag in self.plain),
            *(bag(ids, bounds) for bag in self.closed),
            self.plain[0](ids, offsets, weights),
            self.weighted(ids, offsets, weights),
            self.plain[3](grid) * dense,
            self.plain[2](grid[:, 1:] % 100),
            self.weighted(grid, None, grid_weights),
        )


def batch(bounds, width, dtype):
    random, rows = np.random.default_rng(bounds), len(bounds) - 1
    pool = [0, 0, 1, 5, 5, 7, 40, 258, ROWS - 4, ROWS - 1]
    return {
        "dense": normal(rows, 7),
        "ids": random.choice(pool, bounds[-1]).astype(dtype),
        "offsets": np.array(bounds[:-1], dtype),
        "weights": normal(bounds[-1]),
        "bounds": np.array(bounds),
        "grid": random.choice(pool, (rows, width)).astype(dtype),
        "grid_weights": normal(rows, width),
    }


def export(module, example, path, exporter, opset, dynamic):
    arguments = tuple(map(torch.from_numpy, example.values()))
    axes = {name: [0] if name == "dense" else list(range(array.ndim)) for name, array in example.items()}
    options = {"dynamo": False, "dynamic_axes": axes if dynamic else None}
    if exporter != "torchscript":
        shapes = {name: dict.fromkeys(each, torch.export.Dim.DYNAMIC) for name, each in axes.items()}
        options = {
            "dynamic_shapes": shapes if dynamic else None,
            "optimize": exporter == "dynamo",
            "verbose": False,
        }
    torch.onnx.export(
        module.eval(), arguments, path, input_names=list(example), opset_version=opset, **options
    )


@pytest.mark.parametrize(
    ("exporter", "opset", "dtype", "dynamic"),
    [
        ("torchscript", 11, np.int64, True),
        ("torchscript", 13, np.int64, False),
        ("torchscript", 17, np.int32, True),
        ("torchscript", 20, np.int64, True),
        ("dynamo", 18, np.int64, False),
        ("dynamo", 23, np.int64, True),
        ("unoptimized", 20, np.int64, True),
    ],
)
def test_stock_exports_equal_pytorch_without_a_loop(tmp_path, exporter, opset, dtype, dynamic):
    module = Features(padding=exporter != "torchscript")
    export(module, batch([0, 2, 5, 6, 13], 3, dtype), tmp_path / "m.onnx", exporter, opset, dynamic)
    recognise = Recognise(from_onnx=True)
    model = recognise(open_file(tmp_path / "m.onnx").export()).model

    assert recognise.log.declined == []
    lookups = [embedding_bag.read(node)[0] for node in model.graph if embedding_bag.matches(node)]
    assert len(lookups) == 12
    assert not {"Loop", "If", "Gather", "Expand", "Concat", "CastLike"} & set(op_types(model))
    # The newer exporter works out a slice's width from its source, so those offsets stay as they are computed.
    computed = dynamic and exporter != "torchscript"
    assert sum(lookup.offsets is None for lookup in lookups) == 3 - computed
    assert sum(bool(lookup.offsets and lookup.offsets.is_graph_input()) for lookup in lookups) == 9
    assert len({lookup.table for lookup in lookups}) == 8
    assert bool(recognise.log.notes) == (exporter == "torchscript")

    if dynamic:
        axes = {value.name: list(value.shape) for value in model.graph.inputs}
        assert axes["ids"] == axes["weights"] != axes["offsets"]
        assert axes["grid"] == axes["grid_weights"]
        assert axes["grid"][0] != axes["grid"][1]

    cases = [([0, 0, 4, 13, 13], 3)] + ([([0, 0, 1, 1, 40, 41, 41], 9), ([0, 0], 2)] if dynamic else [])
    for bounds, width in cases:
        feeds = batch(bounds, width, dtype)
        expected = module(*map(torch.from_numpy, feeds.values()))
        for found, wanted in zip(run_standard(model, feeds).values(), expected, strict=True):
            np.testing.assert_allclose(found, wanted.detach().numpy(), rtol=1e-5, atol=1e-5, strict=True)


class Derived(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.head = torch.nn.EmbeddingBag(ROWS, 7, mode="mean"), torch.nn.Linear(7, 3)

    def forward(self, ids, lengths):
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)[:-1]])
        return self.head(self.bag(ids, offsets) + self.bag(ids, torch.tensor([0])))


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_computed_and_constant_offsets(tmp_path, exporter):
    module = Derived()
    export(
        module, {"ids": np.arange(9), "lengths": np.array([2, 3, 4])}, tmp_path / "m.onnx", exporter, 18, True
    )
    model = Recognise(from_onnx=True)(open_file(tmp_path / "m.onnx").export()).model
    assert [op for op in op_types(model) if op in ("Loop", "EmbeddingBag", "Linear")] == [
        *["EmbeddingBag"] * 2,
        "Linear",
    ]
    feeds = {"ids": np.arange(20, 31), "lengths": np.array([0, 5, 0, 6, 0])}
    [found] = run_standard(model, feeds).values()
    np.testing.assert_allclose(found, module(*map(torch.from_numpy, feeds.values())).detach(), atol=1e-5)


LOOP = """g (int64[n] ids, int64[bags] offsets, float[3] other) => (float[bags, 3] y) {
    zero = Constant <value_ints = [0]> ()
    one = Constant <value_ints = [1]> ()
    true = Constant <value = bool {1}> ()
    count = Shape(ids)
    bounds = Concat <axis = 0> (offsets, count)
    trips = Size(offsets)
    y = Loop(trips, true) <body = bag (int64 i, bool go) => (bool again, float[3] pooled) {
        again = Identity(go)
        at = Unsqueeze(i, zero)
        next = Add(at, one)
        start = Gather(bounds, at)
        end = Gather(bounds, next)
        some = Slice(ids, start, end)
        rows = Gather(table, some)
        BODY
    }>
}"""
SUM = "pooled = ReduceSum <keepdims = 0> (kept, zero)"


def loop_with(body, folder):
    source = open_proto(parse(LOOP.replace("BODY", body), table=normal(ROWS, 3)), folder)
    recognise = Recognise(from_onnx=True)
    model = recognise(source.export()).model
    feeds = {"ids": np.arange(290), "offsets": np.array([0, 1, 4]), "other": normal(3)}
    np.testing.assert_allclose(run_standard(model, feeds)["y"], source.run(feeds)["y"], rtol=1e-4, atol=1e-4)
    return model, recognise.log


def test_the_loop_that_the_near_misses_change_is_a_bag(tmp_path):
    assert op_types(loop_with(f"kept = Identity(rows) {SUM}", tmp_path)[0]) == ["EmbeddingBag"]


@pytest.mark.parametrize(
    "body",
    [
        "pooled = ReduceMin <keepdims = 0> (rows, zero)",
        "pooled = ReduceProd <keepdims = 0> (rows, zero)",
        f"kept = Mul(rows, rows) {SUM}",
        f"kept = Add(rows, other) {SUM}",
        f"k = Constant <value_float = 1.00001> () kept = Mul(rows, k) {SUM}",
        f"k = Constant <value_ints = [200]> () kept = Slice(rows, zero, k) {SUM}",
        f"k = Constant <value_ints = [3]> () kept = Slice(rows, zero, k) {SUM}",
        f"h = Cast <to = 10> (rows) kept = Cast <to = 1> (h) {SUM}",
        f"kept = Gather(table, start) {SUM}",
        f"""k = Constant <value_int = 280> () m = Less(some, k) c = Unsqueeze(m, one) f = Cast <to = 1> (c)
            kept = Mul(rows, f) {SUM}""",
    ],
)
def test_a_loop_that_only_resembles_a_bag_stays(tmp_path, body):
    model, log = loop_with(body, tmp_path)
    assert "Loop" in op_types(model)
    assert "EmbeddingBag" not in op_types(model)
    assert [entry.action for entry in log.declined] == ["embedding bag"]
