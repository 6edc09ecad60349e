import numpy as np
import pytest

from tensorsmith.errors import InputError
from tensorsmith.signature import Axis, Signature, TensorSpec
from tensorsmith.synthetic import synthetic_batch


def signature(last_offset=False):
    inputs = (
        TensorSpec("ids", "int64", ("n",), id_range=(0, 9), smallest_table=10, offsets="starts"),
        TensorSpec("starts", "int32", ("bounds" if last_offset else "batch",), 0, last_offset=last_offset),
        TensorSpec("x", "float32", ("batch", 2), 0),
    )
    return Signature(inputs, (), {"n": Axis(1, 30, 99), "batch": Axis(1, 8, 9), "bounds": Axis(1, 3, 9)})


GOOD = {
    "ids": np.array([1, 2, 3, 4]),
    "starts": np.array([0, 0, 3], np.int32),
    "x": np.ones((3, 2), np.float32),
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": np.array([1, 2, -1, 4])}, r"'ids'.*ids\[2\] is -1\. Valid ids are 0 to 9"),
        ({"ids": np.array([1, 2, 3, 10])}, r"ids\[3\] is 10\. Valid ids are 0 to 9"),
        ({"ids": np.array([2**64 - 1, 0, 0, 0], np.uint64)}, r"ids\[0\] is 18446744073709551615"),
        (
            {"ids": np.array([1, 2.5, 3, 4])},
            r"float64 \(ids\[1\] is 2\.5\)\. Expected int64 \[n\] with ids from 0 to 9",
        ),
        ({"starts": np.array([0, 3, 2])}, r"starts\[2\] is 2\. Offsets start at 0, never decrease"),
        ({"starts": np.array([1, 1, 2])}, r"starts\[0\] is 1"),
        ({"starts": np.array([0, 1, 5])}, r"starts\[2\] is 5.*0 to 4"),
        ({"starts": np.array([0, 1, 2**32 + 2])}, r"4294967298, which does not fit in int32"),
        ({"x": np.ones((3, 3))}, r"shape \[3, 3\]\. Expected float32 \[batch, 2\]"),
        ({"x": np.ones(3)}, r"shape \[3\]\. Expected float32 \[batch, 2\]"),
        ({"x": np.ones((4, 2))}, r"where batch is 3 as in input 'starts'"),
        ({"x": np.ones((3, 2), np.uint8)}, r"dtype uint8\. Expected float32"),
        ({"x": np.full((3, 2), 1e300)}, r"does not fit in float32"),
        ({"x": [[1], [2, 3]]}, r"is not an array"),
        ({"x": None}, r"dtype object"),
        ({"y": 1}, r"unknown input 'y'\. Expected ids: int64 \[n\], starts"),
    ],
)
def test_a_bad_input_is_named_with_what_was_expected(change, message):
    with pytest.raises(InputError, match=message):
        signature().conform(GOOD | change)


def test_a_missing_input_is_named():
    with pytest.raises(InputError, match="missing input 'x'"):
        signature().conform({"ids": GOOD["ids"], "starts": GOOD["starts"]})


def test_wider_types_lists_and_strided_arrays_are_converted():
    given = {"ids": [1, 2, 3, 4], "starts": np.array([0, 0, 3], ">i8"), "x": np.ones((2, 3)).T}
    for name, array in signature().conform(given).items():
        np.testing.assert_array_equal(array, GOOD[name], strict=True)
        assert array.flags.c_contiguous


@pytest.mark.parametrize("last_offset", [False, True])
def test_taking_rows_rebuilds_the_bags(last_offset):
    batch = GOOD | {"starts": np.array([0, 0, 3] + [4] * last_offset, np.int32)}
    taken = signature(last_offset).take_rows(batch, [2, 0, 1])
    assert taken["ids"].tolist() == [4, 1, 2, 3]
    assert taken["starts"].tolist() == [0, 1, 1] + [4] * last_offset


@pytest.mark.parametrize("last_offset", [False, True])
@pytest.mark.parametrize("rows", [1, 8])
def test_synthetic_batches_are_valid(last_offset, rows):
    batch = signature(last_offset).conform(synthetic_batch(signature(last_offset), {"batch": rows}))
    assert signature(last_offset).count_rows(batch) == rows
    assert len(set(batch["ids"])) > 5
