"""The command-line options that these benchmarks share."""

from __future__ import annotations

import argparse
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def parser_for(
    description: str | None, *, artifact: bool = True, peers: bool = True, also: bool = False
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=MODEL, help="a hub id or a folder (default: %(default)s)")
    if artifact:
        parser.add_argument(
            "--artifact", type=Path, help="of that model; without one, recipes/smollm2 is compiled for it"
        )
    if also:
        parser.add_argument("--also", type=Path, action="append", default=[], help="another artifact of it")
    if peers:
        parser.add_argument(
            "--peers",
            type=Path,
            default=Path("build/peers"),
            help="holds the peers and their models; what is missing is installed or built (default: %(default)s)",
        )
    return parser
