"""A table file has the size that its arithmetic says, and is written in one reading of its table."""

import numpy as np
import onnx_ir as ir
import pytest

from tensorsmith.artifact.table_file import Geometry, parts, resident_bytes, rows_in_page, stored_bytes
from tensorsmith.artifact.table_file.writing import write
from tensorsmith.dialect.table_formats import ROW_FORMATS
from tensorsmith.dialect.table_layout import PlacedTensor
from tensorsmith.graph import tensors
from tests.stored_tables import one_table, open_model, random_table, shuffled


@pytest.mark.parametrize("format", ["int4", "by_use"])
def test_the_bytes_do_not_depend_on_the_chunks(format, tmp_path, monkeypatch):
    array, asked = random_table(np.random.default_rng(0), format, 11, 3001), []

    def rows(start, stop):
        asked.extend(range(start, stop))
        return array[start:stop]

    source = tensors.RowTensor(rows, ir.DataType.UINT8, array.shape)
    table = PlacedTensor(source, shuffled(3001, 900, pinned=1200, cached=30))
    record = write(table, format, 11, "t", tmp_path / "whole")
    assert asked == list(range(3001))
    assert (tmp_path / "whole").stat().st_size == record.bytes == stored_bytes(table, format, 11)
    assert (record.pinned_rows, record.resident_bytes) == (1200, resident_bytes(table, format, 11))
    monkeypatch.setattr(tensors, "CHUNK_ELEMENTS", 997)
    write(table, format, 11, "t", tmp_path / "chunked")
    assert (tmp_path / "whole").read_bytes() == (tmp_path / "chunked").read_bytes()


def test_ordered_rows_that_fill_several_buckets(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "BUCKET_BYTES", 1)
    monkeypatch.setattr(tensors, "CHUNK_ELEMENTS", 100_003)
    table = random_table(np.random.default_rng(0), "fp32", 64, 20_011)
    executor = open_model(
        one_table(table, shuffled(len(table), 9000, pinned=4001, interleaved=True)), tmp_path
    )
    np.testing.assert_array_equal(executor.run({"ids": np.arange(len(table))})["y0"], table)


@pytest.mark.parametrize("format", ROW_FORMATS)
@pytest.mark.parametrize("dim", [5, 32, 100])
def test_a_page_holds_whole_rows_of_a_table_of_any_length(format, dim):
    rows, count = 5 << 32, rows_in_page(format, dim)
    section = Geometry(dim, {format: rows}, {}, {format: 1001}).sections[0]
    for first in (2000 * count, (rows // count - 1) * count):
        start, last = (section.block_at(row // section.block_rows) for row in (first, first + count - 1))
        assert start % 4096 == 0
        assert start <= last <= start + 4096 - section.block_bytes


def test_a_small_table_of_mostly_int2_rows_takes_under_16_bytes_a_row():
    rows = {"int2": 8700, "int8": 366}
    assert Geometry(32, rows, rows).stored_bytes < 16 * 9066
