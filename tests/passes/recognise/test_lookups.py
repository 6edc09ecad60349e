import numpy as np
import onnx_ir as ir
import pytest

from tensorsmith.dialect import embedding_bag
from tensorsmith.passes.recognise import Recognise
from tests.graphs import Sketch, op_types, run_standard
from tests.onnx_files import normal

TABLE = normal(11, 3)


def gathering(make_ids, dtype=np.int64, table=TABLE, **attributes):
    g = Sketch()
    ids = make_ids(g, g.input("ids", ["n", 2], dtype))
    recognise = Recognise(from_onnx=True)
    return recognise(g.finish(y=g.Gather(g.named("table", table), ids, **attributes))).model, recognise.log


def test_a_negative_id_from_an_input_is_an_error():
    model, _ = gathering(
        lambda g, ids: g.Gather(g.Cast(ids, to=7), g.constant(-1, np.int64), axis=1), np.int32
    )
    [lookup] = embedding_bag.read(model.graph[-1])
    assert (lookup.name, lookup.source, lookup.pooling) == ("table", "ids", "none")
    np.testing.assert_array_equal(
        run_standard(model, {"ids": np.int32([[0, 4], [1, 10]])})["y"], TABLE[[4, 10]]
    )
    with pytest.raises(Exception, match="out of data bounds"):
        run_standard(model, {"ids": np.int32([[0, -1]])})


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_computed_negative_id_counts_from_the_end(dtype):
    model, _ = gathering(lambda g, ids: g.Sub(ids, g.constant(3, dtype)), dtype)
    ids = np.array([[0, 2], [3, 13]], dtype)
    assert op_types(model)[-1] == "EmbeddingBag"
    np.testing.assert_array_equal(run_standard(model, {"ids": ids})["y"], TABLE[ids - 3])


def test_hashed_ids_need_no_extra_nodes():
    model, _ = gathering(lambda g, ids: g.Mod(ids, g.constant(11, np.int64)))
    assert op_types(model) == ["Mod", "EmbeddingBag"]


def test_other_gathers_stay():
    assert op_types(gathering(lambda g, ids: ids, axis=1)[0]) == ["Gather"]
    assert op_types(gathering(lambda g, ids: g.ints(1, -1))[0]) == ["Gather"]
    assert op_types(gathering(lambda g, ids: ids, table=normal(11, 3, 2))[0]) == ["Gather"]
    model, log = gathering(lambda g, ids: ids, table=TABLE.astype(np.float16))
    assert model.graph.outputs[0].dtype == ir.DataType.FLOAT16
    assert "float16" in log.declined[0].reason
