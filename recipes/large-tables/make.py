"""Makes a model of a chosen size with random weights, its access log and its validation data, and compiles it."""

from __future__ import annotations

import argparse
import json
import math
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import yaml
from pydantic import ByteSize, TypeAdapter
from traffic import DENSE_FEATURES, Traffic

HERE = Path(__file__).resolve().parent
MIB = 2**20
SHARES = {"user": 4, "item": 4, "history": 2}
"""Each table is the whole size divided by this."""
PRECISIONS = ("fp16", "fp16+int8", "int8", "int4", "int2", "by_use")
HIDDEN = 64
LOG_BATCH = 4096
CHUNK_VALUES = 2**20


def write_weights(path: Path, rows: dict[str, int], dim: int) -> None:
    """safetensors' own writer takes whole tensors. Its format is a length, a JSON header, and the values."""
    shapes = {f"{name}.weight": [count, dim] for name, count in rows.items()}
    shapes |= {"hidden.weight": [HIDDEN, 3 * dim + DENSE_FEATURES], "hidden.bias": [HIDDEN]}
    shapes |= {"score.weight": [1, HIDDEN], "score.bias": [1]}
    entries, values = {}, 0
    for name, shape in shapes.items():
        end = values + math.prod(shape)
        entries[name] = {"dtype": "F32", "shape": shape, "data_offsets": [4 * values, 4 * end]}
        values = end
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for start in range(0, values, CHUNK_VALUES):
            file.write((random.random(min(CHUNK_VALUES, values - start), np.float32) - 0.5).data)


def write_data(generated: Path, rows: dict[str, int]) -> None:
    log = generated / "log"
    shutil.rmtree(log, ignore_errors=True)
    log.mkdir()
    traffic = Traffic(rows, seed=0)
    for part in range(min(max(rows["history"] // 2**17, 2), 128)):
        np.savez(log / f"part{part}.npz", allow_pickle=False, **traffic.batch(LOG_BATCH))
    np.savez(generated / "validation.npz", allow_pickle=False, **Traffic(rows, seed=1).batch(2048))


def write_recipe(generated: Path, memory: int, precision: str | None) -> Path:
    recipe = yaml.safe_load((HERE / "recipe.yaml").read_text().replace("generated/", ""))
    recipe["model"]["torch"] = "../" + recipe["model"]["torch"]
    recipe["passes"]["place_tables"]["memory"] = memory if memory % MIB else f"{memory // MIB}MiB"
    if precision:
        recipe["passes"]["quantize_tables"] = {"default": precision}
    path = generated / "recipe.yaml"
    path.write_text(yaml.safe_dump(recipe, sort_keys=False, default_flow_style=None))
    return path


def budget(size: int) -> int:
    """An eighth of the tables up to 512 MiB, and never less than a thirty-second of them or 16 MiB."""
    return max(min(size // 8, 512 * MIB), size // 32, 16 * MIB) // MIB * MIB


def size(text: str) -> int:
    return int(TypeAdapter(ByteSize).validate_python(text))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=size, default="256MiB", help="of all tables in fp32; default 256MiB")
    parser.add_argument("--dim", type=int, default=64, help="values in a row; default 64")
    parser.add_argument("--memory", type=size, help="the tables' budget; by default one that suits the size")
    parser.add_argument("--precision", choices=PRECISIONS, help="of the tables; by default they stay fp32")
    parser.add_argument("--folder", type=Path, default=HERE, help="where generated/ goes; default here")
    parser.add_argument("--out", type=Path, default="build/large-tables", help="the artifact's folder")
    parser.add_argument("--no-compile", action="store_true", help="only write the files")
    options = parser.parse_args()
    if options.dim < 1 or options.size < 4 * options.dim * 1024:
        parser.error("--dim must be 1 or more, and --size must hold at least 1,024 rows.")

    generated = options.folder / "generated"
    generated.mkdir(parents=True, exist_ok=True)
    weights = generated / "weights.safetensors"
    weights.unlink(missing_ok=True)
    if (free := shutil.disk_usage(generated).free) < options.size:
        parser.error(
            f"{generated} has room for {free // MIB} MiB. Give a smaller --size or another --folder."
        )
    if options.folder.resolve() != HERE:
        shutil.copy(HERE / "model.py", options.folder)

    rows = {name: options.size // share // (4 * options.dim) for name, share in SHARES.items()}
    print(f"Writing {sum(rows.values()):,} rows of {options.dim} values to {generated}", file=sys.stderr)
    (generated / "sizes.json").write_text(json.dumps({"rows": rows, "dim": options.dim}))
    write_weights(weights, rows, options.dim)
    write_data(generated, rows)
    recipe = write_recipe(generated, options.memory or budget(options.size), options.precision)
    if options.no_compile:
        return 0
    return subprocess.call([sys.executable, "-m", "tensorsmith", "compile", recipe, "--out", options.out])


if __name__ == "__main__":
    sys.exit(main())
