"""The time and peak memory of compiling recipes/smollm2, calibration included, with an empty cache."""

from __future__ import annotations

import tempfile
from pathlib import Path

from benchmarks.harness import cold_compile, print_table
from benchmarks.language.options import parser_for
from benchmarks.language.ours import write_recipe


def main() -> None:
    parser = parser_for(__doc__, artifact=False, peers=False)
    parser.add_argument("--out", type=Path, help="keeps the artifact there, for the other benchmarks")
    options = parser.parse_args()
    model = options.model
    with tempfile.TemporaryDirectory() as folder:
        seconds, peak = cold_compile(write_recipe(Path(folder), model), options.out)
    print_table(
        ["Model", "Compile, s", "Peak memory, MiB"], [[model, f"{seconds:.0f}", f"{peak / 2**20:,.0f}"]]
    )


if __name__ == "__main__":
    main()
