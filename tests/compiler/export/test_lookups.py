import numpy as np
import pytest

from tensorsmith.compiler import out_of_core
from tensorsmith.dialect import embedding_bag
from tensorsmith.errors import ModelError
from tests.sources import assert_same, floats, ids, open_folder, write_model


def lookups(model):
    return [each for node in model.graph if embedding_bag.matches(node) for each in embedding_bag.read(node)]


@pytest.mark.parametrize("dtype", [pytest.param("int64", marks=pytest.mark.heavy), "int32"])
def test_every_kind_of_bag_equals_pytorch(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(out_of_core, "SMALLEST_BYTES", 4 * 11 * 9)
    inputs = {
        "flat": (dtype, "ids"),
        "ends": (dtype, "bounds"),
        "starts": (dtype, "batch"),
        "grid": (dtype, "batch", "items"),
        "scale": ("float32", "ids"),
    }
    init = """
        self.bags = nn.ModuleDict({m: nn.EmbeddingBag(7, 43, mode=m, padding_idx=-2) for m in ("sum", "mean", "max")})
        self.last = nn.EmbeddingBag(7, 3, include_last_offset=True)
        self.plain = nn.Embedding.from_pretrained(torch.randn(7, 5), padding_idx=1)
        self.raw = nn.Parameter(torch.randn(7, 3))
        self.large = nn.Parameter(torch.randn(11, 9))
    """
    forward = """
        out = {f"{m}_flat": bag(flat, starts) for m, bag in self.bags.items()}
        out |= {f"{m}_grid": bag(grid) for m, bag in self.bags.items()}
        out["weighted"] = self.bags["sum"](flat, starts, scale)
        out["last"] = torch.cat([self.last(flat, ends), self.last(grid), out["weighted"]], 1)
        out["plain"] = self.plain(grid)
        out["functional"] = F.embedding_bag(flat, self.raw, starts, mode="max", padding_idx=-1)
        out["computed"] = F.embedding(grid, self.raw * 2)
        out["computed_bag"] = F.embedding_bag(flat, self.raw.tanh(), starts, padding_idx=2)
        out["indexed"] = self.large[grid - 3] + self.large[-grid, :] + self.large.index_select(0, starts * 0)[:, None]
        out["no_lookups"] = self.large[:, starts * 0].sum(0) + self.raw[grid].sum((1, 2))
        return out
    """

    def batch(bounds):
        ends, count = np.array(bounds, dtype), bounds[-1]
        grid = ids(7, len(bounds) - 1, 4, dtype=dtype)
        return {
            "flat": ids(7, count, dtype=dtype),
            "ends": ends,
            "starts": ends[:-1],
            "grid": grid,
            "scale": floats(count),
        }

    source = open_folder(write_model(tmp_path, inputs, init, forward))
    model = assert_same(source, batch([0, 0, 3, 3, 4, 19, 19]), batch([0, 1]), batch([0, 0, 0]), batch([0]))
    found = [each for each in lookups(model) if each.name != "large"]
    assert len(lookups(model)) == len(found) + 3
    assert {each.name for each in found} == {"bags.sum", "bags.mean", "bags.max", "last", "plain", "raw"}
    assert {each.ids.name for each in found if each.offsets is None} == {"grid"}
    assert len(found) == 11
    assert [value.shape.dims for value in model.graph.inputs] == [
        tuple(shape) for _, *shape in inputs.values()
    ]
    assert {str(value.shape[0]) for value in model.graph.outputs} == {"batch"}


def test_max_norm_is_refused_by_name(tmp_path):
    write_model(
        tmp_path,
        {"x": ("int64", "batch")},
        "self.table = nn.Embedding(5, 3, max_norm=1.0)",
        "return self.table(x)",
    )
    with pytest.raises(ModelError, match=r"'table'.*max_norm"):
        open_folder(tmp_path)
