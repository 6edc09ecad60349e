import numpy as np
import pytest

from tensorsmith.dialect import distinct_rows
from tensorsmith.dialect.distinct_rows import Column, Role
from tests.graphs import Sketch, run_standard
from tests.runtime.kernels.native import open_native


def graph(role, dtype):
    g = Sketch()
    columns = [
        Column(g.input("ids", ["ids"], np.int64), cut_by=2),
        Column(g.input("x", ["rows", 2, "width"], dtype)),
        Column(g.input("cuts", ["cuts"], np.int32), role),
    ]
    names = ("owners", "few_ids", "few_x", "few_cuts")
    return g.finish(**dict(zip(names, distinct_rows.write(g, columns), strict=True)))


def arrays(role, dtype, rows, width=3):
    """Each row is a number, which ends its part of `x`, and a bag."""
    lengths = np.array([len(bag) for _, bag in rows], np.int32)
    edges = np.cumsum([0, *lengths]).astype(np.int32)
    x = np.ones((len(rows), 2, width), dtype)
    x[:, -1, -1:] = np.array([number for number, _ in rows])[:, None]
    cuts = {Role.OFFSETS: edges[:-1], Role.OFFSETS_WITH_LAST: edges, Role.LENGTHS: lengths}[role]
    return {"ids": np.array([each for _, bag in rows for each in bag], np.int64), "x": x, "cuts": cuts}


ROWS = [
    (0, []),
    (0, []),
    (0, [4, 5]),
    (0, [4, 5]),
    (0, [4, 6]),
    (1, [4, 6]),
    (1, [4]),
    (1, [4]),
    (0, []),
    (0, []),
]


@pytest.mark.parametrize(
    ("role", "dtype"),
    [(Role.OFFSETS, np.float32), (Role.OFFSETS_WITH_LAST, np.bool_), (Role.LENGTHS, np.float64)],
)
@pytest.mark.parametrize(
    ("rows", "owners"), [(ROWS, [0, 0, 1, 1, 2, 3, 4, 4, 5, 5]), (ROWS[:2], [0, 0]), (ROWS[2:3], [0])]
)
def test_each_run_is_kept_once(role, dtype, rows, owners):
    model, feeds = graph(role, dtype), arrays(role, dtype, rows)
    expected = arrays(role, dtype, [rows[owners.index(run)] for run in sorted(set(owners))])
    for found in (open_native(model)(feeds), run_standard(model, feeds)):
        assert found["owners"].tolist() == owners
        for name, array in expected.items():
            np.testing.assert_array_equal(found[f"few_{name}"], array, strict=True)


def test_no_rows_and_rows_of_no_width():
    run = open_native(graph(Role.OFFSETS, np.float32))
    assert run(arrays(Role.OFFSETS, np.float32, []))["few_x"].shape == (0, 2, 3)
    assert run(arrays(Role.OFFSETS, np.float32, ROWS[4:6], width=0))["owners"].tolist() == [0, 0]


@pytest.mark.parametrize("role", [Role.OFFSETS, Role.OFFSETS_WITH_LAST, Role.LENGTHS])
@pytest.mark.parametrize("wrong", [-1, 1, 99])
def test_bad_bags_are_refused(role, wrong):
    feeds = arrays(role, np.float32, ROWS)
    feeds["cuts"][5] = wrong
    with pytest.raises(Exception, match="tensorsmith input: a shared input's bags"):
        open_native(graph(role, np.float32))(feeds)
