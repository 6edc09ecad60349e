"""Writes a table's file. It reads the table once, in the order of ids, and holds a few chunks of it at most."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO, NamedTuple

import numpy as np
import onnx_ir as ir

from tensorsmith.artifact.manifest import TableFileRecord
from tensorsmith.artifact.table_file.census import Order, count_mixed, geometry_of, layout_or_plain
from tensorsmith.artifact.table_file.checksums import digest
from tensorsmith.artifact.table_file.geometry import LEAST_CACHED, PAGE, Geometry
from tensorsmith.artifact.table_file.parts import MapWriter, SectionWriter
from tensorsmith.dialect.table_formats import ROW_FORMATS, TableFormat, row_bytes
from tensorsmith.graph.tensors import chunks
from tensorsmith.progress import Advance, ignore
from tensorsmith.signature import Array

READ_BYTES = 256 * PAGE


class Run(NamedTuple):
    """Consecutive rows: the tag of each, and by tag their bytes."""

    tags: Array
    rows: dict[int, Array]


def write(
    table: ir.TensorProtocol, format: TableFormat, dim: int, name: str, path: Path, advance: Advance = ignore
) -> TableFileRecord:
    """`advance` counts the bytes of the rows, without tags or padding."""
    layout = layout_or_plain(table)
    with ExitStack() as stack:

        def scratch() -> BinaryIO:
            return stack.enter_context(TemporaryFile(dir=path.parent))

        if format == "by_use":
            # No place in the file is known until every tag is, so the rows wait without their padding.
            spool = Spool(scratch(), dim)
            geometry, ordered_tags = count_mixed(spool.fill(table, advance), layout, dim)
            runs = spool.runs()
        else:
            geometry, tag = geometry_of(table, format, dim), ROW_FORMATS.index(format)
            ordered_tags, runs = np.full(len(layout.order), tag, np.uint8), _runs_of(table, tag, advance)
        file = stack.enter_context(path.open("w+b"))
        file.truncate(geometry.stored_bytes)
        file.write(geometry.header())
        _place(runs, file, scratch, geometry, Order(layout.order), ordered_tags)
        file.seek(0)
        size = geometry.image_bytes
        checksum = digest(file.read(min(READ_BYTES, size - start)) for start in range(0, size, READ_BYTES))
    return TableFileRecord(
        name=name,
        file=path.name,
        bytes=geometry.stored_bytes,
        image_bytes=size,
        image_checksum=f"{checksum:016x}",
        rows=sum(each.rows for each in geometry.sections),
        pinned_rows=sum(each.pinned for each in geometry.sections),
        cached_rows=geometry.shards * LEAST_CACHED,
        staging_bytes=geometry.staging_bytes,
        resident_bytes=geometry.resident_bytes,
    )


class Spool:
    """The runs of a `by_use` table, in a file."""

    def __init__(self, file: BinaryIO, dim: int) -> None:
        self._file = file
        self._sizes = [row_bytes(format, dim) for format in ROW_FORMATS]
        self._lengths: list[int] = []

    def fill(self, table: ir.TensorProtocol, advance: Advance) -> Iterator[Array]:
        """Gives the tags of each run."""
        for chunk in chunks(table):
            tags = chunk[:, 0].copy()
            self._lengths.append(self._file.write(tags.data))
            for tag, size in enumerate(self._sizes):
                advance(self._file.write(chunk[tags == tag, 1 : 1 + size].tobytes()))
            yield tags

    def runs(self) -> Iterator[Run]:
        self._file.seek(0)
        for length in self._lengths:
            tags = self._read(length, 1)[:, 0]
            counts = np.bincount(tags).tolist()
            yield Run(tags, {tag: self._read(n, self._sizes[tag]) for tag, n in enumerate(counts) if n})

    def _read(self, count: int, size: int) -> Array:
        return np.frombuffer(self._file.read(count * size), np.uint8).reshape(count, size)


def _runs_of(table: ir.TensorProtocol, tag: int, advance: Advance) -> Iterator[Run]:
    for chunk in chunks(table):
        yield Run(np.full(len(chunk), tag, np.uint8), {tag: np.ascontiguousarray(chunk).view(np.uint8)})
        advance(chunk.nbytes)


def _place(
    runs: Iterator[Run],
    file: BinaryIO,
    scratch: Callable[[], BinaryIO],
    geometry: Geometry,
    order: Order,
    ordered_tags: Array,
) -> None:
    sections = {each.tag: each for each in geometry.sections}
    firsts = dict(
        zip(sections, accumulate((each.rows for each in sections.values()), initial=0), strict=False)
    )
    # For each place in the order, the row's index in its section. And the index of each section's next other row.
    ordered_indices, following = np.empty(len(ordered_tags), np.int64), {}
    for tag in sections:
        own = np.flatnonzero(ordered_tags == tag)
        ordered_indices[own], following[tag] = np.arange(len(own)), len(own)
    writers = {tag: SectionWriter(file, scratch(), each, following[tag]) for tag, each in sections.items()}
    map_writer, start = MapWriter(file, geometry), 0

    for tags, rows_by_tag in runs:
        named, places = order.within(start, start + len(tags))
        start += len(tags)
        positions = np.full(len(tags), -1, np.int64)
        positions[named] = ordered_indices[places]
        for tag, rows in rows_by_tag.items():
            mine = tags == tag
            indices = positions[mine]
            others = np.flatnonzero(indices < 0)
            indices[others] = np.arange(following[tag], following[tag] + len(others))
            following[tag] += len(others)
            writers[tag].add(indices, rows)
            positions[mine] = firsts[tag] + indices
        map_writer.add(positions)
    map_writer.finish()
    for writer in writers.values():
        writer.finish()
