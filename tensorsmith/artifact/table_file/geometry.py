"""Where everything lies in a table file, and what an open table costs in memory. It needs counts alone.

    header | bitmap with ranks | positions | keys | pinned rows of each format | cold rows of each format

All but the cold rows is the *image*, which a process holds in memory byte for byte.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from functools import cache, cached_property

from tensorsmith.artifact import TABLE_SHARD_ROWS, TABLE_STAGING_BYTES
from tensorsmith.dialect.table_formats import ROW_FORMATS, TableFormat, row_bytes

MAGIC = b"tsmtable"
VERSION = 1
HEADER_WORDS, SECTION_WORDS = 9, 13

PAGE = 4096
CACHE_LINE = 64
CHECKSUM_BYTES = 4
NARROW_BYTES = 512
"""The most that is read and checked for one narrow row. Wider rows would waste too much of each page."""
FEWEST_ALIGNED_PAGES = 16
"""Fewer cold pages than this are not worth the padding that would align them."""
EXTENT_BYTES = 1 << 20
"""About this many bytes of cold rows share one key."""
STRIP_BYTES, STRIP_ROWS = CACHE_LINE, 8

LEAST_CACHED = TABLE_SHARD_ROWS
SHARD_HEADER_BYTES = 2 * CACHE_LINE
PROCESS_BYTES = TABLE_STAGING_BYTES
MOST_STAGING_BYTES = 8 << 20
BOOKKEEPING_BYTES = 1024


def divide_up(value: int, unit: int) -> int:
    return -(-value // unit)


def round_up(value: int, unit: int) -> int:
    return divide_up(value, unit) * unit


def rows_in_page(format: TableFormat, dim: int) -> int:
    """Rows `[k * n, (k + 1) * n)` of one of `ROW_FORMATS` share a page. Wide rows only lie end to end."""
    size = row_bytes(format, dim)
    block_rows, page_blocks = _blocks(size)
    return block_rows * page_blocks if size <= NARROW_BYTES else max(1, PAGE // _block_bytes(1, size))


def interleaves(format: TableFormat, dim: int) -> bool:
    """Whether rows of one of `ROW_FORMATS` are wide enough to cut into strips, and no vector would be cut."""
    return row_bytes(format, dim) >= 4 * STRIP_BYTES and dim % 16 == 0


@dataclass(frozen=True)
class Section:
    """The rows of one format, of which the first `pinned` are in the image. The header holds these fields."""

    tag: int
    rows: int
    pinned: int
    row_bytes: int
    interleaved: int
    pool_at: int
    block_rows: int
    """A block is this many rows and their checksum. Blocks count from the first row, but only cold ones exist."""
    block_bytes: int
    page_blocks: int
    page_bytes: int
    pages_at: int
    """Where block 0 would be, which may be before the file's start."""
    extent_blocks: int
    keys_at: int

    @property
    def cold_blocks(self) -> range:
        if self.pinned == self.rows:
            return range(0)
        return range(self.pinned // self.block_rows, divide_up(self.rows, self.block_rows))

    @property
    def extent_rows(self) -> int:
        return self.extent_blocks * self.block_rows

    @property
    def pinned_row_bytes(self) -> int:
        return round_up(self.row_bytes, STRIP_BYTES) if self.interleaved else self.row_bytes

    def block_at(self, block: int) -> int:
        page, place = divmod(block, self.page_blocks)
        return self.pages_at + page * self.page_bytes + place * self.block_bytes


@dataclass(frozen=True)
class Geometry:
    dim: int
    rows: Mapping[TableFormat, int]
    """How many rows have each of `ROW_FORMATS`."""
    ordered: Mapping[TableFormat, int]
    """How many of them `Layout.order` names."""
    pinned: Mapping[TableFormat, int] | None = None
    """How many of them are pinned. None is all."""
    cached: int = 0
    interleaved: bool = False

    @cached_property
    def formats(self) -> list[TableFormat]:
        """In the order of the sections. The last has the most rows outside the order, and the map omits those."""
        used = [format for format in ROW_FORMATS if self.rows.get(format)]
        return sorted(used, key=lambda format: self.rows[format] - self.ordered.get(format, 0))

    @cached_property
    def listed(self) -> int:
        """The rows whose position the map holds."""
        last = sum(self.ordered.get(format, 0) for format in self.formats[-1:])
        return last + sum(self.rows[format] for format in self.formats[:-1])

    @property
    def position_bits(self) -> int:
        return max(1, (self.listed - 1).bit_length())

    @property
    def bitmap_at(self) -> int:
        return round_up(8 * (HEADER_WORDS + SECTION_WORDS * len(self.formats)), 16)

    @property
    def positions_at(self) -> int:
        """Before them, each 64 rows have a word of bits, and the number of bits set in all earlier words."""
        return self.bitmap_at + (16 * divide_up(sum(self.rows.values()), 64) if self.listed else 0)

    @property
    def sections(self) -> list[Section]:
        return self._laid_out[0]

    @property
    def image_bytes(self) -> int:
        return self._laid_out[1]

    @property
    def stored_bytes(self) -> int:
        """The size of the file."""
        return self._laid_out[2]

    @property
    def shards(self) -> int:
        cold = sum(each.rows - each.pinned for each in self.sections)
        return divide_up(min(self.cached, 2 * cold), LEAST_CACHED)

    @property
    def cache_bytes(self) -> int:
        """With its index and sketch. Every slot can hold the widest cold row."""
        return self.shards * (SHARD_HEADER_BYTES + round_up(LEAST_CACHED * self._widest_cold, CACHE_LINE))

    @property
    def staging_bytes(self) -> int:
        """What it adds to the memory in which threads gather cold rows. More lets more of them work at once."""
        if not self._widest_cold:
            return 0
        return 4 * self._widest_cold + min((self.image_bytes + self.cache_bytes) // 32, MOST_STAGING_BYTES)

    @property
    def resident_bytes(self) -> int:
        """All that the open table adds to a process, beyond `PROCESS_BYTES`."""
        return round_up(self.image_bytes, PAGE) + self.cache_bytes + self.staging_bytes + BOOKKEEPING_BYTES

    def header(self) -> bytes:
        words = [VERSION, sum(self.rows.values()), self.dim, self.listed, self.position_bits]
        words += [self.bitmap_at, self.positions_at, len(self.sections)]
        words += [word for section in self.sections for word in astuple(section)]
        return MAGIC + struct.pack(f"<{len(words)}q", *words)

    @property
    def _widest_cold(self) -> int:
        return max((each.row_bytes for each in self.sections if each.cold_blocks), default=0)

    @cached_property
    def _laid_out(self) -> tuple[list[Section], int, int]:
        """The sections, the end of the image and the end of the file."""
        sections = [self._section(format) for format in self.formats]
        end = self.positions_at + divide_up(self.listed * self.position_bits, 8)
        for number, each in enumerate(sections):
            keys_at = round_up(end, CHECKSUM_BYTES)
            keys = divide_up(each.cold_blocks.stop, each.extent_blocks)
            pool_at = round_up(keys_at + CHECKSUM_BYTES * keys, CACHE_LINE)
            end = (
                pool_at + round_up(each.pinned, STRIP_ROWS if each.interleaved else 1) * each.pinned_row_bytes
            )
            sections[number] = replace(each, keys_at=keys_at, pool_at=pool_at)
        # A vector may reach past the last row.
        image_bytes = end = round_up(end, 8) + CACHE_LINE
        for number, each in enumerate(sections):
            if blocks := each.cold_blocks:
                aligned = each.page_bytes == PAGE and len(blocks) >= FEWEST_ALIGNED_PAGES * each.page_blocks
                pages_at = round_up(end - each.block_at(blocks[0]), PAGE if aligned else CHECKSUM_BYTES)
                sections[number] = replace(each, pages_at=pages_at)
                end = sections[number].block_at(blocks[-1]) + each.block_bytes
        return sections, image_bytes, end

    def _section(self, format: TableFormat) -> Section:
        """With no places yet."""
        size, rows = row_bytes(format, self.dim), self.rows[format]
        block_rows, page_blocks = _blocks(size)
        block_bytes = _block_bytes(block_rows, size)
        page_bytes = PAGE if size <= NARROW_BYTES else block_bytes
        return Section(
            tag=ROW_FORMATS.index(format),
            rows=rows,
            pinned=rows if self.pinned is None else min(rows, self.pinned.get(format, 0)),
            row_bytes=size,
            interleaved=self.interleaved and interleaves(format, self.dim),
            pool_at=0,
            block_rows=block_rows,
            block_bytes=block_bytes,
            page_blocks=page_blocks,
            page_bytes=page_bytes,
            pages_at=0,
            extent_blocks=page_blocks * round_up(divide_up(EXTENT_BYTES, page_bytes), STRIP_ROWS),
            keys_at=0,
        )


def _block_bytes(rows: int, size: int) -> int:
    return round_up(rows * size, CHECKSUM_BYTES) + CHECKSUM_BYTES


@cache
def _blocks(size: int) -> tuple[int, int]:
    """The rows in a block and the blocks in a page: the smallest blocks that fill a page best."""
    if size > NARROW_BYTES:
        return 1, 1
    choices = [(rows, PAGE // _block_bytes(rows, size)) for rows in range(1, NARROW_BYTES // size + 1)]
    return max(choices, key=lambda choice: choice[0] * choice[1])
