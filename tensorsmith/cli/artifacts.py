"""The commands that start from an artifact."""

from __future__ import annotations

import io
import json
import sys
import zipfile
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorsmith.cli.recipes import AsJson, Verbose
from tensorsmith.cli.terminal import TerminalProgress, show_json, show_lines, show_table
from tensorsmith.errors import GateError, InputError, RunError
from tensorsmith.units import format_bytes, format_ms

if TYPE_CHECKING:
    from tensorsmith.signature import Batch, Signature

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The artifact.")]
Target = Annotated[
    str | None, typer.Option("--target", "-t", help="The engine to use. [default: the recipe's first]")
]
Threads = Annotated[int | None, typer.Option(help="[default: all that the cpuset and the quota allow]")]


def inspect(folder: Folder, as_json: AsJson = False, verbose: Verbose = False) -> None:
    """Check every hash, and show inputs, outputs, passes, sizes, targets and validation."""
    from tensorsmith.artifact import VALIDATION
    from tensorsmith.artifact.manifest import read_manifest
    from tensorsmith.compiler.report import tables

    manifest = read_manifest(folder)
    manifest.verify(folder, manifest.files)
    validation = json.loads((folder / VALIDATION).read_bytes())
    if as_json:
        sizes = {target: manifest.target_bytes(target) for target in manifest.targets}
        show_json(manifest.to_json() | {"bytes": sizes, "validation": validation})
        return
    details = (tables.tensors(manifest), tables.passes(manifest), *tables.gates(validation))
    for table in (tables.summary(manifest, validation), *details):
        show_table(table)
    show_lines(
        [
            *tables.remarks(manifest, validation),
            f"id {manifest.id}",
            f"All {len(manifest.files)} hashes match",
        ]
    )


def run(
    folder: Folder,
    source: Annotated[Path, typer.Option("--input", "-i", help="An .npz with an array for each input.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The .npz to write, with an array for each output.")
    ],
    target: Target = None,
    threads: Threads = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Run one batch."""
    import numpy as np

    from tensorsmith.artifact.manifest import read_manifest
    from tensorsmith.artifact.writing import write_atomically
    from tensorsmith.runtime.engine import load

    batch = _read_batch(source, read_manifest(folder).signature)
    if output.is_dir() or not output.parent.is_dir() or (output.exists() and output.samefile(source)):
        raise InputError(
            f"cannot write to {output}. Give --output a file other than the input, in a folder that exists"
        )
    with load(folder, target, threads) as engine:
        outputs = engine.run(batch)
    # np.savez takes names as keywords, and would mistake an output named `file` for its own argument.
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    try:
        # A link, a pipe or a device is written through, not replaced.
        if output.is_symlink() or (output.exists() and not output.is_file()):
            output.write_bytes(buffer.getvalue())
        else:
            write_atomically(output, buffer.getvalue())
    except OSError as error:
        raise RunError(f"cannot write {output}: {error.strerror}. Choose another --output") from error
    if as_json:
        described = {name: {"dtype": a.dtype.name, "shape": a.shape} for name, a in outputs.items()}
        show_json({"path": str(output), "outputs": described})
    else:
        show_lines(
            [*(f"{name}: {a.dtype} {list(a.shape)}" for name, a in outputs.items()), f"Wrote {output}"]
        )


def validate(
    folder: Folder,
    data: Annotated[
        Path | None, typer.Option(help="New data, which is also run through the source model.")
    ] = None,
    recipe: Annotated[
        Path | None, typer.Option(help="With --data: the recipe, if it or the artifact has moved.")
    ] = None,
    target: Annotated[str | None, typer.Option("--target", "-t", help="[default: every target]")] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Run the gates again on this machine, and record the result in the artifact."""
    from tensorsmith.compiler.report import tables
    from tensorsmith.compiler.validation.again import validate_again

    with redirect_stdout(sys.stderr):
        manifest, validation = validate_again(folder, data, recipe, target, TerminalProgress())
    if as_json:
        show_json(validation)
    else:
        for table in tables.gates(validation):
            show_table(table)
        show_lines(tables.remarks(manifest, validation))
        show_lines(f"{name}: {record['status']}" for name, record in validation["targets"].items())
    failures = [
        f"{name}: {each}" for name, record in validation["targets"].items() for each in record["failures"]
    ]
    if failures:
        advice = "Compile with this data as `data.validation` to learn which layer or table is at fault"
        raise GateError("\n".join(["validation failed", *failures, *([advice] if data else [])]))


def bench(
    folder: Folder,
    axis: Annotated[
        list[str] | None, typer.Option(metavar="NAME=SIZE", help="Instead of the axis's opt size.")
    ] = None,
    source: Annotated[
        Path | None, typer.Option("--input", "-i", help="Time this .npz, not synthetic inputs.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, max=86400, help="How long to measure.")] = 3.0,
    target: Target = None,
    threads: Threads = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Measure latency, throughput and peak memory."""
    from tensorsmith.artifact import SAMPLE
    from tensorsmith.artifact.manifest import read_manifest
    from tensorsmith.compiler.report.tables import Table
    from tensorsmith.runtime.engine import load
    from tensorsmith.runtime.timing import measure, peak_memory, timing_batches

    manifest = read_manifest(folder)
    signature = manifest.signature
    if source and axis:
        raise InputError("--input brings its own sizes. Leave out --axis")
    batches = (
        [_read_batch(source, signature)]
        if source
        else timing_batches(signature, _sizes(axis or [], signature))
    )
    with load(folder, target, threads) as engine, TerminalProgress().stage(f"Time {engine.target}"):
        origin = f"the inputs in {source}" if source else "synthetic inputs"
        try:
            engine.run(batches[0])
        except (InputError, RunError) as error:
            if source:
                raise
            if axis or SAMPLE not in manifest.files:
                raise type(error)(f"{error}\nThat was on {origin}. Give real ones with --input") from error
            from tensorsmith.compiler.validation.sample import read_sample

            manifest.verify(folder, [SAMPLE])
            batches = [read_sample(signature, folder / SAMPLE).cases[0].inputs]
            origin = "the artifact's sample, since the model refuses synthetic inputs"
        latency = measure(
            engine.run, batches, signature.count_rows(batches[0]), seconds=seconds, most_runs=10**6
        )
        setting = {key: engine.stats()[key] for key in ("target", "threads", "vector_path")}
    shapes = {name: list(array.shape) for name, array in batches[0].items()}
    if as_json:
        show_json(
            {
                **setting,
                "inputs": origin,
                "shapes": shapes,
                **asdict(latency),
                "peak_memory_bytes": peak_memory(),
            }
        )
        return
    times = map(format_ms, (latency.p50_ms, latency.p95_ms, latency.p99_ms))
    row = [*times, f"{latency.rows_per_second:,.0f} rows/s", format_bytes(peak_memory())]
    show_table(
        Table(f"{engine.name} on {engine.target}", ["p50", "p95", "p99", "Throughput", "Peak memory"], [row])
    )
    inputs = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
    show_lines(
        [
            f"{latency.runs:,} runs on {engine.threads} thread{'s' * (engine.threads > 1)}, with {origin}: {inputs}"
        ]
    )


def _read_batch(path: Path, signature: Signature) -> Batch:
    """A data file may be run as it is, so its labels are passed over."""
    from tensorsmith.compiler.data import read_arrays

    arrays = read_arrays(path)
    if all(spec.name != "label" for spec in signature.inputs):
        arrays.pop("label", None)
    try:
        return signature.conform(arrays)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _sizes(settings: list[str], signature: Signature) -> dict[str, int]:
    sizes = {}
    for setting in settings:
        name, _, size = setting.rpartition("=")
        if name not in signature.axes or not size.isdecimal() or int(size) == 0:
            axes = ", ".join(signature.axes) or "none, since all its sizes are fixed"
            raise InputError(
                f"--axis {setting} is not NAME=SIZE with a size of 1 or more. The axes are {axes}"
            )
        sizes[name] = int(size)
    return sizes
