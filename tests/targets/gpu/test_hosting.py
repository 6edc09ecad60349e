"""Tiered tables stay on the host, and a GPU's graph is fed their results. Both graphs run on the CPU here."""

import numpy as np
import pytest

from tensorsmith import InputError, RecipeError
from tensorsmith.compiler.building import build_split, builder_for
from tensorsmith.dialect import embedding_bag
from tensorsmith.dialect.embedding_bag import Lookup
from tensorsmith.dialect.table_layout import Layout, PlacedTensor
from tensorsmith.graph import files
from tensorsmith.progress import ignore
from tensorsmith.runtime.executors.emulated import open_emulated
from tensorsmith.signature import Axis, Signature, TensorSpec
from tensorsmith.targets.gpu.order import Order
from tests.graphs import Sketch
from tests.joined import spread
from tests.passes.split.test_tables import BATCH, LARGE, features, in_pytorch

TARGETS = ["cuda", "tensorrt"]


def tier(model, name="large"):
    for node in filter(embedding_bag.matches, model.graph):
        for each in embedding_bag.read(node):
            if each.name == name and each.held_rows and not isinstance(each.table.const_value, PlacedTensor):
                each.table.const_value = PlacedTensor(
                    each.table.const_value, Layout(np.array([7, 0, 3]), 2, 7)
                )
    return model


def order_for(model, compute="fp32", gpus=()):
    specs = tuple(
        TensorSpec(v.name, v.dtype.numpy().name, tuple(n if isinstance(n, int) else str(n) for n in v.shape))
        for v in model.graph.inputs
    )
    axes = {size: Axis(2, 4, 64) for spec in specs for size in spec.shape if isinstance(size, str)}
    return Order(Signature(specs, (), axes), compute, gpus=gpus)


def build(folder, target, model, **options):
    return builder_for(target, order_for(model, **options))(tier(model), folder / target, ignore)


def assert_equals_pytorch(found, error=1e-5):
    for name, expected in in_pytorch(BATCH).items():
        np.testing.assert_allclose(found[name], expected.numpy(), error, error, err_msg=name, strict=True)


@pytest.mark.parametrize(("target", "compute"), [("cuda", "fp16"), ("tensorrt", "fp32")])
def test_every_kind_of_bag_equals_pytorch(tmp_path, target, compute):
    record = build(tmp_path, target, features(), compute=compute)
    assert sorted(record.host.only_inputs) == ["flat", "grid", "shares", "starts"]
    graph = files.load(tmp_path / record.model).graph
    assert sum(each.const_value.nbytes for each in graph.initializers.values()) < LARGE.nbytes / 2
    executor = open_emulated(tmp_path, record, 1)
    assert_equals_pytorch(executor.run(BATCH), 1e-5 if compute == "fp32" else 2e-3)
    assert list(executor.stats()["tables"]) == ["large"]
    with pytest.raises(InputError, match=r"(?s)101.*0 to 100"):
        executor.run(BATCH | {"flat": BATCH["flat"] + 1})


@pytest.mark.parametrize("target", TARGETS)
def test_each_shard_has_a_host_of_its_own(tmp_path, target):
    model = features()
    split = spread(model, tables=2)
    split.shards[:] = map(tier, split.shards)
    record = build_split(target, model, split, order_for(model), tmp_path / target, ignore)
    assert len(record.hosts()) == 2
    assert_equals_pytorch(open_emulated(tmp_path, record, 1).run(BATCH))


def lookup_of(make_ids, **options):
    g = Sketch()
    ids = make_ids(g, g.input("grid", ["batch", "items"], np.int64))
    [rows] = embedding_bag.write(g, [Lookup("large", g.named("large", LARGE), ids, 7, **options)])
    return g.finish(rows=g.Neg(rows))


def test_a_plan_is_built_for_sizes_that_no_input_has(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    g = Sketch()
    ids, starts = g.input("ids", ["ids"], np.int64), g.input("starts", ["bounds"], np.int64)
    flat = g.Reshape(g.input("grid", ["batch", "items"], np.int64), g.ints(-1))
    table = g.named("large", LARGE)
    bags = Lookup("large", table, ids, 7, pooling="sum", offsets=starts, last_offset=True)
    pooled, rows = embedding_bag.write(g, [bags, Lookup("large", table, flat, 7)])
    record = build(tmp_path, "tensorrt", g.finish(pooled=g.Neg(pooled), rows=rows), gpus=("sm80",)).gpu
    sizes = [record.profiles[0].axes[shape[0]] for shape in record.inputs.values()]
    assert sizes == [[1, 3, 63], [4, 16, 4096]]
    assert (tmp_path / record.plans[0].file).stat().st_size > 0


def test_a_size_that_depends_on_the_ids_has_no_profile(tmp_path):
    def positive(g, grid):
        flat = g.Reshape(grid, g.ints(-1))
        return g.Compress(flat, g.Greater(flat, g.ints(0)))

    with pytest.raises(RecipeError, match="no TensorRT profile bounds it"):
        build(tmp_path, "tensorrt", lookup_of(positive))
    executor = open_emulated(tmp_path, build(tmp_path, "cuda", lookup_of(positive)), 1)
    np.testing.assert_array_equal(executor.run({"grid": np.array([[0, 9], [4, 0]])})["rows"], -LARGE[[9, 4]])


def test_ids_from_a_layer_are_refused(tmp_path):
    def nearest(g, grid):
        x = g.Cast(grid, to=1)
        return g.ArgMax(g.MatMul(x, g.Transpose(x)), axis=1)

    with pytest.raises(RecipeError, match=r"'large'.*its ids come from a MatMul, which runs on the GPU"):
        build(tmp_path, "cuda", lookup_of(nearest))
