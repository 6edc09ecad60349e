"""Times whole rows against interleaved blocks, as `layout: auto` does, for several widths and kinds of bag.

python -m benchmarks.tables.interleaving
"""

from __future__ import annotations

import argparse

import numpy as np

from benchmarks.harness import print_table
from tensorsmith.artifact.table_file.geometry import STRIP_ROWS
from tensorsmith.dialect.table_formats import TableFormat, row_bytes
from tensorsmith.runtime.tables.timing import MOST_BYTES, time_layouts

CASES: list[tuple[TableFormat, int]] = [
    ("fp32", 64),
    ("fp32", 256),
    ("fp32", 1024),
    ("fp16", 256),
    ("int8", 512),
]
BAG = 3 * STRIP_ROWS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--bags", type=int, default=8192)
    count, random, table = parser.parse_args().bags * BAG, np.random.default_rng(0), []
    for format, dim in CASES:
        rows = MOST_BYTES // row_bytes(format, dim)
        blocks = random.integers(0, rows // STRIP_ROWS, count // STRIP_ROWS)
        kinds = {
            "Scattered": random.integers(0, rows, count),
            "Zipf 1.2, hot rows first": (random.zipf(1.2, count) - 1) % rows,
            "Whole blocks": (blocks[:, None] * STRIP_ROWS + np.arange(STRIP_ROWS)).ravel(),
        }
        for kind, positions in kinds.items():
            seconds = time_layouts(format, dim, positions, np.arange(0, count, BAG))
            times = [f"{seconds[name] / count * 1e9:.1f}" for name in ("rows", "interleaved")]
            table.append(
                [f"{format} x {dim}", kind, *times, f"{seconds['interleaved'] / seconds['rows']:.2f}"]
            )
    print_table(["Rows", "Bags", "Whole, ns a row", "Interleaved", "Times whole"], table)
    print("Each time is of one thread.")


if __name__ == "__main__":
    main()
